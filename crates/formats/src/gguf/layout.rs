//! Which files a model becomes, and where each tensor lies in them, before anything is written.
//!
//! Invariant: a part is larger than the limit only if it holds nothing but the keys, or one tensor.

use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};

use super::writer::{EncodedHeader, encode, misuse};
use super::{ALIGNMENT, Metadata, SPLIT_COUNT, SPLIT_NO, SPLIT_TENSORS, TensorSpec, part_name, split_name};
use crate::Error;

/// Every part is open while a model is written, and systems limit the open files.
const MAX_PARTS: usize = 999;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SplitPart {
    pub path: PathBuf,
    pub size: u64,
}

#[derive(Clone, Debug, Default)]
pub struct GgufLayout {
    parts: Vec<SplitPart>,
    pub(super) headers: Vec<Vec<u8>>,
    /// Each tensor's part, and its bytes there.
    pub(super) places: Vec<(usize, Range<u64>)>,
}

impl GgufLayout {
    /// A model that fits in `split_size` bytes is one file at `path`. Otherwise `NAME.gguf` becomes
    /// `NAME-00001-of-0000N.gguf` and so on, with the keys that llama.cpp reads.
    pub fn new(
        path: &Path,
        metadata: &Metadata,
        tensors: &[TensorSpec],
        split_size: Option<u64>,
    ) -> Result<GgufLayout, Error> {
        GgufLayout::plan(path, metadata, tensors, split_size.unwrap_or(u64::MAX))
            .map_err(Error::writing(path))
    }

    fn plan(path: &Path, metadata: &Metadata, tensors: &[TensorSpec], limit: u64) -> io::Result<GgufLayout> {
        let mut layout = GgufLayout::default();
        let mut metadata = metadata.clone();
        // The keys may come from another split set.
        for key in [SPLIT_NO, SPLIT_COUNT, SPLIT_TENSORS] {
            metadata.remove(key);
        }
        let whole = encode(&metadata, tensors)?;
        if whole.size <= limit || tensors.is_empty() {
            layout.push(path.to_owned(), whole);
            return Ok(layout);
        }

        let mut later = Metadata::default();
        if let Some(alignment) = metadata.get(ALIGNMENT) {
            later.set(ALIGNMENT, alignment.clone());
        }
        let mut encode_part = |part: usize, parts: usize, own: &[TensorSpec]| {
            let keys = if part == 0 { &mut metadata } else { &mut later };
            keys.set(SPLIT_NO, part as u16);
            keys.set(SPLIT_COUNT, parts as u16);
            keys.set(SPLIT_TENSORS, tensors.len() as i32);
            encode(keys, own)
        };
        let runs = runs(tensors, [encode_part(0, 0, &[])?, encode_part(1, 0, &[])?], limit)?;
        if runs.len() > MAX_PARTS {
            let reason = format!("it would be {} parts, and the limit is {MAX_PARTS}", runs.len());
            return Err(misuse(format!("{reason}. Give `--split-size` a larger size")));
        }
        for (part, run) in runs.iter().enumerate() {
            let encoded = encode_part(part, runs.len(), &tensors[run.clone()])?;
            layout.push(part_path(path, part as u64 + 1, runs.len() as u64), encoded);
        }
        Ok(layout)
    }

    fn push(&mut self, path: PathBuf, EncodedHeader { header, places, size, .. }: EncodedHeader) {
        self.places.extend(places.into_iter().map(|place| (self.parts.len(), place)));
        self.parts.push(SplitPart { path, size });
        self.headers.push(header);
    }

    /// The files. The first is the one to name when running the model.
    pub fn parts(&self) -> &[SplitPart] {
        &self.parts
    }

    /// The size of all the parts together.
    pub fn size(&self) -> u64 {
        self.parts.iter().map(|part| part.size).sum()
    }

    /// The files that are there now, and that writing the model would replace or remove.
    pub fn displaced(&self) -> Vec<PathBuf> {
        let targets = self.parts.iter().map(|part| part.path.clone());
        targets.filter(|path| path.symlink_metadata().is_ok()).chain(self.stale()).collect()
    }

    /// The parts of an earlier set of the same name and another length, the first ones first.
    pub(super) fn stale(&self) -> Vec<PathBuf> {
        let [SplitPart { path: first, .. }, _, ..] = &self.parts[..] else { return Vec::new() };
        let is_stale = |file: &String| {
            split_name(file)
                .is_some_and(|(name, _, parts)| name == stem(first) && parts != self.parts.len() as u64)
        };
        let names = crate::folders::names(crate::folders::folder_of(first)).into_iter();
        let mut stale: Vec<_> = names.filter(is_stale).map(|name| first.with_file_name(name)).collect();
        stale.sort();
        stale
    }
}

/// The tensors of each part, given the headers of an empty first part and of an empty later one.
fn runs(
    tensors: &[TensorSpec],
    [first, later]: [EncodedHeader; 2],
    limit: u64,
) -> io::Result<Vec<Range<usize>>> {
    let aligned = |bytes: usize| bytes.next_multiple_of(first.alignment) as u64;
    let mut runs = Vec::new();
    let mut start = 0;
    let mut header = first.header.len();
    let mut data = 0;
    for (index, tensor) in tensors.iter().enumerate() {
        let mut entry = Vec::new();
        let bytes = aligned(tensor.bytes()?);
        tensor.write_entry(0, &mut entry);
        if aligned(header + entry.len()) + data + bytes > limit {
            runs.push(start..index);
            start = index;
            header = later.header.len();
            data = 0;
        }
        header += entry.len();
        data += bytes;
    }
    runs.push(start..tensors.len());
    Ok(runs)
}

/// A file's name, less `.gguf` and any part number.
fn stem(path: &Path) -> String {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let has_ending = path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("gguf"));
    let bare = if has_ending { &name[..name.len() - ".gguf".len()] } else { &name };
    split_name(&name).map_or(bare, |(stem, ..)| stem).to_owned()
}

/// A part of the set that is named after `path`. Parts count from 1.
pub(super) fn part_path(path: &Path, part: u64, parts: u64) -> PathBuf {
    path.with_file_name(part_name(&stem(path), part, parts))
}
