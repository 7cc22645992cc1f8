//! A checkpoint's weights as logical tensors, whatever files and quantization hold them.
//!
//! Invariant: opening reads headers and settings alone. Once it has returned, every shard exists and
//! is whole, and every tensor's parts fit together.

mod adapter;
mod decoder;
mod element;
mod files;
mod layout;
mod pytorch;
mod quantized;
mod raw;
mod safetensors;
mod tensor;
mod transposed;
mod view;
mod wide;
mod wrappers;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use adapter::{Adapter, MlxAdapter, PeftAdapter};
pub use element::Element;
pub use files::{Bytes, Files, LocalFolder};
use hf2q_quant::BlockType;
pub use layout::{ADAPTER_CONFIG, Needed};
pub use tensor::{QuantScheme, Storage, Tensor};
pub use view::View;

use crate::Error;
use layout::ShardLayout;
use raw::Raw;

/// It lists matrices that were rotated, and whose inputs must be rotated too.
pub const HADAMARD_MANIFEST: &str = "hadamard_packing.json";

#[derive(Clone, Debug, Default)]
pub struct Checkpoint {
    folder: PathBuf,
    tensors: BTreeMap<String, Tensor>,
    paths: Vec<PathBuf>,
    half_type: Option<BlockType>,
    is_mlx: bool,
}

fn unreadable(path: &Path, reason: String) -> Error {
    Error::wrong_format(path, "a checkpoint that hf2q can read", reason)
}

/// What one file holds.
struct ShardContents {
    /// By name, in their order.
    tensors: Vec<(String, Raw)>,
    /// Whether MLX wrote it.
    is_mlx: bool,
}

fn read_shard(file: &Arc<dyn Bytes>, name: &str) -> Result<ShardContents, Error> {
    if [".bin", ".pt", ".pth"].iter().any(|ending| name.to_lowercase().ends_with(ending)) {
        return Ok(ShardContents { tensors: pytorch::read(file)?, is_mlx: false });
    }
    safetensors::read(file)
}

impl Checkpoint {
    pub fn open(folder: &Path) -> Result<Checkpoint, Error> {
        Checkpoint::open_from(&LocalFolder(folder.to_owned()))
    }

    pub fn open_from(files: &dyn Files) -> Result<Checkpoint, Error> {
        let folder = files.path();
        let layout = ShardLayout::find(files)?;
        if layout.shards.is_empty() {
            let remedy = if files.names().iter().any(|name| name == ADAPTER_CONFIG) {
                "It is an adapter, which must be merged into its base"
            } else {
                "It has no `pytorch_model.bin` either. Download the checkpoint's weights into it"
            };
            return Err(Error::NoWeights { folder: folder.to_owned(), remedy });
        }
        if files.names().iter().any(|name| name == HADAMARD_MANIFEST) {
            let cause =
                format!("its {HADAMARD_MANIFEST} calls for Hadamard rotations, which hf2q does not convert");
            return Err(unreadable(
                folder,
                format!("{cause}. Use its GGUF file, or convert the original checkpoint"),
            ));
        }
        let mut checkpoint = Checkpoint { folder: folder.to_owned(), ..Checkpoint::default() };
        for name in &layout.shards {
            let file = files.open(name)?.ok_or_else(|| Error::MissingPart {
                path: folder.join(name),
                listed_in: layout
                    .index
                    .map_or("the numbering of the shards".into(), |index| folder.join(index)),
            })?;
            checkpoint.add_shard(&file, name, &layout)?;
        }
        layout.check_homeless(folder, |name| checkpoint.tensors.contains_key(name))?;
        checkpoint.unwrap_names()?;
        for (module, name) in layout::dense_modules(files) {
            let Some(file) = files.open(&name)? else { continue };
            // Every module's tensors have the same names, so its folder goes before them.
            for (own, raw) in read_shard(&file, &name)?.tensors {
                let tensor = Tensor::of(raw, checkpoint.paths.len(), checkpoint.tensors.len());
                checkpoint.tensors.insert(format!("{module}{own}"), tensor);
            }
            checkpoint.paths.push(file.path().to_owned());
        }
        quantized::assemble(folder, &quantized::QuantSettings::read(files)?, &mut checkpoint.tensors)?;
        let is_affine = |tensor: &Tensor| {
            matches!(tensor.storage, Storage::Quantized { scheme: QuantScheme::MlxAffine, .. })
        };
        checkpoint.is_mlx |= checkpoint.tensors.values().any(is_affine);
        Ok(checkpoint)
    }

    fn add_shard(
        &mut self,
        file: &Arc<dyn Bytes>,
        file_name: &str,
        layout: &ShardLayout,
    ) -> Result<(), Error> {
        let ShardContents { tensors: stored, is_mlx } = read_shard(file, file_name)?;
        // A stale copy in another shard yields to the one that the index names.
        for (name, raw) in stored {
            if layout.homes.get(&name).is_some_and(|home| home != file_name) {
                continue;
            }
            if layout.index.is_none()
                && let Some(first) = self.tensors.get(&name)
            {
                let both = format!(
                    "both {} and {file_name}",
                    self.paths.get(first.shard).map_or(file.path(), PathBuf::as_path).display()
                );
                return Err(unreadable(
                    &self.folder,
                    format!("`{name}` is in {both}. Remove the file that is stale"),
                ));
            }
            let half_type =
                raw.element.block_type().filter(|ty| *ty != BlockType::F32 && raw.shape.len() > 1);
            self.half_type = self.half_type.or(half_type);
            self.tensors.insert(name, Tensor::of(raw, self.paths.len(), self.tensors.len()));
        }
        self.paths.push(file.path().to_owned());
        self.is_mlx |= is_mlx;
        Ok(())
    }

    fn unwrap_names(&mut self) -> Result<(), Error> {
        for (name, tensor) in std::mem::take(&mut self.tensors) {
            let own = wrappers::unwrapped(&name);
            if self.tensors.contains_key(&own) {
                let reason = format!("it has `{own}` twice, once as `{name}`. Save one model in it");
                return Err(unreadable(&self.folder, reason));
            }
            self.tensors.insert(own, tensor);
        }
        Ok(())
    }

    /// The type of the first f16 or bf16 matrix in the files, scales included. llama.cpp's converter
    /// rounds every matrix to this type, or to f16 if there is none.
    pub fn half_type(&self) -> Option<BlockType> {
        self.half_type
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
}
