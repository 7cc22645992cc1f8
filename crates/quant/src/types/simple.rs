//! The types with blocks of 32, whose scale comes straight from the block's extremes, or from a search
//! if there are importances.
//!
//! A block is an f16 scale, an f16 minimum (`q4_1`, `q5_1`), a word of fifth bits (`q5_0`, `q5_1`),
//! and 16 bytes that hold code `j` in the low nibble and code `j + 16` in the high one. `q8_0` is an
//! f16 scale and 32 signed bytes.

use std::iter::zip;

use crate::bits::{self, read_f16, scale_centred, write_f16};
use crate::lanes::{self, nearest};
use crate::search::centred::FitCentred;
use crate::search::line::{FitLines, Tries};
use crate::search::rounding::RoundToCodes;
use crate::search::{EncoderInput, ErrorWeights, WeightedGroups, greatest_magnitude, reciprocal};

const LEN: usize = 32;
const Q8_0_BYTES: usize = 2 + LEN;

const fn code_bytes(bits: usize) -> usize {
    LEN * bits / 8
}

#[inline(always)]
fn unpack<const BITS: usize>(packed: &[u8]) -> [u8; LEN] {
    let (fifths, nibbles) = packed.split_at(code_bytes(BITS) - LEN / 2);
    let mut codes = [0; LEN];
    bits::unpack::<1, 1>(fifths, 4, &mut codes);
    bits::unpack::<4, 16>(nibbles, 0, &mut codes);
    codes
}

#[inline(always)]
fn pack<const BITS: usize>(codes: &[u8; LEN], packed: &mut [u8]) {
    let (fifths, nibbles) = packed.split_at_mut(code_bytes(BITS) - LEN / 2);
    bits::pack::<1, 1>(codes, 4, fifths);
    bits::pack::<4, 16>(codes, 0, nibbles);
}

/// Rounds down. A cast would saturate, which keeps the loop from being vectorised.
#[inline(always)]
fn floor(value: f32) -> i32 {
    let near = nearest(value);
    near - i32::from(near as f32 > value)
}

/// The codes `floor((x - origin) / scale + shift)`. All are zero if `1 / scale` overflows.
#[inline(always)]
fn codes<const BITS: usize>(block: &[f32; LEN], origin: f32, scale: f32, shift: f32) -> [u8; LEN] {
    let mut codes = [0; LEN];
    let gain = reciprocal(scale);
    if gain.is_finite() {
        for (code, x) in zip(&mut codes, block) {
            *code = floor((x - origin) * gain + shift).clamp(0, (1 << BITS) - 1) as u8;
        }
    }
    codes
}

/// The least and the greatest value. The first wins a tie between zeros.
#[inline(always)]
fn range(block: &[f32; LEN]) -> (f32, f32) {
    // With this applied floats order as integers, whose extremes may be taken in any order.
    let ordered = |bits: i32| bits ^ (bits >> 31 & i32::MAX);
    let mut low = i32::MAX;
    let mut high = i32::MIN;
    for x in block {
        let key = ordered(x.to_bits() as i32);
        low = low.min(key);
        high = high.max(key);
    }
    let value = |key: i32| match f32::from_bits(ordered(key) as u32) {
        0.0 => block.iter().copied().find(|x| *x == 0.0).unwrap_or(0.0),
        other => other,
    };
    (value(low), value(high))
}

/// `q4_0` and `q5_0`: the value of the greatest magnitude gets code 0, and zero the middle code.
#[inline(always)]
pub fn encode_centred<const BITS: usize>(values: &[f32], bytes: &mut [u8]) {
    let middle = (1 << (BITS - 1)) as f32;
    for (block, out) in zip(values.as_chunks().0, bytes.chunks_exact_mut(2 + code_bytes(BITS))) {
        let magnitude = greatest_magnitude(block);
        let mut places = 0_u32;
        for (j, x) in block.iter().enumerate() {
            places |= u32::from(x.abs() == magnitude) << j;
        }
        let peak = if magnitude > 0.0 { block[places.trailing_zeros() as usize] } else { 0.0 };
        let scale = peak / -middle;
        write_f16(scale, out);
        pack::<BITS>(&codes::<BITS>(block, 0.0, scale, middle + 0.5), &mut out[2..]);
    }
}

pub fn decode_centred<const BITS: usize>(bytes: &[u8], values: &mut [f32]) {
    for (block, out) in zip(bytes.chunks_exact(2 + code_bytes(BITS)), values.chunks_exact_mut(LEN)) {
        scale_centred(&unpack::<BITS>(&block[2..]), 1 << (BITS - 1), read_f16(block), out);
    }
}

/// The blocks of `rows`, weighted by the variance of the whole row.
fn weighted<'a>(rows: EncoderInput<'a>, importance: &'a [f32]) -> WeightedGroups<'a> {
    rows.in_groups(LEN, ErrorWeights::Scaled(importance, rows.variances(importance.len(), 1.0)))
}

pub fn search_centred<const BITS: usize>(rows: EncoderInput, importance: &[f32], bytes: &mut [u8]) {
    let middle = 1 << (BITS - 1);
    let fits = lanes::run(rows.isa, FitCentred { source: &weighted(rows, importance), middle });
    let rules: Vec<_> = fits.iter().map(|fit| fit.rounding).collect();
    let codes =
        lanes::run(rows.isa, RoundToCodes { values: rows.values, rules: &rules, middle, count: 1 << BITS });
    for ((fit, codes), out) in
        zip(zip(fits, codes.as_chunks().0), bytes.chunks_exact_mut(2 + code_bytes(BITS)))
    {
        write_f16(fit.scale, out);
        pack::<BITS>(codes, &mut out[2..]);
    }
}

pub fn search_offset<const BITS: usize>(rows: EncoderInput, importance: &[f32], bytes: &mut [u8]) {
    let source = weighted(rows, importance);
    let count = 1 << BITS;
    let lines = lanes::run(rows.isa, FitLines { source: &source, top: count - 1, tries: Tries::WEIGHTED });
    let rules: Vec<_> = lines.iter().map(|line| line.rounding).collect();
    let codes = lanes::run(rows.isa, RoundToCodes { values: rows.values, rules: &rules, middle: 0, count });
    for ((line, codes), out) in
        zip(zip(lines, codes.as_chunks().0), bytes.chunks_exact_mut(4 + code_bytes(BITS)))
    {
        write_f16(line.scale, out);
        write_f16(line.floor, &mut out[2..]);
        pack::<BITS>(codes, &mut out[4..]);
    }
}

/// `q4_1` and `q5_1`: the codes span the block's range.
#[inline(always)]
pub fn encode_offset<const BITS: usize>(values: &[f32], bytes: &mut [u8]) {
    for (block, out) in zip(values.as_chunks::<LEN>().0, bytes.chunks_exact_mut(4 + code_bytes(BITS))) {
        let (low, high) = range(block);
        let scale = (high - low) / ((1 << BITS) - 1) as f32;
        write_f16(scale, out);
        write_f16(low, &mut out[2..]);
        pack::<BITS>(&codes::<BITS>(block, low, scale, 0.5), &mut out[4..]);
    }
}

pub fn decode_offset<const BITS: usize>(bytes: &[u8], values: &mut [f32]) {
    for (block, out) in zip(bytes.chunks_exact(4 + code_bytes(BITS)), values.chunks_exact_mut(LEN)) {
        let scale = read_f16(block);
        let low = read_f16(&block[2..]);
        for (value, code) in zip(out, unpack::<BITS>(&block[4..])) {
            *value = f32::from(code) * scale + low;
        }
    }
}

/// `q8_0`, the one type that rounds ties away from zero.
#[inline(always)]
pub fn encode_q8_0(values: &[f32], bytes: &mut [u8]) {
    for (block, out) in zip(values.as_chunks::<LEN>().0, bytes.as_chunks_mut::<Q8_0_BYTES>().0) {
        let scale = greatest_magnitude(block) / 127.0;
        let gain = reciprocal(scale);
        let gain = if gain.is_finite() { gain } else { 0.0 };
        write_f16(scale, out);
        for (code, x) in zip(&mut out[2..], block) {
            let exact = x.abs() * gain;
            let even = nearest(exact);
            let magnitude = even + i32::from(exact - even as f32 == 0.5);
            *code = (if *x < 0.0 { -magnitude } else { magnitude }) as u8;
        }
    }
}

pub fn decode_q8_0(bytes: &[u8], values: &mut [f32]) {
    for (block, out) in zip(bytes.as_chunks::<Q8_0_BYTES>().0, values.chunks_exact_mut(LEN)) {
        let scale = read_f16(block);
        for (value, code) in zip(out, &block[2..]) {
            *value = f32::from(code.cast_signed()) * scale;
        }
    }
}
