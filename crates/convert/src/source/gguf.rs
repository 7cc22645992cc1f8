//! A GGUF file as a source. Its tensors are already in their final order.

use std::ops::Range;
use std::sync::Arc;

use hf2q_formats::gguf::{File, TensorInfo};
use hf2q_models::Row;
use hf2q_quant::BlockType;

use super::{Held, Source};
use crate::Result;

pub struct GgufFile(pub Arc<File>);

impl GgufFile {
    fn tensor(&self, row: &Row) -> Result<(&TensorInfo, BlockType)> {
        let missing = || hf2q_models::Error::MissingTensor { name: row.name.clone() };
        let tensor = self.0.tensor(&row.name).ok_or_else(missing)?;
        Ok((tensor, tensor.block_type()?))
    }
}

fn bytes_of(row: &Row, rows: Range<usize>, ty: BlockType) -> Range<usize> {
    ty.row_bytes(rows.start * row.width())..ty.row_bytes(rows.end * row.width())
}

impl Source for GgufFile {
    fn held(&self, row: &Row, _wanted: Option<BlockType>) -> Result<Held> {
        let (_, ty) = self.tensor(row)?;
        let is_quantized = ![BlockType::F32, BlockType::F16, BlockType::BF16, BlockType::I32].contains(&ty);
        Ok(Held { quantization: is_quantized.then(|| ty.to_string()), ..Held::plain(ty, true) })
    }

    fn read(&self, row: &Row, rows: Range<usize>, out: &mut [f32]) -> Result<()> {
        let (tensor, ty) = self.tensor(row)?;
        ty.decode(&self.0.data(tensor)[bytes_of(row, rows, ty)], out);
        Ok(())
    }

    fn read_blocks(&self, row: &Row, rows: Range<usize>, ty: BlockType, out: &mut [u8]) -> Result<()> {
        out.copy_from_slice(&self.0.data(self.tensor(row)?.0)[bytes_of(row, rows, ty)]);
        Ok(())
    }

    fn positions(&self, row: &Row, experts: usize) -> Vec<(usize, u64)> {
        let index = self.0.tensors().iter().position(|tensor| tensor.name == row.name);
        vec![(index.unwrap_or(0), 0); experts]
    }

    fn release(&self, row: &Row, rows: Range<usize>) {
        if let Ok((tensor, ty)) = self.tensor(row) {
            self.0.release(tensor, bytes_of(row, rows, ty));
        }
    }
}
