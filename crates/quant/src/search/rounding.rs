//! Turns values into codes, once the scales are settled.

use std::iter::zip;

use crate::lanes::{Kernel, LANES, Lanes};

/// One group's rule: what to round to the nearest integer.
#[derive(Clone, Copy)]
pub enum Rounding {
    /// `(x + offset) / scale`.
    Over { offset: f32, scale: f32 },
    /// `(x + offset)·gain`.
    Times { offset: f32, gain: f32 },
    /// The same, but far from the codes it saturates instead of wrapping.
    Saturating { offset: f32, gain: f32 },
}

impl Rounding {
    /// Gives every value the lowest code.
    pub const LOWEST: Rounding = Rounding::Saturating { offset: f32::NEG_INFINITY, gain: 1.0 };

    /// Rounds to a stored scale. Under a scale of zero any code would do, and the reference keeps
    /// those of the search, which `self` gives.
    pub fn or_stored(self, offset: f32, scale: f32) -> Rounding {
        if scale == 0.0 { self } else { Rounding::Over { offset, scale } }
    }
}

/// Gives each value one of `count` codes, of which `middle` stands for zero.
pub struct RoundToCodes<'a> {
    pub values: &'a [f32],
    /// One for each group of 16 or 32 values.
    pub rules: &'a [Rounding],
    pub middle: i32,
    pub count: i32,
}

impl Kernel for RoundToCodes<'_> {
    type Output = Vec<u8>;

    #[inline(always)]
    fn run<V: Lanes>(self) -> Vec<u8> {
        let mut codes = vec![0; self.values.len()];
        let group = self.values.len() / self.rules.len();
        let groups = zip(
            self.values.as_chunks().0.chunks(group / LANES),
            codes.as_chunks_mut().0.chunks_mut(group / LANES),
        );
        for (rule, (values, codes)) in zip(self.rules, groups) {
            for (values, codes) in zip(values, codes) {
                let x = V::load(values);
                let exact = match *rule {
                    Rounding::Over { offset, scale } => (x + V::splat(offset)) / V::splat(scale),
                    Rounding::Times { offset, gain } => (x + V::splat(offset)) * V::splat(gain),
                    Rounding::Saturating { offset, gain } => {
                        ((x + V::splat(offset)) * V::splat(gain)).level(-256.0, 256.0)
                    }
                };
                *codes = exact.to_codes(self.middle, (self.count - 1) as u8);
            }
        }
        codes
    }
}
