//! The types with blocks of 32, whose scale comes straight from the block's extremes, or from a search
//! if there are importances.
//!
//! A block is an f16 scale, an f16 minimum (`q4_1`, `q5_1`), a word of fifth bits (`q5_0`, `q5_1`),
//! and 16 bytes that hold code `j` in the low nibble and code `j + 16` in the high one. `q8_0` is an
//! f16 scale and 32 signed bytes.

use std::iter::zip;

use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::bits::{self, read_f16, scale_centred, write_f16};
use crate::lanes::{self, LANES, Lanes, nearest};
use crate::search::centred::FitCentred;
use crate::search::deal::{deal, starts};
use crate::search::line::{FitLines, Tries};
use crate::search::rounding::RoundToCodes;
use crate::search::{EncoderInput, ErrorWeights, WeightedGroups, greatest_magnitude, peak_of, reciprocal};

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

/// Writes the codes `floor((x - origin) * gain + shift)`. All are zero if the gain has overflowed.
#[inline(always)]
fn write_codes<V: Lanes, const BITS: usize>(
    block: &[f32; LEN],
    [origin, gain, shift]: [f32; 3],
    out: &mut [u8],
) {
    let mut codes = [0; LEN];
    if gain.is_finite() {
        for (codes, x) in zip(codes.as_chunks_mut().0, block.as_chunks().0) {
            let exact = (V::load(x) - V::splat(origin)) * V::splat(gain) + V::splat(shift);
            let near = exact.rounded();
            *codes = (near - near.above(exact).keep(V::splat(1.0))).to_codes(0, (1 << BITS) - 1);
        }
    }
    pack::<BITS>(&codes, out);
}

/// The least and the greatest value of up to sixteen blocks. The first wins a tie between zeros.
#[inline(always)]
fn ranges<V: Lanes>(values: &[f32]) -> (V, V) {
    let starts = starts(0, values.len() / LEN, LEN);
    let mut low = V::splat(f32::INFINITY);
    let mut high = V::splat(f32::NEG_INFINITY);
    for nth in 0..LEN / 8 {
        for x in deal::<V>(values, &starts, nth) {
            low = low.at_most(x);
            high = high.at_least(x);
        }
    }
    (low, high)
}

/// The scales as f16, and their reciprocals, with zero for zero.
#[inline(always)]
fn halves_and_gains<V: Lanes>(scales: V) -> ([[u8; 2]; LANES], V) {
    (halves(scales), (!scales.equals(V::zero())).keep(V::splat(1.0) / scales))
}

#[inline(always)]
fn halves<V: Lanes>(lanes: V) -> [[u8; 2]; LANES] {
    let mut halves = [f16::ZERO; LANES];
    halves.convert_from_f32_slice(lanes.as_array());
    halves.map(f16::to_le_bytes)
}

/// `q4_0` and `q5_0`: the value of the greatest magnitude gets code 0, and zero the middle code.
#[inline(always)]
pub fn encode_centred<V: Lanes, const BITS: usize>(values: &[f32], bytes: &mut [u8]) {
    let middle = (1 << (BITS - 1)) as f32;
    let size = 2 + code_bytes(BITS);
    for (values, bytes) in zip(values.chunks(LANES * LEN), bytes.chunks_mut(LANES * size)) {
        let blocks = values.as_chunks::<LEN>().0;
        let (low, high) = ranges::<V>(values);
        let mut peaks = low.negated().above(high).pick(low, high);
        // The first wins where both signs have the greatest magnitude.
        for lane in low.negated().equals(high).lanes().take_while(|lane| *lane < blocks.len()) {
            peaks.as_mut_array()[lane] = peak_of(blocks[lane]);
        }
        let (scales, gains) = halves_and_gains(peaks / V::splat(-middle));
        for ((block, out), (scale, &gain)) in
            zip(zip(blocks, bytes.chunks_exact_mut(size)), zip(scales, gains.as_array()))
        {
            out[..2].copy_from_slice(&scale);
            write_codes::<V, BITS>(block, [0.0, gain, middle + 0.5], &mut out[2..]);
        }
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
pub fn encode_offset<V: Lanes, const BITS: usize>(values: &[f32], bytes: &mut [u8]) {
    let size = 4 + code_bytes(BITS);
    for (values, bytes) in zip(values.chunks(LANES * LEN), bytes.chunks_mut(LANES * size)) {
        let (low, high) = ranges::<V>(values);
        let (scales, gains) = halves_and_gains((high - low) / V::splat(((1 << BITS) - 1) as f32));
        let floors = halves(low);
        for (lane, (block, out)) in zip(0..LANES, zip(values.as_chunks().0, bytes.chunks_exact_mut(size))) {
            out[..2].copy_from_slice(&scales[lane]);
            out[2..4].copy_from_slice(&floors[lane]);
            write_codes::<V, BITS>(block, [low.as_array()[lane], gains.as_array()[lane], 0.5], &mut out[4..]);
        }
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
