//! `q3_k` and `q6_k`: sixteen groups of 16, each with a signed multiple of the block's f16 unit as
//! its scale. A weight is `unit·multiple·(code − middle)`.
//!
//! A `q3_k` block is 32 bytes of third bits, 64 of low bit pairs, 12 of 6-bit multiples (plus 32) and
//! the unit. A `q6_k` block is 128 bytes of low nibbles, 64 of high bit pairs, 16 multiples and the unit.

use std::iter::zip;

use super::LEN;
use crate::bits::{pack, read_f16, scale_centred, unpack, write_f16};
use crate::lanes::{self, nearest};
use crate::search::centred::FitCentred;
use crate::search::descent::{CodeRange, FitByDescent};
use crate::search::rounding::{RoundToCodes, Rounding};
use crate::search::{EncoderInput, ErrorWeights, NEGLIGIBLE, WeightedGroups, peak_of};

const GROUP: usize = 16;
const GROUPS: usize = LEN / GROUP;
const Q3_BYTES: usize = 110;
const Q6_BYTES: usize = 210;

fn q3_scales(block: &[u8; Q3_BYTES]) -> [f32; GROUPS] {
    let unit = read_f16(&block[108..]);
    let mut multiples = [0; GROUPS];
    unpack::<4, 8>(&block[96..104], 0, &mut multiples);
    unpack::<2, 4>(&block[104..108], 4, &mut multiples);
    multiples.map(|multiple| unit * (i32::from(multiple) - 32) as f32)
}

fn q6_scales(block: &[u8; Q6_BYTES]) -> [f32; GROUPS] {
    let unit = read_f16(&block[208..]);
    std::array::from_fn(|g| unit * f32::from(block[192 + g].cast_signed()))
}

#[inline(always)]
fn scale_groups(codes: &[u8; LEN], middle: i32, scales: [f32; GROUPS], values: &mut [f32; LEN]) {
    for ((codes, values), scale) in
        zip(zip(codes.as_chunks::<GROUP>().0, values.as_chunks_mut::<GROUP>().0), scales)
    {
        scale_centred(codes, middle, scale, values);
    }
}

pub fn decode_q3_k(bytes: &[u8], values: &mut [f32]) {
    for (block, out) in zip(bytes.as_chunks::<Q3_BYTES>().0, values.as_chunks_mut().0) {
        let mut codes = [0; LEN];
        unpack::<1, 32>(&block[..32], 2, &mut codes);
        unpack::<2, 32>(&block[32..96], 0, &mut codes);
        scale_groups(&codes, 4, q3_scales(block), out);
    }
}

pub fn decode_q6_k(bytes: &[u8], values: &mut [f32]) {
    for (block, out) in zip(bytes.as_chunks::<Q6_BYTES>().0, values.as_chunks_mut().0) {
        let mut codes = [0; LEN];
        unpack::<4, 64>(&block[..128], 0, &mut codes);
        unpack::<2, 32>(&block[128..192], 4, &mut codes);
        scale_groups(&codes, 32, q6_scales(block), out);
    }
}

/// The codes of a search, each block's unit, and each group's multiple plus 32.
struct Q3Fit {
    codes: Vec<u8>,
    units: Vec<f32>,
    multiples: Vec<u8>,
}

fn fit_q3_plain(rows: EncoderInput) -> Q3Fit {
    let source = rows.in_groups(GROUP, ErrorWeights::Square);
    let (scales, codes) =
        lanes::run(rows.isa, FitByDescent { source: &source, codes: CodeRange::Centred { middle: 4.0 } });
    let mut multiples = vec![0; scales.len()];
    let units =
        zip(scales.as_chunks::<GROUPS>().0, multiples.chunks_exact_mut(GROUPS)).map(|(scales, multiples)| {
            let peak = peak_of(*scales);
            if peak == 0.0 {
                return 0.0;
            }
            let gain = -32.0 / peak;
            for (multiple, scale) in zip(multiples, scales) {
                *multiple = ((nearest(gain * scale) as i8).clamp(-32, 31) + 32) as u8;
            }
            1.0 / gain
        });
    Q3Fit { codes, units: units.collect(), multiples }
}

/// Fits the scales as if they were values, each weighing as much as its group.
fn fit_q3_weighted(rows: EncoderInput, weights: ErrorWeights) -> Q3Fit {
    let fit = |source: WeightedGroups, middle: i32| {
        let fits = lanes::run(rows.isa, FitCentred { source: &source, middle });
        let rules: Vec<_> = fits.iter().map(|fit| fit.rounding).collect();
        let codes = lanes::run(
            rows.isa,
            RoundToCodes { values: source.values, rules: &rules, middle, count: 2 * middle },
        );
        let (scales, weights): (Vec<_>, Vec<_>) = fits.iter().map(|fit| (fit.scale, fit.weight)).unzip();
        (scales, weights, codes)
    };
    let (scales, weights, codes) = fit(rows.in_groups(GROUP, weights), 4);
    let (units, _, multiples) =
        fit(WeightedGroups { values: &scales, group: GROUPS, weights: ErrorWeights::Given(&weights) }, 32);
    Q3Fit { codes, units, multiples }
}

pub fn encode_q3_k(rows: EncoderInput, bytes: &mut [u8]) {
    let fit = rows
        .scaled_weights(LEN, 2.0)
        .map_or_else(|| fit_q3_plain(rows), |weights| fit_q3_weighted(rows, weights));
    let blocks = bytes.as_chunks_mut::<Q3_BYTES>().0;
    let mut scales = Vec::with_capacity(fit.multiples.len());
    for (block, (unit, multiples)) in zip(&mut *blocks, zip(fit.units, fit.multiples.as_chunks::<GROUPS>().0))
    {
        pack::<4, 8>(multiples, 0, &mut block[96..104]);
        pack::<2, 4>(multiples, 4, &mut block[104..108]);
        write_f16(unit, &mut block[108..]);
        scales.extend(q3_scales(block));
    }
    let rules: Vec<_> = scales.iter().map(|scale| Rounding::LOWEST.or_stored(0.0, *scale)).collect();
    let mut codes =
        lanes::run(rows.isa, RoundToCodes { values: rows.values, rules: &rules, middle: 4, count: 8 });
    // No rule gives the codes of a descent, which a group with a scale of zero keeps.
    for ((codes, searched), scale) in
        zip(zip(codes.as_chunks_mut::<GROUP>().0, fit.codes.as_chunks().0), scales)
    {
        if scale == 0.0 {
            *codes = *searched;
        }
    }
    for (codes, block) in zip(codes.as_chunks::<LEN>().0, blocks) {
        pack::<1, 32>(codes, 2, &mut block[..32]);
        pack::<2, 32>(codes, 0, &mut block[32..96]);
    }
}

pub fn encode_q6_k(rows: EncoderInput, bytes: &mut [u8]) {
    let source = rows.in_groups(GROUP, rows.importance.map_or(ErrorWeights::Square, ErrorWeights::Given));
    let fits = lanes::run(rows.isa, FitCentred { source: &source, middle: 32 });
    let blocks = bytes.as_chunks_mut::<Q6_BYTES>().0;
    let mut rules = Vec::with_capacity(fits.len());
    for (block, fits) in zip(&mut *blocks, fits.as_chunks::<GROUPS>().0) {
        let peak = peak_of(fits.iter().map(|fit| fit.scale));
        if peak.abs() < NEGLIGIBLE {
            block[192..].fill(0);
            rules.extend([Rounding::LOWEST; GROUPS]);
            continue;
        }
        let gain = -128.0 / peak;
        for (multiple, fit) in zip(&mut block[192..208], fits) {
            *multiple = nearest(gain * fit.scale).min(127) as u8;
        }
        write_f16(1.0 / gain, &mut block[208..]);
        rules.extend(zip(fits, q6_scales(block)).map(|(fit, scale)| fit.rounding.or_stored(0.0, scale)));
    }
    let codes =
        lanes::run(rows.isa, RoundToCodes { values: rows.values, rules: &rules, middle: 32, count: 64 });
    for (codes, block) in zip(codes.as_chunks::<LEN>().0, blocks) {
        pack::<4, 64>(codes, 0, &mut block[..128]);
        pack::<2, 32>(codes, 4, &mut block[128..192]);
    }
}
