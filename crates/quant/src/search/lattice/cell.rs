//! Picks one cell's point from a list of neighbours, a candidate in each lane.

use std::iter::zip;

use super::neighbours::{LatticePoint, PointChunk, levels};
use super::odd_of;
use crate::lanes::Lanes;

/// Cells side by side, a lane each: their values, and the weights of their errors.
#[derive(Clone, Copy)]
pub struct LatticeCell<'a, V, const N: usize> {
    pub x: &'a [V; N],
    pub weights: &'a [V; N],
}

impl<V: Lanes, const N: usize> LatticeCell<'_, V, N> {
    /// The first point with the least `Σ w·(scale·value − x)²`, computed as the reference does. The
    /// value of a level is `stretch·(2·level + 1) + offset`.
    #[inline(always)]
    pub fn cheapest(
        self,
        lane: usize,
        list: &[PointChunk],
        scale: f32,
        [stretch, offset]: [f32; 2],
    ) -> LatticePoint {
        let mut best = list[0].0[0];
        let mut least = f32::INFINITY;
        for PointChunk(points) in list {
            let mut cost = V::zero();
            for (i, (x, weight)) in zip(self.x, self.weights).enumerate() {
                let value = odd_of(V::load(points), i).estimate_mul_add(V::splat(stretch), V::splat(offset));
                let miss = V::splat(scale) * value - x.broadcast(lane);
                cost = cost + weight.broadcast(lane) * miss * miss;
            }
            let cost = V::splat(f32::INFINITY).at_most(cost);
            let lowest = cost.least();
            if lowest < least {
                best = points[cost.first_lane_of(lowest)];
                least = lowest;
            }
        }
        best
    }

    /// How far apart two scores of a contest must be to order the costs for certain, at
    /// any scale from `low` to `high`.
    ///
    /// No cost, nor any of its terms, exceeds `2·Σ w·((scale·top)² + x²)`. Rounding moves two costs and
    /// their two scores (times the scale) by less than 50·2⁻²⁴ of that in all. This allows 128·2⁻²⁴,
    /// and something for underflow.
    #[inline(always)]
    pub fn margin(self, low: V, high: V) -> V {
        let mut weight = V::zero();
        let mut square = V::zero();
        for (&x, &w) in zip(self.x, self.weights) {
            weight = weight + w;
            square = square + w * x * x;
        }
        let top = V::splat((2 * levels(N) - 1) as f32);
        let underflow = V::splat(1e-30);
        (weight * top * top * high + (square + underflow) / low + underflow) * V::splat(1.0 / 65_536.0)
    }
}
