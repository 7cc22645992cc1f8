//! `iq4_nl` and `iq4_xs`: groups of 32 nibbles that index [`IQ4`], code `j` sharing a byte with code
//! `j + 16`.
//!
//! An `iq4_nl` block is one group after its f16 scale. An `iq4_xs` block is an f16 unit, eight 6-bit
//! multiples of it (plus 32; two bytes of high bits, then four of nibbles) and eight groups.

use std::iter::zip;

use super::LEN;
use crate::bits::{pack, read_f16, scale_entries, unpack, write_f16};
use crate::codebook::IQ4;
use crate::lanes::{self, nearest};
use crate::search::table::{FitEntries, RoundToEntries};
use crate::search::{EncoderInput, ErrorWeights, peak_of, reciprocal};

const GROUP: usize = 32;
const GROUPS: usize = LEN / GROUP;
const NL_BYTES: usize = 18;
const XS_BYTES: usize = 136;

#[inline(always)]
fn decode_group(nibbles: &[u8], scale: f32, values: &mut [f32; GROUP]) {
    let mut codes = [0; GROUP];
    unpack::<4, 16>(nibbles, 0, &mut codes);
    scale_entries(&codes, &IQ4, scale, values);
}

pub fn decode_nl(bytes: &[u8], values: &mut [f32]) {
    for (block, out) in zip(bytes.as_chunks::<NL_BYTES>().0, values.as_chunks_mut().0) {
        decode_group(&block[2..], read_f16(block), out);
    }
}

pub fn decode_xs(bytes: &[u8], values: &mut [f32]) {
    for (block, out) in zip(bytes.as_chunks::<XS_BYTES>().0, values.chunks_exact_mut(LEN)) {
        let unit = read_f16(block);
        let mut multiples = [0; GROUPS];
        unpack::<2, 1>(&block[2..4], 4, &mut multiples);
        unpack::<4, 1>(&block[4..8], 0, &mut multiples);
        for ((nibbles, out), multiple) in
            zip(zip(block[8..].chunks_exact(16), out.as_chunks_mut().0), multiples)
        {
            decode_group(nibbles, unit * (i32::from(multiple) - 32) as f32, out);
        }
    }
}

fn fit_scales(rows: EncoderInput, block_len: usize) -> Vec<f32> {
    let weights = rows.scaled_weights(block_len, 2.0).unwrap_or(ErrorWeights::Square);
    lanes::run(rows.isa, FitEntries(&rows.in_groups(GROUP, weights)))
}

/// Rounds to `scales`, and stores each block's codes after its `header`.
fn write_codes(rows: EncoderInput, scales: &[f32], header: usize, block_bytes: usize, bytes: &mut [u8]) {
    let gains: Vec<_> = scales.iter().map(|scale| reciprocal(*scale)).collect();
    let codes = lanes::run(rows.isa, RoundToEntries { values: rows.values, gains: &gains });
    for (codes, block) in
        zip(codes.chunks_exact(2 * (block_bytes - header)), bytes.chunks_exact_mut(block_bytes))
    {
        pack::<4, 16>(codes, 0, &mut block[header..]);
    }
}

pub fn encode_nl(rows: EncoderInput, bytes: &mut [u8]) {
    let scales = fit_scales(rows, GROUP);
    for (scale, block) in zip(&scales, bytes.chunks_exact_mut(NL_BYTES)) {
        write_f16(*scale, block);
    }
    write_codes(rows, &scales, 2, NL_BYTES, bytes);
}

pub fn encode_xs(rows: EncoderInput, bytes: &mut [u8]) {
    let mut scales = fit_scales(rows, LEN);
    for (scales, block) in zip(scales.as_chunks_mut::<GROUPS>().0, bytes.chunks_exact_mut(XS_BYTES)) {
        let unit = -peak_of(*scales) / 32.0;
        let multiples = scales.map(|scale| nearest(reciprocal(unit) * scale).clamp(-32, 31));
        *scales = multiples.map(|multiple| unit * multiple as f32);
        let stored = multiples.map(|multiple| (multiple + 32) as u8);
        write_f16(unit, block);
        pack::<2, 1>(&stored, 4, &mut block[2..4]);
        pack::<4, 1>(&stored, 0, &mut block[4..8]);
    }
    write_codes(rows, &scales, 8, XS_BYTES, bytes);
}
