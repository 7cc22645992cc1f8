//! Moves codes between a byte each and the bit fields that blocks keep them in.
//!
//! Every layout is a case of one: `RUN` bytes hold `8 / BITS` consecutive runs of `RUN` codes, the
//! first run in the lowest bits. Wider codes are split over several such planes.

use std::iter::zip;

use half::f16;

const EACH_BYTE: u64 = 0x0101_0101_0101_0101;

/// Fills `plane` with `BITS` bits of each code, from bit `first`.
#[inline(always)]
pub fn pack<const BITS: usize, const RUN: usize>(codes: &[u8], first: usize, plane: &mut [u8]) {
    if (BITS, RUN) == (1, 1) {
        for (codes, byte) in zip(codes.as_chunks().0, plane) {
            let bits = u64::from_le_bytes(*codes) >> first & EACH_BYTE;
            *byte = (bits.wrapping_mul(0x0102_0408_1020_4080) >> 56) as u8;
        }
        return;
    }
    for (runs, bytes) in zip(codes.chunks_exact(RUN * 8 / BITS), plane.as_chunks_mut().0) {
        let mut packed = [0; RUN];
        for (nth, run) in runs.as_chunks::<RUN>().0.iter().enumerate() {
            for (byte, code) in zip(&mut packed, run) {
                *byte |= (code >> first & ((1 << BITS) - 1)) << (nth * BITS);
            }
        }
        *bytes = packed;
    }
}

/// The inverse of [`pack`], for codes whose `BITS` bits from bit `first` are still zero.
#[inline(always)]
pub fn unpack<const BITS: usize, const RUN: usize>(plane: &[u8], first: usize, codes: &mut [u8]) {
    if (BITS, RUN) == (1, 1) {
        for (byte, codes) in zip(plane, codes.as_chunks_mut().0) {
            *codes = (u64::from_le_bytes(*codes) | spread_bits(*byte) << first).to_le_bytes();
        }
        return;
    }
    for (&bytes, runs) in zip(plane.as_chunks::<RUN>().0, codes.chunks_exact_mut(RUN * 8 / BITS)) {
        for (nth, run) in runs.as_chunks_mut::<RUN>().0.iter_mut().enumerate() {
            for (code, byte) in zip(run, bytes) {
                *code |= (byte >> (nth * BITS) & ((1 << BITS) - 1)) << first;
            }
        }
    }
}

/// Byte `i` of the result is bit `i` of `byte`.
#[inline(always)]
pub fn spread_bits(byte: u8) -> u64 {
    let own_bits = u64::from(byte).wrapping_mul(EACH_BYTE) & 0x8040_2010_0804_0201;
    (own_bits + 0x7f * EACH_BYTE) >> 7 & EACH_BYTE
}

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

/// Decodes codes of which `middle` stands for zero.
#[inline(always)]
pub fn scale_centred(codes: &[u8], middle: i32, scale: f32, values: &mut [f32]) {
    for (value, code) in zip(values, codes) {
        *value = scale * (i32::from(*code) - middle) as f32;
    }
}

/// Decodes codes that index a table.
#[inline(always)]
pub fn scale_entries(codes: &[u8], table: &[i8; 16], scale: f32, values: &mut [f32]) {
    let table = table.map(|entry| scale * f32::from(entry));
    for (value, code) in zip(values, codes) {
        *value = table[usize::from(code & 15)];
    }
}
