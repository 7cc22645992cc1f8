//! The types with a float scale for each 128 columns or fewer, and no multipliers.

use hf2q_quant::codebook::{FP4, IQ4};

use super::{EACH_BYTE, PanelBlock, PanelFormat, copy_words, read, runs};
use crate::matmul::inputs::{BYTE_OFFSET, TILE_ROWS};
use crate::matmul::shapes::{Affine32, BlockShape, Bytes32, Centred16, Centred32};
use crate::simd::{Simd, lanes};

pub type Q4_0 = LegacyQuant<4, Centred32>;
pub type Q4_1 = LegacyQuant<4, Affine32>;
pub type Q5_0 = LegacyQuant<5, Centred32>;
pub type Q5_1 = LegacyQuant<5, Affine32>;

pub struct LegacyQuant<const BITS: usize, H>(H);

impl<const BITS: usize, H: BlockShape> PanelFormat for LegacyQuant<BITS, H> {
    type Shape = H;
    const WORDS: usize = BITS;
    const OFFSET: u8 = 1 << (BITS - 1);
    const STREAMED_ROWS: usize = if BITS == 4 && !H::HAS_MINS { TILE_ROWS } else { 2 };

    #[inline(always)]
    fn regroup(stored: &[u8], words: &mut [u32]) -> [u16; 2] {
        copy_words(stored, 2 * Self::FIELDS, words);
        if BITS == 5 {
            words[0] = runs::by_quad(words[0]);
        }
        read(stored, 0)
    }

    #[inline(always)]
    fn codes<S: Simd>(s: S, block: PanelBlock, _run: usize, quad: usize) -> S::Int {
        runs::quad::<S, BITS>(s, block, 0, quad)
    }
}

pub struct Q8_0;

impl PanelFormat for Q8_0 {
    type Shape = Bytes32;
    const WORDS: usize = 8;
    const STREAMED_ROWS: usize = TILE_ROWS;
    const OFFSET: u8 = BYTE_OFFSET;

    #[inline(always)]
    fn regroup(stored: &[u8], words: &mut [u32]) -> [u16; 2] {
        copy_words(stored, 2, words);
        for word in words.iter_mut() {
            *word ^= u32::from(BYTE_OFFSET) * EACH_BYTE;
        }
        read(stored, 0)
    }

    #[inline(always)]
    fn codes<S: Simd>(s: S, block: PanelBlock, _run: usize, quad: usize) -> S::Int {
        block.word(s, quad)
    }
}

pub struct Iq4Nl;

impl PanelFormat for Iq4Nl {
    type Shape = Bytes32;
    const WORDS: usize = 4;
    const VALUES: Option<[i8; 16]> = Some(IQ4);
    const OFFSET: u8 = BYTE_OFFSET;

    #[inline(always)]
    fn regroup(stored: &[u8], words: &mut [u32]) -> [u16; 2] {
        Q4_0::regroup(stored, words)
    }

    #[inline(always)]
    fn codes<S: Simd>(s: S, block: PanelBlock, run: usize, quad: usize) -> S::Int {
        Q4_0::codes(s, block, run, quad)
    }
}

/// The largest of [`FP4`], which are doubled to make them integers.
const FP4_OFFSET: u8 = 12;

pub struct Mxfp4;

impl PanelFormat for Mxfp4 {
    type Shape = Centred32;
    const FIELD_BYTES: usize = 1;
    const WORDS: usize = 4;
    const VALUES: Option<[i8; 16]> = Some(FP4);
    const OFFSET: u8 = FP4_OFFSET;

    /// The exponent loses 1, for the doubled values. A scale too small for a normal f32 becomes 0.
    #[inline(always)]
    fn regroup(stored: &[u8], words: &mut [u32]) -> [u16; 2] {
        copy_words(stored, 1, words);
        [stored[0].saturating_sub(1).into(), 0]
    }

    #[inline(always)]
    fn scale<S: Simd>(s: S, block: PanelBlock, _part: usize) -> S::F32 {
        s.as_f32(s.shift_left(s.load_bytes(lanes(bytemuck::cast_slice(block.head), 0)), 23))
    }

    #[inline(always)]
    fn codes<S: Simd>(s: S, block: PanelBlock, run: usize, quad: usize) -> S::Int {
        Q4_0::codes(s, block, run, quad)
    }
}

/// A word of four E4M3 scales, then two words for each part.
pub struct Nvfp4;

impl PanelFormat for Nvfp4 {
    type Shape = Centred16;
    const COLUMNS: usize = 64;
    const FIELDS: usize = 0;
    const WORDS: usize = 9;
    const VALUES: Option<[i8; 16]> = Some(FP4);
    const OFFSET: u8 = FP4_OFFSET;
    const STREAMED_ROWS: usize = 0;

    #[inline(always)]
    fn regroup(stored: &[u8], words: &mut [u32]) -> [u16; 2] {
        copy_words(stored, 0, words);
        // The format reads this NaN as 0.
        words[0] =
            u32::from_le_bytes(words[0].to_le_bytes().map(|scale| if scale == 0x7f { 0 } else { scale }));
        [0; 2]
    }

    /// In an f32's place the bits are worth 2^-120 of their value, and the values are doubled.
    #[inline(always)]
    fn scale<S: Simd>(s: S, block: PanelBlock, part: usize) -> S::F32 {
        let bits = s.and(s.shift_right(block.word(s, 0), 8 * part), s.int_splat(0x7f));
        s.mul(s.as_f32(s.shift_left(bits, 20)), s.splat((1u128 << 119) as f32))
    }

    #[inline(always)]
    fn codes<S: Simd>(s: S, block: PanelBlock, run: usize, quad: usize) -> S::Int {
        block.bits(s, 1 + 2 * run + quad % 2, quad / 2 * 4, 0xf)
    }
}

pub type Q1_0 = Narrow<1>;
pub type Q2_0 = Narrow<2>;

/// Sixteen bytes of codes, a column after another.
pub struct Narrow<const BITS: usize>;

impl<const BITS: usize> PanelFormat for Narrow<BITS> {
    type Shape = Centred32;
    const COLUMNS: usize = 128 / BITS;
    const WORDS: usize = 4;
    const VALUES: Option<[i8; 16]> =
        if BITS == 1 { Some([-1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]) } else { None };
    const OFFSET: u8 = 1;
    const STREAMED_ROWS: usize = 0;

    #[inline(always)]
    fn regroup(stored: &[u8], words: &mut [u32]) -> [u16; 2] {
        runs::pack::<BITS>(words, |run, quad| {
            let first_bit = (32 * run + 4 * quad) * BITS;
            let codes = u32::from(stored[2 + first_bit / 8] >> (first_bit % 8));
            (0..4).fold(0, |word, byte| word | (codes >> (byte * BITS)) << (8 * byte))
        });
        read(stored, 0)
    }

    #[inline(always)]
    fn codes<S: Simd>(s: S, block: PanelBlock, run: usize, quad: usize) -> S::Int {
        runs::quad::<S, BITS>(s, block, run * BITS, quad)
    }
}
