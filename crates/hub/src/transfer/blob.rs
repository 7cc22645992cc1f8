//! A file's place in the cache, and the two files in which its chunks gather until it is whole.
//!
//! Invariant: the record never counts a byte before it is written. The names differ from Python's
//! `NAME.incomplete`, which that client would take for a prefix of the file, and never hash.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use hf2q_formats::Error as FileError;
use hf2q_formats::folders::create_parent;

use super::remote::RemoteFile;
use crate::{RepoName, Result};

const MOST_CHUNK_BYTES: u64 = 32 << 20;

pub struct Blob {
    pub remote: Arc<RemoteFile>,
    pub chunk_bytes: u64,
    whole: PathBuf,
    /// Its name in the snapshot.
    link: PathBuf,
    lock: PathBuf,
    partial: PathBuf,
    /// For each chunk, the count of its first bytes that `partial` holds.
    record: PathBuf,
}

/// The two files, open for one transfer.
pub struct BlobWriter<'a> {
    blob: &'a Blob,
    partial: File,
    record: File,
}

fn open(path: &Path) -> Result<File> {
    Ok(File::options()
        .create(true)
        .truncate(false)
        .write(true)
        .open(path)
        .map_err(FileError::writing(path))?)
}

fn write_at(file: &mut File, offset: u64, bytes: &[u8]) -> io::Result<()> {
    file.seek(SeekFrom::Start(offset)).and_then(|_| file.write_all(bytes))
}

impl Blob {
    pub fn new(cache: &Path, repo: &RepoName, link: PathBuf, remote: Arc<RemoteFile>) -> Blob {
        let name = remote.blob_name();
        let named = |ending: &str| cache.join(repo.as_folder()).join("blobs").join(format!("{name}{ending}"));
        Blob {
            chunk_bytes: remote.chunk_bytes(MOST_CHUNK_BYTES),
            whole: named(""),
            partial: named(".hf2q.incomplete"),
            record: named(".hf2q-ranges.incomplete"),
            lock: cache.join(".locks").join(repo.as_folder()).join(format!("{name}.lock")),
            link,
            remote,
        }
    }

    pub fn chunks(&self) -> usize {
        self.remote.size.div_ceil(self.chunk_bytes) as usize
    }

    pub fn chunk(&self, index: usize) -> Range<u64> {
        let start = index as u64 * self.chunk_bytes;
        start..self.remote.size.min(start + self.chunk_bytes)
    }

    /// Takes the lock that the Hub's other clients take, unless one of them holds it.
    pub fn try_lock(&self) -> Result<Option<File>> {
        create_parent(&self.lock)?;
        let file = open(&self.lock)?;
        // On a file system without locks two processes write the same bytes, and each checks the hash.
        Ok((!matches!(file.try_lock(), Err(fs::TryLockError::WouldBlock))).then_some(file))
    }

    pub fn is_whole(&self) -> bool {
        [&self.whole, &self.link]
            .iter()
            .any(|path| path.metadata().is_ok_and(|found| found.len() == self.remote.size))
    }

    /// The bytes that a download has yet to fetch.
    pub fn missing_bytes(&self) -> u64 {
        if self.is_whole() {
            return 0;
        }
        let (_, held) = self.left_over();
        self.remote.size - held.into_iter().map(u64::from).sum::<u64>()
    }

    /// The file that an earlier download left, ours or another client's, and what it holds of each chunk.
    fn left_over(&self) -> (PathBuf, Vec<u32>) {
        let is_ours = self.partial.exists();
        let path = if is_ours { self.partial.clone() } else { self.whole.with_extension("incomplete") };
        let length = path.metadata().map_or(0, |found| found.len());
        let record = fs::read(&self.record).unwrap_or_default();
        let held = |index: usize| {
            let recorded = record.as_chunks().0.get(index).map_or(0, |count| u32::from_le_bytes(*count));
            let chunk = self.chunk(index);
            let written = length.min(chunk.end).saturating_sub(chunk.start) as u32;
            if is_ours { written.min(recorded) } else { written }
        };
        (path, (0..self.chunks()).map(held).collect())
    }

    /// Takes over what was left, and gives the bytes held of each chunk. The lock must be held.
    pub fn resume(&self) -> Result<Vec<u32>> {
        create_parent(&self.partial)?;
        let (path, held) = self.left_over();
        let record: Vec<_> = held.iter().flat_map(|count| count.to_le_bytes()).collect();
        write_at(&mut open(&self.record)?, 0, &record).map_err(FileError::writing(&self.record))?;
        if path.exists() {
            fs::rename(&path, &self.partial).map_err(FileError::writing(&self.partial))?;
        }
        Ok(held)
    }

    pub fn writer(&self) -> Result<BlobWriter<'_>> {
        Ok(BlobWriter { blob: self, partial: open(&self.partial)?, record: open(&self.record)? })
    }

    /// Reads bytes that have been written, under whichever name the file has by now.
    pub fn read(&self, range: Range<u64>) -> Result<Vec<u8>, FileError> {
        let read = || {
            let others = |_| File::open(&self.whole).or_else(|_| File::open(&self.link));
            let mut file = File::open(&self.partial).or_else(others)?;
            let mut bytes = vec![0; (range.end - range.start) as usize];
            file.seek(SeekFrom::Start(range.start))?;
            file.read_exact(&mut bytes)?;
            Ok(bytes)
        };
        read().map_err(FileError::reading(&self.link))
    }

    pub fn discard(&self) {
        for path in [&self.record, &self.partial] {
            let _ = fs::remove_file(path);
        }
    }

    /// Gives the partial file, whose hash was right, its name.
    pub fn finish(&self) -> Result<()> {
        let failed = FileError::writing(&self.whole);
        let file = open(&self.partial)?;
        file.set_len(self.remote.size).map_err(&failed)?;
        file.sync_all().map_err(&failed)?;
        drop(file);
        Ok(fs::rename(&self.partial, &self.whole).map_err(&failed)?)
    }

    /// Names the whole file in the snapshot, and removes what was left of its download.
    pub fn publish(&self) -> Result<()> {
        self.discard();
        create_parent(&self.link)?;
        // Another process may have made the same link meanwhile, or one may be left from a deleted blob.
        if !self.link.is_file() {
            let _ = fs::remove_file(&self.link);
            let up = "../".repeat(self.remote.depth + 2);
            let linked = link(Path::new(&format!("{up}blobs/{}", self.remote.blob_name())), &self.link);
            if linked.is_err() && !self.link.is_file() {
                fs::rename(&self.whole, &self.link).map_err(FileError::writing(&self.link))?;
            }
        }
        Ok(())
    }
}

impl BlobWriter<'_> {
    /// Writes those of the bytes that continue a chunk, and counts them in `held`. Nothing is written
    /// twice, so what has been hashed or read cannot change.
    pub fn put(&mut self, held: &mut [u32], offset: u64, bytes: &[u8]) -> Result<()> {
        let blob = self.blob;
        let end = offset + bytes.len() as u64;
        let touched = (offset / blob.chunk_bytes) as usize..end.div_ceil(blob.chunk_bytes) as usize;
        for (index, held) in touched.clone().zip(&mut held[touched]) {
            let chunk = blob.chunk(index);
            let new = chunk.start + u64::from(*held)..chunk.end.min(end);
            if new.start >= offset && !new.is_empty() {
                let bytes = &bytes[(new.start - offset) as usize..(new.end - offset) as usize];
                write_at(&mut self.partial, new.start, bytes).map_err(FileError::writing(&blob.partial))?;
                *held += bytes.len() as u32;
                write_at(&mut self.record, (index * size_of::<u32>()) as u64, &held.to_le_bytes())
                    .map_err(FileError::writing(&blob.record))?;
            }
        }
        Ok(())
    }
}

#[cfg(unix)]
fn link(blob: &Path, name: &Path) -> io::Result<()> {
    std::os::unix::fs::symlink(blob, name)
}

/// Windows allows symbolic links only to some users.
#[cfg(not(unix))]
fn link(blob: &Path, name: &Path) -> io::Result<()> {
    fs::hard_link(name.with_file_name("").join(blob), name)
}
