//! A matmul's input rows, rounded to 8 bits in blocks, or to 16.
//!
//! Rows are stored a tile at a time, and within a tile block by block, so that a kernel reads one
//! stream. After a block's codes come its scale and the sums that the weights' format needs.
//!
//! A block of several groups ends with its *reach*: no partial sum of a group is larger than this times the
//! largest weight. The first row of each small tile holds the largest of all its rows'.

use crate::simd::{Kernel, LANES, SIGNED_CODES, Simd, lanes};

/// The most rows that a kernel takes at once.
pub const TILE_ROWS: usize = 8;

/// A tile may have more rows than are left, so sums have room for a multiple of the largest.
pub const SMALL_TILE_ROWS: usize = 4;

/// Marks a place that only pads a tile.
pub const NO_ROW: u32 = u32::MAX;

/// The offset of codes that take a whole byte.
pub const BYTE_OFFSET: u8 = if SIGNED_CODES { 0 } else { 128 };

/// The bits of a group's sum that go into the second of its two bytes.
pub const LOW_SUM_BITS: usize = 7;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct InputRounding {
    /// Those that share a scale: 16, 32 or 256.
    pub columns: usize,
    /// Those that share a sum: 16 or 32.
    pub group_columns: usize,
    pub sums: InputSums,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InputSums {
    /// For each group, the partial sum to start from when the weights' codes have this offset.
    Starts { offset: u8 },
    /// For weights with minimums. With one group, the scale times the codes' sum. With more, the
    /// groups' sums as pairs of i16: 0 and 2, 1 and 3, 4 and 6, and so on. Where codes are signed, the
    /// sums' high parts as bytes, and then their low parts.
    Plain,
    /// No sums: the codes have 16 bits, from [`round_to_int16`].
    Int16,
}

pub const INT16_COLUMNS: usize = 128;
/// A block's codes, and then its scale.
pub const INT16_WORDS: usize = INT16_COLUMNS / 2 + 1;
pub const INT16_ROUNDING: InputRounding =
    InputRounding { columns: INT16_COLUMNS, group_columns: INT16_COLUMNS, sums: InputSums::Int16 };

/// Scales a block to a Euclidean length just under 2^15. Each code then fits an i16, and by the Cauchy-Schwarz
/// inequality two blocks' dot product fits an i32. The error is about half that of rounding to f16.
#[inline(always)]
pub fn round_to_int16(values: &[f32; INT16_COLUMNS], words: &mut [u32; INT16_WORDS]) {
    const LENGTH: f32 = 32_760.0;
    // A sum with this has the nearest integer in its low bits.
    const ROUNDER: f32 = (3 << 22) as f32;
    let mut squares = [0.0; LANES];
    for values in values.as_chunks::<LANES>().0 {
        for lane in 0..LANES {
            squares[lane] += values[lane] * values[lane];
        }
    }
    let fours: [f32; 4] = std::array::from_fn(|lane| {
        (squares[lane] + squares[lane + 8]) + (squares[lane + 4] + squares[lane + 12])
    });
    let length = ((fours[0] + fours[2]) + (fours[1] + fours[3])).sqrt();
    // Below this the squares lose their precision, and the block is as good as zero.
    let inverse = if length > 1e-15 { LENGTH / length } else { 0.0 };
    let (scale, codes) = words.split_last_mut().expect("a block has words");
    for (code, value) in bytemuck::cast_slice_mut::<_, u16>(codes).iter_mut().zip(values) {
        *code = (value * inverse + ROUNDER).to_bits() as u16;
    }
    *scale = (length / LENGTH).to_bits();
}

/// The words of a rounded block.
pub const fn block_words(columns: usize, groups: usize, has_mins: bool) -> usize {
    columns / 4 + 1 + if has_mins { groups.div_ceil(2) } else { groups } + (groups > 1) as usize
}

/// Whether the reach is filled in. Only x86 has a use for it.
pub const fn has_reach(groups: usize) -> bool {
    !SIGNED_CODES && groups > 1
}

impl InputRounding {
    pub const fn block_words(self) -> usize {
        if matches!(self.sums, InputSums::Int16) {
            return INT16_WORDS;
        }
        block_words(self.columns, self.columns / self.group_columns, matches!(self.sums, InputSums::Plain))
    }

    pub const fn tile_words(self, columns: usize) -> usize {
        columns / self.columns * TILE_ROWS * self.block_words()
    }
}

/// Rounds some rows of `x` into one tile.
pub struct RoundTile<'a> {
    pub rounding: InputRounding,
    pub x: &'a [f32],
    pub columns: usize,
    pub rows: &'a [u32],
    pub tile: &'a mut [u32],
}

impl Kernel for RoundTile<'_> {
    const USES_DOT: bool = true;

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        match (self.rounding.columns, self.rounding.group_columns) {
            (INT16_COLUMNS, _) => self.round_to_int16(),
            (16, _) => self.round::<S, 16, 1>(s),
            (32, _) => self.round::<S, 32, 1>(s),
            (_, 32) => self.round::<S, 256, 8>(s),
            _ => self.round::<S, 256, 16>(s),
        }
    }
}

impl RoundTile<'_> {
    #[inline(always)]
    fn round_to_int16(self) {
        let targets = self.tile.as_chunks_mut().0;
        for (nth, &row) in self.rows.iter().take_while(|&&row| row != NO_ROW).enumerate() {
            let blocks = self.x[row as usize * self.columns..][..self.columns].as_chunks().0;
            for (block, values) in blocks.iter().enumerate() {
                round_to_int16(values, &mut targets[block * TILE_ROWS + nth]);
            }
        }
    }

    #[inline(always)]
    fn round<S: Simd, const COLUMNS: usize, const GROUPS: usize>(self, s: S) {
        let words = self.rounding.block_words();
        for (nth, &row) in self.rows.iter().take_while(|&&row| row != NO_ROW).enumerate() {
            let blocks = self.x[row as usize * self.columns..][..self.columns].as_chunks::<COLUMNS>().0;
            for (block, values) in blocks.iter().enumerate() {
                let target = &mut self.tile[(block * TILE_ROWS + nth) * words..][..words];
                let (codes, rest) = target.split_at_mut(COLUMNS / 4);
                let scale = round_codes(s, values, codes);
                rest[0] = scale.to_bits();
                let mut sums = [[0; 2]; GROUPS];
                for (sums, quads) in sums.iter_mut().zip(codes.chunks_exact(COLUMNS / 4 / GROUPS)) {
                    *sums = half_sums(quads);
                }
                write_sums::<S, GROUPS>(self.rounding.sums, scale, sums, &mut rest[1..]);
                if const { has_reach(GROUPS) } {
                    let reach = reach::<S, GROUPS>(self.rounding.sums, sums, codes);
                    let first_row = nth / SMALL_TILE_ROWS * SMALL_TILE_ROWS;
                    self.tile[(block * TILE_ROWS + nth + 1) * words - 1] = reach;
                    let shared = &mut self.tile[(block * TILE_ROWS + first_row + 1) * words - 1];
                    *shared = reach.max(*shared);
                }
            }
        }
    }
}

/// Writes the codes, from -127 to 127, and returns the scale.
#[inline(always)]
fn round_codes<S: Simd, const COLUMNS: usize>(s: S, values: &[f32; COLUMNS], codes: &mut [u32]) -> f32 {
    let mut largest = s.splat(0.0);
    let mut poison = s.splat(0.0);
    for at in (0..COLUMNS).step_by(LANES) {
        let x = s.load(lanes(values, at));
        largest = s.max(largest, s.max(x, s.sub(s.splat(0.0), x)));
        poison = s.mul_add(x, s.splat(0.0), poison);
    }
    let largest = s.max_lanes(largest);
    // Below this the inverse would overflow, and the block is as good as zero.
    let inverse = s.splat(if largest > 1e-30 { 127.0 / largest } else { 0.0 });
    for (vector, codes) in bytemuck::cast_slice_mut::<_, [i8; LANES]>(codes).iter_mut().enumerate() {
        *codes = s.store_i8(s.round(s.mul(s.load(lanes(values, vector * LANES)), inverse)));
    }
    // A code cannot hold a NaN, so the scale carries it on, and a damaged model shows in its logits.
    largest / 127.0 + s.sum_lanes(poison)
}

/// The sums of the first two and of the last two codes of each quad.
#[inline(always)]
pub fn half_sums(quads: &[u32]) -> [i32; 2] {
    // Codes are made unsigned, so that both halves can be summed in one word without a carry.
    let both: u32 = quads
        .iter()
        .map(|quad| quad ^ 0x8080_8080)
        .map(|quad| (quad & 0x00ff_00ff) + (quad >> 8 & 0x00ff_00ff))
        .sum();
    [both & 0xffff, both >> 16].map(|sum| sum as i32 - 256 * quads.len() as i32)
}

/// The largest sum of the magnitudes that go into one partial sum. Weights with minimums are never negative, so for
/// them it takes the codes of one sign.
#[inline(always)]
fn reach<S: Simd, const GROUPS: usize>(kind: InputSums, sums: [[i32; 2]; GROUPS], codes: &[u32]) -> u32 {
    let mut sizes = [0u32; 64];
    for (size, code) in bytemuck::cast_slice_mut(&mut sizes).iter_mut().zip(bytemuck::cast_slice(codes)) {
        *size = i8::unsigned_abs(*code);
    }
    let mut reach = 0;
    for (sizes, sums) in sizes.chunks_exact(64 / GROUPS).zip(sums) {
        let sizes = half_sums(sizes);
        let of = |size: i32, sum: i32| if kind == InputSums::Plain { (size + sum.abs()) / 2 } else { size };
        reach = reach.max(if S::WIDE_DOT {
            of(sizes[0] + sizes[1], sums[0] + sums[1])
        } else {
            of(sizes[0], sums[0]).max(of(sizes[1], sums[1]))
        });
    }
    reach as u32
}

#[inline(always)]
fn write_sums<S: Simd, const GROUPS: usize>(
    kind: InputSums,
    scale: f32,
    sums: [[i32; 2]; GROUPS],
    target: &mut [u32],
) {
    let total = |group: usize| sums[group][0] + sums[group][1];
    match kind {
        // From its start, a dot product with unsigned codes ends as one with `code - offset`. That
        // always fits an i16, so a narrow partial sum may wrap on the way there.
        InputSums::Starts { offset } => {
            let offset = -i32::from(offset);
            for (target, [low, high]) in target.iter_mut().zip(sums) {
                *target = if S::WIDE_DOT {
                    (offset * (low + high)) as u32
                } else {
                    pair(offset * low, offset * high)
                };
            }
        }
        InputSums::Int16 => {}
        InputSums::Plain if GROUPS == 1 => target[0] = (scale * total(0) as f32).to_bits(),
        InputSums::Plain if SIGNED_CODES => {
            let (high, low) =
                bytemuck::cast_slice_mut::<_, i8>(&mut target[..GROUPS / 2]).split_at_mut(GROUPS);
            for group in 0..GROUPS {
                high[group] = (total(group) >> LOW_SUM_BITS) as i8;
                low[group] = (total(group) & ((1 << LOW_SUM_BITS) - 1)) as i8;
            }
        }
        InputSums::Plain => {
            for (nth, target) in target[..GROUPS / 2].iter_mut().enumerate() {
                let first = nth / 2 * 4 + nth % 2;
                *target = pair(total(first), total(first + 2));
            }
        }
    }
}

#[inline(always)]
pub fn pair(low: i32, high: i32) -> u32 {
    u32::from(low as u16) | u32::from(high as u16) << 16
}
