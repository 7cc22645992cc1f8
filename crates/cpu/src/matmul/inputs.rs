//! A matmul's input rows, rounded to 8 bits in blocks as long as the weights' own.
//!
//! Rows are stored a tile at a time, and within a tile block by block, so that a kernel reads one
//! stream. After a block's codes come its scale and the sums that the weight formats need.

use crate::simd::{Kernel, LANES, Simd, lanes, math};

/// The most rows that a kernel takes at once.
pub const TILE_ROWS: usize = 8;

/// The two lengths of block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rounding {
    By32,
    By256,
}

/// Where things are in a block of 32, in words.
pub mod by_32 {
    /// The scale times the sum of the codes, for weights with a minimum.
    pub const SUM: usize = 9;
    /// The partial sum to start from, for weights whose codes are offset by 8, 16 and 128.
    pub const START_8: usize = 10;
    pub const START_16: usize = 11;
    pub const START_128: usize = 12;
    pub const WORDS: usize = 13;
}

/// Where things are in a block of 256, in words.
pub mod by_256 {
    /// The sums of each 32 codes as pairs of i16: groups 0 and 2, 1 and 3, 4 and 6, 5 and 7.
    pub const SUMS: usize = 65;
    /// For each 16 codes, the partial sum to start from for weights whose codes are offset by 32.
    pub const STARTS_32: usize = 69;
    pub const WORDS: usize = 85;
}

impl Rounding {
    pub const ALL: [Self; 2] = [Self::By32, Self::By256];

    pub const fn columns(self) -> usize {
        match self {
            Self::By32 => 32,
            Self::By256 => 256,
        }
    }

    /// The word that holds a block's scale, which follows its codes.
    pub const fn scale_word(self) -> usize {
        self.columns() / 4
    }

    pub const fn block_words(self) -> usize {
        match self {
            Self::By32 => by_32::WORDS,
            Self::By256 => by_256::WORDS,
        }
    }

    pub const fn tile_words(self, columns: usize) -> usize {
        columns / self.columns() * TILE_ROWS * self.block_words()
    }
}

/// Rounds up to [`TILE_ROWS`] rows into one tile.
pub struct RoundTile<'a> {
    pub rounding: Rounding,
    pub rows: &'a [f32],
    pub columns: usize,
    pub tile: &'a mut [u32],
}

impl Kernel for RoundTile<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let words = self.rounding.block_words();
        for (row, values) in self.rows.chunks_exact(self.columns).enumerate() {
            for (block, values) in values.chunks_exact(self.rounding.columns()).enumerate() {
                let target = &mut self.tile[(block * TILE_ROWS + row) * words..][..words];
                match self.rounding {
                    Rounding::By32 => round_32(s, values, target),
                    Rounding::By256 => round_256(s, values, target),
                }
            }
        }
    }
}

#[inline(always)]
fn round_32<S: Simd>(s: S, values: &[f32], target: &mut [u32]) {
    let scale = round_codes::<S, 32>(s, values, target);
    let sums = half_sums(&target[..8]);
    target[by_32::SUM] = (scale * (sums[0] + sums[1]) as f32).to_bits();
    for (word, offset) in [(by_32::START_8, 8), (by_32::START_16, 16), (by_32::START_128, 128)] {
        target[word] = start::<S>(sums, offset);
    }
}

#[inline(always)]
fn round_256<S: Simd>(s: S, values: &[f32], target: &mut [u32]) {
    round_codes::<S, 256>(s, values, target);
    let mut totals = [0; 8];
    for group in 0..16 {
        let sums = half_sums(&target[4 * group..][..4]);
        target[by_256::STARTS_32 + group] = start::<S>(sums, 32);
        totals[group / 2] += sums[0] + sums[1];
    }
    for (word, first) in [0, 1, 4, 5].into_iter().enumerate() {
        target[by_256::SUMS + word] = pair(totals[first], totals[first + 2]);
    }
}

/// Writes the codes, from -127 to 127, and the scale, which it also returns.
#[inline(always)]
fn round_codes<S: Simd, const COLUMNS: usize>(s: S, values: &[f32], target: &mut [u32]) -> f32 {
    let (mut largest, mut poison) = (s.splat(0.0), s.splat(0.0));
    for at in (0..COLUMNS).step_by(LANES) {
        let x = s.load(lanes(values, at));
        largest = s.max(largest, s.max(x, s.sub(s.splat(0.0), x)));
        poison = s.mul_add(x, s.splat(0.0), poison);
    }
    let largest = math::max_lanes(s, largest);
    // Below this the inverse would overflow, and the block is as good as zero.
    let inverse = s.splat(if largest > 1e-30 { 127.0 / largest } else { 0.0 });
    let codes: &mut [[i8; LANES]] = bytemuck::cast_slice_mut(&mut target[..COLUMNS / 4]);
    for (vector, codes) in codes.iter_mut().enumerate() {
        *codes = s.store_i8(s.round(s.mul(s.load(lanes(values, vector * LANES)), inverse)));
    }
    // A code cannot hold a NaN, so the scale carries it on, and a damaged model shows in its logits.
    let scale = largest / 127.0 + math::sum_lanes(s, poison);
    target[COLUMNS / 4] = scale.to_bits();
    scale
}

/// The sums of the first two and of the last two codes of each quad.
#[inline(always)]
fn half_sums(quads: &[u32]) -> [i32; 2] {
    // Codes are made unsigned, so that both halves can be summed in one word without a carry.
    let both: u32 = quads
        .iter()
        .map(|quad| quad ^ 0x8080_8080)
        .map(|quad| (quad & 0x00ff_00ff) + (quad >> 8 & 0x00ff_00ff))
        .sum();
    [both & 0xffff, both >> 16].map(|sum| sum as i32 - 256 * quads.len() as i32)
}

/// Starting from this, a dot product with unsigned codes ends as one with `code - offset`. That always
/// fits an i16, so a narrow partial sum may wrap on the way there.
#[inline(always)]
fn start<S: Simd>(sums: [i32; 2], offset: i32) -> u32 {
    if S::WIDE_DOT {
        (-offset * (sums[0] + sums[1])) as u32
    } else {
        pair(-offset * sums[0], -offset * sums[1])
    }
}

#[inline(always)]
fn pair(low: i32, high: i32) -> u32 {
    u32::from(low as u16) | u32::from(high as u16) << 16
}
