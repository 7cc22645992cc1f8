//! Fits `scale·code` to each group, with codes from `−middle` to `middle − 1`.
//!
//! Nineteen tries put the group's peak near the lowest code, and the least-squares best one wins.

use std::iter::zip;

use super::rounding::Rounding;
use super::{Best, GroupBatch, MAX_GROUP, NEGLIGIBLE, ScaleSums, WeightedGroups};
use crate::lanes::{Kernel, Lanes};

/// How far past the lowest code each try puts the peak, in tenths.
const STEPS: [i8; 19] = [0, -9, -8, -7, -6, -5, -4, -3, -2, -1, 1, 2, 3, 4, 5, 6, 7, 8, 9];

#[derive(Clone, Copy)]
pub struct Centred {
    pub scale: f32,
    /// What gave the codes that the scale was fitted to.
    pub rounding: Rounding,
    /// The sum of the group's weights.
    pub weight: f32,
}

pub struct FitCentred<'a> {
    pub source: &'a WeightedGroups<'a>,
    pub middle: i32,
}

/// Without `RAISES`, the gain must put no value below the lowest code.
#[inline(always)]
fn scale_sums<V: Lanes, const RAISES: bool>(
    groups: &GroupBatch<V>,
    weighted: &[V],
    gain: V,
    middle: f32,
) -> ScaleSums<V> {
    let mut sums = ScaleSums::zero();
    for ((x, weights), weighted) in zip(groups.quads(), weighted.as_chunks::<4>().0) {
        for i in 0..4 {
            let exact = if RAISES { (gain * x[i]).raised(-middle) } else { gain * x[i] };
            sums.add(weights[i], weighted[i], exact.lowered(middle - 1.0).rounded());
        }
    }
    sums
}

impl Kernel for FitCentred<'_> {
    type Output = Vec<Centred>;

    #[inline(always)]
    fn run<V: Lanes>(self) -> Vec<Centred> {
        let source = self.source;
        let middle = self.middle as f32;
        let mut fits = Vec::with_capacity(source.groups());
        let mut groups = GroupBatch::<V>::new(source);
        let mut weighted = [V::zero(); MAX_GROUP];
        let mut gains = [V::zero(); STEPS.len()];
        let mut tried = [ScaleSums::zero(); STEPS.len()];
        for first in source.batches() {
            groups.load(source, first);
            groups.weigh(&mut weighted);
            let peak = groups.peak();
            // In loops of their own, the divisions overlap and no sum waits for one.
            for (gain, step) in zip(&mut gains, STEPS) {
                *gain = V::splat(-(middle + 0.1 * f32::from(step))) / peak;
            }
            for ((tried, &gain), step) in zip(zip(&mut tried, &gains), STEPS) {
                *tried = match step {
                    ..5 => scale_sums::<V, false>(&groups, &weighted, gain, middle),
                    5.. => scale_sums::<V, true>(&groups, &weighted, gain, middle),
                };
            }
            let mut best = Best::new(tried[0]);
            let mut best_gain = gains[0];
            for (&sums, &gain) in zip(&tried[1..], &gains[1..]) {
                best_gain = best.offer(sums).pick(gain, best_gain);
            }
            let peak = peak.as_array();
            let scale = best.scale.as_array();
            let gain = best_gain.as_array();
            let weight = *groups.total_weight().as_array();
            fits.extend((0..groups.count).map(|lane| {
                if peak[lane].abs() < NEGLIGIBLE {
                    return Centred { scale: 0.0, rounding: Rounding::LOWEST, weight: weight[lane] };
                }
                let rounding = Rounding::Times { offset: 0.0, gain: gain[lane] };
                Centred { scale: scale[lane], rounding, weight: weight[lane] }
            }));
        }
        fits
    }
}
