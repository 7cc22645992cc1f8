//! A file mapped for reading, whose pages can be given back once they have been used.

mod once;
#[cfg(unix)]
mod sigbus;
mod watch;

use std::io;
use std::ops::{Deref, Range};
use std::path::{Path, PathBuf};

use memmap2::Mmap;

pub use self::watch::FileChanged;
use self::watch::{Version, Watch};
use crate::Error;

#[derive(Debug)]
pub struct Mapped {
    /// First, so that it is dropped before the mapping.
    watch: Option<Watch>,
    map: Mmap,
    path: PathBuf,
    version: Version,
}

impl Mapped {
    #[allow(unsafe_code)]
    pub fn open(path: &Path) -> Result<Mapped, Error> {
        let failed = Error::reading(path);
        // Opening a named pipe would wait for a writer.
        if !path.metadata().map_err(&failed)?.is_file() {
            return Err(failed(io::Error::other("it is a folder or a device, not a file")));
        }
        let file = std::fs::File::open(path).map_err(&failed)?;
        let version = Version::from(&file.metadata().map_err(&failed)?);
        // SAFETY: the mapping is read-only, and hf2q replaces files by renaming, never in place. Another program
        // may rewrite it, so whatever keeps it for long calls `watch`, and drops what it read after a change.
        let map = unsafe { Mmap::map(&file) }.map_err(&failed)?;
        if map.starts_with(b"version https://git-lfs") {
            return Err(Error::LfsPointer { path: path.to_owned() });
        }
        Ok(Mapped { watch: None, map, path: path.to_owned(), version })
    }

    /// From now on a page that cannot be read gives zeros, so call [`Mapped::check_unchanged`] before trusting a result.
    pub(crate) fn watch(&mut self) -> Result<(), Error> {
        let watch = Watch::new(&self.path, self.version, &self.map).map_err(Error::reading(&self.path))?;
        self.watch = Some(watch);
        Ok(())
    }

    pub(crate) fn check_unchanged(&self) -> Result<(), FileChanged> {
        self.watch.as_ref().map_or(Ok(()), Watch::check)
    }

    /// Drops the pages that hold `range` from resident memory. Reading them again still works.
    #[cfg(unix)]
    #[allow(unsafe_code)]
    pub fn release(&self, range: Range<usize>) {
        if range.start < range.end && range.end <= self.map.len() {
            let advice = memmap2::UncheckedAdvice::DontNeed;
            // SAFETY: the range lies in a shared, read-only mapping of a file, so a dropped page comes
            // back with the same bytes. A refusal only leaves the pages resident.
            let _ = unsafe { self.map.unchecked_advise_range(advice, range.start, range.len()) };
        }
    }

    /// Windows trims unused mapped pages by itself.
    #[cfg(not(unix))]
    pub fn release(&self, _range: Range<usize>) {}

    /// Copies from `start` on. In a watched file, a fault of the disk is an error that does not outlast this call.
    pub(crate) fn read_once(&self, start: usize, target: &mut [u8]) -> io::Result<()> {
        match &self.watch {
            Some(watch) => once::read(watch.file(), start as u64, target),
            None => {
                target.copy_from_slice(&self.map[start..][..target.len()]);
                Ok(())
            }
        }
    }

    /// Has the disk start on `range`, and on nothing around it. A refusal costs only speed.
    pub(crate) fn read_ahead(&self, range: Range<usize>) {
        // Linux cuts a request down to the disk's read-ahead, which is at least this by default.
        #[cfg(unix)]
        for start in range.clone().step_by(128 << 10) {
            let _ =
                self.map.advise_range(memmap2::Advice::WillNeed, start, (range.end - start).min(128 << 10));
        }
        #[cfg(not(unix))]
        let _ = range;
    }
}

impl Deref for Mapped {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.map
    }
}
