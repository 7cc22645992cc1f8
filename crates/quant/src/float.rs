//! The three float types. Narrowing rounds to nearest, ties to even.

use std::iter::zip;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

/// `half` converts slices with vector instructions but needs them aligned, so they are staged.
const STAGE: usize = 256;

/// The f16 in the first two bytes.
#[inline(always)]
pub fn read_f16(bytes: &[u8]) -> f32 {
    f16::from_le_bytes([bytes[0], bytes[1]]).to_f32()
}

/// Stores `value` as an f16 in the first two bytes.
#[inline(always)]
pub fn write_f16(value: f32, bytes: &mut [u8]) {
    bytes[..2].copy_from_slice(&f16::from_f32(value).to_le_bytes());
}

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
        *bytes = bf16::from_f32(*value).to_le_bytes();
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
