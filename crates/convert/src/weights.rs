//! A checkpoint's values, on their way into a GGUF file.
//!
//! llama.cpp quantizes from a 16-bit file, not from the checkpoint. To give the same bytes, a matrix
//! is first rounded to the type that such a file would have.

use hf2q_formats::safetensors::{Checkpoint, Tensor};
use hf2q_quant::{BlockType, Isa};

use crate::pipeline::{Piece, Source};
use crate::{Error, Preset, Result};

/// The least magnitude that rounds to infinity in f16.
const F16_OVERFLOW: f32 = 65_520.0;

pub struct Weights<'a> {
    checkpoint: &'a Checkpoint,
    /// The type that matrices pass through. A float preset has none.
    intermediate: Option<BlockType>,
}

impl<'a> Weights<'a> {
    pub fn new(checkpoint: &'a Checkpoint, preset: Preset) -> Weights<'a> {
        let matrices = checkpoint.tensors().values().filter(|tensor| tensor.shape.len() > 1);
        let narrow = matrices.filter_map(|tensor| Some((tensor.shard, tensor.block_type()?)));
        let first = narrow.filter(|(_, ty)| *ty != BlockType::F32).min_by_key(|(shard, _)| *shard);
        let intermediate = first.map_or(BlockType::F16, |(_, ty)| ty);
        Weights { checkpoint, intermediate: Some(intermediate).filter(|_| !preset.base_type().is_float()) }
    }

    fn tensor(&self, name: &str) -> (&Tensor, BlockType) {
        let tensor = &self.checkpoint.tensors()[name];
        (tensor, tensor.block_type().expect("the description has checked each tensor's type"))
    }
}

impl Source for Weights<'_> {
    fn encode(&self, piece: &Piece, source: &str, isa: Option<Isa>, out: &mut [u8]) -> Result<()> {
        let (tensor, stored) = self.tensor(source);
        let (width, target) = (piece.tensor.width(), piece.tensor.ty);
        let (data, row_bytes) = (self.checkpoint.data(tensor), stored.row_bytes(width));
        let transform = piece.tensor.row.origin.transform();
        let mut values = vec![0.0; piece.rows.len() * width];
        for (row, values) in piece.rows.clone().zip(values.chunks_exact_mut(width)) {
            stored.decode(&data[transform.source_row(row) * row_bytes..][..row_bytes], values);
        }

        let rounding = self.intermediate.filter(|ty| *ty != stored && target != BlockType::F32);
        // Magnitudes order as their bits do, with infinity and NaN above all the rest.
        let magnitude = f32::from_bits(values.iter().map(|x| x.abs().to_bits()).fold(0, u32::max));
        if !magnitude.is_finite() {
            return Err(Error::NotFinite { tensor: source.to_owned() });
        }
        if magnitude >= F16_OVERFLOW && [rounding, Some(target)].contains(&Some(BlockType::F16)) {
            return Err(Error::TooLargeForF16 { tensor: source.to_owned(), magnitude });
        }
        if let Some(narrow) = rounding {
            let mut rounded = vec![0; narrow.row_bytes(values.len())];
            narrow.encode_capped(isa, &values, &mut rounded);
            narrow.decode(&rounded, &mut values);
        }
        target.encode_capped(isa, &values, out);
        Ok(())
    }

    fn release(&self, piece: &Piece, source: &str) {
        let (tensor, stored) = self.tensor(source);
        self.checkpoint.release(tensor, 0..stored.row_bytes(piece.rows.end * piece.tensor.width()));
    }
}
