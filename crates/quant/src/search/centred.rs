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

#[inline(always)]
fn moments<V: Lanes>(groups: &Groups<V>, weighted: &[V], gain: V, middle: f32) -> Moments<V> {
    let mut moments = Moments::zero();
    for ((&x, &weight), &weighted) in zip(groups.terms(), weighted) {
        moments.add(weight, weighted, (gain * x).level(-middle, middle - 1.0));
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
            let mut best = Best::new(moments(&groups, &weighted, best_gain, middle));
            for step in (-9..10).filter(|step| *step != 0) {
                let gain = V::splat(-(middle + 0.1 * step as f32)) / peak;
                best_gain = best.offer(moments(&groups, &weighted, gain, middle)).pick(gain, best_gain);
            }
            let (peak, scale, gain) = (peak.to_array(), best.scale.to_array(), best_gain.to_array());
            let weight = groups.total_weight().to_array();
            fits.extend((0..groups.count).map(|lane| {
                let (scale, rounding) = match peak[lane].abs() < NEGLIGIBLE {
                    true => (0.0, Rounding::LOWEST),
                    false => (scale[lane], Rounding::times(0.0, gain[lane])),
                };
                Centred { scale, rounding, weight: weight[lane] }
            }));
        }
        fits
    }
}
