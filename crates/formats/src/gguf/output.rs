//! Writes a model's files in any order, from any thread. They get their names only when all are whole.

use std::io;
use std::sync::atomic::{AtomicU64, Ordering};

use super::GgufLayout;
use super::writer::misuse;
use crate::Error;
use crate::atomic::{AtomicFile, Existing, commit_set};

/// A model under construction. Dropping it before [`Output::commit`] discards it.
#[derive(Debug)]
pub struct Output {
    layout: GgufLayout,
    files: Vec<AtomicFile>,
    existing: Existing,
    /// The bytes of tensors that have yet to be written.
    lacking: AtomicU64,
}

impl Output {
    /// Writes the headers, and makes the folder if need be.
    pub fn create(layout: GgufLayout, existing: Existing) -> Result<Output, Error> {
        if let (Existing::Keep, Some(path)) = (existing, layout.displaced().first()) {
            return Err(Error::writing(path)(io::ErrorKind::AlreadyExists.into()));
        }
        let first = &layout.parts()[0].path;
        first.parent().map_or(Ok(()), std::fs::create_dir_all).map_err(Error::writing(first))?;
        let mut files = Vec::new();
        for (part, header) in layout.parts().iter().zip(&layout.headers) {
            let file = AtomicFile::create(&part.path)?;
            file.write_at(0, header)?;
            files.push(file);
        }
        let lacking = layout.places.iter().map(|(_, place)| place.end - place.start).sum::<u64>().into();
        Ok(Output { layout, files, existing, lacking })
    }

    pub fn layout(&self) -> &GgufLayout {
        &self.layout
    }

    /// The share of [`GgufLayout::size`] that is done. Headers and padding count from the start.
    pub fn written(&self) -> u64 {
        self.layout.size().saturating_sub(self.lacking.load(Ordering::Relaxed))
    }

    /// Writes `bytes` at `offset` within the tensor of this index. Each byte must be written once.
    pub fn write_at(&self, tensor: usize, offset: usize, bytes: &[u8]) -> Result<(), Error> {
        let offset = offset as u64;
        let count = bytes.len() as u64;
        let found = self.layout.places.get(tensor);
        let found = found.filter(|(_, place)| offset.saturating_add(count) <= place.end - place.start);
        let (part, place) = found.ok_or_else(|| self.misuse("more bytes than the tensor holds"))?;
        self.files[*part].write_at(place.start + offset, bytes)?;
        self.lacking.fetch_sub(count, Ordering::Relaxed);
        Ok(())
    }

    /// Checks that every tensor is complete, and puts the files in place of [`GgufLayout::displaced`].
    pub fn commit(self) -> Result<(), Error> {
        if self.lacking.load(Ordering::Relaxed) != 0 {
            return Err(self.misuse("its tensors are incomplete"));
        }
        // This adds the padding after the last tensor.
        self.files.iter().zip(self.layout.parts()).try_for_each(|(file, part)| file.set_len(part.size))?;
        let stale = if self.existing == Existing::Replace { self.layout.stale() } else { Vec::new() };
        commit_set(self.files, &stale, self.existing)
    }

    fn misuse(&self, reason: &str) -> Error {
        Error::writing(self.files[0].target())(misuse(reason))
    }
}
