//! One commit of a repository, and which of its files to fetch.
//!
//! Invariant: the weights are fetched last, and the revision is recorded after them. So a snapshot
//! that the cache can find by its revision, with all its weights, lacks nothing.

mod gguf;

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use hf2q_formats::checkpoint::{ADAPTER_CONFIG, Files, LocalFolder, Needed};
use hf2q_formats::folders::create_parent;
use hf2q_formats::safetensors::stays_inside;
use hf2q_formats::{Error as FileError, atomic};

pub use self::gguf::RemoteGguf;
use crate::name::is_commit;
use crate::transfer::weights::{self, SnapshotFiles};
use crate::transfer::{
    Blob, Download, DownloadReporter, RangeStream, RemoteFile, Transfer, during, in_parallel, locked,
};
use crate::{Error, Hub, HubName, RepoName, Result, WorkError};

const CONFIG: &str = "config.json";
/// What a download leaves free for everything else.
const SPARE_BYTES: u64 = 256 << 20;

/// How to get at the weights that are not in the cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fetch {
    /// Ask for just the bytes that are read. This suits planning.
    Headers,
    /// Download them into the cache, and read them as they arrive.
    Download,
    /// Read them by ranges, and store nothing.
    Stream,
}

pub struct Snapshot {
    hub: Hub,
    repo: RepoName,
    revision: String,
    commit: String,
    /// The folder in the repository that is seen, with its last slash, or nothing.
    prefix: String,
    files: Vec<String>,
    identified: Mutex<HashMap<String, Arc<RemoteFile>>>,
}

impl Snapshot {
    /// What the cache holds of a revision, if anything. This never touches the network.
    pub fn local(hub: &Hub, name: &HubName) -> Option<Snapshot> {
        let revision = name.revision_or_main();
        if !stays_inside(revision) {
            return None;
        }
        let root = hub.cache.join(name.repo.as_folder());
        let recorded = fs::read_to_string(root.join("refs").join(revision));
        let commit = recorded.as_deref().unwrap_or(revision).trim();
        if !is_commit(commit) {
            return None;
        }
        let files = list_files(&root.join("snapshots").join(commit));
        if files.is_empty() {
            return None;
        }
        Some(Snapshot::new(Hub { offline: true, ..hub.clone() }, name, commit, &files))
    }

    /// The revision as the Hub has it now.
    pub fn current(hub: &Hub, name: &HubName) -> Result<Snapshot> {
        let revision = name.revision_or_main();
        if !stays_inside(revision) {
            return Err(Error::RevisionNotFound { repo: name.repo.to_string(), revision: revision.into() });
        }
        if hub.offline {
            return Err(hub.offline_error(&name.repo));
        }
        let (commit, files) = hub.client.list(&name.repo, revision)?;
        Ok(Snapshot::new(hub.clone(), name, &commit, &files))
    }

    /// [`Snapshot::current`], and failing that, a whole copy of the checkpoint in the cache.
    pub fn latest(hub: &Hub, name: &HubName) -> Result<Snapshot> {
        Snapshot::current(hub, name).or_else(|error| match Snapshot::local(hub, name) {
            Some(local) if hub.offline => Ok(local),
            Some(local) if local.has_weights() => {
                tracing::warn!("using the copy of {name} in {}, because {error}", hub.cache.display());
                Ok(local)
            }
            _ => Err(error),
        })
    }

    /// Of the repository's `files`, it has those in the folder that the name gives.
    fn new(hub: Hub, name: &HubName, commit: &str, files: &[String]) -> Snapshot {
        let prefix = if name.path.is_empty() { String::new() } else { format!("{}/", name.path) };
        Snapshot {
            hub,
            repo: name.repo.clone(),
            revision: name.revision_or_main().to_owned(),
            commit: commit.into(),
            files: files.iter().filter_map(|file| file.strip_prefix(&prefix)).map(str::to_owned).collect(),
            prefix,
            identified: Mutex::default(),
        }
    }

    pub fn commit(&self) -> &str {
        &self.commit
    }

    /// The file that says which commit its revision means.
    pub fn reference(&self) -> PathBuf {
        self.root().join("refs").join(&self.revision)
    }

    /// Its folder in the cache.
    pub fn path(&self) -> PathBuf {
        let top = self.root().join("snapshots").join(&self.commit);
        self.prefix.split_terminator('/').fold(top, |path, folder| path.join(folder))
    }

    /// The same commit, of which only the folder `path` is seen.
    pub fn within(&self, path: &str) -> Snapshot {
        Snapshot::new(self.hub.clone(), &self.name(path), &self.commit, &self.files)
    }

    fn name(&self, path: &str) -> HubName {
        HubName { repo: self.repo.clone(), revision: Some(self.revision.clone()), path: path.to_owned() }
    }

    pub fn lists_weights(&self) -> bool {
        self.indexes().next().is_some() || self.needed().is_ok_and(|needed| !needed.shards.is_empty())
    }

    /// Whether it is a LoRA adapter, with no model of its own.
    pub fn is_adapter(&self) -> bool {
        self.indexes().next().is_none() && self.needed().is_ok_and(|needed| needed.is_adapter)
    }

    /// Whether the config and all the weights are on disk.
    pub fn has_weights(&self) -> bool {
        let on_disk = |name: &str| self.path().join(name).is_file();
        on_disk(if self.is_adapter() { ADAPTER_CONFIG } else { CONFIG })
            && self.shards().is_ok_and(|names| names.iter().all(|name| on_disk(name)))
    }

    /// Fetches `config.json` alone, so that the caller can refuse it before anything else is fetched.
    pub fn fetch_config(&self, report: DownloadReporter) -> Result<()> {
        let remedy =
            "It is not a checkpoint. If one is in a subfolder, add that to the name: OWNER/NAME/FOLDER";
        self.require(CONFIG, remedy)?;
        self.download(&[CONFIG.into()], report)
    }

    /// Fetches the files that are wanted, and the small ones that opening the weights needs.
    pub fn fetch_small(&self, is_wanted: impl Fn(&str) -> bool, report: DownloadReporter) -> Result<()> {
        let small = self.files.iter().filter(|name| is_wanted(name));
        self.download(&small.chain(self.indexes()).cloned().collect::<Vec<_>>(), report)?;
        self.download(&self.needed()?.small, report)
    }

    /// Downloads the weights, after the small files.
    pub fn fetch_weights(&self, report: DownloadReporter) -> Result<()> {
        self.download(&self.shards()?, report)?;
        self.record_revision();
        Ok(())
    }

    /// Runs `work` on the checkpoint's files, after the small ones have been fetched. Unless only headers
    /// are read, success means that every shard has the right hash. If `work` has read bytes of one that
    /// had not, it is run again, so it must leave its result uncommitted.
    pub fn with_weights<T, E: WorkError>(
        &self,
        fetch: Fetch,
        report: DownloadReporter,
        mut work: impl FnMut(&dyn Files) -> Result<T, E>,
    ) -> Result<T, E> {
        let shards = self.shards()?;
        self.link_whole_blobs(&shards)?;
        let remotes = self.absent(&shards)?;
        let transfer: Arc<dyn Transfer> = match fetch {
            Fetch::Headers => return weights::peek(self.listed(), &remotes, work),
            _ if remotes.is_empty() => {
                let output = work(&self.listed())?;
                self.record_revision();
                return Ok(output);
            }
            Fetch::Download => Arc::new(self.downloader(&remotes)?),
            Fetch::Stream => Arc::new(RangeStream::new(remotes.clone())),
        };
        let lend = || weights::lend(self.listed(), &remotes, &transfer, work);
        let outcome = during(&transfer, &self.label(&remotes), total(&remotes), report, lend);
        if self.has_weights() {
            self.record_revision();
        }
        outcome
    }

    /// The bytes of weights that a download would still fetch.
    pub fn missing_bytes(&self) -> Result<u64> {
        Ok(self.blobs(&self.absent(&self.shards()?)?).iter().map(Blob::missing_bytes).sum())
    }

    /// Downloading, unless the disk cannot hold the weights beside an output of about this size.
    pub fn how_to_fetch(&self, output: &Path, output_bytes: u64) -> Result<Fetch> {
        let missing = self.missing_bytes()?;
        let root = self.root();
        let beside = if atomic::share_a_disk(&root, output) { output_bytes } else { 0 };
        let needed = missing.saturating_add(beside).saturating_add(SPARE_BYTES.min(missing));
        if missing == 0 || atomic::free_space(&root).is_none_or(|free| free >= needed) {
            return Ok(Fetch::Download);
        }
        tracing::info!(
            "the disk has no room for {} of weights, so they are streamed and not kept",
            gigabytes(missing)
        );
        Ok(Fetch::Stream)
    }

    fn root(&self) -> PathBuf {
        self.hub.cache.join(self.repo.as_folder())
    }

    pub fn lists(&self, name: &str) -> bool {
        self.files.iter().any(|file| file == name)
    }

    fn listed(&self) -> SnapshotFiles {
        SnapshotFiles { folder: LocalFolder(self.path()), names: self.files.clone(), absent: HashMap::new() }
    }

    fn indexes(&self) -> impl Iterator<Item = &String> {
        let is_index = |name: &&String| {
            matches!(name.as_str(), "model.safetensors.index.json" | "pytorch_model.bin.index.json")
        };
        self.files.iter().filter(is_index)
    }

    fn needed(&self) -> Result<Needed> {
        Ok(Needed::of(&self.listed())?)
    }

    fn require(&self, name: &str, remedy: &'static str) -> Result<()> {
        if self.lists(name) {
            return Ok(());
        }
        if self.hub.offline {
            return Err(self.hub.offline_error(&self.repo));
        }
        Err(Error::NotInRepo { repo: self.repo.to_string(), file: self.prefix.clone() + name, remedy })
    }

    fn shards(&self) -> Result<Vec<String>> {
        let mut names = self.needed()?.shards;
        if names.is_empty() {
            names.push(hf2q_formats::safetensors::SINGLE.into());
        }
        let remedy = "hf2q needs all of a checkpoint's weights. Try another repository or `--revision`";
        for name in &names {
            self.require(name, remedy)?;
        }
        Ok(names)
    }

    /// Those of the files that are not in the snapshot's folder.
    fn absent(&self, names: &[String]) -> Result<Vec<Arc<RemoteFile>>> {
        let mut names: Vec<_> = names.iter().filter(|name| !self.path().join(name).is_file()).collect();
        names.sort();
        names.dedup();
        if self.hub.offline && !names.is_empty() {
            return Err(self.hub.offline_error(&self.repo));
        }
        in_parallel(&names, |name| {
            if let Some(known) = locked(&self.identified).get(*name) {
                return Ok(Arc::clone(known));
            }
            let remote = Arc::new(RemoteFile::identify(
                &self.hub.client,
                &self.repo,
                &self.commit,
                &self.prefix,
                name,
            )?);
            locked(&self.identified).insert((*name).clone(), Arc::clone(&remote));
            Ok(remote)
        })
    }

    /// Gives this commit those of the files that an earlier one has downloaded, so that none of their bytes is fetched.
    fn link_whole_blobs(&self, names: &[String]) -> Result<()> {
        for blob in self.blobs(&self.absent(names)?).iter().filter(|blob| blob.is_whole()) {
            if let Err(error) = blob.publish() {
                tracing::debug!("{} stays unlinked: {error}", blob.remote.name);
            }
        }
        Ok(())
    }

    fn blobs(&self, remotes: &[Arc<RemoteFile>]) -> Vec<Blob> {
        let blob = |remote: &Arc<RemoteFile>| {
            Blob::new(&self.hub.cache, &self.repo, self.path().join(&remote.name), Arc::clone(remote))
        };
        remotes.iter().map(blob).collect()
    }

    fn downloader(&self, remotes: &[Arc<RemoteFile>]) -> Result<Download> {
        let blobs = self.blobs(remotes);
        let missing = blobs.iter().map(Blob::missing_bytes).sum();
        if let Some(free) = atomic::free_space(&self.root()).filter(|free| *free < missing) {
            let reason = format!(
                "the download needs {}, and {} is free. Make room, or move HF_HOME",
                gigabytes(missing),
                gigabytes(free)
            );
            let full = std::io::Error::new(std::io::ErrorKind::StorageFull, reason);
            return Err(FileError::writing(&self.root())(full).into());
        }
        Ok(Download::new(blobs))
    }

    fn label(&self, remotes: &[Arc<RemoteFile>]) -> String {
        if let [only] = remotes {
            only.name.clone()
        } else {
            format!("{} files of {}", remotes.len(), self.repo)
        }
    }

    fn download(&self, names: &[String], report: DownloadReporter) -> Result<()> {
        let remotes = self.absent(names)?;
        if remotes.is_empty() {
            return Ok(());
        }
        let transfer: Arc<dyn Transfer> = Arc::new(self.downloader(&remotes)?);
        let all: Vec<_> = (0..remotes.len()).collect();
        during(&transfer, &self.label(&remotes), total(&remotes), report, || transfer.verify(&all).map(drop))
    }

    /// A cache that is mounted read-only can still be read from.
    fn record_revision(&self) {
        let reference = self.reference();
        let is_recorded = || fs::read_to_string(&reference).is_ok_and(|old| old.trim() == self.commit);
        if self.revision == self.commit || is_recorded() {
            return;
        }
        let written =
            create_parent(&reference).and_then(|()| atomic::write(&reference, self.commit.as_bytes()));
        if let Err(error) = written {
            tracing::warn!("{} will not be found without the network: {error}", self.repo);
        }
    }
}

/// The files under `folder`, as a repository would list them. Links to folders are not followed.
fn list_files(folder: &Path) -> Vec<String> {
    let mut files = Vec::new();
    for name in hf2q_formats::folders::names(folder) {
        let path = folder.join(&name);
        if path.symlink_metadata().is_ok_and(|found| found.is_dir()) {
            files.extend(list_files(&path).into_iter().map(|inner| format!("{name}/{inner}")));
        } else if path.is_file() {
            files.push(name);
        }
    }
    files.sort();
    files
}

fn total(remotes: &[Arc<RemoteFile>]) -> u64 {
    remotes.iter().map(|remote| remote.size).sum()
}

fn gigabytes(bytes: u64) -> String {
    format!("{:.2} GB", bytes as f64 / 1e9)
}
