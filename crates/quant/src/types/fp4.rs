//! `mxfp4` and `nvfp4`: groups of E2M1 floats with a scale of one byte. Code `j` shares a byte with
//! the code half a group after it.
//!
//! An `mxfp4` block is an E8M0 scale and a group of 32. An `nvfp4` block is four E4M3 scales and four
//! groups of 16.

use std::iter::zip;

use super::float::e4m3;
use crate::bits::{pack, scale_entries, unpack};
use crate::codebook::FP4;
use crate::search::greatest_magnitude;

const MX_LEN: usize = 32;
const MX_BYTES: usize = 17;
const NV_GROUP: usize = 16;
const NV_LEN: usize = 64;
const NV_BYTES: usize = 36;

/// The E2M1 float in the low nibble.
pub const fn e2m1(code: u8) -> f32 {
    0.5 * FP4[(code & 15) as usize] as f32
}

/// The power of two `2^(byte − 127)`. As in GGML, 255 is infinity rather than NaN.
pub const fn e8m0(byte: u8) -> f32 {
    f32::from_bits(if byte == 0 { 1 << 22 } else { (byte as u32) << 23 })
}

/// What multiplies [`FP4`], whose entries are doubled.
#[inline(always)]
fn mx_scale(byte: u8) -> f32 {
    byte.checked_sub(1).map_or(0.5 * e8m0(0), e8m0)
}

/// The same for `nvfp4`, which ignores the sign, and reads a positive NaN as zero and a negative one as 480.
#[inline(always)]
fn nv_scale(byte: u8) -> f32 {
    match byte {
        0x7f => 0.0,
        0xff => 240.0,
        _ => 0.5 * e4m3(byte & 0x7f),
    }
}

pub fn decode_mx(bytes: &[u8], values: &mut [f32]) {
    for (block, out) in zip(bytes.as_chunks::<MX_BYTES>().0, values.as_chunks_mut::<MX_LEN>().0) {
        let mut codes = [0; MX_LEN];
        unpack::<4, 16>(&block[1..], 0, &mut codes);
        scale_entries(&codes, &FP4, mx_scale(block[0]), out);
    }
}

pub fn decode_nv(bytes: &[u8], values: &mut [f32]) {
    for (block, out) in zip(bytes.as_chunks::<NV_BYTES>().0, values.as_chunks_mut::<NV_LEN>().0) {
        let mut codes = [0; NV_LEN];
        unpack::<4, 8>(&block[4..], 0, &mut codes);
        for (scale, (codes, out)) in
            zip(block, zip(codes.chunks_exact(NV_GROUP), out.chunks_exact_mut(NV_GROUP)))
        {
            scale_entries(codes, &FP4, nv_scale(*scale), out);
        }
    }
}

/// Rounds each value to its own scale. The smaller magnitude wins a tie, and zero has no sign.
#[inline(always)]
fn round<const N: usize>(values: &[f32; N], scales: &[f32; N]) -> [u8; N] {
    let mut codes = [0; N];
    for (code, (x, scale)) in zip(&mut codes, zip(values, scales)) {
        let mut best = 0_u32;
        let mut least = x.abs();
        for (index, entry) in zip(1..8, &FP4[1..]) {
            let miss = (f32::from(*entry) * scale - x.abs()).abs();
            (best, least) = if miss < least { (index, miss) } else { (best, least) };
        }
        *code = (best | if best != 0 { x.to_bits() >> 31 << 3 } else { 0 }) as u8;
    }
    codes
}

/// Two below the exponent that an f32 logarithm gives, which rounds up just under a power of two.
#[inline(always)]
fn mx_scale_byte(magnitude: f32) -> u8 {
    let bits = magnitude.to_bits();
    match bits {
        0 => 0,
        _ if magnitude.is_normal() && bits & 0x7f_ffff < 0x7f_f000 => ((bits >> 23) as u8).wrapping_sub(2),
        _ => ((f64::from(magnitude).log2() as f32).floor() + 125.0) as i32 as u8,
    }
}

/// GGML's unsigned E4M3: ties round up, no subnormal rounds to a normal, and from 248 all is 448.
#[inline(always)]
fn nv_scale_byte(scale: f32) -> u8 {
    match scale {
        ..0.015625 => ((scale * 512.0 + 0.5) as u8).min(7),
        ..248.0 => (((scale.to_bits() + (1 << 19)) >> 20) - (120 << 3)) as u8,
        _ => 0x7e,
    }
}

#[inline(always)]
pub fn encode_mx(values: &[f32], bytes: &mut [u8]) {
    for (block, out) in zip(values.as_chunks::<MX_LEN>().0, bytes.as_chunks_mut::<MX_BYTES>().0) {
        out[0] = mx_scale_byte(greatest_magnitude(block));
        pack::<4, 16>(&round(block, &[mx_scale(out[0]); MX_LEN]), 0, &mut out[1..]);
    }
}

#[inline(always)]
pub fn encode_nv(values: &[f32], bytes: &mut [u8]) {
    for (block, out) in zip(values.as_chunks::<NV_LEN>().0, bytes.as_chunks_mut::<NV_BYTES>().0) {
        let mut scales = [0.0; NV_LEN];
        for (byte, (group, scales)) in
            zip(&mut *out, zip(block.as_chunks::<NV_GROUP>().0, scales.as_chunks_mut().0))
        {
            *byte = nv_scale_byte(greatest_magnitude(group) / 6.0);
            *scales = [nv_scale(*byte); NV_GROUP];
        }
        pack::<4, 8>(&round(block, &scales), 0, &mut out[4..]);
    }
}

/// Regroups blocks of `N` codes that have a scale for each `2 * RUN`.
fn repack<const N: usize, const RUN: usize>(codes: &[u8], scales: &[u8], scale_mask: u8, bytes: &mut [u8]) {
    let groups = N / (2 * RUN);
    let blocks = codes.len() / (N / 2);
    assert!(
        codes.len().is_multiple_of(N / 2)
            && scales.len() == blocks * groups
            && bytes.len() == scales.len() + codes.len(),
        "{} bytes of codes and {} scales are not the whole blocks of {} bytes",
        codes.len(),
        scales.len(),
        bytes.len()
    );
    let sources = zip(codes.chunks_exact(N / 2), scales.chunks_exact(groups));
    for ((codes, scales), block) in zip(sources, bytes.chunks_exact_mut(groups + N / 2)) {
        for (byte, scale) in zip(&mut *block, scales) {
            *byte = scale & scale_mask;
        }
        let mut unpacked = [0; N];
        unpack::<4, 1>(codes, 0, &mut unpacked);
        pack::<4, RUN>(&unpacked, 0, &mut block[groups..]);
    }
}

/// Makes `mxfp4` blocks, without loss, of E2M1 `codes` (two to a byte, the first in the low nibble)
/// and an E8M0 scale for each 32.
///
/// # Panics
/// If the three slices do not hold the same number of whole blocks.
pub fn pack_mxfp4(codes: &[u8], scales: &[u8], bytes: &mut [u8]) {
    repack::<MX_LEN, 16>(codes, scales, 0xff, bytes);
}

/// As [`pack_mxfp4`], for `nvfp4` and an E4M3 scale for each 16, whose sign is dropped.
pub fn pack_nvfp4(codes: &[u8], scales: &[u8], bytes: &mut [u8]) {
    repack::<NV_LEN, 8>(codes, scales, 0x7f, bytes);
}
