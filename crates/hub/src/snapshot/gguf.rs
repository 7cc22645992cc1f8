//! A snapshot's GGUF files: their names, their headers, and their download.
//!
//! The names that a commit has are kept beside the files, so that a tag means the same file without the network.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::{fmt, fs};

use hf2q_formats::atomic;
use hf2q_formats::folders::create_parent;
use hf2q_formats::gguf::{self, RemoteHeader};
use hf2q_formats::safetensors::stays_inside;

use super::{Snapshot, total};
use crate::Result;
use crate::name::has_ending;
use crate::transfer::{DownloadReporter, in_parallel};

/// In a repository's folder: a file for each commit, with a name on each line.
const LISTINGS: &str = "hf2q-gguf-names-v1";

/// A GGUF file or a split set in a snapshot, which has perhaps not been downloaded yet.
pub struct RemoteGguf {
    pub snapshot: Snapshot,
    /// Their paths in the repository, the first part first.
    pub parts: Vec<String>,
    /// Until it has been fetched, its tensors' values are stand-ins.
    pub header: Arc<gguf::File>,
}

impl RemoteGguf {
    /// Gives the path of the first part.
    pub fn fetch(&self, report: DownloadReporter) -> Result<PathBuf> {
        self.snapshot.fetch_gguf(&self.parts, report)
    }

    pub fn download_bytes(&self) -> Result<u64> {
        self.snapshot.absent_bytes(&self.parts)
    }
}

impl fmt::Debug for RemoteGguf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.snapshot.repo, self.parts[0])
    }
}

impl Snapshot {
    /// Those that are not in the cache too, as far as they are known.
    pub fn gguf_names(&self) -> Vec<String> {
        let recorded = fs::read_to_string(self.listing_path()).unwrap_or_default();
        let recorded = recorded.lines().filter(|name| stays_inside(name));
        let names: BTreeSet<&str> = self.files.iter().map(String::as_str).chain(recorded).collect();
        names.into_iter().filter(|name| has_ending(name, ".gguf")).map(str::to_owned).collect()
    }

    /// Whether [`Snapshot::gguf_names`] has all of them.
    pub fn knows_gguf_names(&self) -> bool {
        !self.hub.offline || self.listing_path().is_file()
    }

    pub fn has_on_disk(&self, names: &[String]) -> bool {
        names.iter().all(|name| self.path().join(name).is_file())
    }

    pub fn size_of(&self, names: &[String]) -> Result<u64> {
        let cached = names.iter().filter_map(|name| self.path().join(name).metadata().ok());
        Ok(cached.map(|found| found.len()).sum::<u64>() + self.absent_bytes(names)?)
    }

    fn absent_bytes(&self, names: &[String]) -> Result<u64> {
        Ok(total(&self.absent(names)?))
    }

    /// Opens a model, of whose parts that are not in the cache only the headers are read.
    pub fn peek_gguf(&self, parts: &[String]) -> Result<gguf::File> {
        let headers = in_parallel(&self.absent(parts)?, |remote| {
            RemoteHeader::fetch(self.path().join(&remote.name), remote.size, |range| remote.read(range))
        })?;
        Ok(gguf::File::open_with(&self.path().join(&parts[0]), &headers)?)
    }

    /// Gives the path of the first of these files. The revision leads to this commit once all are whole.
    pub fn fetch_gguf(&self, parts: &[String], report: DownloadReporter) -> Result<PathBuf> {
        self.download(parts, report)?;
        if !self.hub.offline {
            if let Err(error) = self.record_listing().and_then(|()| self.link_unchanged_files()) {
                tracing::debug!("the cache's record of {} is not complete: {error}", self.repo);
            }
            self.record_revision();
        }
        Ok(self.path().join(&parts[0]))
    }

    fn listing_path(&self) -> PathBuf {
        self.root().join(LISTINGS).join(&self.commit)
    }

    fn record_listing(&self) -> Result<()> {
        let lines: String = self.gguf_names().into_iter().map(|name| name + "\n").collect();
        create_parent(&self.listing_path())?;
        Ok(atomic::write(&self.listing_path(), lines.as_bytes())?)
    }

    /// The revision is about to lead to this commit, and files that were fetched before must still be found.
    fn link_unchanged_files(&self) -> Result<()> {
        let Some(earlier) = Snapshot::local(&self.hub, &self.name("")) else { return Ok(()) };
        let mut names = earlier.files;
        names.retain(|name| has_ending(name, ".gguf") && self.lists(name));
        self.link_whole_blobs(&names)
    }
}
