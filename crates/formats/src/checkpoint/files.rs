//! Where a checkpoint's bytes come from: a folder on disk, or anything else that serves ranges.

use std::borrow::Cow;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::de::DeserializeOwned;

use crate::mapped::Mapped;
use crate::{Error, json};

/// One file. Every range that it is given lies within its size.
pub trait Bytes: Send + Sync {
    /// What messages call the file.
    fn path(&self) -> &Path;

    fn size(&self) -> u64;

    /// Exactly these bytes. Many threads read at once, and a read may be as short as a few bytes.
    fn read(&self, range: Range<u64>) -> Result<Cow<'_, [u8]>, Error>;

    /// Fills `out` with runs of `len` bytes, the first at `start` and each `stride` after the one before.
    fn read_strided(&self, start: u64, stride: u64, len: usize, out: &mut [u8]) -> Result<(), Error> {
        for (out, index) in out.chunks_exact_mut(len).zip(0..) {
            let at = start + index * stride;
            out.copy_from_slice(&self.read(at..at + len as u64)?);
        }
        Ok(())
    }

    /// Has the disk start on bytes that will soon be read.
    fn read_ahead(&self, _range: Range<u64>) {}

    /// Says that these bytes need no longer be held. Reading them again must still work.
    fn release(&self, _range: Range<u64>) {}
}

/// The files of a folder or a repository.
pub trait Files {
    /// What messages call the folder.
    fn path(&self) -> &Path;

    /// The files at the top, at least.
    fn names(&self) -> Vec<String>;

    /// `None` if there is no such file. The name may have `/` in it, but never leaves the folder.
    fn open(&self, name: &str) -> Result<Option<Arc<dyn Bytes>>, Error>;
}

/// Reads one of the JSON files, if it is there.
pub(super) fn read_json<T: DeserializeOwned>(files: &dyn Files, name: &str) -> Result<Option<T>, Error> {
    let Some(file) = files.open(name)? else { return Ok(None) };
    json::check_size(file.path(), file.size())?;
    json::parse(file.path(), &file.read(0..file.size())?).map(Some)
}

/// A folder on disk, whose files are mapped.
#[derive(Clone, Debug)]
pub struct LocalFolder(pub PathBuf);

impl Files for LocalFolder {
    fn path(&self) -> &Path {
        &self.0
    }

    fn names(&self) -> Vec<String> {
        let mut names = crate::folders::names(&self.0);
        // A link may lead nowhere.
        names.retain(|name| self.0.join(name).exists());
        names
    }

    fn open(&self, name: &str) -> Result<Option<Arc<dyn Bytes>>, Error> {
        let path = self.0.join(name);
        if !path.exists() {
            return Ok(None);
        }
        Ok(Some(Arc::new(LocalFile { map: Mapped::open(&path)?, path })))
    }
}

struct LocalFile {
    path: PathBuf,
    map: Mapped,
}

impl Bytes for LocalFile {
    fn path(&self) -> &Path {
        &self.path
    }

    fn size(&self) -> u64 {
        self.map.len() as u64
    }

    fn read(&self, range: Range<u64>) -> Result<Cow<'_, [u8]>, Error> {
        Ok(Cow::Borrowed(&self.map[range.start as usize..range.end as usize]))
    }

    fn read_ahead(&self, range: Range<u64>) {
        self.map.read_ahead(range.start as usize..range.end as usize);
    }

    fn release(&self, range: Range<u64>) {
        self.map.release(range.start as usize..range.end as usize);
    }
}
