//! How each quantized type's panel block reads as unsigned codes and their factors.
//!
//! A block is cut into groups of quads, four columns each. For every type, a block's product is
//! `scale · Σ multiplier · (start + codes · inputs) + min_scale · Σ min · input sum`, with each sum in integers.

use hf2q_quant::BlockType;

use super::inputs::{Rounding, by_32, by_256};
use super::panels::{block_words, half_fields};
use crate::simd::{LANES, Simd, lanes};

/// A block's factors are vectors, at these places.
pub const SCALE: usize = 0;
pub const MIN_SCALE: usize = 1;
pub const MULTIPLIERS: usize = 2;
/// After the multipliers of a block of 256 with minimums: four vectors of pairs, ordered as [`by_256::SUMS`].
pub const MINS: usize = MULTIPLIERS + 8;
pub const MAX_FACTORS: usize = MULTIPLIERS + 16;

pub type Factors = [[u32; LANES]];

pub trait Format {
    const TYPE: BlockType;
    const ROUNDING: Rounding = if Self::TYPE.block_len() == 32 { Rounding::By32 } else { Rounding::By256 };
    const BLOCK_WORDS: usize = block_words(Self::TYPE);
    const INPUT_WORDS: usize = Self::ROUNDING.block_words();
    const GROUPS: usize = 1;
    const QUADS: usize = 8;
    /// The quads that a narrow partial sum can take before it must be widened.
    const NARROW_QUADS: usize = Self::QUADS;
    const HAS_MINS: bool = half_fields(Self::TYPE) == 2;
    const FACTORS: usize = MULTIPLIERS;

    /// Writes the multipliers, where there are several groups, and the minimums of a block of 256.
    #[inline(always)]
    fn group_factors<S: Simd>(_s: S, _block: &[u32], _factors: &mut Factors) {}

    fn codes<S: Simd>(s: S, block: &[u32], group: usize, quad: usize) -> S::Int;

    /// The input word that a group's partial sum starts from, where its codes have an offset.
    #[inline(always)]
    fn start(_group: usize) -> Option<usize> {
        None
    }

    /// The input word that a group's first quad multiplies.
    #[inline(always)]
    fn first_input(group: usize) -> usize {
        group * Self::QUADS
    }

    #[inline(always)]
    fn factors<S: Simd>(s: S, block: &[u32], factors: &mut Factors) {
        let halves: &[u16] = bytemuck::cast_slice(block);
        factors[SCALE] = bytemuck::cast(s.store(s.load_f16(lanes(halves, 0))));
        if Self::HAS_MINS {
            // K types subtract their minimums, and the others add them.
            let sign = s.splat(if Self::GROUPS > 1 { -1.0 } else { 1.0 });
            factors[MIN_SCALE] = bytemuck::cast(s.store(s.mul(s.load_f16(lanes(halves, LANES)), sign)));
        }
        Self::group_factors(s, block, factors);
    }

    /// From each byte of the block's `word`, the `mask` of the bits from `shift` up.
    #[inline(always)]
    fn bits<S: Simd>(s: S, block: &[u32], word: usize, shift: usize, mask: u8) -> S::Int {
        let words = s.int_load(lanes(block, const { half_fields(Self::TYPE) * LANES / 2 } + word * LANES));
        s.and(s.shift_right(words, shift), s.int_splat(u32::from(mask) * 0x0101_0101))
    }
}

/// A quad of the group of 4-bit or 5-bit codes that starts at the word `first`.
#[inline(always)]
fn nibble_codes<S: Simd, F: Format, const BITS: usize>(
    s: S,
    block: &[u32],
    first: usize,
    quad: usize,
) -> S::Int {
    let low = F::bits(s, block, first + BITS - 4 + quad % 4, quad / 4 * 4, 0xf);
    if BITS == 4 { low } else { s.or(low, s.shift_left(F::bits(s, block, first, quad, 1), 4)) }
}

/// Q4_0, Q4_1, Q5_0 and Q5_1: one group.
pub struct Nibbles<const BITS: usize, const MINS: bool>;

impl<const BITS: usize, const MINS: bool> Format for Nibbles<BITS, MINS> {
    const TYPE: BlockType = match (BITS, MINS) {
        (4, false) => BlockType::Q4_0,
        (4, true) => BlockType::Q4_1,
        (_, false) => BlockType::Q5_0,
        (_, true) => BlockType::Q5_1,
    };
    const NARROW_QUADS: usize = if BITS == 5 && MINS { 4 } else { 8 };

    #[inline(always)]
    fn codes<S: Simd>(s: S, block: &[u32], _group: usize, quad: usize) -> S::Int {
        nibble_codes::<S, Self, BITS>(s, block, 0, quad)
    }

    #[inline(always)]
    fn start(_group: usize) -> Option<usize> {
        (!MINS).then_some(if BITS == 4 { by_32::START_8 } else { by_32::START_16 })
    }
}

/// Q8_0 for a wide dot product.
pub struct Q8Bytes;

impl Format for Q8Bytes {
    const TYPE: BlockType = BlockType::Q8_0;

    #[inline(always)]
    fn codes<S: Simd>(s: S, block: &[u32], _group: usize, quad: usize) -> S::Int {
        Self::bits(s, block, quad, 0, 0xff)
    }

    #[inline(always)]
    fn start(_group: usize) -> Option<usize> {
        Some(by_32::START_128)
    }
}

/// Q8_0 for a narrow dot product, which whole bytes would overflow: a group for the low nibbles, and
/// one for the high nibbles, worth 16 times as much.
pub struct Q8Nibbles;

impl Format for Q8Nibbles {
    const TYPE: BlockType = BlockType::Q8_0;
    const GROUPS: usize = 2;
    const FACTORS: usize = MULTIPLIERS + 2;

    #[inline(always)]
    fn group_factors<S: Simd>(s: S, _block: &[u32], factors: &mut Factors) {
        factors[MULTIPLIERS] = s.int_store(s.multiplier(s.int_splat(1), 0));
        factors[MULTIPLIERS + 1] = s.int_store(s.multiplier(s.int_splat(16), 0));
    }

    #[inline(always)]
    fn codes<S: Simd>(s: S, block: &[u32], group: usize, quad: usize) -> S::Int {
        Self::bits(s, block, quad, 4 * group, 0xf)
    }

    #[inline(always)]
    fn start(group: usize) -> Option<usize> {
        (group == 1).then_some(by_32::START_8)
    }

    #[inline(always)]
    fn first_input(_group: usize) -> usize {
        0
    }
}

/// Q4_K and Q5_K: three words of 6-bit multipliers and minimums, then eight groups.
pub struct AffineK<const BITS: usize>;

impl<const BITS: usize> Format for AffineK<BITS> {
    const TYPE: BlockType = if BITS == 4 { BlockType::Q4K } else { BlockType::Q5K };
    const GROUPS: usize = 8;
    const NARROW_QUADS: usize = if BITS == 4 { 8 } else { 4 };
    const FACTORS: usize = MINS + 4;

    #[inline(always)]
    fn group_factors<S: Simd>(s: S, block: &[u32], factors: &mut Factors) {
        // Word 0 is for multipliers and word 1 for minimums: the first four, and the top bits of the
        // last four, whose low nibbles are in word 2.
        let mut fours = [[s.int_splat(0); 2]; 2];
        for (word, fours) in fours.iter_mut().enumerate() {
            let last = s.or(Self::bits(s, block, 2, 4 * word, 0xf), Self::bits(s, block, word, 2, 0x30));
            *fours = [Self::bits(s, block, word, 0, 0x3f), last];
        }
        let [multipliers, mins] = fours;
        for group in 0..8 {
            factors[MULTIPLIERS + group] = s.int_store(s.multiplier(multipliers[group / 4], group % 4));
        }
        for pair in 0..4 {
            factors[MINS + pair] =
                s.int_store(s.and(s.shift_right(mins[pair / 2], pair % 2 * 8), s.int_splat(0x00ff_00ff)));
        }
    }

    #[inline(always)]
    fn codes<S: Simd>(s: S, block: &[u32], group: usize, quad: usize) -> S::Int {
        nibble_codes::<S, Self, BITS>(s, block, 3 + group * BITS, quad)
    }
}

/// Q6_K: four words of signed multipliers, then sixteen groups.
pub struct Q6K;

impl Format for Q6K {
    const TYPE: BlockType = BlockType::Q6K;
    const GROUPS: usize = 16;
    const QUADS: usize = 4;
    const FACTORS: usize = MULTIPLIERS + 16;

    #[inline(always)]
    fn group_factors<S: Simd>(s: S, block: &[u32], factors: &mut Factors) {
        for word in 0..4 {
            let bytes = Self::bits(s, block, word, 0, 0xff);
            for byte in 0..4 {
                factors[MULTIPLIERS + 4 * word + byte] = s.int_store(s.multiplier(bytes, byte));
            }
        }
    }

    #[inline(always)]
    fn codes<S: Simd>(s: S, block: &[u32], group: usize, quad: usize) -> S::Int {
        let first = 4 + 3 * group;
        if quad < 3 {
            return Self::bits(s, block, first + quad, 0, 0x3f);
        }
        let low = s.or(Self::bits(s, block, first, 6, 0x03), Self::bits(s, block, first + 1, 4, 0x0c));
        s.or(low, Self::bits(s, block, first + 2, 2, 0x30))
    }

    #[inline(always)]
    fn start(group: usize) -> Option<usize> {
        Some(by_256::STARTS_32 + group)
    }
}
