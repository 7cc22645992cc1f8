//! Fits `scale·code` to each group, with codes from `−middle` to `middle − 1`.
//!
//! Nineteen tries put the group's peak near the lowest code, and the least-squares best one wins.

use std::iter::zip;

use super::rounding::Rounding;
use super::{Best, Groups, MAX_GROUP, Moments, NEGLIGIBLE, Source};
use crate::lanes::{Kernel, Lanes};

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
        for first in source.batches() {
            groups.load(source, first);
            groups.weigh(&mut weighted);
            let peak = groups.peak();
            let mut best_gain = V::splat(-middle) / peak;
            let mut best = Best::new(moments::<V, false>(&groups, &weighted, best_gain, middle));
            for step in (-9..10).filter(|step| *step != 0) {
                let gain = V::splat(-(middle + 0.1 * step as f32)) / peak;
                let moments = match step {
                    ..5 => moments::<V, false>(&groups, &weighted, gain, middle),
                    5.. => moments::<V, true>(&groups, &weighted, gain, middle),
                };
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
