//! How each quantized type is stored in a panel, and how it reads there as codes and factors.
//!
//! A panel's block is 16 GGUF blocks transposed: first each field of the head, such as an f16 scale,
//! and then each 4-byte word of the rest. Bits are regrouped so that a kernel takes them apart with a
//! few constant shifts.

mod codebooks;
mod k;
mod runs;
mod small;
mod ternary;

use std::iter::zip;

pub use self::codebooks::{Indexed, Iq1M, Iq1S, Iq2S, Iq2Xs, Iq2Xxs, Iq3S, Iq3Xxs};
pub use self::k::{Iq4Xs, Q2K, Q3K, Q4K, Q5K, Q6K};
pub use self::small::{Iq4Nl, Mxfp4, Nvfp4, Q1_0, Q2_0, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0};
pub use self::ternary::{Tq1_0, Tq2_0};
use super::shapes::BlockShape;
use crate::simd::{LANES, Simd, lanes};

const EACH_BYTE: u32 = 0x0101_0101;

/// The most words that a block has after its head.
const MAX_WORDS: usize = 52;

pub trait PanelFormat {
    type Shape: BlockShape;
    /// A block may be several of its shape's, which are then its *parts*.
    const COLUMNS: usize = Self::Shape::COLUMNS;
    const FIELDS: usize = if Self::Shape::HAS_MINS { 2 } else { 1 };
    const FIELD_BYTES: usize = 2;
    const WORDS: usize;
    /// The weights that codes stand for, where they are not the code less [`OFFSET`](Self::OFFSET).
    const VALUES: Option<[i8; 16]> = None;
    /// Added to a weight, it gives the number that a dot product takes.
    const OFFSET: u8 = 0;
    /// The most rows that are multiplied without unpacking. Above 2 they need tiles of their own, which add to the
    /// compile time, so only the commonest types have those. It is 0 for a block of several parts.
    const STREAMED_ROWS: usize = 2;

    const HEAD_WORDS: usize = Self::FIELDS * Self::FIELD_BYTES * LANES / 4;
    const BLOCK_WORDS: usize = Self::HEAD_WORDS + Self::WORDS * LANES;

    /// Writes the words of a GGUF block, and returns its head's fields.
    fn regroup(stored: &[u8], words: &mut [u32]) -> [u16; 2];

    /// Rearranges a panel's block across its lanes, once they all have their words.
    fn finish(_lines: &mut [[u32; LANES]]) {}

    #[inline(always)]
    fn scale<S: Simd>(s: S, block: PanelBlock, _part: usize) -> S::F32 {
        block.half(s, 0)
    }

    /// Those of the `four`th four groups, as signed bytes.
    #[inline(always)]
    fn multipliers<S: Simd>(s: S, _block: PanelBlock, _four: usize) -> S::Int {
        s.int_splat(EACH_BYTE)
    }

    /// Those of the `four`th four groups, as unsigned bytes.
    #[inline(always)]
    fn mins<S: Simd>(s: S, _block: PanelBlock, _four: usize) -> S::Int {
        s.int_splat(0)
    }

    /// `run` counts through all the block's parts.
    fn codes<S: Simd>(s: S, block: PanelBlock, run: usize, quad: usize) -> S::Int;
}

/// One block of a panel.
#[derive(Clone, Copy)]
pub struct PanelBlock<'a> {
    head: &'a [u32],
    words: &'a [[u32; LANES]],
}

impl<'a> PanelBlock<'a> {
    #[inline(always)]
    pub fn new<F: PanelFormat>(words: &'a [u32]) -> Self {
        let (head, words) = words[..F::BLOCK_WORDS].split_at(F::HEAD_WORDS);
        Self { head, words: words.as_chunks().0 }
    }

    #[inline(always)]
    pub fn half<S: Simd>(self, s: S, field: usize) -> S::F32 {
        s.load_f16(lanes(bytemuck::cast_slice(self.head), field * LANES))
    }

    #[inline(always)]
    fn word<S: Simd>(self, s: S, word: usize) -> S::Int {
        s.int_load(&self.words[word])
    }

    /// From each byte of a word, the `mask` of the bits from `shift` up.
    #[inline(always)]
    fn bits<S: Simd>(self, s: S, word: usize, shift: usize, mask: u8) -> S::Int {
        s.byte_bits(self.word(s, word), shift, mask)
    }
}

pub fn finish<F: PanelFormat>(panel: &mut [u32]) {
    for block in panel.chunks_exact_mut(F::BLOCK_WORDS) {
        F::finish(block[F::HEAD_WORDS..].as_chunks_mut().0);
    }
}

/// Writes one row, whose blocks have `block_bytes`, into its lane of a panel.
pub fn place_row<F: PanelFormat>(row: &[u8], block_bytes: usize, lane: usize, panel: &mut [u32]) {
    assert!(lane < LANES);
    let mut words = [0; MAX_WORDS];
    for (stored, target) in zip(row.chunks_exact(block_bytes), panel.chunks_exact_mut(F::BLOCK_WORDS)) {
        let fields = F::regroup(stored, &mut words[..F::WORDS]);
        let (head, lines) = target.split_at_mut(F::HEAD_WORDS);
        let head: &mut [u8] = bytemuck::cast_slice_mut(head);
        for (nth, field) in fields[..F::FIELDS].iter().enumerate() {
            head[(nth * LANES + lane) * F::FIELD_BYTES..][..F::FIELD_BYTES]
                .copy_from_slice(&field.to_le_bytes()[..F::FIELD_BYTES]);
        }
        for (line, word) in zip(lines.as_chunks_mut::<LANES>().0, &words[..F::WORDS]) {
            line[lane] = *word;
        }
    }
}

/// The value that is stored from the byte `at` on.
#[inline(always)]
fn read<T: bytemuck::Pod>(stored: &[u8], at: usize) -> T {
    bytemuck::pod_read_unaligned(&stored[at..at + size_of::<T>()])
}

#[inline(always)]
fn copy_words(stored: &[u8], at: usize, words: &mut [u32]) {
    let len = size_of_val(words);
    bytemuck::cast_slice_mut(words).copy_from_slice(&stored[at..at + len]);
}
