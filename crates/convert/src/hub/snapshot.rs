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
use hf2q_formats::{Error as FileError, atomic};

use super::blob::Blob;
use super::download::Download;
use super::remote::Remote;
use super::stream::Stream;
use super::transfer::{Transfer, during, in_parallel};
use super::weights::{self, Listed};
use super::{Hub, held, make_parent};
use crate::folder::{CONFIG, Folder, TOKENIZER_CONFIG, TOKENIZERS, VOCAB_AND_MERGES, is_small_input};
use crate::name::MAIN;
use crate::{Error, HubName, RepoName, Report, Result};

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
    identified: Mutex<HashMap<String, Arc<Remote>>>,
}

impl Snapshot {
    /// Of the repository's `files`, it has those in the folder that the name gives.
    pub(super) fn new(hub: Hub, name: &HubName, commit: &str, files: &[String]) -> Snapshot {
        let prefix = if name.path.is_empty() { String::new() } else { format!("{}/", name.path) };
        Snapshot {
            hub,
            repo: name.repo.clone(),
            revision: name.revision.as_deref().unwrap_or(MAIN).to_owned(),
            commit: commit.into(),
            files: files.iter().filter_map(|file| file.strip_prefix(&prefix)).map(str::to_owned).collect(),
            prefix,
            identified: Mutex::default(),
        }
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

    /// Whether the tokenizer is too. Another client may have fetched the model without it.
    pub fn has_whole_checkpoint(&self) -> bool {
        let has_tokenizer = TOKENIZERS.iter().any(|name| self.lists(name))
            || VOCAB_AND_MERGES.iter().all(|name| self.lists(name));
        self.has_weights() && self.lists(TOKENIZER_CONFIG) && has_tokenizer
    }

    /// Fetches the checkpoint's small files, unless its config is one that cannot be converted.
    pub fn fetch_folder(&self, report: Report) -> Result<Folder> {
        let remedy =
            "It is not a checkpoint. If one is in a subfolder, add that to the name: OWNER/NAME/FOLDER";
        self.require(CONFIG, remedy)?;
        self.download(&[CONFIG.into()], report)?;
        let mut folder = Folder::open(&self.path())?;
        folder.name = folder.identity.short();
        self.fetch_small(report)?;
        hf2q_models::describe_checkpoint(&folder.config, Some(&self.path()), None)?;
        Ok(folder)
    }

    /// Fetches all that conversion reads but the weights.
    pub fn fetch_small(&self, report: Report) -> Result<()> {
        let needs_bpe_files = !self.lists("tokenizer.json");
        let is_wanted = |name: &&String| {
            if VOCAB_AND_MERGES.contains(&name.as_str()) { needs_bpe_files } else { is_small_input(name) }
        };
        let small = self.files.iter().filter(is_wanted);
        self.download(&small.chain(self.indexes()).cloned().collect::<Vec<_>>(), report)?;
        self.download(&self.needed()?.small, report)
    }

    /// Downloads the weights, after the small files.
    pub fn fetch_weights(&self, report: Report) -> Result<()> {
        self.fetch_last(&self.shards()?, report)
    }

    /// Runs `work` on the checkpoint's files, after the small ones have been fetched. Unless only headers
    /// are read, success means that every shard has the right hash. If `work` has read bytes of one that
    /// had not, it is run again, so it must leave its result uncommitted.
    pub fn with_weights<T>(
        &self,
        fetch: Fetch,
        report: Report,
        mut work: impl FnMut(&dyn Files) -> Result<T>,
    ) -> Result<T> {
        let remotes = self.absent(&self.shards()?)?;
        let transfer: Arc<dyn Transfer> = match fetch {
            Fetch::Headers => return weights::peek(self.listed(), &remotes, work),
            _ if remotes.is_empty() => return work(&self.listed()).inspect(|_| self.record_revision()),
            Fetch::Download => Arc::new(self.downloader(&remotes)?),
            Fetch::Stream => Arc::new(Stream::new(remotes.clone())),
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
        let (missing, root) = (self.missing_bytes()?, self.root());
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

    fn lists(&self, name: &str) -> bool {
        self.files.iter().any(|file| file == name)
    }

    fn listed(&self) -> Listed {
        Listed { folder: LocalFolder(self.path()), names: self.files.clone(), absent: HashMap::new() }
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
        match self.lists(name) {
            true => Ok(()),
            false if self.hub.offline => Err(self.hub.offline_error(&self.repo)),
            false => Err(Error::NotInRepo {
                repo: self.repo.to_string(),
                file: self.prefix.clone() + name,
                remedy,
            }),
        }
    }

    fn shards(&self) -> Result<Vec<String>> {
        let mut names = self.needed()?.shards;
        if names.is_empty() {
            names.push(hf2q_formats::safetensors::SINGLE.into());
        }
        let remedy = "hf2q needs all of a checkpoint's weights. Try another repository or `--revision`";
        names.iter().try_for_each(|name| self.require(name, remedy)).map(|()| names)
    }

    /// Those of the files that are not in the snapshot's folder.
    fn absent(&self, names: &[String]) -> Result<Vec<Arc<Remote>>> {
        let mut names: Vec<_> = names.iter().filter(|name| !self.path().join(name).is_file()).collect();
        names.sort();
        names.dedup();
        if self.hub.offline && !names.is_empty() {
            return Err(self.hub.offline_error(&self.repo));
        }
        in_parallel(&names, |name| {
            if let Some(known) = held(&self.identified).get(*name) {
                return Ok(Arc::clone(known));
            }
            let remote =
                Arc::new(Remote::identify(&self.hub.client, &self.repo, &self.commit, &self.prefix, name)?);
            held(&self.identified).insert((*name).clone(), Arc::clone(&remote));
            Ok(remote)
        })
    }

    fn blobs(&self, remotes: &[Arc<Remote>]) -> Vec<Blob> {
        let blob = |remote: &Arc<Remote>| {
            Blob::new(&self.hub.cache, &self.repo, self.path().join(&remote.name), Arc::clone(remote))
        };
        remotes.iter().map(blob).collect()
    }

    fn downloader(&self, remotes: &[Arc<Remote>]) -> Result<Download> {
        let blobs = self.blobs(remotes);
        let missing = blobs.iter().map(Blob::missing_bytes).sum();
        if let Some(free) = atomic::free_space(&self.root()).filter(|free| *free < missing) {
            let (missing, free) = (gigabytes(missing), gigabytes(free));
            let reason =
                format!("the download needs {missing}, and {free} is free. Make room, or move HF_HOME");
            let full = std::io::Error::new(std::io::ErrorKind::StorageFull, reason);
            return Err(FileError::writing(&self.root())(full).into());
        }
        Ok(Download::new(blobs))
    }

    fn label(&self, remotes: &[Arc<Remote>]) -> String {
        if let [only] = remotes {
            only.name.clone()
        } else {
            format!("{} files of {}", remotes.len(), self.repo)
        }
    }

    fn download(&self, names: &[String], report: Report) -> Result<()> {
        let remotes = self.absent(names)?;
        if remotes.is_empty() {
            return Ok(());
        }
        let (transfer, all): (Arc<dyn Transfer>, Vec<_>) =
            (Arc::new(self.downloader(&remotes)?), (0..remotes.len()).collect());
        during(&transfer, &self.label(&remotes), total(&remotes), report, || transfer.verify(&all).map(drop))
    }

    fn fetch_last(&self, names: &[String], report: Report) -> Result<()> {
        self.download(names, report).map(|()| self.record_revision())
    }

    /// A cache that is mounted read-only can still be converted from.
    fn record_revision(&self) {
        let reference = self.root().join("refs").join(&self.revision);
        let record =
            || make_parent(&reference).and_then(|()| Ok(atomic::write(&reference, self.commit.as_bytes())?));
        if self.revision != self.commit
            && !fs::read_to_string(&reference).is_ok_and(|old| old.trim() == self.commit)
            && let Err(error) = record()
        {
            tracing::warn!("{} will not be found without the network: {error}", self.repo);
        }
    }
}

fn total(remotes: &[Arc<Remote>]) -> u64 {
    remotes.iter().map(|remote| remote.size).sum()
}

fn gigabytes(bytes: u64) -> String {
    format!("{:.2} GB", bytes as f64 / 1e9)
}
