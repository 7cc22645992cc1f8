//! Fits `scale·entry` to each group, for the sixteen unevenly spaced entries of [`IQ4`].

use std::iter::zip;

use super::{Best, GroupBatch, MAX_GROUP, NEGLIGIBLE, ScaleSums, WeightedGroups};
use crate::codebook::IQ4;
use crate::lanes::{Kernel, LANES, Lanes};

/// The index of the entry nearest to `exact`, or the entry itself. The upper one wins a tie.
#[inline(always)]
fn nearest_entry<V: Lanes, const INDEX: bool>(exact: V) -> V {
    let label = |index: usize| if INDEX { index as f32 } else { f32::from(IQ4[index]) };
    let mut found = V::splat(label(15));
    for index in (0..15).rev() {
        let boundary = 0.5 * (f32::from(IQ4[index]) + f32::from(IQ4[index + 1]));
        // The steps are whole numbers, so their sum is exact.
        found = found - exact.below(boundary).keep(V::splat(label(index + 1) - label(index)));
    }
    found
}

#[inline(always)]
fn scale_sums<V: Lanes>(groups: &GroupBatch<V>, gain: V) -> ScaleSums<V> {
    let mut sums = ScaleSums::zero();
    for (&x, &weight) in groups.terms() {
        sums.add_code_first(weight, x, nearest_entry::<V, false>(gain * x));
    }
    sums
}

/// The entries that a value gets at either end of a range of gains, and the boundary between them.
#[derive(Clone, Copy)]
struct Bracket<V> {
    low: V,
    high: V,
    boundary: V,
}

/// [`scale_sums`] for a gain within the brackets' range.
#[inline(always)]
fn bracketed_sums<V: Lanes>(groups: &GroupBatch<V>, brackets: &[Bracket<V>], gain: V) -> ScaleSums<V> {
    let mut sums = ScaleSums::zero();
    for ((&x, &weight), bracket) in zip(groups.terms(), brackets) {
        sums.add_code_first(weight, x, bracket.boundary.above(gain * x).pick(bracket.low, bracket.high));
    }
    sums
}

/// Returns each group's scale. One try puts its peak at 127, and fifteen near the lowest entry.
pub struct FitEntries<'a>(pub &'a WeightedGroups<'a>);

impl Kernel for FitEntries<'_> {
    type Output = Vec<f32>;

    #[inline(always)]
    fn run<V: Lanes>(self) -> Vec<f32> {
        let source = self.0;
        let lowest = f32::from(IQ4[0]);
        let mut scales = Vec::with_capacity(source.groups());
        let mut groups = GroupBatch::<V>::new(source);
        let mut brackets = [Bracket { low: V::zero(), high: V::zero(), boundary: V::zero() }; MAX_GROUP];
        for first in source.batches() {
            groups.load(source, first);
            let peak = groups.peak();
            let mut best = Best::new(scale_sums(&groups, V::splat(1.0) / (peak / V::splat(-lowest))));
            // These gains are so close that no value crosses more than one boundary.
            let first_gain = V::splat(lowest - 7.0) / peak;
            let last_gain = V::splat(lowest + 7.0) / peak;
            for (bracket, &x) in zip(&mut brackets, groups.x()) {
                let one = nearest_entry::<V, false>(first_gain * x);
                let other = nearest_entry::<V, false>(last_gain * x);
                *bracket = Bracket {
                    low: one.at_most(other),
                    high: one.at_least(other),
                    boundary: V::splat(0.5) * (one + other),
                };
            }
            for step in -7..8 {
                best.offer(bracketed_sums(&groups, &brackets, V::splat(step as f32 + lowest) / peak));
            }
            scales.extend(&(!peak.abs().below(NEGLIGIBLE)).keep(best.scale).as_array()[..groups.count]);
        }
        scales
    }
}

/// Returns the index of the entry nearest to each value times its group's gain.
pub struct RoundToEntries<'a> {
    pub values: &'a [f32],
    pub gains: &'a [f32],
}

impl Kernel for RoundToEntries<'_> {
    type Output = Vec<u8>;

    #[inline(always)]
    fn run<V: Lanes>(self) -> Vec<u8> {
        let mut codes = vec![0; self.values.len()];
        let runs_in_group = self.values.len() / self.gains.len() / LANES;
        for (nth, (values, codes)) in zip(self.values.as_chunks().0, codes.as_chunks_mut().0).enumerate() {
            let gain = V::splat(self.gains[nth / runs_in_group]);
            *codes = nearest_entry::<V, true>(gain * V::load(values)).to_codes(0, 15);
        }
        codes
    }
}
