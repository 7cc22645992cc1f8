//! Fits `scale·entry` to each group, for the sixteen unevenly spaced entries of [`IQ4`].

use std::iter::zip;

use super::{Best, Groups, Moments, NEGLIGIBLE, Source};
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
fn moments<V: Lanes>(groups: &Groups<V>, gain: V) -> Moments<V> {
    let mut moments = Moments::zero();
    for (&x, &weight) in groups.terms() {
        moments.add_code_first(weight, x, nearest_entry::<V, false>(gain * x));
    }
    moments
}

/// Returns each group's scale. One try puts its peak at 127, and fifteen near the lowest entry.
pub struct FitEntries<'a>(pub &'a Source<'a>);

impl Kernel for FitEntries<'_> {
    type Output = Vec<f32>;

    #[inline(always)]
    fn run<V: Lanes>(self) -> Vec<f32> {
        let (source, lowest) = (self.0, f32::from(IQ4[0]));
        let (mut scales, mut groups) = (Vec::with_capacity(source.groups()), Groups::<V>::new(source));
        for first in source.batches() {
            groups.load(source, first);
            let peak = groups.peak();
            let mut best = Best::new(moments(&groups, V::splat(1.0) / (peak / V::splat(-lowest))));
            for step in -7..=7 {
                best.offer(moments(&groups, V::splat(step as f32 + lowest) / peak));
            }
            scales.extend(&(!peak.abs().below(NEGLIGIBLE)).keep(best.scale).to_array()[..groups.count]);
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
            *codes = nearest_entry::<V, true>(gain * V::load(values)).to_bytes();
        }
        codes
    }
}
