//! Weights repacked so that a lane is a weight row.
//!
//! A panel is 16 rows. Each of its blocks is the 16 GGUF blocks transposed: first each f16 field, as
//! 16 halves, then each 4-byte word of the rest, as 16 words. It is no larger than the original.

use std::ops::Range;

use hf2q_graph::{Error, Weight};
use hf2q_quant::BlockType;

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
    }
}

impl Panels {
    pub fn pack(weight: &Weight, pool: &Pool) -> Result<Self, Error> {
        // The source is released after each piece, so that the two copies are never both in memory.
        const PIECE_BYTES: usize = 2 << 20;
        let (ty, rows, columns) = (weight.ty(), weight.rows(), weight.columns());
        let panel_bytes = weight.row_bytes() * LANES;
        let piece_panels = PIECE_BYTES.div_ceil(panel_bytes);
        let mut words = Region::for_streaming::<u8>(rows.div_ceil(LANES) * panel_bytes, weight.name())?;
        pool.for_each_chunk(words.view_mut::<u8>(), piece_panels * panel_bytes, |piece, panels| {
            let first_row = piece * piece_panels * LANES;
            let piece_rows = first_row..rows.min(first_row + piece_panels * LANES);
            for row in piece_rows.clone() {
                let panel = &mut panels[(row - first_row) / LANES * panel_bytes..][..panel_bytes];
                let blocks = weight.row(row).chunks_exact(ty.block_bytes());
                for (source, target) in blocks.zip(panel.chunks_exact_mut(ty.block_bytes() * LANES)) {
                    place_block(ty, source, row % LANES, target);
                }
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

#[inline]
fn place_block(ty: BlockType, source: &[u8], lane: usize, target: &mut [u8]) {
    let half_bytes = 2 * half_fields(ty);
    let (halves, words) = match ty {
        BlockType::Q6K => (&source[source.len() - half_bytes..], &source[..source.len() - half_bytes]),
        _ => source.split_at(half_bytes),
    };
    let (half_lines, word_lines) = target.split_at_mut(half_bytes * LANES);
    for (half, line) in halves.as_chunks::<2>().0.iter().zip(half_lines.as_chunks_mut::<{ 2 * LANES }>().0) {
        line.as_chunks_mut().0[lane] = *half;
    }
    // Kernels take unsigned codes, so Q8_0's get 128 added.
    let sign_bits = if ty == BlockType::Q8_0 { 0x8080_8080 } else { 0 };
    let word_lines = word_lines.as_chunks_mut::<{ 4 * LANES }>().0;
    for (word, line) in words.as_chunks::<4>().0.iter().zip(word_lines.iter_mut()) {
        line.as_chunks_mut().0[lane] = (u32::from_le_bytes(*word) ^ sign_bits).to_le_bytes();
    }
    if matches!(ty, BlockType::Q5_0 | BlockType::Q5_1) {
        let fifth_bits = &mut word_lines[0].as_chunks_mut().0[lane];
        *fifth_bits = by_quad(u32::from_le_bytes(*fifth_bits));
    }
}

/// Moves column `4q + b`'s bit to bit `q` of byte `b`, so that one shift lines up a quad's four.
fn by_quad(bits: u32) -> [u8; 4] {
    [0, 1, 2, 3].map(|byte| {
        let every_fourth = bits >> byte & 0x1111_1111;
        let pairs = (every_fourth | every_fourth >> 3) & 0x0303_0303;
        let fours = (pairs | pairs >> 6) & 0x000f_000f;
        (fours | fours >> 12) as u8
    })
}
