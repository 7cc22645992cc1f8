//! Where a conversion's values come from: a checkpoint, a GGUF file, or seeded noise.

mod checkpoint;
pub(crate) mod folder;
mod found;
mod gguf;
mod identity;
mod layers;
mod location;
mod model;
mod random;

use std::ops::Range;

pub(crate) use checkpoint::CheckpointWeights;
pub use folder::{CARD, CONFIG, Folder};
pub use found::{FindOptions, FoundCheckpoint, has_whole_checkpoint};
pub(crate) use gguf::GgufWeights;
use hf2q_models::WeightSpec;
use hf2q_quant::BlockType;
pub use identity::Identity;
pub(crate) use layers::set_depth;
pub use location::{Location, ModelSource, at_revision};
pub use model::SourceModel;
pub(crate) use model::{ModelInput, layer_of, spec_as_stored};
pub(crate) use random::RandomWeights;
pub use random::SplitMix;

use crate::Result;

/// Small tensors that go beside a matrix, each by the ending that takes the place of `weight` in its name.
pub(crate) type SideTensors = Vec<(&'static str, Vec<f32>)>;

/// How a source holds a tensor.
#[derive(Clone, Debug)]
pub(crate) struct HeldTensor {
    /// The type that it has where no preset changes it: in a GGUF file, or in the one that llama.cpp's
    /// converter would write.
    pub ty: BlockType,
    /// Whether the source has it as blocks of that type, which [`WeightSource::read_blocks`] gives.
    pub has_blocks: bool,
    /// What the blocks leave out and [`WeightSource::read`] includes.
    pub factors: SideTensors,
    /// The type that its values are rounded to before they are quantized.
    pub rounding: Option<BlockType>,
    /// How the source has already quantized it, in words, if it has.
    pub quantization: Option<String>,
}

impl HeldTensor {
    fn plain(ty: BlockType, has_blocks: bool) -> HeldTensor {
        HeldTensor { ty, has_blocks, factors: Vec::new(), rounding: None, quantization: None }
    }
}

/// Ranges count a tensor's rows, those of all experts together. Any thread may read any range.
pub(crate) trait WeightSource: Sync {
    /// `wanted` is the type that the recipe gives the tensor, if it gives one.
    fn held(&self, spec: &WeightSpec, wanted: Option<BlockType>) -> Result<HeldTensor>;

    fn read(&self, spec: &WeightSpec, rows: Range<usize>, out: &mut [f32]) -> Result<()>;

    /// Fills `out` with the rows as blocks of `ty`, the type in which they are held.
    fn read_blocks(&self, spec: &WeightSpec, rows: Range<usize>, ty: BlockType, out: &mut [u8])
    -> Result<()>;

    /// What messages call the tensor.
    fn name_of<'r>(&self, spec: &'r WeightSpec) -> &'r str {
        &spec.name
    }

    /// The file and the byte at which each of the tensor's `experts` lies, so that files are read front to back.
    fn positions(&self, _spec: &WeightSpec, experts: usize) -> Vec<(usize, u64)> {
        vec![(0, 0); experts]
    }

    /// Has the disk start on rows that will soon be read.
    fn read_ahead(&self, _spec: &WeightSpec, _rows: Range<usize>) {}

    /// Says that these rows will not be read again.
    fn release(&self, _spec: &WeightSpec, _rows: Range<usize>) {}
}
