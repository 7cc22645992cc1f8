//! Writes a file beside its target, and gives it the target's name only when it is complete.
//!
//! Invariant: the target is always either the old file or the whole new one. On Linux the new file
//! has no name until then, so not even a killed process leaves it behind. Elsewhere it has a hidden
//! name, which is removed on drop and by [`remove_unfinished`].

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use tempfile::{Builder, NamedTempFile, TempPath};

use crate::Error;

const PREFIX: &str = ".hf2q-";
const SUFFIX: &str = ".partial";

/// The hidden names of the files being written.
static UNFINISHED: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

fn unfinished() -> MutexGuard<'static, Vec<PathBuf>> {
    UNFINISHED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Removes every file that is still being written. A program calls this before it exits on Ctrl-C.
pub fn remove_unfinished() {
    for path in unfinished().drain(..) {
        let _ = std::fs::remove_file(path);
    }
}

/// Removes what killed processes left in `folder`. The caller must be the only one that writes there.
pub fn remove_abandoned(folder: &Path) {
    for entry in folder.read_dir().into_iter().flatten().flatten() {
        if entry.file_name().to_str().is_some_and(|name| name.starts_with(PREFIX) && name.ends_with(SUFFIX)) {
            let _ = std::fs::remove_file(entry.path());
        }
    }
}

/// Replaces `target` with `bytes`.
pub fn write(target: &Path, bytes: &[u8]) -> Result<(), Error> {
    let mut file = AtomicFile::create(target)?;
    file.write_all(bytes).map_err(Error::writing(target))?;
    file.commit()
}

/// A file under construction. Dropping it before [`AtomicFile::commit`] discards it.
#[derive(Debug)]
pub struct AtomicFile {
    file: File,
    hidden: Option<HiddenName>,
    target: PathBuf,
}

#[derive(Debug)]
struct HiddenName(TempPath);

impl Drop for HiddenName {
    fn drop(&mut self) {
        unfinished().retain(|path| *path != *self.0);
    }
}

impl AtomicFile {
    pub fn create(target: &Path) -> Result<AtomicFile, Error> {
        if target.metadata().is_ok_and(|found| !found.is_file()) {
            return Err(Error::writing(target)(io::Error::other("it is a folder or a device, not a file")));
        }
        #[cfg(target_os = "linux")]
        if let Some(file) = nameless::create(folder_of(target)) {
            return Ok(AtomicFile { file, hidden: None, target: target.to_owned() });
        }
        AtomicFile::create_hidden(target)
    }

    fn create_hidden(target: &Path) -> Result<AtomicFile, Error> {
        let made = beside(target, |path| File::create_new(path)).map_err(Error::writing(target))?;
        let (file, path) = made.into_parts();
        unfinished().push(path.to_path_buf());
        Ok(AtomicFile { file, hidden: Some(HiddenName(path)), target: target.to_owned() })
    }

    /// Puts the file on disk and in the target's place.
    pub fn commit(self) -> Result<(), Error> {
        let AtomicFile { file, hidden, target } = self;
        let failed = Error::writing(&target);
        file.sync_all().map_err(&failed)?;
        #[cfg(target_os = "linux")]
        if hidden.is_none() {
            let linked = beside(&target, |path| nameless::link(&file, path)).map_err(&failed)?;
            return linked.persist(&target).map_err(|refused| failed(refused.error));
        }
        drop(file);
        hidden.map_or(Ok(()), |hidden| std::fs::rename(&hidden.0, &target).map_err(&failed))
    }
}

impl Write for AtomicFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

fn folder_of(target: &Path) -> &Path {
    target.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Calls `make` with a fresh hidden name in the target's folder.
fn beside<F>(target: &Path, make: impl FnMut(&Path) -> io::Result<F>) -> io::Result<NamedTempFile<F>> {
    Builder::new().prefix(PREFIX).suffix(SUFFIX).make_in(folder_of(target), make)
}

#[cfg(target_os = "linux")]
mod nameless {
    use std::fs::File;
    use std::os::fd::AsRawFd;
    use std::path::{Path, PathBuf};

    use rustix::fs::{AtFlags, CWD, Mode, OFlags};

    fn handle(file: &File) -> PathBuf {
        format!("/proc/self/fd/{}", file.as_raw_fd()).into()
    }

    /// `None` where the file system has no nameless files, or there is no `/proc` to name one through.
    pub fn create(folder: &Path) -> Option<File> {
        let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
        let file = File::from(rustix::fs::open(folder, flags, Mode::from_raw_mode(0o666)).ok()?);
        handle(&file).exists().then_some(file)
    }

    pub fn link(file: &File, name: &Path) -> std::io::Result<()> {
        Ok(rustix::fs::linkat(CWD, handle(file), CWD, name, AtFlags::SYMLINK_FOLLOW)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_target_is_the_old_file_or_the_whole_new_one() {
        for create in [AtomicFile::create, AtomicFile::create_hidden] {
            let folder = tempfile::tempdir().unwrap();
            let target = folder.path().join("model.gguf");
            let state = || (std::fs::read(&target).unwrap(), folder.path().read_dir().unwrap().count());
            std::fs::write(&target, b"old").unwrap();
            let ordinary = target.metadata().unwrap().permissions();

            create(&target).unwrap().write_all(b"abandoned").unwrap();
            assert_eq!(state(), (b"old".to_vec(), 1));

            let interrupted = create(&target).unwrap();
            remove_unfinished();
            assert_eq!(state(), (b"old".to_vec(), 1));
            drop(interrupted);

            std::mem::forget(create(&target).unwrap());
            remove_abandoned(folder.path());
            assert_eq!(state(), (b"old".to_vec(), 1));

            let mut file = create(&target).unwrap();
            file.write_all(b"new").unwrap();
            file.commit().unwrap();
            assert_eq!(state(), (b"new".to_vec(), 1));
            assert_eq!(target.metadata().unwrap().permissions(), ordinary);
            assert!(AtomicFile::create(folder.path()).is_err());
        }
    }
}
