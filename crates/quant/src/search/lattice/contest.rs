//! Picks the points of sixteen cells from their lists of neighbours, a cell in each lane, at two scales.
//!
//! A point's cost is a constant plus `scale` times its score, `scale·Σ w·odd² − 2·Σ w·x·odd`. Scores are
//! estimates, so a winner is *clear* only if it leads by the cell's margin.

use std::iter::zip;

use super::cell::LatticeCell;
use super::neighbours::{Neighbours, Rivals};
use super::odd_of;
use crate::lanes::{LANES, LaneMask, Lanes};

pub struct Contest<V, const N: usize> {
    /// `−2·x`.
    doubled: [V; N],
    weights: [V; N],
    scales: [V; 2],
    margin: V,
}

/// The best point so far, and the two least scores.
#[derive(Clone, Copy)]
struct Standing<V> {
    winner: V,
    least: V,
    second: V,
}

impl<V: Lanes> Standing<V> {
    #[inline(always)]
    fn offer(&mut self, point: V, score: V) {
        self.winner = self.least.above(score).pick(point, self.winner);
        self.second = self.second.at_most(self.least.at_least(score));
        self.least = self.least.at_most(score);
    }

    #[inline(always)]
    fn verdict(self, margin: V) -> (V, LaneMask<V>) {
        (self.winner, (self.second - self.least).above(margin))
    }
}

impl<V: Lanes, const N: usize> Contest<V, N> {
    #[inline(always)]
    pub fn new(cell: LatticeCell<V, N>, scales: [V; 2], margin: V) -> Self {
        let mut doubled = *cell.x;
        for x in &mut doubled {
            *x = V::splat(-2.0) * *x;
        }
        Contest { doubled, weights: *cell.weights, scales, margin }
    }

    /// At each scale: the best of each lane's rivals, and where it is clear.
    #[inline(always)]
    pub fn winners(&self, table: &Neighbours, rivals: &[Rivals; LANES]) -> [(V, LaneMask<V>); 2] {
        let never = V::splat(f32::INFINITY);
        let mut standings = [Standing { winner: V::zero(), least: never, second: never }; 2];
        let mut counts = [0.0; LANES];
        let mut most = 0;
        for (count, rivals) in zip(&mut counts, rivals) {
            *count = rivals.count() as f32;
            most = most.max(rivals.count());
        }
        let mut left = V::load(&counts);
        for eight in 0..most.div_ceil(8) {
            let mut rows = [&[0.0; 8]; LANES];
            for (row, rivals) in zip(&mut rows, rivals) {
                *row = table.eight_unobstructed(*rivals, eight);
            }
            for &point in V::deal(&rows).iter().take(most - 8 * eight) {
                let mut square = V::zero();
                let mut cross = (!left.is_positive()).keep(never);
                for (i, (&doubled, &weight)) in zip(&self.doubled, &self.weights).enumerate() {
                    let odd = odd_of(point, i);
                    let weighted = weight * odd;
                    square = weighted.estimate_mul_add(odd, square);
                    cross = weighted.estimate_mul_add(doubled, cross);
                }
                for (standing, scale) in zip(&mut standings, self.scales) {
                    standing.offer(point, scale.estimate_mul_add(square, cross));
                }
                left = left - V::splat(1.0);
            }
        }
        [standings[0].verdict(self.margin), standings[1].verdict(self.margin)]
    }
}
