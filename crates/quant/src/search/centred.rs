//! Fits `scale·code` to each group, with codes from `−middle` to `middle − 1`.
//!
//! Nineteen tries put the group's peak near the lowest code, and the least-squares best one wins.

use std::iter::zip;

use super::rounding::Rounding;
use super::{Best, Groups, MAX_GROUP, Moments, NEGLIGIBLE, Source};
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
    pub source: &'a Source<'a>,
    pub middle: i32,
}

/// Without `RAISES`, the gain must put no value below the lowest code.
#[inline(always)]
fn moments<V: Lanes, const RAISES: bool>(
    groups: &Groups<V>,
    weighted: &[V],
    gain: V,
    middle: f32,
) -> Moments<V> {
    let mut moments = Moments::zero();
    for ((x, weights), weighted) in zip(groups.quads(), weighted.as_chunks::<4>().0) {
        for i in 0..4 {
            let exact = if RAISES { (gain * x[i]).raised(-middle) } else { gain * x[i] };
            moments.add(weights[i], weighted[i], exact.lowered(middle - 1.0).rounded());
        }
    }
    moments
}

impl Kernel for FitCentred<'_> {
    type Output = Vec<Centred>;

    #[inline(always)]
    fn run<V: Lanes>(self) -> Vec<Centred> {
        let (source, middle) = (self.source, self.middle as f32);
        let mut fits = Vec::with_capacity(source.groups());
        let (mut groups, mut weighted) = (Groups::<V>::new(source), [V::zero(); MAX_GROUP]);
        let (mut gains, mut tried) = ([V::zero(); STEPS.len()], [Moments::zero(); STEPS.len()]);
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
                    ..5 => moments::<V, false>(&groups, &weighted, gain, middle),
                    5.. => moments::<V, true>(&groups, &weighted, gain, middle),
                };
            }
            let (mut best, mut best_gain) = (Best::new(tried[0]), gains[0]);
            for (&moments, &gain) in zip(&tried[1..], &gains[1..]) {
                best_gain = best.offer(moments).pick(gain, best_gain);
            }
            let (peak, scale, gain) = (peak.as_array(), best.scale.as_array(), best_gain.as_array());
            let weight = *groups.total_weight().as_array();
            fits.extend((0..groups.count).map(|lane| {
                let (scale, rounding) = match peak[lane].abs() < NEGLIGIBLE {
                    true => (0.0, Rounding::LOWEST),
                    false => (scale[lane], Rounding::Times { offset: 0.0, gain: gain[lane] }),
                };
                Centred { scale, rounding, weight: weight[lane] }
            }));
        }
        fits
    }
}
