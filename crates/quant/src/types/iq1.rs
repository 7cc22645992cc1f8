//! `iq1_s` and `iq1_m`. Eight weights are a point of [`IQ1`], shifted by ±⅛, times their group's
//! scale, which is an odd multiple (stored in 3 bits) of the block's f16 unit.
//!
//! An `iq1_s` block is the unit, 32 low bytes of indices, and 16 bits for each 32 weights: the high
//! bits of four indices, the multiple, and whether they shift down. An `iq1_m` block is the 32 low
//! bytes, a nibble for each point (the index's high bits and its shift), and four times 16 bits: the
//! multiples of four groups of 16, and a nibble of the unit.

use std::iter::zip;

use super::LEN;
use crate::bits::{pack, read_f16, unpack, write_f16};
use crate::codebook::IQ1;

const S_BYTES: usize = 50;
const M_BYTES: usize = 56;
const POINTS: usize = LEN / 8;
const SHIFT: f32 = 0.125;

#[inline(always)]
fn decode_point(low: u8, high: u8, shifts_down: bool, scale: f32, values: &mut [f32; 8]) {
    let shift = if shifts_down { -SHIFT } else { SHIFT };
    for (value, level) in zip(values, IQ1[usize::from(u16::from_le_bytes([low, high & 7]))]) {
        *value = scale * (f32::from(level) + shift);
    }
}

/// The odd multiple whose half is in the `nth` three bits of `word`.
fn odd_multiple(word: u16, nth: usize) -> f32 {
    f32::from(2 * (word >> (3 * nth) & 7) + 1)
}

pub fn decode_s(bytes: &[u8], values: &mut [f32]) {
    for (block, out) in zip(bytes.as_chunks::<S_BYTES>().0, values.as_chunks_mut::<LEN>().0) {
        let (unit, words) = (read_f16(block), block[34..].as_chunks().0);
        for (nth, (low, out)) in zip(&block[2..34], out.as_chunks_mut().0).enumerate() {
            let word = u16::from_le_bytes(words[nth / 4]);
            decode_point(
                *low,
                (word >> (nth % 4 * 3)) as u8,
                word >> 15 == 1,
                unit * odd_multiple(word, 4),
                out,
            );
        }
    }
}

/// The unit of an `iq1_m` block.
pub fn m_unit(block: &[u8]) -> f32 {
    read_f16(&[49, 53].map(|at| block[at] >> 4 | block[at + 2] & 0xf0))
}

pub fn decode_m(bytes: &[u8], values: &mut [f32]) {
    for (block, out) in zip(bytes.as_chunks::<M_BYTES>().0, values.as_chunks_mut::<LEN>().0) {
        let (mut nibbles, words) = ([0; POINTS], block[48..].as_chunks::<2>().0);
        unpack::<4, 1>(&block[32..48], 0, &mut nibbles);
        let unit = m_unit(block);
        for (nth, ((low, nibble), out)) in zip(zip(block, nibbles), out.as_chunks_mut().0).enumerate() {
            let scale = unit * odd_multiple(u16::from_le_bytes(words[nth / 8]), nth / 2 % 4);
            decode_point(*low, nibble, nibble >> 3 == 1, scale, out);
        }
    }
}
