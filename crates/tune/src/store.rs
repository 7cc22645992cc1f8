//! The folder that holds finished work, so that a run which was stopped can go on.
//! Invariant: a file appears whole, and its name is a hash of all that went into it, so none is ever stale.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use hf2q_formats::{Error as FileError, atomic};
use twox_hash::XxHash3_128;

use crate::Result;

/// It goes into every name. Raise it when a file's layout or the method changes.
const VERSION: u32 = 2;
const ENDING: &str = "hf2q-work";

#[derive(Clone)]
pub struct WorkStore {
    folder: PathBuf,
    key: u128,
}

impl WorkStore {
    /// The folder is made when something is first kept.
    pub fn new(folder: PathBuf) -> Self {
        Self { folder, key: VERSION.into() }
    }

    /// The part of the store for work that also depends on these bytes.
    pub fn given(&self, bytes: &[u8]) -> Self {
        let both = [self.key, XxHash3_128::oneshot(bytes)].map(u128::to_le_bytes);
        Self { folder: self.folder.clone(), key: XxHash3_128::oneshot(both.as_flattened()) }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.join(format!("{:032x}.{ENDING}", self.given(name.as_bytes()).key))
    }

    pub fn has(&self, name: &str) -> bool {
        self.path(name).is_file()
    }

    pub fn keep(&self, name: &str, bytes: &[u8]) -> Result<()> {
        std::fs::create_dir_all(&self.folder).map_err(FileError::writing(&self.folder))?;
        Ok(atomic::write(&self.path(name), bytes)?)
    }

    pub fn remove(&self, name: &str) {
        drop(std::fs::remove_file(self.path(name)));
    }

    pub fn get(&self, name: &str) -> Option<Vec<u8>> {
        std::fs::read(self.path(name)).ok()
    }

    pub fn read_at(&self, name: &str, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let path = self.path(name);
        let read = File::open(&path).and_then(|mut file| {
            file.seek(SeekFrom::Start(offset as u64))?;
            file.read_exact(bytes)
        });
        Ok(read.map_err(FileError::reading(&path))?)
    }

    /// What was kept under this name, or else what `make` gives, which is then kept.
    pub fn or_make<T, E>(&self, name: &str, make: impl FnOnce() -> Result<T, E>) -> Result<T, E>
    where
        T: serde::Serialize + serde::de::DeserializeOwned,
        E: From<crate::Error>,
    {
        if let Some(kept) = self.get(name).and_then(|bytes| serde_json::from_slice(&bytes).ok()) {
            return Ok(kept);
        }
        let made = make()?;
        self.keep(name, &serde_json::to_vec(&made).unwrap_or_default())?;
        Ok(made)
    }

    /// Removes all work, and the folder unless it holds something else.
    pub fn clear(&self) {
        atomic::remove_abandoned(&self.folder);
        let paths = self.folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
        let is_work = |path: &Path| path.extension().is_some_and(|ending| ending == ENDING);
        for path in paths.filter(|path| is_work(path)) {
            drop(std::fs::remove_file(path));
        }
        drop(std::fs::remove_dir(&self.folder));
    }
}
