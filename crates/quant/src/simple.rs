//! The types with blocks of 32, whose scale comes straight from the block's extremes.
//!
//! A block is an f16 scale, an f16 minimum (`q4_1`, `q5_1`), a word of fifth bits (`q5_0`, `q5_1`),
//! and 16 bytes that hold code `j` in the low nibble and code `j + 16` in the high one. `q8_0` is an
//! f16 scale and 32 signed bytes.

use std::iter::zip;

use crate::float::{read_f16, write_f16};
use crate::lanes::nearest;

const LEN: usize = 32;
const Q8_0_BYTES: usize = 2 + LEN;

const fn code_bytes(bits: usize) -> usize {
    LEN * bits / 8
}

#[inline(always)]
fn unpack<const BITS: usize>(packed: &[u8]) -> [u8; LEN] {
    let (fifths, nibbles) = packed.split_at(code_bytes(BITS) - LEN / 2);
    let fifths = fifths.first_chunk().map_or(0, |word| u32::from_le_bytes(*word));
    std::array::from_fn(|j| (nibbles[j % 16] >> (j / 16 * 4) & 15) | ((fifths >> j & 1) as u8) << 4)
}

#[inline(always)]
fn pack<const BITS: usize>(codes: &[u8; LEN], packed: &mut [u8]) {
    let (fifths, nibbles) = packed.split_at_mut(code_bytes(BITS) - LEN / 2);
    for (j, byte) in nibbles[..16].iter_mut().enumerate() {
        *byte = codes[j] & 15 | codes[j + 16] << 4;
    }
    if let Some(fifths) = fifths.first_chunk_mut() {
        let mut word = 0;
        for (j, code) in codes.iter().enumerate() {
            word |= u32::from(code >> 4) << j;
        }
        *fifths = word.to_le_bytes();
    }
}

/// Rounds down. A cast would saturate, which keeps the loop from being vectorised.
#[inline(always)]
fn floor(value: f32) -> i32 {
    let near = nearest(value);
    near - i32::from(near as f32 > value)
}

#[inline(always)]
fn reciprocal(scale: f32) -> f32 {
    if scale == 0.0 { 0.0 } else { 1.0 / scale }
}

/// The codes `floor((x - origin) / scale + shift)`. All are zero if `1 / scale` overflows.
#[inline(always)]
fn codes<const BITS: usize>(block: &[f32; LEN], origin: f32, scale: f32, shift: f32) -> [u8; LEN] {
    let (mut codes, gain) = ([0; LEN], reciprocal(scale));
    if gain.is_finite() {
        for (code, x) in zip(&mut codes, block) {
            *code = floor((x - origin) * gain + shift).clamp(0, (1 << BITS) - 1) as u8;
        }
    }
    codes
}

#[inline(always)]
fn greatest_magnitude(block: &[f32; LEN]) -> f32 {
    // Magnitudes order as their bits do, and an integer maximum may be taken in any order.
    let mut bits = 0;
    for x in block {
        bits = x.abs().to_bits().max(bits);
    }
    f32::from_bits(bits)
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
    let middle = (1 << (BITS - 1)) as f32;
    for (block, out) in zip(bytes.chunks_exact(2 + code_bytes(BITS)), values.chunks_exact_mut(LEN)) {
        let scale = read_f16(block);
        for (value, code) in zip(out, unpack::<BITS>(&block[2..])) {
            *value = (f32::from(code) - middle) * scale;
        }
    }
}

/// `q4_1` and `q5_1`: the codes span the block's range.
#[inline(always)]
pub fn encode_offset<const BITS: usize>(values: &[f32], bytes: &mut [u8]) {
    for (block, out) in zip(values.as_chunks::<LEN>().0, bytes.chunks_exact_mut(4 + code_bytes(BITS))) {
        let (mut low, mut high) = (block[0], block[0]);
        for &x in block {
            low = if x < low { x } else { low };
            high = if x > high { x } else { high };
        }
        let scale = (high - low) / ((1 << BITS) - 1) as f32;
        write_f16(scale, out);
        write_f16(low, &mut out[2..]);
        pack::<BITS>(&codes::<BITS>(block, low, scale, 0.5), &mut out[4..]);
    }
}

pub fn decode_offset<const BITS: usize>(bytes: &[u8], values: &mut [f32]) {
    for (block, out) in zip(bytes.chunks_exact(4 + code_bytes(BITS)), values.chunks_exact_mut(LEN)) {
        let (scale, low) = (read_f16(block), read_f16(&block[2..]));
        for (value, code) in zip(out, unpack::<BITS>(&block[4..])) {
            *value = f32::from(code) * scale + low;
        }
    }
}

/// `q8_0`, the one type that rounds ties away from zero.
#[inline(always)]
pub fn encode_q8_0(values: &[f32], bytes: &mut [u8]) {
    for (block, out) in zip(values.as_chunks().0, bytes.as_chunks_mut::<Q8_0_BYTES>().0) {
        let scale = greatest_magnitude(block) / 127.0;
        let gain = Some(reciprocal(scale)).filter(|gain| gain.is_finite()).unwrap_or(0.0);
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
