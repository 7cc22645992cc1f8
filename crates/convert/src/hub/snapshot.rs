//! One commit of a repository, and which of its files to fetch.
//!
//! Invariant: the weights are fetched last, and the revision is recorded after them. So a snapshot
//! that the cache can find by its revision, with all its weights, lacks nothing.

use std::fs;
use std::path::{Path, PathBuf};

use hf2q_formats::safetensors::{INDEX, Index, SINGLE};
use hf2q_formats::{Error as FileError, atomic};

use super::client::Remote;
use super::{Hub, download, gguf};
use crate::folder::{CONFIG, Folder, TOKENIZER_CONFIG, TOKENIZERS, is_small_input};
use crate::{Error, RepoName, Report, Result};

pub struct Snapshot {
    hub: Hub,
    repo: RepoName,
    revision: String,
    commit: String,
    files: Vec<String>,
}

impl Snapshot {
    pub(super) fn new(
        hub: Hub,
        repo: &RepoName,
        revision: &str,
        commit: &str,
        files: Vec<String>,
    ) -> Snapshot {
        Snapshot { hub, repo: repo.clone(), revision: revision.into(), commit: commit.into(), files }
    }

    pub fn lists_weights(&self) -> bool {
        self.lists(SINGLE) || self.lists(INDEX)
    }

    /// Whether the config and all the weights are on disk.
    pub fn has_weights(&self) -> bool {
        let on_disk = |name: &str| self.path().join(name).is_file();
        on_disk(CONFIG) && self.weight_files().is_ok_and(|names| names.iter().all(|name| on_disk(name)))
    }

    /// Whether the tokenizer is too. Another client may have fetched the model without it.
    pub fn has_whole_checkpoint(&self) -> bool {
        self.has_weights() && self.lists(TOKENIZER_CONFIG) && TOKENIZERS.iter().any(|name| self.lists(name))
    }

    /// Fetches the checkpoint's small files, unless its config is one that cannot be converted.
    pub fn fetch_folder(&self, report: Report) -> Result<Folder> {
        let remedy =
            "It is not a checkpoint. If it holds GGUF files, run it by its name without converting it";
        self.require(CONFIG, remedy)?;
        self.fetch(CONFIG, report)?;
        let mut folder = Folder::open(&self.path())?;
        folder.name = self.repo.short().to_owned();
        hf2q_models::describe(&folder.config, None)?;
        self.files
            .iter()
            .filter(|name| is_small_input(name))
            .try_for_each(|name| self.fetch(name, report))?;
        Ok(folder)
    }

    pub fn fetch_weights(&self, report: Report) -> Result<()> {
        if !self.lists(SINGLE) && self.lists(INDEX) {
            self.fetch(INDEX, report)?;
        }
        let names = self.weight_files()?;
        let remedy = "hf2q needs all of a checkpoint's weights, as safetensors. Try another repository or `--revision`";
        names.iter().try_for_each(|name| self.require(name, remedy))?;
        self.fetch_last(&names, report)
    }

    /// The parts of each GGUF model that `tag` could mean, the best first. Empty if there is no GGUF file.
    pub fn gguf_models(&self, tag: Option<&str>) -> Result<Vec<Vec<String>>> {
        gguf::choose(&self.files, tag).map_err(|files| Error::NoSuchGguf {
            repo: self.repo.to_string(),
            wanted: tag.map_or("the one to run".into(), |tag| format!("`{tag}`")),
            files: files.join(", "),
        })
    }

    /// Fetches the parts of a GGUF model, and gives the path of the first.
    pub fn fetch_gguf(&self, parts: &[String], report: Report) -> Result<PathBuf> {
        self.fetch_last(parts, report)?;
        Ok(self.path().join(&parts[0]))
    }

    pub fn size_of(&self, names: &[String]) -> Result<u64> {
        names.iter().try_fold(0_u64, |sum, name| {
            let size = match self.path().join(name).metadata() {
                Ok(found) => found.len(),
                Err(_) => self.hub.client.identify(self.remote(name)?)?.size,
            };
            Ok(sum.saturating_add(size))
        })
    }

    fn root(&self) -> PathBuf {
        self.hub.cache.join(self.repo.as_folder())
    }

    fn path(&self) -> PathBuf {
        self.root().join("snapshots").join(&self.commit)
    }

    fn lists(&self, name: &str) -> bool {
        self.files.iter().any(|file| file == name)
    }

    fn require(&self, name: &str, remedy: &'static str) -> Result<()> {
        match self.lists(name) {
            true => Ok(()),
            false if self.hub.offline => Err(self.hub.offline_error(&self.repo)),
            false => Err(Error::NotInRepo { repo: self.repo.to_string(), file: name.into(), remedy }),
        }
    }

    fn weight_files(&self) -> Result<Vec<String>> {
        if self.lists(SINGLE) || !self.lists(INDEX) {
            return Ok(vec![SINGLE.into()]);
        }
        Ok(Index::read(&self.path().join(INDEX))?.shards().into_iter().map(str::to_owned).collect())
    }

    fn remote<'a>(&'a self, name: &'a str) -> Result<Remote<'a>> {
        if self.hub.offline {
            return Err(self.hub.offline_error(&self.repo));
        }
        Ok(Remote { repo: &self.repo, commit: &self.commit, name })
    }

    fn fetch_last(&self, names: &[String], report: Report) -> Result<()> {
        names.iter().try_for_each(|name| self.fetch(name, report))?;
        let reference = self.root().join("refs").join(&self.revision);
        if self.revision != self.commit
            && !fs::read_to_string(&reference).is_ok_and(|old| old.trim() == self.commit)
        {
            make_parent(&reference)?;
            atomic::write(&reference, self.commit.as_bytes())?;
        }
        Ok(())
    }

    fn fetch(&self, name: &str, report: Report) -> Result<()> {
        let path = self.path().join(name);
        if path.is_file() {
            return Ok(());
        }
        let blob = download::fetch(&self.hub.client, &self.hub.cache, self.remote(name)?, report)?;
        make_parent(&path)?;
        let up = "../".repeat(name.split('/').count() + 1);
        let blob_path = self.root().join("blobs").join(&blob);
        // Another process may have made the same link meanwhile, or one may be left from a deleted blob.
        if !path.is_file() {
            let _ = fs::remove_file(&path);
            link(Path::new(&format!("{up}blobs/{blob}")), &path)
                .or_else(|_| if path.is_file() { Ok(()) } else { fs::rename(&blob_path, &path) })
                .map_err(FileError::writing(&path))?;
        }
        Ok(())
    }
}

fn make_parent(path: &Path) -> Result<()> {
    Ok(path.parent().map_or(Ok(()), fs::create_dir_all).map_err(FileError::writing(path))?)
}

#[cfg(unix)]
fn link(blob: &Path, name: &Path) -> std::io::Result<()> {
    std::os::unix::fs::symlink(blob, name)
}

/// Windows allows symbolic links only to some users.
#[cfg(not(unix))]
fn link(blob: &Path, name: &Path) -> std::io::Result<()> {
    fs::hard_link(name.with_file_name("").join(blob), name)
}
