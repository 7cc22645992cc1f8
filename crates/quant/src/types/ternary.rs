//! The types with one f16 scale for a block of signs (`q1_0`), or of −1, 0 and 1 stored as 0, 1 and 2.
//!
//! `q1_0` and `q2_0` have the scale, then 16 bytes of codes in order. `tq2_0` has 64 bytes of bit
//! pairs, then the scale. `tq1_0` has 52 bytes, each a fraction of 256 whose first digits in base three
//! are codes, then the scale.

use std::iter::zip;

use super::LEN;
use crate::bits::{pack, read_f16, scale_centred, unpack, write_f16};
use crate::lanes;
use crate::search::sums::{SpanSums, Term};
use crate::search::{EncoderInput, greatest_magnitude, reciprocal};

const SMALL_BYTES: usize = 18;
const Q1_LEN: usize = 128;
const Q2_LEN: usize = 64;
const TQ1_BYTES: usize = 54;
const TQ2_BYTES: usize = 66;

/// Stores the block's greatest magnitude, and rounds to it with ties away from zero. A scale too
/// small to invert gives every value `overflow_code`.
#[inline(always)]
fn round<const N: usize>(block: &[f32; N], overflow_code: u8, scale: &mut [u8]) -> [u8; N] {
    let magnitude = greatest_magnitude(block);
    write_f16(magnitude, scale);
    let gain = reciprocal(magnitude);
    let mut codes = [overflow_code; N];
    if gain.is_finite() {
        for (code, x) in zip(&mut codes, block) {
            *code = u8::from(x * gain > -0.5) + u8::from(x * gain >= 0.5);
        }
    }
    codes
}

pub fn encode_q1_0(rows: EncoderInput, bytes: &mut [u8]) {
    let sums = lanes::run(rows.isa, SpanSums { values: rows.values, span: Q1_LEN, term: Term::Magnitude });
    for ((block, sum), out) in
        zip(zip(rows.values.as_chunks::<Q1_LEN>().0, sums), bytes.as_chunks_mut::<SMALL_BYTES>().0)
    {
        write_f16(sum / Q1_LEN as f32, out);
        let mut codes = [0; Q1_LEN];
        for (code, x) in zip(&mut codes, block) {
            *code = u8::from(*x >= 0.0);
        }
        pack::<1, 1>(&codes, 0, &mut out[2..]);
    }
}

pub fn decode_q1_0(bytes: &[u8], values: &mut [f32]) {
    for (block, out) in zip(bytes.as_chunks::<SMALL_BYTES>().0, values.as_chunks_mut::<Q1_LEN>().0) {
        let mut codes = [0; Q1_LEN];
        unpack::<1, 1>(&block[2..], 1, &mut codes);
        scale_centred(&codes, 1, read_f16(block), out);
    }
}

#[inline(always)]
pub fn encode_q2_0(values: &[f32], bytes: &mut [u8]) {
    for (block, out) in zip(values.as_chunks::<Q2_LEN>().0, bytes.as_chunks_mut::<SMALL_BYTES>().0) {
        pack::<2, 1>(&round(block, 0, out), 0, &mut out[2..]);
    }
}

pub fn decode_q2_0(bytes: &[u8], values: &mut [f32]) {
    for (block, out) in zip(bytes.as_chunks::<SMALL_BYTES>().0, values.as_chunks_mut::<Q2_LEN>().0) {
        let mut codes = [0; Q2_LEN];
        unpack::<2, 1>(&block[2..], 0, &mut codes);
        scale_centred(&codes, 1, read_f16(block), out);
    }
}

#[inline(always)]
pub fn encode_tq2_0(values: &[f32], bytes: &mut [u8]) {
    for (block, out) in zip(values.as_chunks::<LEN>().0, bytes.as_chunks_mut::<TQ2_BYTES>().0) {
        pack::<2, 32>(&round(block, 1, &mut out[64..]), 0, &mut out[..64]);
    }
}

pub fn decode_tq2_0(bytes: &[u8], values: &mut [f32]) {
    for (block, out) in zip(bytes.as_chunks::<TQ2_BYTES>().0, values.as_chunks_mut::<LEN>().0) {
        let mut codes = [0; LEN];
        unpack::<2, 32>(&block[..64], 0, &mut codes);
        scale_centred(&codes, 1, read_f16(&block[64..]), out);
    }
}

/// Packs up to five runs of `RUN` codes into `RUN` bytes, the first run as the leading digits.
#[inline(always)]
fn pack_digits<const RUN: usize>(codes: &[u8], bytes: &mut [u8]) {
    let mut numbers = [0_u16; RUN];
    for (run, place) in zip(codes.as_chunks::<RUN>().0, [81, 27, 9, 3, 1]) {
        for (number, code) in zip(&mut numbers, run) {
            *number += place * u16::from(*code);
        }
    }
    for (byte, number) in zip(bytes, numbers) {
        *byte = (number * 256).div_ceil(243) as u8;
    }
}

#[inline(always)]
fn unpack_digits<const RUN: usize>(bytes: &[u8], codes: &mut [u8]) {
    for (run, shift) in zip(codes.as_chunks_mut::<RUN>().0, [1, 3, 9, 27, 81]) {
        for (code, byte) in zip(run, bytes) {
            *code = ((u16::from(byte.wrapping_mul(shift)) * 3) >> 8) as u8;
        }
    }
}

#[inline(always)]
pub fn encode_tq1_0(values: &[f32], bytes: &mut [u8]) {
    for (block, out) in zip(values.as_chunks::<LEN>().0, bytes.as_chunks_mut::<TQ1_BYTES>().0) {
        let codes = round(block, 1, &mut out[52..]);
        pack_digits::<32>(&codes[..160], &mut out[..32]);
        pack_digits::<16>(&codes[160..240], &mut out[32..48]);
        pack_digits::<4>(&codes[240..], &mut out[48..52]);
    }
}

pub fn decode_tq1_0(bytes: &[u8], values: &mut [f32]) {
    for (block, out) in zip(bytes.as_chunks::<TQ1_BYTES>().0, values.as_chunks_mut::<LEN>().0) {
        let mut codes = [0; LEN];
        unpack_digits::<32>(&block[..32], &mut codes[..160]);
        unpack_digits::<16>(&block[32..48], &mut codes[160..240]);
        unpack_digits::<4>(&block[48..52], &mut codes[240..]);
        scale_centred(&codes, 1, read_f16(&block[52..]), out);
    }
}
