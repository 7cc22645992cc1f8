//! Rewrites a file with other metadata.
//!
//! Invariant: every key that is not named, the table of tensors and their data are copied unread. So
//! they keep their bytes, whatever their types.

use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use indexmap::IndexMap;

use super::assignment::check_key;
use super::cursor::HeaderField;
use super::header::{self, Spans};
use super::layout::part_path;
use super::writer::misuse;
use super::{Metadata, SPLIT_COUNT, SPLIT_NO, Value};
use crate::Error;
use crate::atomic::{AtomicFile, Existing, commit_set};
use crate::mapped::Mapped;

/// The magic, the version and the count of tensors.
const BEFORE_KEY_COUNT: usize = 16;
const COPY_BYTES: usize = 8 << 20;

/// A file, and the changes that are to be made to its metadata.
pub struct Patch {
    path: PathBuf,
    bytes: Mapped,
    spans: Spans,
    /// `None` removes the key.
    changes: IndexMap<String, Option<Value>>,
}

impl Patch {
    /// A split set keeps its metadata in its first part, so that is the one to name.
    pub fn open(path: &Path) -> Result<Patch, Error> {
        let bytes = Mapped::open(path)?;
        let spans = header::spans(path, &bytes)?;
        if let Err(cut @ Error::Truncated { .. }) = header::parse(path, &bytes, bytes.len() as u64, 0) {
            return Err(cut);
        }
        let patch = Patch { path: path.to_owned(), bytes, spans, changes: IndexMap::new() };
        match (patch.number(SPLIT_NO), patch.number(SPLIT_COUNT)) {
            (index @ 1.., parts @ 2..) => {
                Err(Error::NotFirstPart { path: patch.path, part: index.saturating_add(1), parts })
            }
            _ => Ok(patch),
        }
    }

    /// The file's metadata, without the changes.
    pub fn metadata(&self) -> &Metadata {
        &self.spans.metadata
    }

    /// Sets a key, or with `None` removes it.
    pub fn change(&mut self, key: &str, value: Option<Value>) -> Result<(), Error> {
        check_key(key).map_err(|refusal| Error::writing(&self.path)(misuse(refusal.to_string())))?;
        self.changes.insert(key.to_owned(), value);
        Ok(())
    }

    /// Writes the changed model to `target`, which may be the file itself, and gives the path to run.
    /// Under another name, a split set is copied whole.
    pub fn write(self, target: &Path) -> Result<PathBuf, Error> {
        let parts = self.number(SPLIT_COUNT);
        let is_same =
            target.canonicalize().is_ok_and(|real| self.path.canonicalize().is_ok_and(|own| own == real));
        let is_copied_set = parts > 1 && !is_same;
        let first = if is_copied_set { part_path(target, 1, parts) } else { target.to_owned() };
        first.parent().map_or(Ok(()), std::fs::create_dir_all).map_err(Error::writing(&first))?;

        let mut file = AtomicFile::create(&first)?;
        if is_same {
            file.set_permissions(self.path.metadata().map_err(Error::reading(&self.path))?.permissions())?;
        }
        self.write_changed(&mut file).map_err(Error::writing(&first))?;
        let mut files = vec![file];
        for part in (2..=parts).take_while(|_| is_copied_set) {
            let source = part_path(&self.path, part, parts);
            let target = part_path(target, part, parts);
            let mut file = AtomicFile::create(&target)?;
            copy(&Mapped::open(&source)?, 0, &mut file).map_err(Error::writing(&target))?;
            files.push(file);
        }
        // Windows will not replace a file that is mapped.
        drop(self);
        commit_set(files, &[], Existing::Replace)?;
        Ok(first)
    }

    fn number(&self, key: &str) -> u64 {
        self.metadata().get(key).and_then(Value::as_u64).unwrap_or(0)
    }

    fn write_changed(&self, out: &mut impl Write) -> io::Result<()> {
        let Spans { metadata, keys, tensors, alignment } = &self.spans;
        let encode = |key: &str, value: &Option<Value>| {
            let mut entry = Vec::new();
            key.to_owned().write(&mut entry);
            value.as_ref()?.write(&mut entry);
            Some(entry)
        };
        let old = metadata.iter().zip(keys).filter_map(|((key, _), span)| match self.changes.get(key) {
            Some(value) => encode(key, value),
            None => Some(self.bytes[span.clone()].to_vec()),
        });
        let added = self.changes.iter().filter(|(key, _)| metadata.get(key).is_none());
        let entries: Vec<_> = old.chain(added.filter_map(|(key, value)| encode(key, value))).collect();

        let mut header = self.bytes[..BEFORE_KEY_COUNT].to_vec();
        (entries.len() as u64).write(&mut header);
        header.extend(entries.concat());
        header.extend(&self.bytes[tensors.clone()]);
        out.write_all(&header)?;
        let padding = header.len().next_multiple_of(*alignment) - header.len();
        io::copy(&mut io::repeat(0).take(padding as u64), out)?;
        copy(&self.bytes, tensors.end.next_multiple_of(*alignment), out)
    }
}

/// Copies a file from byte `from` to its end, and keeps little of it resident.
fn copy(file: &Mapped, from: usize, out: &mut impl Write) -> io::Result<()> {
    (from..file.len()).step_by(COPY_BYTES).try_for_each(|start| {
        let range = start..file.len().min(start + COPY_BYTES);
        out.write_all(&file[range.clone()])?;
        file.release(range);
        Ok(())
    })
}
