//! Notices when another program rewrites a file that stays mapped, as `cp` does to its target.
//! Invariant: what was read from the mapping before a [`Watch::check`] that passes is the file as it was opened,
//! since a write changes the file's time before it changes its bytes.

use std::fs::{File, Metadata};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::SystemTime;

#[derive(Clone, Debug, thiserror::Error)]
#[error(
    "{path} changed while it was in use, or can no longer be read. Start hf2q again. To replace a model that is \
     in use, copy the new file beside it and then rename it"
)]
pub struct FileChanged {
    pub path: PathBuf,
}

/// What a write changes. Renaming or removing the file does not, and the mapping outlives both.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Version {
    size: u64,
    modified: Option<SystemTime>,
}

impl From<&Metadata> for Version {
    fn from(metadata: &Metadata) -> Self {
        Self { size: metadata.len(), modified: metadata.modified().ok() }
    }
}

#[derive(Debug)]
pub(super) struct Watch {
    path: PathBuf,
    file: File,
    opened: Version,
    /// A file that changes back has still been read while it was different.
    has_changed: AtomicBool,
    #[cfg(unix)]
    guard: super::sigbus::SigbusGuard,
}

impl Watch {
    /// It must be dropped before `mapping` is unmapped.
    pub fn new(path: &Path, opened: Version, mapping: &[u8]) -> io::Result<Self> {
        // Windows does not let a mapped file be cut short.
        #[cfg(not(unix))]
        let _ = mapping;
        Ok(Self {
            path: path.to_owned(),
            file: File::open(path)?,
            opened,
            has_changed: AtomicBool::new(false),
            #[cfg(unix)]
            guard: super::sigbus::SigbusGuard::new(mapping)?,
        })
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    pub fn check(&self) -> Result<(), FileChanged> {
        let is_same = self.file.metadata().is_ok_and(|now| Version::from(&now) == self.opened);
        #[cfg(unix)]
        let is_same = is_same && !self.guard.has_faulted();
        if !is_same {
            self.has_changed.store(true, Ordering::Relaxed);
        }
        if self.has_changed.load(Ordering::Relaxed) {
            return Err(FileChanged { path: self.path.clone() });
        }
        Ok(())
    }
}

#[cfg(all(test, unix))]
mod tests {
    use std::fs;
    use std::hint::black_box;
    use std::time::Duration;

    use super::super::Mapped;
    use super::*;

    const SIZE: usize = 1 << 20;

    fn watched(path: &Path) -> Mapped {
        fs::write(path, vec![7; SIZE]).unwrap();
        // A write within one tick of the clock would leave the time as it is.
        let earlier = SystemTime::now() - Duration::from_secs(60);
        File::options().write(true).open(path).unwrap().set_modified(earlier).unwrap();
        let mut mapped = Mapped::open(path).unwrap();
        mapped.watch().unwrap();
        mapped
    }

    #[test]
    fn a_file_that_is_replaced_by_renaming_keeps_its_bytes() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("model");
        let mapped = watched(&path);
        fs::write(folder.path().join("new"), b"other").unwrap();
        fs::rename(folder.path().join("new"), &path).unwrap();
        assert_eq!(mapped[SIZE - 1], 7);
        mapped.check_unchanged().unwrap();
    }

    #[test]
    fn a_file_that_is_written_over_is_noticed() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("model");
        let mapped = watched(&path);
        fs::write(&path, vec![8; SIZE]).unwrap();
        assert_eq!(mapped.check_unchanged().unwrap_err().path, path);
    }

    #[test]
    fn reading_past_the_end_of_a_file_that_was_cut_is_noticed_even_if_the_file_is_restored() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("model");
        let mapped = watched(&path);
        let file = File::options().write(true).open(&path).unwrap();
        let modified = file.metadata().unwrap().modified().unwrap();
        file.set_len(0).unwrap();
        assert_eq!(black_box(&mapped)[SIZE - 1], 0);
        file.set_len(SIZE as u64).unwrap();
        file.set_modified(modified).unwrap();
        assert!(mapped.check_unchanged().is_err());
    }
}
