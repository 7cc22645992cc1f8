//! Writes files, and keeps their folder within its budget.
//! A file's time of modification is its last use, so that models, servers and restarts agree on what is oldest.

use std::fs::{self, File};
use std::path::PathBuf;
use std::sync::mpsc::Receiver;
use std::time::{Duration, SystemTime};

use hf2q_graph::UnitKind;

use super::file::{self, Name};
use super::{Shared, listing, make_private_folder};
use crate::tree::Edge;

/// Others may write to the folder too, so it is measured again after each such share of the budget.
const SURVEYS: u64 = 16;

pub enum DiskTask {
    Write(UnitKind, Edge, Vec<u8>),
    /// Files that were used together, each with its depth.
    Touch(Vec<(Name, usize)>),
}

pub struct DiskWriter {
    root: PathBuf,
    folder: PathBuf,
    fingerprint: u128,
    budget: u64,
    shared: Shared,
    /// What may be written before the next survey.
    allowance: u64,
    /// When the latest path was offered.
    offered: SystemTime,
    has_warned: bool,
}

impl DiskWriter {
    pub(super) fn new(
        root: PathBuf,
        folder: PathBuf,
        fingerprint: u128,
        budget: u64,
        shared: Shared,
    ) -> Self {
        let offered = SystemTime::now();
        Self { root, folder, fingerprint, budget, shared, allowance: 0, offered, has_warned: false }
    }

    pub fn run(mut self, tasks: &Receiver<DiskTask>) {
        self.make_room(0);
        for task in tasks {
            match task {
                DiskTask::Write(kind, edge, unit) => {
                    self.write(kind, &edge, &unit);
                    let mut catalogue = self.shared.lock();
                    catalogue.pending.remove(&Name::of(kind, &edge));
                    catalogue.in_flight -= 1;
                }
                DiskTask::Touch(files) => self.touch(files),
            }
        }
    }

    /// A deeper file is a little older, so that a path is removed from its end.
    fn time_at(&self, depth: usize) -> SystemTime {
        self.offered - Duration::from_micros(depth as u64)
    }

    fn touch(&mut self, files: Vec<(Name, usize)>) {
        self.offered = SystemTime::now();
        for (name, depth) in files {
            let file = File::options().write(true).open(name.path(&self.folder));
            if file.and_then(|file| file.set_modified(self.time_at(depth))).is_err() {
                self.shared.forget(name);
            }
        }
    }

    fn write(&mut self, kind: UnitKind, edge: &Edge, unit: &[u8]) {
        let size = file::size(unit);
        if size > self.budget {
            return;
        }
        if size > self.allowance {
            self.make_room(size);
        }
        let path = Name::of(kind, edge).path(&self.folder);
        let used = self.time_at(edge.depth);
        match make_private_folder(&self.folder)
            .and_then(|()| file::write(&path, self.fingerprint, kind, edge, unit, used))
        {
            Ok(()) => {
                self.allowance -= size;
                self.shared.lock().bytes += size;
                self.shared.add(kind, edge.clone());
            }
            Err(error) if !std::mem::replace(&mut self.has_warned, true) => {
                tracing::warn!("cannot save the prefix cache in {}: {error}", self.root.display());
            }
            Err(_) => {}
        }
    }

    /// Removes the oldest files, of any model, until the next allowance fits.
    fn make_room(&mut self, size: u64) {
        self.allowance = size.max(self.budget / SURVEYS);
        let paths =
            listing(&self.root).flat_map(|folder| listing(&folder)).filter(|path| file::is_ours(path));
        let described = |path: PathBuf| {
            let metadata = fs::metadata(&path).ok()?;
            Some((metadata.modified().ok()?, metadata.len(), path))
        };
        let mut files: Vec<_> = paths.filter_map(described).collect();
        files.sort_unstable_by(|a, b| b.cmp(a));
        let mut total: u64 = files.iter().map(|(_, size, _)| size).sum();
        while total > self.budget - self.allowance
            && let Some((_, size, path)) = files.pop()
        {
            if path.starts_with(&self.folder)
                && let Some(name) = Name::parse(&path)
            {
                self.shared.forget(name);
            }
            if fs::remove_file(&path).is_ok() {
                total -= size;
            }
        }
        self.shared.lock().bytes = total;
    }
}
