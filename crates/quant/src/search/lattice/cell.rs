//! Picks one cell's point from a list of neighbours, a candidate in each lane.

use std::iter::zip;

use super::neighbours::{Chunk, Point, levels};
use super::odd_of;
use crate::lanes::{LANES, Lanes};

/// Cells side by side, a lane each: their values, and the weights of their errors.
#[derive(Clone, Copy)]
pub struct Cell<'a, V, const N: usize> {
    pub x: &'a [V; N],
    pub weights: &'a [V; N],
}

impl<V: Lanes, const N: usize> Cell<'_, V, N> {
    /// The first point with the least `Σ w·(scale·value − x)²`, computed as the reference does. The
    /// value of a level is `stretch·(2·level + 1) + offset`.
    #[inline(always)]
    pub fn cheapest(self, lane: usize, list: &[Chunk], scale: f32, [stretch, offset]: [f32; 2]) -> Point {
        let (mut best, mut least) = (list[0].0[0], f32::INFINITY);
        for Chunk(points) in list {
            let mut cost = V::zero();
            for (i, (x, weight)) in zip(self.x, self.weights).enumerate() {
                let value = odd_of(V::load(points), i).estimate_mul_add(V::splat(stretch), V::splat(offset));
                let miss = V::splat(scale) * value - x.broadcast(lane);
                cost = cost + weight.broadcast(lane) * miss * miss;
            }
            let cost = V::splat(f32::INFINITY).at_most(cost);
            let lowest = cost.least();
            (best, least) =
                if lowest < least { (points[cost.first_lane_of(lowest)], lowest) } else { (best, least) };
        }
        best
    }

    /// How far apart two scores of [`Cell::clear_winner`] must be to order the costs for certain, at
    /// any scale from `low` to `high`.
    ///
    /// No cost, nor any of its terms, exceeds `2·Σ w·((scale·top)² + x²)`. Rounding moves two costs and
    /// their two scores (times the scale) by less than 50·2⁻²⁴ of that in all. This allows 128·2⁻²⁴,
    /// and something for underflow.
    #[inline(always)]
    pub fn margin(self, low: V, high: V) -> V {
        let (mut weight, mut square) = (V::zero(), V::zero());
        for (&x, &w) in zip(self.x, self.weights) {
            (weight, square) = (weight + w, square + w * x * x);
        }
        let (top, underflow) = (V::splat((2 * levels(N) - 1) as f32), V::splat(1e-30));
        (weight * top * top * high + (square + underflow) / low + underflow) * V::splat(1.0 / 65_536.0)
    }

    /// What [`Cell::cheapest`] gives for odd values, and how far the scale may fall before that can
    /// change. It gives up if two points are within `margin`.
    ///
    /// A point's cost is a constant plus `scale` times its score, `scale·Σ w·odd² − 2·Σ w·x·odd`. Scores
    /// are linear in the scale, so the lead over each rival shrinks at a steady rate.
    #[inline(always)]
    pub fn clear_winner(
        self,
        lane: usize,
        list: &[Chunk],
        scale: f32,
        margin: f32,
        scratch: &mut Scores<V>,
    ) -> Option<(Point, f32)> {
        let scores = scratch.0.get_mut(..list.len())?;
        let (mut winner, mut least, mut winner_slope) = (0.0, f32::INFINITY, 0.0);
        for (Chunk(points), Score { score, slope }) in zip(list, &mut *scores) {
            let (mut square, mut cross) = (V::zero(), V::zero());
            for (i, (x, weight)) in zip(self.x, self.weights).enumerate() {
                let odd = odd_of(V::load(points), i);
                let weighted = weight.broadcast(lane) * odd;
                square = weighted.estimate_mul_add(odd, square);
                cross = weighted.estimate_mul_add(x.broadcast(lane), cross);
            }
            (*score, *slope) = (V::splat(scale) * square - (cross + cross), square);
            let lowest = score.least();
            let at = score.first_lane_of(lowest);
            if lowest < least {
                (winner, least, winner_slope) = (points[at], lowest, slope.as_array()[at]);
            }
        }
        let (mut room, mut is_close) = (V::splat(f32::INFINITY), false);
        for (Chunk(points), Score { score, slope }) in zip(list, &*scores) {
            let rival = !V::load(points).equals(V::splat(winner));
            let (lead, rate) = (*score - V::splat(least + margin), *slope - V::splat(winner_slope));
            is_close |= (rival & !lead.is_positive()).any();
            room = rate.is_positive().pick(room.at_most(lead / rate), room);
        }
        (!is_close).then_some((winner, room.least()))
    }
}

#[derive(Clone, Copy)]
struct Score<V> {
    score: V,
    slope: V,
}

/// Room for the scores of all but the rarest lists.
pub struct Scores<V>([Score<V>; 64 / LANES]);

impl<V: Lanes> Scores<V> {
    #[inline(always)]
    pub fn new() -> Self {
        Scores([Score { score: V::zero(), slope: V::zero() }; _])
    }
}
