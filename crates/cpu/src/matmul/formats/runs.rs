//! How a run's eight quads of codes are packed into as many words as a code has bits.
//!
//! | bits | in each byte of the words |
//! | --- | --- |
//! | 1, 2 | the quads in turn, from the low bits up |
//! | 3 | two quads in each word; above them, the low bits of quad 6, those of quad 7, and both top bits |
//! | 4 | quad `j` in the low nibble of word `j`, and quad `j + 4` in its high one |
//! | 5 | a word of fifth bits, as for 1, then as for 4 |
//! | 6 | for each four quads three words, each with a quad and above it a third of the fourth |

use std::array::from_fn;

use super::{EACH_BYTE, PanelBlock};
use crate::simd::Simd;

/// Packs each run in turn. `quad` is given the run and the quad, and may leave any bits above the codes'.
#[inline(always)]
pub fn pack<const BITS: usize>(words: &mut [u32], quad: impl Fn(usize, usize) -> u32) {
    for (run, words) in words.as_chunks_mut::<BITS>().0.iter_mut().enumerate() {
        let quads: [u32; 8] = from_fn(|nth| quad(run, nth));
        let bits = |nth: usize, from: usize, mask: u32| quads[nth] >> from & (mask * EACH_BYTE);
        let nibbles = |word: usize| bits(word, 0, 0xf) | bits(word + 4, 0, 0xf) << 4;
        let single_bits = |from: usize| (0..8).fold(0, |word, nth| word | bits(nth, from, 1) << nth);
        *words = from_fn(|word| match BITS {
            1 => single_bits(0),
            2 => (0..4).fold(0, |packed, nth| packed | bits(4 * word + nth, 0, 3) << (2 * nth)),
            3 => {
                let above = if word < 2 { bits(6 + word, 0, 3) } else { bits(6, 2, 1) | bits(7, 2, 1) << 1 };
                bits(2 * word, 0, 7) | bits(2 * word + 1, 0, 7) << 3 | above << 6
            }
            4 => nibbles(word),
            5 if word == 0 => single_bits(4),
            5 => nibbles(word - 1),
            _ => bits(word / 3 * 4 + word % 3, 0, 0x3f) | bits(word / 3 * 4 + 3, word % 3 * 2, 3) << 6,
        });
    }
}

/// A quad of the run that starts at the word `first`.
#[inline(always)]
pub fn quad<S: Simd, const BITS: usize>(s: S, block: PanelBlock, first: usize, quad: usize) -> S::Int {
    match BITS {
        1 => block.bits(s, first, quad, 1),
        2 => block.bits(s, first + quad / 4, quad % 4 * 2, 3),
        3 if quad < 6 => block.bits(s, first + quad / 2, quad % 2 * 3, 7),
        3 => s.or(block.bits(s, first + quad - 6, 6, 3), block.bits(s, first + 2, quad - 2, 4)),
        4 => block.bits(s, first + quad % 4, quad / 4 * 4, 0xf),
        5 => {
            let low = block.bits(s, first + 1 + quad % 4, quad / 4 * 4, 0xf);
            s.or(low, s.shift_left(block.bits(s, first, quad, 1), 4))
        }
        _ if quad % 4 < 3 => block.bits(s, first + quad / 4 * 3 + quad % 4, 0, 0x3f),
        _ => {
            let first = first + quad / 4 * 3;
            let low = s.or(block.bits(s, first, 6, 0x03), block.bits(s, first + 1, 4, 0x0c));
            s.or(low, block.bits(s, first + 2, 2, 0x30))
        }
    }
}

/// Packs a run that has a bit for each column in turn: column `4q + b`'s moves to bit `q` of byte `b`.
#[inline(always)]
pub fn by_quad(bits: u32) -> u32 {
    u32::from_le_bytes(from_fn(|byte| {
        let every_fourth = bits >> byte & 0x1111_1111;
        let pairs = (every_fourth | every_fourth >> 3) & 0x0303_0303;
        let fours = (pairs | pairs >> 6) & 0x000f_000f;
        (fours | fours >> 12) as u8
    }))
}

/// A quad of the 2-bit codes of Q2_K, Q3_K and TQ2_0, whose words each serve four runs.
#[inline(always)]
pub fn stored_pairs(words: &[u32; 16], run: usize, quad: usize) -> u32 {
    words[run / 4 * 8 + quad] >> (run % 4 * 2) & (3 * EACH_BYTE)
}
