//! `q6_k`: sixteen groups of 16, each with a signed 8-bit scale.
//!
//! A block is 128 bytes of low nibbles, 64 bytes of high bit pairs, the 16 scales and their f16
//! unit. A weight is `unit·scale·(code − 32)`.

use std::iter::zip;

use crate::float::{read_f16, write_f16};
use crate::lanes::{self, LANES, Lanes, nearest};

const GROUP: usize = 16;
const LEN: usize = GROUP * LANES;
const PAIRS_AT: usize = 128;
const SCALES_AT: usize = 192;
const UNIT_AT: usize = 208;
const BYTES: usize = 210;
const MIDDLE: i32 = 32;
/// Below this, a group or a block counts as all zero.
const NEGLIGIBLE: f32 = 1e-15;

/// The byte offset and the shift of a group's nibbles, and those of its bit pairs.
#[inline(always)]
const fn place(group: usize) -> [(usize, usize); 2] {
    let (half, within) = (group / 8, group % 8);
    [
        (half * 64 + within % 4 * GROUP, within / 4 * 4),
        (PAIRS_AT + half * 32 + within % 2 * GROUP, within / 2 * 2),
    ]
}

pub fn decode(bytes: &[u8], values: &mut [f32]) {
    for (block, out) in zip(bytes.as_chunks::<BYTES>().0, values.chunks_exact_mut(LEN)) {
        let unit = read_f16(&block[UNIT_AT..]);
        for (g, out) in out.chunks_exact_mut(GROUP).enumerate() {
            let scale = unit * f32::from(block[SCALES_AT + g].cast_signed());
            let [(nibbles, nibble_shift), (pairs, pair_shift)] = place(g);
            for (value, (low, high)) in zip(out, zip(&block[nibbles..][..GROUP], &block[pairs..][..GROUP])) {
                let code = low >> nibble_shift & 15 | (high >> pair_shift & 3) << 4;
                *value = scale * (i32::from(code) - MIDDLE) as f32;
            }
        }
    }
}

/// With the values rounded at `gain`, the sums `Σ w·x·code` and `Σ w·code²`, where `w = x²`.
#[inline(always)]
fn moments(groups: &[Lanes; GROUP], gain: Lanes) -> (Lanes, Lanes) {
    let (mut wxc, mut wcc) = (Lanes::ZERO, Lanes::ZERO);
    for &x in groups {
        let (weight, code) = (x * x, (gain * x).level(-MIDDLE, MIDDLE - 1));
        wxc += weight * x * code;
        wcc += weight * code * code;
    }
    (wxc, wcc)
}

/// Each group's least-squares scale and the gain that gave its codes, from nineteen tries that put
/// the group's peak near the lowest code. A negligible group gets zero for both.
#[inline(always)]
fn search(groups: &[Lanes; GROUP]) -> (Lanes, Lanes) {
    let peak = lanes::peak(groups);
    let mut best_gain = Lanes::splat(-MIDDLE as f32) / peak;
    let (wxc, wcc) = moments(groups, best_gain);
    let mut best_scale = wcc.above(Lanes::ZERO).pick(wxc / wcc, Lanes::ZERO);
    let mut explained = best_scale * wxc;
    for step in (-9..0).chain(1..10) {
        let gain = Lanes::splat(-(MIDDLE as f32 + 0.1 * step as f32)) / peak;
        let (wxc, wcc) = moments(groups, gain);
        let better = wcc.above(Lanes::ZERO).and((wxc * wxc).above(explained * wcc));
        let scale = wxc / wcc;
        best_gain = better.pick(gain, best_gain);
        best_scale = better.pick(scale, best_scale);
        explained = better.pick(scale * wxc, explained);
    }
    let negligible = Lanes::splat(NEGLIGIBLE).above(peak.abs());
    (negligible.pick(Lanes::ZERO, best_scale), negligible.pick(Lanes::ZERO, best_gain))
}

#[inline(always)]
pub fn encode(values: &[f32], bytes: &mut [u8]) {
    for (values, block) in zip(values.as_chunks::<LEN>().0, bytes.as_chunks_mut::<BYTES>().0) {
        let (scales, gains) = search(&lanes::deal(values));
        block.fill(0);
        let peak = scales.0.into_iter().fold(0.0, |peak: f32, x| if x.abs() > peak.abs() { x } else { peak });
        if peak.abs() < NEGLIGIBLE {
            continue;
        }
        let scale_gain = -128.0 / peak;
        write_f16(1.0 / scale_gain, &mut block[UNIT_AT..]);
        let unit = read_f16(&block[UNIT_AT..]);

        for (g, group) in values.as_chunks::<GROUP>().0.iter().enumerate() {
            let multiple = nearest(scale_gain * scales.0[g]).min(127) as i8;
            block[SCALES_AT + g] = multiple.cast_unsigned();
            let (scale, gain) = (unit * f32::from(multiple), gains.0[g]);
            // Under a scale of zero any code would do. The reference keeps those of the search,
            // which are all zero for a negligible group.
            if scale == 0.0 && gain == 0.0 {
                continue;
            }
            let mut codes = [0; GROUP];
            for (code, x) in zip(&mut codes, group) {
                let exact = if scale == 0.0 { gain * x } else { x / scale };
                *code = (nearest(exact).clamp(-MIDDLE, MIDDLE - 1) + MIDDLE) as u8;
            }
            let [(nibbles, nibble_shift), (pairs, pair_shift)] = place(g);
            for (byte, code) in zip(&mut block[nibbles..][..GROUP], codes) {
                *byte |= (code & 15) << nibble_shift;
            }
            for (byte, code) in zip(&mut block[pairs..][..GROUP], codes) {
                *byte |= code >> 4 << pair_shift;
            }
        }
    }
}
