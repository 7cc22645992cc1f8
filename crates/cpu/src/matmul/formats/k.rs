//! The types whose blocks of 256 have a multiplier for each group. Those come first, and then the runs.

use hf2q_quant::codebook::IQ4;

use super::runs::{self, stored_pairs};
use super::{EACH_BYTE, PanelBlock, PanelFormat, copy_words, read};
use crate::matmul::inputs::{BYTE_OFFSET, TILE_ROWS};
use crate::matmul::shapes::{Affine8x32, Affine8x32Big, Affine16x16, BlockShape, Bytes8x32, Centred16x16};
use crate::simd::Simd;

/// Each group has a byte, with its multiplier in the low nibble and its minimum in the high one.
pub struct Q2K;

impl PanelFormat for Q2K {
    type Shape = Affine16x16;
    const WORDS: usize = 4 + 16;

    #[inline(always)]
    fn regroup(stored: &[u8], words: &mut [u32]) -> [u16; 2] {
        let codes = read(stored, 16);
        copy_words(stored, 0, &mut words[..4]);
        runs::pack::<2>(&mut words[4..], |run, quad| stored_pairs(&codes, run, quad));
        read(stored, 80)
    }

    #[inline(always)]
    fn multipliers<S: Simd>(s: S, block: PanelBlock, four: usize) -> S::Int {
        block.bits(s, four, 0, 0xf)
    }

    #[inline(always)]
    fn mins<S: Simd>(s: S, block: PanelBlock, four: usize) -> S::Int {
        block.bits(s, four, 4, 0xf)
    }

    #[inline(always)]
    fn codes<S: Simd>(s: S, block: PanelBlock, run: usize, quad: usize) -> S::Int {
        runs::quad::<S, 2>(s, block, 4 + 2 * run, quad)
    }
}

/// The multipliers have two words of low nibbles, and one of top bits that also take 32 away.
pub struct Q3K;

impl PanelFormat for Q3K {
    type Shape = Centred16x16;
    const WORDS: usize = 3 + 24;
    const OFFSET: u8 = 4;

    #[inline(always)]
    fn regroup(stored: &[u8], words: &mut [u32]) -> [u16; 2] {
        let top: [u32; 8] = read(stored, 0);
        let low = read(stored, 32);
        copy_words(stored, 96, &mut words[..3]);
        runs::pack::<3>(&mut words[3..], |run, quad| {
            stored_pairs(&low, run, quad) | (top[quad] >> run & EACH_BYTE) << 2
        });
        [read(stored, 108), 0]
    }

    #[inline(always)]
    fn multipliers<S: Simd>(s: S, block: PanelBlock, four: usize) -> S::Int {
        const TOPS: [u8; 16] = [0xe0, 0xf0, 0, 0x10, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
        s.or(block.bits(s, four % 2, four / 2 * 4, 0xf), s.lookup(&TOPS, block.bits(s, 2, 2 * four, 3)))
    }

    #[inline(always)]
    fn codes<S: Simd>(s: S, block: PanelBlock, run: usize, quad: usize) -> S::Int {
        runs::quad::<S, 3>(s, block, 3 + 3 * run, quad)
    }
}

pub type Q4K = AffineKFormat<4, Affine8x32>;
pub type Q5K = AffineKFormat<5, Affine8x32Big>;

/// Three words hold multipliers and minimums of 6 bits.
pub struct AffineKFormat<const BITS: usize, H>(H);

impl<const BITS: usize, H: BlockShape> PanelFormat for AffineKFormat<BITS, H> {
    type Shape = H;
    const WORDS: usize = 3 + 8 * BITS;
    const STREAMED_ROWS: usize = TILE_ROWS;

    /// GGUF has any eight words of fifth bits, then eight words for each two runs.
    #[inline(always)]
    fn regroup(stored: &[u8], words: &mut [u32]) -> [u16; 2] {
        let top: [u32; 8] = read(stored, 16);
        let low: [u32; 32] = read(stored, 16 + 32 * (BITS - 4));
        copy_words(stored, 4, &mut words[..3]);
        runs::pack::<BITS>(&mut words[3..], |run, quad| {
            low[run / 2 * 8 + quad] >> (run % 2 * 4) & (0xf * EACH_BYTE) | (top[quad] >> run & EACH_BYTE) << 4
        });
        read(stored, 0)
    }

    #[inline(always)]
    fn multipliers<S: Simd>(s: S, block: PanelBlock, four: usize) -> S::Int {
        six_bits(s, block, 0, four)
    }

    #[inline(always)]
    fn mins<S: Simd>(s: S, block: PanelBlock, four: usize) -> S::Int {
        six_bits(s, block, 1, four)
    }

    #[inline(always)]
    fn codes<S: Simd>(s: S, block: PanelBlock, run: usize, quad: usize) -> S::Int {
        runs::quad::<S, BITS>(s, block, 3 + run * BITS, quad)
    }
}

/// `word` has the first four, and the top bits of the last four, whose low nibbles are in word 2.
#[inline(always)]
fn six_bits<S: Simd>(s: S, block: PanelBlock, word: usize, four: usize) -> S::Int {
    match four {
        0 => block.bits(s, word, 0, 0x3f),
        _ => s.or(block.bits(s, 2, 4 * word, 0xf), block.bits(s, word, 2, 0x30)),
    }
}

pub struct Q6K;

impl PanelFormat for Q6K {
    type Shape = Centred16x16;
    const WORDS: usize = 4 + 48;
    const STREAMED_ROWS: usize = TILE_ROWS;
    const OFFSET: u8 = 32;

    /// GGUF has 32 words of low nibbles and 16 of top bit pairs.
    #[inline(always)]
    fn regroup(stored: &[u8], words: &mut [u32]) -> [u16; 2] {
        let low: [u32; 32] = read(stored, 0);
        let top = read(stored, 128);
        copy_words(stored, 192, &mut words[..4]);
        runs::pack::<6>(&mut words[4..], |run, quad| {
            let low = low[run / 4 * 16 + run % 2 * 8 + quad] >> (run / 2 % 2 * 4);
            low & (0xf * EACH_BYTE) | stored_pairs(&top, run, quad) << 4
        });
        [read(stored, 208), 0]
    }

    #[inline(always)]
    fn multipliers<S: Simd>(s: S, block: PanelBlock, four: usize) -> S::Int {
        block.word(s, four)
    }

    #[inline(always)]
    fn codes<S: Simd>(s: S, block: PanelBlock, run: usize, quad: usize) -> S::Int {
        runs::quad::<S, 6>(s, block, 4 + 6 * run, quad)
    }
}

/// The multipliers are widened from 6 bits to bytes.
pub struct Iq4Xs;

impl PanelFormat for Iq4Xs {
    type Shape = Bytes8x32;
    const WORDS: usize = 2 + 32;
    const VALUES: Option<[i8; 16]> = Some(IQ4);
    const OFFSET: u8 = BYTE_OFFSET;
    const STREAMED_ROWS: usize = TILE_ROWS;

    #[inline(always)]
    fn regroup(stored: &[u8], words: &mut [u32]) -> [u16; 2] {
        let top: u16 = read(stored, 2);
        let low: u32 = read(stored, 4);
        for (group, multiplier) in bytemuck::cast_slice_mut(&mut words[..2]).iter_mut().enumerate() {
            *multiplier = ((low >> (4 * group) & 0xf) as i8 | ((top >> (2 * group) & 3) as i8) << 4) - 32;
        }
        copy_words(stored, 8, &mut words[2..]);
        read(stored, 0)
    }

    #[inline(always)]
    fn multipliers<S: Simd>(s: S, block: PanelBlock, four: usize) -> S::Int {
        block.word(s, four)
    }

    #[inline(always)]
    fn codes<S: Simd>(s: S, block: PanelBlock, run: usize, quad: usize) -> S::Int {
        runs::quad::<S, 4>(s, block, 2 + 4 * run, quad)
    }
}
