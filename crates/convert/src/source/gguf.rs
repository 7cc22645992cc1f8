//! A GGUF file as a source. Its tensors are already in their final order.

use std::ops::Range;
use std::sync::Arc;

use hf2q_formats::gguf::{File, TensorInfo};
use hf2q_models::WeightSpec;
use hf2q_quant::BlockType;

use super::{HeldTensor, WeightSource};
use crate::Result;

pub struct GgufWeights(pub Arc<File>);

impl GgufWeights {
    fn tensor(&self, spec: &WeightSpec) -> Result<(&TensorInfo, BlockType)> {
        let missing = || hf2q_models::Error::MissingTensor { name: spec.name.clone() };
        let tensor = self.0.tensor(&spec.name).ok_or_else(missing)?;
        Ok((tensor, tensor.block_type()?))
    }
}

fn bytes_of(spec: &WeightSpec, rows: Range<usize>, ty: BlockType) -> Range<usize> {
    ty.row_bytes(rows.start * spec.width())..ty.row_bytes(rows.end * spec.width())
}

impl WeightSource for GgufWeights {
    fn held(&self, spec: &WeightSpec, _wanted: Option<BlockType>) -> Result<HeldTensor> {
        let (_, ty) = self.tensor(spec)?;
        let is_quantized = ![BlockType::F32, BlockType::F16, BlockType::BF16, BlockType::I32].contains(&ty);
        Ok(HeldTensor { quantization: is_quantized.then(|| ty.to_string()), ..HeldTensor::plain(ty, true) })
    }

    fn read(&self, spec: &WeightSpec, rows: Range<usize>, out: &mut [f32]) -> Result<()> {
        let (tensor, ty) = self.tensor(spec)?;
        ty.decode(&self.0.data(tensor)[bytes_of(spec, rows, ty)], out);
        Ok(())
    }

    fn read_blocks(
        &self,
        spec: &WeightSpec,
        rows: Range<usize>,
        ty: BlockType,
        out: &mut [u8],
    ) -> Result<()> {
        out.copy_from_slice(&self.0.data(self.tensor(spec)?.0)[bytes_of(spec, rows, ty)]);
        Ok(())
    }

    fn positions(&self, spec: &WeightSpec, experts: usize) -> Vec<(usize, u64)> {
        let index = self.0.tensors().iter().position(|tensor| tensor.name == spec.name);
        vec![(index.unwrap_or(0), 0); experts]
    }

    fn read_ahead(&self, spec: &WeightSpec, rows: Range<usize>) {
        if let Ok((tensor, ty)) = self.tensor(spec) {
            self.0.read_ahead(tensor, bytes_of(spec, rows, ty));
        }
    }

    fn release(&self, spec: &WeightSpec, rows: Range<usize>) {
        if let Ok((tensor, ty)) = self.tensor(spec) {
            self.0.release(tensor, bytes_of(spec, rows, ty));
        }
    }
}
