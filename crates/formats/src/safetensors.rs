//! The names of a checkpoint's safetensors files, their index, and a writer. [`crate::checkpoint`] reads them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use hf2q_quant::BlockType;
use safetensors::Dtype;
use safetensors::tensor::TensorView;

use crate::{Error, atomic, json};

/// The name of an unsharded checkpoint's weights.
pub const SINGLE: &str = "model.safetensors";
/// The name of a sharded checkpoint's index.
pub const INDEX: &str = "model.safetensors.index.json";

const FLOATS: [(BlockType, Dtype); 3] =
    [(BlockType::F32, Dtype::F32), (BlockType::F16, Dtype::F16), (BlockType::BF16, Dtype::BF16)];

/// A shard index: which file holds each tensor.
#[derive(Debug, serde::Deserialize)]
pub struct Index {
    pub(crate) weight_map: BTreeMap<String, String>,
}

impl Index {
    /// Reads an index, and refuses one that points outside its folder.
    pub fn read(path: &Path) -> Result<Index, Error> {
        json::read::<Index>(path)?.checked(path)
    }

    pub(crate) fn checked(self, path: &Path) -> Result<Index, Error> {
        match self.weight_map.values().find(|name| !stays_inside(name)) {
            Some(name) => {
                Err(Error::wrong_format(path, "a shard index", format!("{name:?} is outside its folder")))
            }
            None => Ok(self),
        }
    }

    /// Each file once, in order.
    pub fn shards(&self) -> BTreeSet<&str> {
        self.weight_map.values().map(String::as_str).collect()
    }
}

/// Whether a listed name, joined to a folder, names something inside that folder on every system.
pub fn stays_inside(name: &str) -> bool {
    !name.contains(|c: char| c.is_control() || matches!(c, '\\' | ':'))
        && name.split('/').all(|part| !part.trim_matches(['.', ' ']).is_empty())
}

/// A tensor's name, shape and values.
pub type NamedValues = (String, Vec<usize>, Vec<f32>);

/// Writes one safetensors file, stored as the float type `ty`.
pub fn write(path: &Path, ty: BlockType, tensors: &[NamedValues]) -> Result<(), Error> {
    let refused = |reason: String| Error::writing(path)(std::io::Error::other(reason));
    let (_, dtype) =
        FLOATS.iter().find(|(float, _)| *float == ty).ok_or_else(|| refused(format!("{ty} is no float")))?;
    let encode = |values: &[f32]| {
        let mut bytes = vec![0; ty.row_bytes(values.len())];
        ty.encode(values, &mut bytes);
        bytes
    };
    let encoded: Vec<_> = tensors.iter().map(|(_, _, values)| encode(values)).collect();
    let mut views = Vec::new();
    for ((name, shape, _), bytes) in std::iter::zip(tensors, &encoded) {
        let view =
            TensorView::new(*dtype, shape.clone(), bytes).map_err(|error| refused(error.to_string()))?;
        views.push((name, view));
    }
    let bytes = safetensors::serialize(views, None).map_err(|error| refused(error.to_string()))?;
    atomic::write(path, &bytes)
}
