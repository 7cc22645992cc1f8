//! Writes a file beside its target, and gives it the target's name only when it is complete.
//!
//! Invariant: the target is always either the old file or the whole new one. On Linux the new file
//! has no name until then, so not even a killed process leaves it behind. Elsewhere it has a hidden
//! name, which is removed on drop, on a signal that ends the process, and by [`remove_unfinished`].

mod set;
mod space;
mod unfinished;
mod writeback;

use std::fs::{File, Permissions};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

pub use set::{commit_new_folder, commit_set};
pub use space::{free_space, share_a_disk};
use tempfile::{Builder, NamedTempFile, TempPath};
pub use unfinished::remove_unfinished;
use writeback::Writeback;

use crate::Error;
use crate::folders::folder_of;

const PREFIX: &str = ".hf2q-";
const SUFFIX: &str = ".partial";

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

/// What becomes of a file that already has the target's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Existing {
    Replace,
    /// It stays, however late it appeared, and the commit fails with [`io::ErrorKind::AlreadyExists`].
    Keep,
}

/// A file under construction. Dropping it before [`AtomicFile::commit`] discards it.
#[derive(Debug)]
pub struct AtomicFile {
    file: Mutex<Writeback>,
    hidden: Option<HiddenName>,
    target: PathBuf,
}

#[derive(Debug)]
struct HiddenName(TempPath);

impl Drop for HiddenName {
    fn drop(&mut self) {
        unfinished::forget(&self.0);
    }
}

impl AtomicFile {
    pub fn create(target: &Path) -> Result<AtomicFile, Error> {
        if target.metadata().is_ok_and(|found| !found.is_file()) {
            return Err(Error::writing(target)(io::Error::other("it is a folder or a device, not a file")));
        }
        #[cfg(target_os = "linux")]
        if let Some(file) = nameless::create(folder_of(target)) {
            return Ok(AtomicFile::new(file, None, target));
        }
        AtomicFile::create_hidden(target)
    }

    fn create_hidden(target: &Path) -> Result<AtomicFile, Error> {
        let made = beside(target, |path| File::create_new(path)).map_err(Error::writing(target))?;
        let (file, path) = made.into_parts();
        unfinished::add(&path);
        Ok(AtomicFile::new(file, Some(HiddenName(path)), target))
    }

    /// A file for [`commit_new_folder`], whose target's folder does not exist yet.
    pub fn create_ahead(target: &Path) -> Result<AtomicFile, Error> {
        let stand_in = folder_of(folder_of(target)).join(PREFIX);
        Ok(AtomicFile { target: target.to_owned(), ..AtomicFile::create(&stand_in)? })
    }

    fn new(file: File, hidden: Option<HiddenName>, target: &Path) -> AtomicFile {
        AtomicFile { file: Mutex::new(Writeback::new(file)), hidden, target: target.to_owned() }
    }

    fn file(&self) -> MutexGuard<'_, Writeback> {
        self.file.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn target(&self) -> &Path {
        &self.target
    }

    /// Writes at any place, from any thread. What is never written reads as zeros.
    pub fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<(), Error> {
        let mut file = self.file();
        let placed = file.get().seek(SeekFrom::Start(offset));
        placed.and_then(|_| file.write_all(bytes)).map_err(Error::writing(&self.target))
    }

    pub fn set_len(&self, size: u64) -> Result<(), Error> {
        self.file().get().set_len(size).map_err(Error::writing(&self.target))
    }

    pub fn set_permissions(&self, permissions: Permissions) -> Result<(), Error> {
        self.file().get().set_permissions(permissions).map_err(Error::writing(&self.target))
    }

    /// Whether the file at the target has exactly the bytes that have been written.
    pub fn repeats_target(&self) -> Result<bool, Error> {
        const PIECE_BYTES: u64 = 1 << 20;
        let next_piece = |file: &File| {
            let mut piece = Vec::new();
            file.take(PIECE_BYTES).read_to_end(&mut piece).map(|_| piece)
        };
        let compare = || {
            let old = File::open(&self.target)?;
            let new = self.file();
            new.get().rewind()?;
            loop {
                let piece = next_piece(&old)?;
                if piece != next_piece(new.get())? {
                    return Ok(false);
                } else if piece.is_empty() {
                    return Ok(true);
                }
            }
        };
        compare().map_err(Error::reading(&self.target))
    }

    /// Puts the file on disk and in the target's place.
    pub fn commit(self) -> Result<(), Error> {
        commit_set(vec![self], &[], Existing::Replace)
    }

    fn sync(&self) -> Result<(), Error> {
        self.file().sync().map_err(Error::writing(&self.target))
    }

    /// Gives the file, which has been synced, the name `path`.
    fn place(self, path: &Path, existing: Existing) -> Result<(), Error> {
        let AtomicFile { file, hidden, target } = self;
        let failed = Error::writing(&target);
        let file = file.into_inner().unwrap_or_else(PoisonError::into_inner);
        #[cfg(target_os = "linux")]
        if hidden.is_none() {
            return match nameless::link(file.get(), path) {
                Err(taken)
                    if taken.kind() == io::ErrorKind::AlreadyExists && existing == Existing::Replace =>
                {
                    let linked = beside(path, |path| nameless::link(file.get(), path)).map_err(&failed)?;
                    linked.persist(path).map_err(|refused| failed(refused.error))
                }
                linked => linked.map_err(&failed),
            };
        }
        drop(file);
        let Some(HiddenName(name)) = &hidden else { return Ok(()) };
        match existing {
            Existing::Replace => std::fs::rename(name, path),
            Existing::Keep => TempPath::try_from_path(name.to_path_buf())
                .and_then(|name| name.persist_noclobber(path).map_err(|refused| refused.error)),
        }
        .map_err(&failed)
    }
}

impl Write for AtomicFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file().flush()
    }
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
        let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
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

            std::fs::remove_file(&target).unwrap();
            let outrun = create(&target).unwrap();
            std::fs::write(&target, b"rival").unwrap();
            let refusal = commit_set(vec![outrun], &[], Existing::Keep).unwrap_err();
            assert!(
                matches!(refusal, Error::Write { cause, .. } if cause.kind() == io::ErrorKind::AlreadyExists)
            );
            assert_eq!(state(), (b"rival".to_vec(), 1));
        }
    }
}
