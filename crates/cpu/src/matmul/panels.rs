//! Weights repacked so that a lane is a weight row.
//!
//! A panel is 16 rows. Each of its blocks is the 16 GGUF blocks transposed: first each f16 field, as
//! 16 halves, then each 4-byte word of the rest, regrouped, as 16 words. It is no larger than the original.

use std::iter::zip;
use std::ops::Range;

use hf2q_graph::{Error, Weight};
use hf2q_quant::BlockType;

use super::regroup::{MAX_WORDS, regroup};
use crate::memory::Region;
use crate::pool::Pool;
use crate::simd::LANES;

pub struct Panels {
    pub ty: BlockType,
    pub rows: usize,
    pub columns: usize,
    words: Region,
}

/// The words of one block of a panel.
pub const fn block_words(ty: BlockType) -> usize {
    ty.block_bytes() * LANES / 4
}

/// How many f16 fields a block has. They come first in a GGUF block, except in Q6_K.
pub const fn half_fields(ty: BlockType) -> usize {
    match ty {
        BlockType::F32 => 0,
        BlockType::F16
        | BlockType::BF16
        | BlockType::Q4_0
        | BlockType::Q5_0
        | BlockType::Q8_0
        | BlockType::Q6K => 1,
        BlockType::Q4_1 | BlockType::Q5_1 | BlockType::Q4K | BlockType::Q5K => 2,
        _ => 0,
    }
}

impl Panels {
    pub fn pack(weight: &Weight, pool: &Pool) -> Result<Self, Error> {
        // The source is released after each piece, so that the two copies are never both in memory.
        const PIECE_BYTES: usize = 2 << 20;
        let (ty, rows, columns) = (weight.ty(), weight.rows(), weight.columns());
        if half_fields(ty) == 0 && ty != BlockType::F32 {
            return Err(Error::Unsupported(ty.to_string()));
        }
        let panel_bytes = weight.row_bytes() * LANES;
        let piece_panels = PIECE_BYTES.div_ceil(panel_bytes);
        let mut words = Region::for_streaming::<u8>(rows.div_ceil(LANES) * panel_bytes, weight.name())?;
        pool.for_each_chunk(words.view_mut::<u8>(), piece_panels * panel_bytes, |piece, panels| {
            let first_row = piece * piece_panels * LANES;
            let piece_rows = first_row..rows.min(first_row + piece_panels * LANES);
            for row in piece_rows.clone() {
                let panel = &mut panels[(row - first_row) / LANES * panel_bytes..][..panel_bytes];
                place_row(ty, weight.row(row), row % LANES, panel);
            }
            weight.release_rows(piece_rows);
        });
        // Reading one piece may have mapped the edges of its neighbours again.
        weight.release_rows(0..rows);
        Ok(Self { ty, rows, columns, words })
    }

    pub fn count(&self) -> usize {
        self.rows.div_ceil(LANES)
    }

    pub fn panel_words(&self) -> usize {
        self.columns / self.ty.block_len() * block_words(self.ty)
    }

    pub fn panels(&self, panels: Range<usize>) -> &[u32] {
        &self.words.view()[panels.start * self.panel_words()..panels.end * self.panel_words()]
    }
}

/// Writes one row into its lane of a panel.
fn place_row(ty: BlockType, row: &[u8], lane: usize, panel: &mut [u8]) {
    // With the type a constant in each arm, the loops over a block unroll.
    macro_rules! for_types {
        ($($ty:ident)+) => { match ty { $(BlockType::$ty => place_blocks(BlockType::$ty, row, lane, panel),)+ _ => {} } };
    }
    for_types!(F32 F16 BF16 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q4K Q5K Q6K);
}

#[inline(always)]
fn place_blocks(ty: BlockType, row: &[u8], lane: usize, panel: &mut [u8]) {
    let half_bytes = 2 * half_fields(ty);
    let mut words = [0; MAX_WORDS];
    for (source, target) in
        zip(row.chunks_exact(ty.block_bytes()), panel.chunks_exact_mut(ty.block_bytes() * LANES))
    {
        let (halves, rest) = match ty {
            BlockType::Q6K => (&source[source.len() - half_bytes..], &source[..source.len() - half_bytes]),
            _ => source.split_at(half_bytes),
        };
        let (half_lines, word_lines) = target.split_at_mut(half_bytes * LANES);
        for (half, line) in zip(halves.as_chunks::<2>().0, half_lines.as_chunks_mut::<{ 2 * LANES }>().0) {
            line.as_chunks_mut().0[lane] = *half;
        }
        bytemuck::cast_slice_mut(&mut words)[..rest.len()].copy_from_slice(rest);
        regroup(ty, &mut words);
        for (word, line) in zip(&words, word_lines.as_chunks_mut::<{ 4 * LANES }>().0) {
            line.as_chunks_mut().0[lane] = word.to_le_bytes();
        }
    }
}
