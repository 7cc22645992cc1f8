//! The types that store each value by itself. Narrowing rounds to nearest, ties to even.

use std::iter::zip;

use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::lanes::nearest;

/// `half` converts slices with vector instructions but needs them aligned, so they are staged.
const STAGE: usize = 256;

pub fn decode_f32(bytes: &[u8], values: &mut [f32]) {
    for (value, bytes) in zip(values, bytes.as_chunks().0) {
        *value = f32::from_le_bytes(*bytes);
    }
}

#[inline(always)]
pub fn encode_f32(values: &[f32], bytes: &mut [u8]) {
    for (value, bytes) in zip(values, bytes.as_chunks_mut().0) {
        *bytes = value.to_le_bytes();
    }
}

pub fn decode_bf16(bytes: &[u8], values: &mut [f32]) {
    for (value, bytes) in zip(values, bytes.as_chunks().0) {
        *value = f32::from_bits(u32::from(u16::from_le_bytes(*bytes)) << 16);
    }
}

#[inline(always)]
pub fn encode_bf16(values: &[f32], bytes: &mut [u8]) {
    for (value, bytes) in zip(values, bytes.as_chunks_mut().0) {
        let bits = value.to_bits();
        let rounded =
            if value.is_nan() { bits | 1 << 22 } else { bits.wrapping_add(0x7fff + (bits >> 16 & 1)) };
        *bytes = ((rounded >> 16) as u16).to_le_bytes();
    }
}

pub fn decode_f16(bytes: &[u8], values: &mut [f32]) {
    let mut stage = [f16::ZERO; STAGE];
    for (values, bytes) in zip(values.chunks_mut(STAGE), bytes.as_chunks().0.chunks(STAGE)) {
        for (half, bytes) in zip(&mut stage, bytes) {
            *half = f16::from_le_bytes(*bytes);
        }
        stage[..values.len()].convert_to_f32_slice(values);
    }
}

#[inline(always)]
pub fn encode_f16(values: &[f32], bytes: &mut [u8]) {
    let mut stage = [f16::ZERO; STAGE];
    for (values, bytes) in zip(values.chunks(STAGE), bytes.as_chunks_mut().0.chunks_mut(STAGE)) {
        stage[..values.len()].convert_from_f32_slice(values);
        for (half, bytes) in zip(&stage, bytes) {
            *bytes = half.to_le_bytes();
        }
    }
}

/// The least normal E4M3 magnitude. Those below it are multiples of an eighth of it.
const E4M3_NORMAL: f32 = 1.0 / 64.0;
/// The difference between the biased exponents of f32 and E4M3, in the latter's place.
const E4M3_REBIAS: u32 = 120 << 3;

/// An E4M3 float, which has no infinity and tops at 448.
#[inline(always)]
pub const fn e4m3(byte: u8) -> f32 {
    let magnitude = match byte as u32 & 0x7f {
        0x7f => return f32::NAN,
        small @ ..8 => (small as f32 * (E4M3_NORMAL / 8.0)).to_bits(),
        normal => (normal + E4M3_REBIAS) << 20,
    };
    f32::from_bits(magnitude | (byte as u32 & 0x80) << 24)
}

pub fn decode_e4m3(bytes: &[u8], values: &mut [f32]) {
    for (value, byte) in zip(values, bytes) {
        *value = e4m3(*byte);
    }
}

/// Magnitudes beyond 448 become 448.
#[inline(always)]
pub fn encode_e4m3(values: &[f32], bytes: &mut [u8]) {
    for (value, byte) in zip(values, bytes) {
        let bits = value.abs().to_bits();
        let normal = ((bits + 0x7_ffff + (bits >> 20 & 1)) >> 20).wrapping_sub(E4M3_REBIAS).min(0x7e);
        let small = nearest(value.abs() * (8.0 / E4M3_NORMAL)) as u32;
        let magnitude = if value.abs() < E4M3_NORMAL { small } else { normal };
        *byte = if value.is_nan() { 0x7f } else { (magnitude | value.to_bits() >> 31 << 7) as u8 };
    }
}

/// Exact up to 2²⁴.
pub fn decode_i32(bytes: &[u8], values: &mut [f32]) {
    for (value, bytes) in zip(values, bytes.as_chunks().0) {
        *value = i32::from_le_bytes(*bytes) as f32;
    }
}

pub fn encode_i32(values: &[f32], bytes: &mut [u8]) {
    for (value, bytes) in zip(values, bytes.as_chunks_mut().0) {
        *bytes = (value.round_ties_even() as i32).to_le_bytes();
    }
}
