//! `iq1_s` and `iq1_m`. Eight weights are a point of [`IQ1`], shifted by ±⅛, times their group's
//! scale, which is an odd multiple (stored in 3 bits) of the block's f16 unit.
//!
//! An `iq1_s` block is the unit, 32 low bytes of indices, and 16 bits for each 32 weights: the high
//! bits of four indices, the multiple, and whether they shift down. An `iq1_m` block is the 32 low
//! bytes, a nibble for each point (the index's high bits and its shift), and four times 16 bits: the
//! multiples of four groups of 16, and a nibble of the unit.

use std::iter::zip;

use super::{LEN, to_odd_multiples};
use crate::bits::{pack, read_f16, unpack, write_f16};
use crate::codebook::IQ1;
use crate::lanes;
use crate::search::lattice::splits::{FitSplits, SHIFT};
use crate::search::{EncoderInput, ErrorWeights};

const S_BYTES: usize = 50;
const M_BYTES: usize = 56;
const POINTS: usize = LEN / 8;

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
        let unit = read_f16(block);
        let words = block[34..].as_chunks().0;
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
        let mut nibbles = [0; POINTS];
        let words = block[48..].as_chunks::<2>().0;
        unpack::<4, 1>(&block[32..48], 0, &mut nibbles);
        let unit = m_unit(block);
        for (nth, ((low, nibble), out)) in zip(zip(block, nibbles), out.as_chunks_mut().0).enumerate() {
            let scale = unit * odd_multiple(u16::from_le_bytes(words[nth / 8]), nth / 2 % 4);
            decode_point(*low, nibble, nibble >> 3 == 1, scale, out);
        }
    }
}

pub fn encode_s(rows: EncoderInput, bytes: &mut [u8]) {
    let source =
        &rows.in_groups(32, ErrorWeights::Scaled(rows.importance_or_ones(), rows.variances(LEN, 2.0)));
    let found = lanes::run(rows.isa, FitSplits { source, negligible: 1e-12 });
    for (nth, block) in bytes.as_chunks_mut::<S_BYTES>().0.iter_mut().enumerate() {
        let indices = &found.indices[nth * POINTS..][..POINTS];
        let mut multiples = [0; 8];
        let unit = to_odd_multiples(&found.scales[nth * 8..][..8], 7, &mut multiples);
        write_f16(unit.unwrap_or(0.0) * 1.125, block);
        for (low, index) in zip(&mut block[2..], indices) {
            *low = *index as u8;
        }
        for (group, word) in block[34..].as_chunks_mut().0.iter_mut().enumerate() {
            let down = if unit.is_some() { found.signs[nth * POINTS + 4 * group] } else { 0 };
            let highs = indices[4 * group..][..4].iter().rev();
            *word = highs
                .fold(u16::from(multiples[group] | down << 3), |word, index| word << 3 | index >> 8)
                .to_le_bytes();
        }
    }
}

/// The least-squares unit of an `iq1_m` block whose stored unit is one.
fn refitted_unit(block: &[u8], values: &[f32], weights: &[f32]) -> Option<f32> {
    let mut codes = [0.0; LEN];
    let mut cross = 0.0;
    let mut square = 0.0;
    decode_m(block, &mut codes);
    for (code, (x, weight)) in zip(codes, zip(values, weights)) {
        cross += weight * code * x;
        square += weight * code * code;
    }
    (square > 0.0).then(|| cross / square)
}

fn write_m_unit(unit: f32, block: &mut [u8]) {
    let mut half = [0; 2];
    write_f16(unit, &mut half);
    for (at, byte) in zip([49, 53], half) {
        block[at] = block[at] & 15 | byte << 4;
        block[at + 2] = block[at + 2] & 15 | byte & 0xf0;
    }
}

pub fn encode_m(rows: EncoderInput, bytes: &mut [u8]) {
    let weights = rows.scaled_weights_or_squares(LEN, 2.0);
    let found = lanes::run(
        rows.isa,
        FitSplits { source: &rows.in_groups(16, ErrorWeights::Given(&weights)), negligible: 1e-7 },
    );
    for (nth, block) in bytes.as_chunks_mut::<M_BYTES>().0.iter_mut().enumerate() {
        let mut nibbles = [0; POINTS];
        let mut multiples = [0; 16];
        let unit = to_odd_multiples(&found.scales[nth * 16..][..16], 7, &mut multiples);
        for point in 0..POINTS {
            let [low, high] = found.indices[nth * POINTS + point].to_le_bytes();
            block[point] = low;
            let down = if unit.is_some() { found.signs[nth * POINTS + point] } else { 0 };
            nibbles[point] = high | down << 3;
        }
        pack::<4, 1>(&nibbles, 0, &mut block[32..48]);
        for (word, multiples) in zip(block[48..].as_chunks_mut().0, multiples.chunks_exact(4)) {
            *word = multiples
                .iter()
                .rev()
                .fold(0, |word, multiple| word << 3 | u16::from(*multiple))
                .to_le_bytes();
        }
        if let Some(unit) = unit {
            write_m_unit(1.0, block);
            let refitted = refitted_unit(block, &rows.values[nth * LEN..], &weights[nth * LEN..]);
            write_m_unit(refitted.unwrap_or(unit) * 1.1125, block);
        }
    }
}
