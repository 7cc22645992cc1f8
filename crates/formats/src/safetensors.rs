//! The weights of a checkpoint folder: one safetensors file, or the shards that an index lists.
//!
//! Invariant: once [`Checkpoint::open`] has returned, every shard exists and is whole.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::{Path, PathBuf};

use hf2q_quant::BlockType;
use safetensors::{Dtype, SafeTensorError, SafeTensors};

use crate::mapped::Mapped;
use crate::{Error, atomic, json};

/// The name of an unsharded checkpoint's weights.
pub const SINGLE: &str = "model.safetensors";
/// The name of a sharded checkpoint's index.
pub const INDEX: &str = "model.safetensors.index.json";

/// Where a tensor lies, and what it holds.
#[derive(Clone, Debug)]
pub struct Tensor {
    /// Outermost axis first.
    pub shape: Vec<usize>,
    dtype: Dtype,
    /// Which of [`Checkpoint::paths`] holds it.
    pub shard: usize,
    bytes: Range<usize>,
}

impl Tensor {
    /// The type of the elements, if it is f32, f16 or bf16.
    pub fn block_type(&self) -> Option<BlockType> {
        FLOATS.iter().find(|(_, dtype)| *dtype == self.dtype).map(|(ty, _)| *ty)
    }

    /// The name that the file gives the elements' type.
    pub fn type_name(&self) -> String {
        format!("{:?}", self.dtype)
    }
}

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

/// The mapped weights of a checkpoint.
#[derive(Debug, Default)]
pub struct Checkpoint {
    shards: Vec<Mapped>,
    paths: Vec<PathBuf>,
    tensors: BTreeMap<String, Tensor>,
}

impl Checkpoint {
    pub fn open(folder: &Path) -> Result<Checkpoint, Error> {
        let mut checkpoint = Checkpoint::default();
        let index_path = folder.join(INDEX);
        if folder.join(SINGLE).exists() {
            checkpoint.add_shard(folder.join(SINGLE), |_| true)?;
        } else if index_path.exists() {
            let index = Index::read(&index_path)?;
            for name in index.shards() {
                let path = folder.join(name);
                if !path.exists() {
                    return Err(Error::MissingPart { path, listed_in: index_path });
                }
                // A stale copy in another shard yields to the one that the index names.
                checkpoint
                    .add_shard(path, |tensor| index.weight_map.get(tensor).is_none_or(|home| home == name))?;
            }
        } else {
            let pickled =
                ["pytorch_model.bin", "pytorch_model.bin.index.json"].iter().any(|f| folder.join(f).exists());
            let remedy = if pickled {
                "hf2q does not read PyTorch's .bin files: load the model in transformers and save it again"
            } else {
                "Download the checkpoint's weights into it"
            };
            return Err(Error::NoWeights { folder: folder.to_owned(), remedy });
        }
        Ok(checkpoint)
    }

    fn add_shard(&mut self, path: PathBuf, belongs: impl Fn(&str) -> bool) -> Result<(), Error> {
        let map = Mapped::open(&path)?;
        let (header_len, header) = SafeTensors::read_metadata(&map).map_err(|error| {
            use SafeTensorError::{HeaderTooSmall, InvalidHeaderLength, MetadataIncompleteBuffer};
            let cause = match error {
                HeaderTooSmall | InvalidHeaderLength | MetadataIncompleteBuffer => {
                    format!("its {} bytes are not what its header counts, so it may be cut short", map.len())
                }
                other => other.to_string(),
            };
            Error::wrong_format(&path, "a whole safetensors file", format!("{cause}. Download it again"))
        })?;
        let start = size_of::<u64>() + header_len;
        for (name, info) in header.tensors().into_iter().filter(|(name, _)| belongs(name)) {
            let bytes = start + info.data_offsets.0..start + info.data_offsets.1;
            let tensor =
                Tensor { shape: info.shape.clone(), dtype: info.dtype, shard: self.shards.len(), bytes };
            self.tensors.insert(name, tensor);
        }
        self.shards.push(map);
        self.paths.push(path);
        Ok(())
    }

    /// The files that hold the weights.
    pub fn paths(&self) -> &[PathBuf] {
        &self.paths
    }

    /// Every tensor, by name.
    pub fn tensors(&self) -> &BTreeMap<String, Tensor> {
        &self.tensors
    }

    /// The bytes of one of this checkpoint's tensors, at any alignment.
    pub fn data(&self, tensor: &Tensor) -> &[u8] {
        &self.shards[tensor.shard][tensor.bytes.clone()]
    }

    /// Drops a range of a tensor's bytes from resident memory. They stay readable.
    pub fn release(&self, tensor: &Tensor, range: Range<usize>) {
        self.shards[tensor.shard].release(tensor.bytes.start + range.start..tensor.bytes.start + range.end);
    }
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
    let views = std::iter::zip(tensors, &encoded)
        .map(|((name, shape, _), bytes)| {
            Ok((name, safetensors::tensor::TensorView::new(*dtype, shape.clone(), bytes)?))
        })
        .collect::<Result<Vec<_>, SafeTensorError>>();
    let bytes = views.and_then(|views| safetensors::serialize(views, None));
    atomic::write(path, &bytes.map_err(|error| refused(error.to_string()))?)
}
