//! The types whose weights are -1, 0 and 1 times one scale.

use super::runs::{self, stored_pairs};
use super::{PanelBlock, PanelFormat, copy_words, read};
use crate::matmul::shapes::Centred16x16;
use crate::simd::Simd;

pub struct Tq2_0;

impl PanelFormat for Tq2_0 {
    type Shape = Centred16x16;
    const WORDS: usize = 16;
    const OFFSET: u8 = 1;

    #[inline(always)]
    fn regroup(stored: &[u8], words: &mut [u32]) -> [u16; 2] {
        let codes = read(stored, 0);
        runs::pack::<2>(words, |run, quad| stored_pairs(&codes, run, quad));
        [read(stored, 64), 0]
    }

    #[inline(always)]
    fn codes<S: Simd>(s: S, block: PanelBlock, run: usize, quad: usize) -> S::Int {
        runs::quad::<S, 2>(s, block, 2 * run, quad)
    }
}

/// A byte is a fraction of 256, whose digits in base 3 are codes.
pub struct Tq1_0;

/// For each quad, its word and the power of 3 that brings its digit first. Eight words hold five digits,
/// then four words five, then one word four.
const DIGITS: [(usize, u32); 64] = {
    let mut digits = [(0, 0); 64];
    let mut quad = 0;
    while quad < 64 {
        let (word, digit) = match quad {
            0..40 => (quad % 8, quad / 8),
            40..60 => (8 + quad % 4, (quad - 40) / 4),
            _ => (12, quad - 60),
        };
        digits[quad] = (word, 3u32.pow(digit as u32));
        quad += 1;
    }
    digits
};

impl PanelFormat for Tq1_0 {
    type Shape = Centred16x16;
    const WORDS: usize = 13;
    const OFFSET: u8 = 1;
    const STREAMED_ROWS: usize = 0;

    #[inline(always)]
    fn regroup(stored: &[u8], words: &mut [u32]) -> [u16; 2] {
        copy_words(stored, 0, words);
        [read(stored, 52), 0]
    }

    #[inline(always)]
    fn codes<S: Simd>(s: S, block: PanelBlock, run: usize, quad: usize) -> S::Int {
        let (word, power) = DIGITS[8 * run + quad];
        let bytes = block.word(s, word);
        s.or(s.shift_right(digits(s, bytes, power), 8), digits(s, s.shift_right(bytes, 8), power))
    }
}

/// The digits of the even bytes, each in the byte above, which gives the products room.
#[inline(always)]
fn digits<S: Simd>(s: S, bytes: S::Int, power: u32) -> S::Int {
    let even = s.int_splat(0x00ff_00ff);
    let fractions = s.and(s.int_mul(s.and(bytes, even), s.int_splat(power)), even);
    s.and(s.int_add(fractions, s.int_add(fractions, fractions)), s.int_splat(0x0300_0300))
}
