//! The prefix cache's tier on disk: a file for each unit, written behind by a thread of its own.
//! Invariant: a file is used only if it is whole and was made for the same fingerprint, and any fault
//! with one costs only a miss.

mod file;
mod writer;

use std::collections::{HashSet, VecDeque};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak, mpsc};
use std::thread::{self, JoinHandle};
use std::{fs, io};

use hf2q_graph::{State, StateLayout, UnitKind};
use twox_hash::XxHash3_128;

use self::file::Name;
use self::writer::{DiskTask, DiskWriter};
use crate::hit::{Forest, covers};
use crate::pool::{Lease, Unit};
use crate::tree::{Edge, RadixNode};

const VERSION_FOLDER: &str = "v1";

#[derive(Clone, Debug)]
pub struct Persistence {
    pub folder: PathBuf,
    /// For all the models that use the folder.
    pub budget: u64,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot keep the prefix cache in {folder}: {source}. Give --kv-persist a folder that you can write")]
pub struct DiskError {
    folder: PathBuf,
    source: io::Error,
}

/// A hash of all that decides a state's bytes, other than its tokens.
#[derive(Clone, Default)]
pub struct Fingerprint(XxHash3_128);

impl Fingerprint {
    pub fn add(&mut self, bytes: &[u8]) {
        self.0.write(bytes);
    }

    pub fn digest(&self) -> [u8; 16] {
        self.0.finish_128().to_le_bytes()
    }

    fn finish(mut self, state: &dyn State) -> u128 {
        let layout = state.layout();
        self.add(format!("{} {}", state.arrangement(), layout.kv_type).as_bytes());
        for kind in UnitKind::ALL {
            self.add(&layout.unit_bytes(kind).to_le_bytes());
        }
        self.0.finish_128()
    }
}

/// What the scheduler and the writer both know.
#[derive(Default)]
pub(crate) struct Catalogue {
    pub saved: Forest<()>,
    /// Offered, and not yet saved or given up.
    pending: HashSet<Name>,
    /// Those whose bytes the writer has.
    in_flight: usize,
    /// What the whole folder holds.
    bytes: u64,
}

#[derive(Clone, Default)]
struct Shared(Arc<Mutex<Catalogue>>);

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Catalogue> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn add(&self, kind: UnitKind, edge: Edge) {
        self.lock().saved[kind as usize].insert(RadixNode { edge, used: 0, value: () });
    }

    fn forget(&self, name: Name) {
        self.lock().saved[name.kind as usize].remove(name.parent, name.key);
    }
}

/// Dropping it waits for the writes that have begun.
pub struct Disk {
    folder: PathBuf,
    fingerprint: u128,
    budget: u64,
    shared: Shared,
    /// A unit that is evicted before its turn is not saved, so a slow disk never holds up a step.
    unsaved: VecDeque<(UnitKind, Edge, Weak<Unit>)>,
    tasks: Option<mpsc::Sender<DiskTask>>,
    writer: Option<JoinHandle<()>>,
}

impl Disk {
    /// The units that may be in the host's memory at once, on their way out or in.
    pub const BUFFERS: usize = 3;

    pub fn open(settings: &Persistence, weights: Fingerprint, state: &dyn State) -> Result<Self, DiskError> {
        let root = settings.prepare()?;
        let fingerprint = weights.finish(state);
        let folder = root.join(format!("{fingerprint:032x}"));
        let shared = Shared::default();
        for path in listing(&folder) {
            match file::read_label(&path, fingerprint) {
                Some((kind, edge)) => shared.add(kind, edge),
                None if file::is_ours(&path) => drop(fs::remove_file(&path)),
                None => {}
            }
        }
        let (tasks, received) = mpsc::channel();
        let writer = DiskWriter::new(root, folder.clone(), fingerprint, settings.budget, shared.clone());
        let writer = Some(thread::spawn(move || writer.run(&received)));
        let budget = settings.budget;
        let unsaved = VecDeque::new();
        let tasks = Some(tasks);
        Ok(Self { folder, fingerprint, budget, shared, unsaved, tasks, writer })
    }

    pub fn bytes(&self) -> u64 {
        self.shared.lock().bytes
    }

    pub(crate) fn catalogue(&self) -> MutexGuard<'_, Catalogue> {
        self.shared.lock()
    }

    pub(crate) fn read(&self, kind: UnitKind, edge: &Edge) -> Option<Vec<u8>> {
        let name = Name::of(kind, edge);
        let path = name.path(&self.folder);
        file::read(&path, self.fingerprint, kind, edge)
            .inspect_err(|error| {
                // A file may be evicted at any moment, here or by another server.
                if error.kind() != std::io::ErrorKind::NotFound {
                    tracing::warn!("a file of the prefix cache is not used: {error}");
                }
                self.shared.forget(name);
                drop(fs::remove_file(&path));
            })
            .ok()
    }

    /// Queues the units of a path that are not saved, and if it is to `renew` them, counts the others as just used.
    pub(crate) fn offer(&mut self, units: Vec<(UnitKind, &Edge, Lease)>, layout: &StateLayout, renew: bool) {
        // The end of a path that is larger than the budget would be written and removed on every turn.
        let deepest = self.budget / 4 * 3 / layout.unit_bytes(UnitKind::Page).max(1);
        let mut catalogue = self.shared.lock();
        let mut used = Vec::new();
        for (kind, edge, lease) in units.into_iter().filter(|(_, edge, _)| (edge.depth as u64) < deepest) {
            let siblings = catalogue.saved[kind as usize].children(edge.parent);
            if let Some(node) = siblings.iter().find(|node| covers(kind, node, edge)) {
                if renew {
                    used.push((Name::of(kind, &node.edge), edge.depth));
                }
            } else if catalogue.pending.insert(Name::of(kind, edge)) {
                self.unsaved.push_back((kind, edge.clone(), Arc::downgrade(&lease)));
            }
        }
        drop(catalogue);
        self.send(DiskTask::Touch(used));
    }

    pub(crate) fn save_some(&mut self, state: &dyn State) -> bool {
        let room = (Self::BUFFERS - 1).saturating_sub(self.shared.lock().in_flight);
        for _ in 0..room {
            let Some((kind, edge, unit)) = self.unsaved.pop_front() else { break };
            match unit.upgrade().and_then(|unit| state.save(kind, unit.number).ok()) {
                Some(bytes) => {
                    self.shared.lock().in_flight += 1;
                    self.send(DiskTask::Write(kind, edge, bytes));
                }
                None => drop(self.shared.lock().pending.remove(&Name::of(kind, &edge))),
            }
        }
        !self.unsaved.is_empty()
    }

    fn send(&self, task: DiskTask) {
        if let Some(tasks) = &self.tasks {
            drop(tasks.send(task));
        }
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        self.tasks = None;
        if let Some(writer) = self.writer.take() {
            drop(writer.join());
        }
    }
}

impl Persistence {
    /// Makes the folder of this format's version, for its owner alone, and returns it.
    pub fn prepare(&self) -> Result<PathBuf, DiskError> {
        let root = self.folder.join(VERSION_FOLDER);
        make_private_folder(&root).map_err(|source| DiskError { folder: self.folder.clone(), source })?;
        Ok(root)
    }
}

fn make_private_folder(path: &Path) -> io::Result<()> {
    fs::create_dir_all(path)?;
    #[cfg(unix)]
    fs::set_permissions(path, std::os::unix::fs::PermissionsExt::from_mode(0o700))?;
    Ok(())
}

fn listing(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}
