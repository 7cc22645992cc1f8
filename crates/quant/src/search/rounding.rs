//! Turns values into codes, once the scales are settled.

use std::iter::zip;

use crate::lanes::{Kernel, LANES, Lanes};

/// One group's rule: the integer nearest to `(x + offset)·gain / scale`.
#[derive(Clone, Copy)]
pub struct Rounding {
    offset: f32,
    gain: f32,
    scale: f32,
    /// Magnitudes stop here before they are rounded. Infinite, it lets [`Lanes::nearest`] wrap.
    limit: f32,
}

impl Rounding {
    /// Gives every value the lowest code.
    pub const LOWEST: Rounding = Rounding::times(f32::NEG_INFINITY, 1.0).saturating();

    pub const fn times(offset: f32, gain: f32) -> Rounding {
        Rounding { offset, gain, scale: 1.0, limit: f32::INFINITY }
    }

    pub const fn saturating(self) -> Rounding {
        Rounding { limit: 256.0, ..self }
    }

    /// Rounds to a stored scale. Under a scale of zero any code would do, and the reference keeps
    /// those of the search, which `self` gives.
    pub fn or_stored(self, offset: f32, scale: f32) -> Rounding {
        if scale == 0.0 { self } else { Rounding { offset, gain: 1.0, scale, limit: f32::INFINITY } }
    }
}

/// Gives each value one of `count` codes, of which `middle` stands for zero.
pub struct Round<'a> {
    pub values: &'a [f32],
    /// One for each group of 16 or 32 values.
    pub rules: &'a [Rounding],
    pub middle: i32,
    pub count: i32,
}

impl Kernel for Round<'_> {
    type Output = Vec<u8>;

    #[inline(always)]
    fn run<V: Lanes>(self) -> Vec<u8> {
        let mut codes = vec![0; self.values.len()];
        let group = self.values.len() / self.rules.len();
        let (middle, top) = (V::splat(self.middle as f32), (self.count - 1) as f32);
        for (rule, (values, codes)) in
            zip(self.rules, zip(self.values.chunks(group), codes.chunks_mut(group)))
        {
            for (values, codes) in zip(values.as_chunks().0, codes.as_chunks_mut::<LANES>().0) {
                let exact =
                    (V::load(values) + V::splat(rule.offset)) * V::splat(rule.gain) / V::splat(rule.scale);
                let limited = exact.at_most(V::splat(rule.limit)).at_least(V::splat(-rule.limit));
                *codes = (limited.nearest() + middle).level(-0.0, top).to_bytes();
            }
        }
        codes
    }
}
