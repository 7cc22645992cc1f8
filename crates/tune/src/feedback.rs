//! Error feedback along a Cholesky factor's order, for 16 rows or 16 columns at once.

use std::ops::Range;

use crate::factor::CholeskyFactor;
use crate::tile::{LANES, Square, Vector, VectorUnit, ZERO, lanes};

/// The errors so far, by place in the factor's order.
pub struct Feedback<'a> {
    pub factor: &'a CholeskyFactor,
    vectors: VectorUnit,
    misses: Vec<Vector>,
    /// The span that begins at `start`, and what it takes from earlier spans.
    weights: Vec<Vector>,
    carried: Vec<Square>,
    start: usize,
}

impl<'a> Feedback<'a> {
    pub fn new(factor: &'a CholeskyFactor, vectors: VectorUnit) -> Self {
        let misses = vec![[0.0; LANES]; factor.order.len()];
        Self { factor, vectors, misses, weights: Vec::new(), carried: Vec::new(), start: 0 }
    }

    /// `weight` gives the source's values at a place.
    pub fn begin_span(&mut self, start: usize, weight: impl Fn(usize) -> Vector) {
        self.start = start;
        self.weights.clear();
        self.weights.extend((start..start + self.factor.span).map(weight));
        self.carried.clear();
        self.carried.resize(self.factor.span / LANES, ZERO);
        for (sums, shares) in self.carried.iter_mut().zip(&self.factor.feedback[start / LANES..]) {
            self.vectors.add_matmul(&shares[..start], &self.misses[..start], sums);
        }
    }

    /// Says what is stored at a place of the span.
    #[inline(always)]
    pub fn take(&mut self, place: usize, taken: Vector) {
        let weight = self.weights[place - self.start];
        self.misses[place] = lanes(|lane| weight[lane] - taken[lane]);
    }

    /// Takes these places of the span, `RUN` at a time. `choose` is told a run's first place and its best values,
    /// and gives those that are taken.
    #[inline(always)]
    pub fn advance<const RUN: usize>(
        &mut self,
        places: Range<usize>,
        mut choose: impl FnMut(usize, [Vector; RUN]) -> [Vector; RUN],
    ) {
        for first in places.step_by(LANES) {
            let shares = &self.factor.feedback[first / LANES];
            let mut sums = self.carried[(first - self.start) / LANES];
            self.vectors.add_matmul(&shares[self.start..first], &self.misses[self.start..first], &mut sums);
            for run in (0..LANES).step_by(RUN) {
                let mut ideal = [[0.0; LANES]; RUN];
                for (j, best) in (run..).zip(&mut ideal) {
                    let weight = self.weights[first + j - self.start];
                    *best = lanes(|lane| weight[lane] + sums[j][lane]);
                    for (miss, shares) in self.misses[first..first + j].iter().zip(&shares[first..]) {
                        *best = lanes(|lane| best[lane] + miss[lane] * shares[j]);
                    }
                    self.take(first + j, *best);
                }
                for (place, taken) in (first + run..).zip(choose(first + run, ideal)) {
                    self.take(place, taken);
                }
            }
        }
    }

    /// The values with which these places would add no error.
    #[inline(always)]
    pub fn ideal(&mut self, places: Range<usize>, values: &mut Vec<Vector>) {
        values.clear();
        self.advance(places, |_, [best]| {
            values.push(best);
            [best]
        });
    }
}
