//! A checkpoint's weights as logical tensors, whatever files and quantization hold them.
//!
//! Invariant: opening reads headers and settings alone. Once it has returned, every shard exists and
//! is whole, and every tensor's parts fit together.

mod element;
mod files;
mod layout;
mod raw;
mod safetensors;
mod tensor;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use element::Element;
pub use files::{Bytes, Files, LocalFolder};
pub use layout::{ADAPTER_CONFIG, Needed};
pub use tensor::{Scheme, Storage, Tensor};

use crate::Error;
use layout::Layout;

#[derive(Clone, Debug, Default)]
pub struct Checkpoint {
    tensors: BTreeMap<String, Tensor>,
    paths: Vec<PathBuf>,
    is_mlx: bool,
}

impl Checkpoint {
    pub fn open(folder: &Path) -> Result<Checkpoint, Error> {
        Checkpoint::open_from(&LocalFolder(folder.to_owned()))
    }

    pub fn open_from(files: &dyn Files) -> Result<Checkpoint, Error> {
        let layout = Layout::find(files)?;
        if layout.shards.is_empty() {
            let remedy = "Download the checkpoint's weights into it";
            return Err(Error::NoWeights { folder: files.path().to_owned(), remedy });
        }
        let mut checkpoint = Checkpoint::default();
        for (shard, name) in layout.shards.iter().enumerate() {
            let file = files.open(name)?.ok_or_else(|| Error::MissingPart {
                path: files.path().join(name),
                listed_in: files.path().join(layout.index.unwrap_or_default()),
            })?;
            let (stored, is_mlx) = safetensors::read(&file)?;
            checkpoint.is_mlx |= is_mlx;
            checkpoint.paths.push(file.path().to_owned());
            // A stale copy in another shard yields to the one that the index names.
            for (tensor, raw) in stored {
                if layout.homes.get(&tensor).is_none_or(|home| home == name) {
                    let (shape, storage) = (raw.shape.clone(), Storage::Plain(raw.element));
                    let order = checkpoint.tensors.len();
                    checkpoint
                        .tensors
                        .insert(tensor, Tensor { shape, storage, shard, order, decoder: Arc::new(raw) });
                }
            }
        }
        Ok(checkpoint)
    }

    /// The files that hold the weights.
    pub fn paths(&self) -> &[PathBuf] {
        &self.paths
    }

    /// Every tensor, by name. A quantized matrix is `NAME.weight`, and its scales are not listed.
    pub fn tensors(&self) -> &BTreeMap<String, Tensor> {
        &self.tensors
    }

    /// Lets `change` rename, drop or add tensors.
    pub fn with_tensors(mut self, change: impl FnOnce(&mut BTreeMap<String, Tensor>)) -> Checkpoint {
        change(&mut self.tensors);
        self
    }

    /// Whether MLX wrote it, so that names and layouts are mlx-lm's and not the original checkpoint's.
    pub fn is_mlx(&self) -> bool {
        self.is_mlx
    }

    /// The quantized storage that holds the most values, if any tensor is quantized.
    pub fn quantization(&self) -> Option<Storage> {
        let mut counts = indexmap::IndexMap::<Storage, usize>::new();
        for tensor in self.tensors.values().filter(|tensor| !matches!(tensor.storage, Storage::Plain(_))) {
            *counts.entry(tensor.storage).or_default() += tensor.values();
        }
        counts.into_iter().max_by_key(|(_, values)| *values).map(|(storage, _)| storage)
    }

    /// The mean bits of a weight, with its scales. In a quantized checkpoint, only quantized ones count.
    pub fn bits_per_weight(&self) -> f64 {
        let is_plain = self.quantization().is_none();
        let counted = self.tensors.values().filter(|t| is_plain || !matches!(t.storage, Storage::Plain(_)));
        let (bytes, values) = counted.fold((0.0, 0.0), |(bytes, values), tensor| {
            (bytes + tensor.stored_bytes() as f64, values + tensor.values() as f64)
        });
        8.0 * bytes / f64::max(values, 1.0)
    }
}
