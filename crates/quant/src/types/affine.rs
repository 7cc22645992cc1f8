//! `q2_k`, `q4_k` and `q5_k`, where a weight is `scale·code − offset`. Each group's scale and offset
//! are small multiples of two f16 units.
//!
//! `q4_k` and `q5_k` have eight groups of 32. A block is the units, 12 bytes of 6-bit multiples, 32
//! bytes of fifth bits (`q5_k`) and 128 bytes of nibbles. `q2_k` has sixteen groups of 16. A block is
//! a byte of two 4-bit multiples for each, 64 bytes of bit pairs, and the units.

use std::iter::zip;

use super::LEN;
use crate::bits::{pack, read_f16, unpack, write_f16};
use crate::lanes::{self, nearest};
use crate::search::descent::{CodeRange, FitByDescent};
use crate::search::line::{FitLines, FittedLine, Judge, Tries};
use crate::search::rounding::RoundToCodes;
use crate::search::{EncoderInput, ErrorWeights, WeightedGroups, greatest_of};

/// The bytes before the codes.
const HEADER: usize = 16;

/// The type whose codes have `BITS` bits.
pub struct AffineK<const BITS: usize>;

/// The eight scales and the eight offsets in bytes 4 to 15 of a `q4_k` or `q5_k` block.
#[inline(always)]
pub fn unpack_k_scales(packed: &[u8; 12]) -> ([u8; 8], [u8; 8]) {
    let mut scales = [0; 8];
    let mut offsets = [0; 8];
    for g in 0..4 {
        scales[g] = packed[g] & 63;
        offsets[g] = packed[4 + g] & 63;
        scales[4 + g] = packed[8 + g] & 15 | packed[g] >> 6 << 4;
        offsets[4 + g] = packed[8 + g] >> 4 | packed[4 + g] >> 6 << 4;
    }
    (scales, offsets)
}

impl<const BITS: usize> AffineK<BITS> {
    const GROUP: usize = if BITS == 2 { 16 } else { 32 };
    const GROUPS: usize = LEN / Self::GROUP;
    const TOP_MULTIPLE: u8 = if BITS == 2 { 15 } else { 63 };
    const CODE_BYTES: usize = LEN * BITS / 8;
    const UNITS_AT: usize = if BITS == 2 { HEADER + Self::CODE_BYTES } else { 0 };
    const BYTES: usize = HEADER + Self::CODE_BYTES + if BITS == 2 { 4 } else { 0 };

    /// Each group's scale and offset, as a reader of the block computes them.
    #[inline(always)]
    fn stored_lines(block: &[u8]) -> impl Iterator<Item = (f32, f32)> {
        let scale_unit = read_f16(&block[Self::UNITS_AT..]);
        let offset_unit = read_f16(&block[Self::UNITS_AT + 2..]);
        let (scales, offsets) = unpack_k_scales(&block[4..].as_chunks().0[0]);
        (0..Self::GROUPS).map(move |g| {
            let (scale, offset) =
                if BITS == 2 { (block[g] & 15, block[g] >> 4) } else { (scales[g], offsets[g]) };
            (scale_unit * f32::from(scale), offset_unit * f32::from(offset))
        })
    }

    fn pack_multiples(scales: &[u8], offsets: &[u8], block: &mut [u8]) {
        if BITS == 2 {
            for (byte, (scale, offset)) in zip(block, zip(scales, offsets)) {
                *byte = scale | offset << 4;
            }
            return;
        }
        for g in 0..4 {
            block[4 + g] = scales[g] | scales[4 + g] >> 4 << 6;
            block[8 + g] = offsets[g] | offsets[4 + g] >> 4 << 6;
            block[12 + g] = scales[4 + g] & 15 | offsets[4 + g] << 4;
        }
    }

    pub fn decode(bytes: &[u8], values: &mut [f32]) {
        for (block, out) in zip(bytes.chunks_exact(Self::BYTES), values.as_chunks_mut::<LEN>().0) {
            let planes = &block[HEADER..][..Self::CODE_BYTES];
            let mut codes = [0; LEN];
            match BITS {
                2 => unpack::<2, 32>(planes, 0, &mut codes),
                4 => unpack::<4, 32>(planes, 0, &mut codes),
                _ => {
                    unpack::<1, 32>(&planes[..32], 4, &mut codes);
                    unpack::<4, 32>(&planes[32..], 0, &mut codes);
                }
            }
            let groups = zip(out.chunks_exact_mut(Self::GROUP), codes.chunks_exact(Self::GROUP));
            for ((out, codes), (scale, offset)) in zip(groups, Self::stored_lines(block)) {
                for (value, code) in zip(out, codes) {
                    *value = scale * f32::from(*code) - offset;
                }
            }
        }
    }

    fn fit_lines(rows: EncoderInput) -> Vec<FittedLine> {
        let plain = Tries { first: -0.5, step: 0.1, count: 16, judge: Judge::Estimates, saturates: false };
        let (weights, tries) = match (rows.scaled_weights(LEN, if BITS == 2 { 1.0 } else { 2.0 }), BITS) {
            (Some(weights), _) => (weights, Tries::WEIGHTED),
            (None, 2) => (ErrorWeights::Magnitude, Tries { judge: Judge::Magnitudes, ..plain }),
            (None, 4) => (ErrorWeights::MagnitudeAndRms, Tries { first: -1.0, count: 21, ..plain }),
            (None, _) => (ErrorWeights::MagnitudeAndRms, plain),
        };
        lanes::run(
            rows.isa,
            FitLines { source: &rows.in_groups(Self::GROUP, weights), top: (1 << BITS) - 1, tries },
        )
    }

    /// Expresses a number of each line as a multiple of one unit for each block.
    fn to_multiples(
        rows: EncoderInput,
        lines: &[FittedLine],
        number: impl Fn(&FittedLine) -> f32,
    ) -> (Vec<f32>, Vec<u8>) {
        let numbers = lines.iter().map(number).collect::<Vec<_>>();
        let top = f32::from(Self::TOP_MULTIPLE);
        let (units, mut multiples) = if rows.importance.is_some() {
            let weights: Vec<_> = lines.iter().map(|line| line.weight).collect();
            let source = WeightedGroups {
                values: &numbers,
                group: Self::GROUPS,
                weights: ErrorWeights::Given(&weights),
            };
            lanes::run(rows.isa, FitByDescent { source: &source, codes: CodeRange::Unsigned { top } })
        } else {
            let mut multiples = Vec::with_capacity(numbers.len());
            let units = numbers.chunks_exact(Self::GROUPS).map(|numbers| {
                let greatest = greatest_of(numbers.iter().copied());
                let gain = if greatest > 0.0 { top / greatest } else { 0.0 };
                multiples.extend(numbers.iter().map(|x| nearest(gain * x) as u8));
                greatest / top
            });
            (units.collect(), multiples)
        };
        // A negative scale wraps to a large multiple, which the reference cuts only on these paths.
        if BITS == 5 || BITS == 4 && rows.importance.is_none() {
            for multiple in multiples.iter_mut() {
                *multiple = Self::TOP_MULTIPLE.min(*multiple);
            }
        }
        (units, multiples)
    }

    pub fn encode(rows: EncoderInput, bytes: &mut [u8]) {
        let lines = Self::fit_lines(rows);
        let (scale_units, scales) = Self::to_multiples(rows, &lines, |line| line.scale);
        let (offset_units, offsets) = Self::to_multiples(rows, &lines, |line| -line.floor);
        let mut rules = Vec::with_capacity(lines.len());
        for (nth, block) in bytes.chunks_exact_mut(Self::BYTES).enumerate() {
            let own = nth * Self::GROUPS..(nth + 1) * Self::GROUPS;
            write_f16(scale_units[nth], &mut block[Self::UNITS_AT..]);
            write_f16(offset_units[nth], &mut block[Self::UNITS_AT + 2..]);
            Self::pack_multiples(&scales[own.clone()], &offsets[own.clone()], block);
            let stored = zip(&lines[own], Self::stored_lines(block));
            rules.extend(stored.map(|(line, (scale, offset))| line.rounding.or_stored(offset, scale)));
        }
        let codes = lanes::run(
            rows.isa,
            RoundToCodes { values: rows.values, rules: &rules, middle: 0, count: 1 << BITS },
        );
        for (codes, block) in zip(codes.as_chunks::<LEN>().0, bytes.chunks_exact_mut(Self::BYTES)) {
            let planes = &mut block[HEADER..][..Self::CODE_BYTES];
            match BITS {
                2 => pack::<2, 32>(codes, 0, planes),
                4 => pack::<4, 32>(codes, 0, planes),
                _ => {
                    pack::<1, 32>(codes, 4, &mut planes[..32]);
                    pack::<4, 32>(codes, 0, &mut planes[32..]);
                }
            }
        }
    }
}
