//! Long sums in index order, sixteen at a time.

use super::deal::{deal, starts};
use crate::lanes::{Kernel, LANES, Lanes};

#[derive(Clone, Copy, PartialEq)]
pub enum Term {
    Square,
    Magnitude,
}

/// Sums each run of `span` values, a multiple of eight.
pub struct SpanSums<'a> {
    pub values: &'a [f32],
    pub span: usize,
    pub term: Term,
}

impl Kernel for SpanSums<'_> {
    type Output = Vec<f32>;

    #[inline(always)]
    fn run<V: Lanes>(self) -> Vec<f32> {
        let count = self.values.len() / self.span;
        let mut sums = Vec::with_capacity(count + LANES);
        for first in (0..count).step_by(LANES) {
            let starts = starts(first, count, self.span);
            let mut sum = V::zero();
            for nth in 0..self.span / 8 {
                for &x in &deal::<V>(self.values, &starts, nth) {
                    sum = sum + if self.term == Term::Square { x * x } else { x.abs() };
                }
            }
            sums.extend_from_slice(sum.as_array());
        }
        sums.truncate(count);
        sums
    }
}
