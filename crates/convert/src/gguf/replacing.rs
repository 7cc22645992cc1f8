//! Keeps a file that hf2q has named from replacing one that was made in another way.
//!
//! Invariant: under such a name, an old file gives way only to one with all its keys and the same tensors. Two
//! folders of one name cannot be told apart by their keys, so the tensors are compared as they are written.

use std::path::PathBuf;

use hf2q_formats::gguf::{self, GgufLayout, Metadata, TensorInfo, TensorSpec};

use crate::Result;
use crate::error::kept;
use crate::metadata::provenance::MAKING;

/// The old models that a new one would replace. There are none if the user has named the output.
#[derive(Default)]
pub struct Replaced(Vec<gguf::File>);

impl Replaced {
    /// Refuses what the recorded source and recipe already show to be another model.
    pub fn open(layout: &GgufLayout, keys: &Metadata) -> Result<Replaced> {
        let mut displaced = layout.displaced();
        displaced.sort();
        let mut files = Vec::new();
        let mut opened: Vec<PathBuf> = Vec::new();
        for path in displaced {
            if opened.contains(&path) {
                continue;
            }
            let file = gguf::File::open(&path).map_err(|_| kept(&path, "is no whole GGUF file"))?;
            if let Some((_, words)) = MAKING.iter().find(|(key, _)| file.metadata().get(key) != keys.get(key))
            {
                return Err(kept(&path, format!("differs from this conversion in its {words}")));
            }
            opened.extend(gguf::part_paths(&path));
            files.push(file);
        }
        Ok(Replaced(files))
    }

    /// Takes the new file's final keys and tensors.
    pub fn check_header(&self, keys: &Metadata, tensors: &[TensorSpec]) -> Result<()> {
        for old in &self.0 {
            let is_there = |new: &TensorSpec| {
                old.tensor(&new.name)
                    .is_some_and(|tensor| tensor.ty == new.ty && gguf::same_shape(&tensor.shape, &new.shape))
            };
            if old.tensors().len() != tensors.len() || !tensors.iter().all(is_there) {
                return Err(kept(old.path(), "has other tensors"));
            }
            let mut own = old.metadata().iter().filter(|(key, _)| !key.starts_with("split."));
            if let Some((key, _)) =
                own.find(|(key, value)| !keys.get(key).is_some_and(|new| new.is_identical(value)))
            {
                return Err(kept(old.path(), format!("has another `{key}`")));
            }
        }
        Ok(())
    }

    /// Takes some bytes of a tensor, after [`Replaced::check_header`] has passed.
    pub fn check_bytes(&self, name: &str, offset: usize, bytes: &[u8]) -> Result<()> {
        let range = offset..offset + bytes.len();
        for old in &self.0 {
            let is_same = |tensor: &&TensorInfo| old.data(tensor).get(range.clone()) == Some(bytes);
            let Some(tensor) = old.tensor(name).filter(is_same) else {
                return Err(kept(old.path(), "holds other weights"));
            };
            old.release(tensor, range.clone());
        }
        Ok(())
    }
}
