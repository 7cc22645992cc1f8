//! A checkpoint's values, on their way into a GGUF file.
//!
//! llama.cpp quantizes from the file that its converter writes, mostly in 16 bits, and not from the
//! checkpoint. To give the same bytes, a matrix is first rounded to the type that it would have there.

use std::ops::Range;

use hf2q_formats::Error as FileError;
use hf2q_formats::checkpoint::{Checkpoint, QuantScheme, Storage, Tensor};
use hf2q_models::{Origin, TensorRole, WeightSpec};
use hf2q_quant::BlockType;

use super::{HeldTensor, SideTensors, WeightSource};
use crate::Result;
use crate::recipe::{experts_in, takes_float_type};

pub struct CheckpointWeights<'a> {
    checkpoint: &'a Checkpoint,
    /// The type of an ordinary matrix in the converter's file.
    half: BlockType,
    keeps_stored_types: bool,
}

impl<'a> CheckpointWeights<'a> {
    pub fn new(checkpoint: &'a Checkpoint, keeps_stored_types: bool) -> CheckpointWeights<'a> {
        CheckpointWeights {
            checkpoint,
            half: checkpoint.half_type().unwrap_or(BlockType::F16),
            keeps_stored_types,
        }
    }
}

/// One factor for each expert, or `None` if the parts of one expert disagree. An absent factor is 1.
fn factors(
    spec: &WeightSpec,
    stored: &[&Tensor],
    of: fn(&Tensor) -> Result<Option<f32>, FileError>,
) -> Result<Option<Vec<f32>>> {
    let each = stored.iter().map(|tensor| Ok(of(tensor)?.unwrap_or(1.0))).collect::<Result<Vec<_>>>()?;
    let experts = experts_in(spec);
    let of_expert = |expert: usize| {
        let own = &each[expert * each.len() / experts..((expert + 1) * each.len()).div_ceil(experts)];
        own.iter().all(|factor| *factor == own[0]).then(|| own[0])
    };
    Ok((0..experts).map(of_expert).collect())
}

/// The tensors that must go beside the source's blocks, or `None` if no such tensors can complete them.
fn side_tensors(spec: &WeightSpec, stored: &[&Tensor]) -> Result<Option<SideTensors>> {
    let Some(scales) = factors(spec, stored, Tensor::global_scale)? else { return Ok(None) };
    let input_scales = factors(spec, stored, Tensor::input_scale)?.unwrap_or_default();
    let mut side_tensors = vec![("scale", scales), ("input_scale", input_scales)];
    side_tensors.retain(|(_, values)| values.iter().any(|value| (value - 1.0).abs() >= 1e-6));
    // A factor scales a matmul's result, and a table is not multiplied.
    let is_multiplied =
        takes_float_type(spec) && !matches!(spec.role, TensorRole::Embedding | TensorRole::NgramTable);
    Ok((is_multiplied || side_tensors.is_empty()).then_some(side_tensors))
}

impl WeightSource for CheckpointWeights<'_> {
    fn held(&self, spec: &WeightSpec, wanted: Option<BlockType>) -> Result<HeldTensor> {
        let stored = spec.stored(self.checkpoint);
        let side_tensors = if spec.has_blocks(self.checkpoint) { side_tensors(spec, &stored)? } else { None };
        let exact = if side_tensors.is_some() { stored[0].exact_type() } else { None };
        let storage =
            stored.iter().map(|tensor| tensor.storage).find(|storage| !matches!(storage, Storage::Plain(_)));
        let published = match storage {
            _ if !self.keeps_stored_types || spec.shape.len() < 2 => None,
            Some(Storage::Quantized { scheme: QuantScheme::Fp8, .. })
                if spec.width().is_multiple_of(BlockType::Q8_0.block_len()) =>
            {
                Some(BlockType::Q8_0)
            }
            _ => exact.filter(|ty| *ty != BlockType::F16),
        };
        let converted = match (spec.role, published, exact) {
            (TensorRole::ExpertTable { .. }, ..) => BlockType::I32,
            (_, Some(published), _) => published,
            _ if !takes_float_type(spec) => BlockType::F32,
            (.., Some(kept @ (BlockType::MXFP4 | BlockType::NVFP4 | BlockType::F8E4M3))) => kept,
            _ => self.half,
        };
        // The converter decodes integer codes even where a block type holds them.
        let is_kept = storage.is_some() && published.is_none() && takes_float_type(spec);
        let ty = if is_kept { exact.unwrap_or(converted) } else { converted };
        let is_lossy = exact != Some(converted) && ![BlockType::F32, BlockType::I32].contains(&converted);
        let rounding = (is_lossy && wanted.unwrap_or(ty) != converted).then_some(converted);
        let has_blocks = exact == Some(ty);
        let factors = if has_blocks { side_tensors.unwrap_or_default() } else { Vec::new() };
        Ok(HeldTensor {
            ty,
            has_blocks,
            factors,
            rounding,
            quantization: storage.map(|storage| storage.to_string()),
        })
    }

    fn read(&self, spec: &WeightSpec, rows: Range<usize>, out: &mut [f32]) -> Result<()> {
        Ok(spec.read(self.checkpoint, rows, out)?)
    }

    fn read_blocks(
        &self,
        spec: &WeightSpec,
        rows: Range<usize>,
        _ty: BlockType,
        out: &mut [u8],
    ) -> Result<()> {
        Ok(spec.read_blocks(self.checkpoint, rows, out)?)
    }

    fn name_of<'r>(&self, spec: &'r WeightSpec) -> &'r str {
        if let Origin::Checkpoint { name, .. } = &spec.origin { name } else { &spec.name }
    }

    fn positions(&self, spec: &WeightSpec, experts: usize) -> Vec<(usize, u64)> {
        let stored = spec.stored(self.checkpoint);
        let position =
            |expert: usize| stored.get(expert * stored.len() / experts).map(|tensor| tensor.position());
        (0..experts).map(|expert| position(expert).unwrap_or_default()).collect()
    }

    fn read_ahead(&self, spec: &WeightSpec, rows: Range<usize>) {
        spec.read_ahead(self.checkpoint, rows);
    }

    fn release(&self, spec: &WeightSpec, rows: Range<usize>) {
        spec.release(self.checkpoint, rows);
    }
}
