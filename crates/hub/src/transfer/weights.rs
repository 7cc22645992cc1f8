//! Lends a snapshot's weights to a reader while they arrive.
//!
//! Invariant: work that has read a byte which the Hub's hash does not vouch for is done again, or fails.

use std::borrow::Cow;
use std::collections::HashMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use hf2q_formats::Error as FileError;
use hf2q_formats::checkpoint::{Bytes, Files, LocalFolder};

use super::remote::RemoteFile;
use super::{Transfer, in_parallel, locked};
use crate::{Error, Result, WorkError};

/// Reads of less than this are taken for a header. After a failure they are repeated, and the rest of
/// their file is not waited for.
const HEADER_BYTES: u64 = 2 << 20;
/// The format's own limit.
const MAX_SAFETENSORS_HEADER: u64 = 100_000_000;

/// A snapshot's folder, with the files that are not in it yet.
pub struct SnapshotFiles {
    pub folder: LocalFolder,
    pub names: Vec<String>,
    pub absent: HashMap<String, Arc<dyn Bytes>>,
}

impl Files for SnapshotFiles {
    fn path(&self) -> &Path {
        self.folder.path()
    }

    fn names(&self) -> Vec<String> {
        self.names.clone()
    }

    fn open(&self, name: &str) -> Result<Option<Arc<dyn Bytes>>, FileError> {
        self.absent.get(name).map_or_else(|| self.folder.open(name), |file| Ok(Some(Arc::clone(file))))
    }
}

/// A file of which each read is a request.
struct Peeked {
    path: PathBuf,
    remote: Arc<RemoteFile>,
    start: Vec<u8>,
}

impl Peeked {
    /// Fetches a safetensors header at once, since the files are opened one by one.
    fn new(folder: &Path, remote: &Arc<RemoteFile>) -> Result<Peeked> {
        let mut start = Vec::new();
        if remote.name.ends_with(".safetensors") {
            start = remote.read(0..remote.size.min(8))?;
            let length = start.first_chunk().map(|bytes| u64::from_le_bytes(*bytes));
            if let Some(length) =
                length.filter(|length| *length <= MAX_SAFETENSORS_HEADER.min(remote.size - 8))
            {
                start.extend(remote.read(8..8 + length)?);
            }
        }
        Ok(Peeked { path: folder.join(&remote.name), remote: Arc::clone(remote), start })
    }
}

impl Bytes for Peeked {
    fn path(&self) -> &Path {
        &self.path
    }

    fn size(&self) -> u64 {
        self.remote.size
    }

    fn read(&self, range: Range<u64>) -> Result<Cow<'_, [u8]>, FileError> {
        if let Some(bytes) = self.start.get(range.start as usize..range.end as usize) {
            return Ok(bytes.into());
        }
        let failed = |error: Error| FileError::reading(&self.path)(std::io::Error::other(error));
        self.remote.read(range).map(Cow::Owned).map_err(failed)
    }
}

/// Lets `work` read the few bytes that it needs of each file. They cannot be checked against a hash.
pub fn peek<T, E: From<Error>>(
    mut files: SnapshotFiles,
    remotes: &[Arc<RemoteFile>],
    work: impl FnOnce(&dyn Files) -> Result<T, E>,
) -> Result<T, E> {
    let folder = &files.folder.0;
    for file in in_parallel(remotes, |remote| Peeked::new(folder, remote))? {
        files.absent.insert(file.remote.name.clone(), Arc::new(file));
    }
    work(&files)
}

/// A file of a transfer.
struct Arriving {
    path: PathBuf,
    remote: Arc<RemoteFile>,
    transfer: Arc<dyn Transfer>,
    index: usize,
    seen: Mutex<Seen>,
}

/// How much was read of a file, and while that is little, what and where.
#[derive(Default)]
struct Seen {
    total: u64,
    reads: Vec<(Range<u64>, Vec<u8>)>,
}

impl Arriving {
    /// Whether wrong bytes of this file could have made the work fail.
    fn is_suspect(&self) -> Result<bool> {
        let Seen { total, reads } = &*locked(&self.seen);
        if *total > HEADER_BYTES.min(self.remote.size / 16) {
            return Ok(true);
        }
        for (range, bytes) in reads {
            if self.remote.read(range.clone())? != *bytes {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

impl Bytes for Arriving {
    fn path(&self) -> &Path {
        &self.path
    }

    fn size(&self) -> u64 {
        self.remote.size
    }

    fn read(&self, range: Range<u64>) -> Result<Cow<'_, [u8]>, FileError> {
        let bytes = self.transfer.read(self.index, range.clone())?;
        let mut seen = locked(&self.seen);
        seen.total += bytes.len() as u64;
        match seen.total {
            ..=HEADER_BYTES => seen.reads.push((range, bytes.clone())),
            _ => seen.reads = Vec::new(),
        }
        Ok(bytes.into())
    }
}

/// Runs `work` until it has seen only right bytes. If it succeeds, every file has had the right hash.
pub fn lend<T, E: WorkError>(
    mut files: SnapshotFiles,
    remotes: &[Arc<RemoteFile>],
    transfer: &Arc<dyn Transfer>,
    mut work: impl FnMut(&dyn Files) -> Result<T, E>,
) -> Result<T, E> {
    loop {
        let mut arriving = Vec::new();
        for (index, remote) in remotes.iter().cloned().enumerate() {
            let name = remote.name.clone();
            let transfer = Arc::clone(transfer);
            let path = files.path().join(&name);
            arriving.push(Arc::new(Arriving { path, remote, transfer, index, seen: Mutex::default() }));
            files.absent.insert(name, arriving[index].clone());
        }
        let outcome = work(&files);
        // This does not wait. It finds a transfer that has failed, or has called the work off.
        if !transfer.verify(&[])? {
            continue;
        }
        let doubts = match &outcome {
            Ok(_) => vec![true; arriving.len()],
            Err(error) if error.is_write_failure() => return outcome,
            Err(_) => in_parallel(&arriving, |file| Ok(file.is_suspect().unwrap_or(true)))?,
        };
        let doubted: Vec<_> = (0..doubts.len()).filter(|file| doubts[*file]).collect();
        if transfer.verify(&doubted)? {
            return outcome;
        }
    }
}
