//! Follows a cell's point through a run of falling scales, searching only when it may have changed.

use super::cell::{LatticeCell, PointScores};
use super::neighbours::{Neighbours, levels};
use super::{is_doubtful, keys_of, site_of};
use crate::lanes::{LaneMask, Lanes};

/// The gain that rounds the values, and the scale that prices the points.
#[derive(Clone, Copy)]
pub struct Attempt<V> {
    pub gain: V,
    pub scale: V,
}

/// A cell's point in each lane.
#[derive(Clone, Copy)]
pub struct CellPoint<V> {
    pub point: V,
    /// One where the point is not the one that rounding gave, and zero elsewhere.
    pub moved: V,
}

#[derive(Clone, Copy)]
pub struct Tracked<V> {
    pub choice: CellPoint<V>,
    keys: V,
    /// While the key stays, the point holds at any scale above this.
    horizon: V,
    margin: V,
}

impl<V: Lanes> Tracked<V> {
    /// For scales that fall from `high` to `low`.
    #[inline(always)]
    pub fn new<const N: usize>(cell: LatticeCell<V, N>, low: V, high: V) -> Self {
        let choice = CellPoint { point: V::zero(), moved: V::zero() };
        Tracked { choice, keys: V::zero(), horizon: V::zero(), margin: cell.margin(low, high) }
    }

    /// Rounds the `wanted` lanes to odd numbers, and snaps them to the codebook.
    #[inline(always)]
    pub fn snap<const N: usize>(
        &mut self,
        cell: LatticeCell<V, N>,
        table: &Neighbours,
        attempt: Attempt<V>,
        wanted: LaneMask<V>,
        scores: &mut PointScores<V>,
    ) {
        let mut rounded = *cell.x;
        let mut drift = V::zero();
        for x in &mut rounded {
            let exact = V::splat(0.5) * (attempt.gain * *x - V::splat(1.0));
            drift = (exact - exact.nearest()).abs().at_least(drift);
            *x = exact.nearest().raised(-0.0).lowered((levels(N) - 1) as f32);
        }
        let keys = keys_of(&rounded);
        let doubtful = is_doubtful(drift, attempt.scale);
        let holds = keys.equals(self.keys) & attempt.scale.above(self.horizon);
        let stale = !holds | doubtful & self.choice.moved.is_positive();
        self.keys = keys;
        let doubtful = doubtful.bits();
        for lane in (stale & wanted).lanes() {
            let site = site_of(table, &self.keys, lane);
            let doubtful = doubtful >> lane & 1 == 1;
            let scale = attempt.scale.as_array()[lane];
            let margin = self.margin.as_array()[lane];
            let clear = match site.settled(doubtful) {
                Some(point) => Some((point, f32::INFINITY)),
                None if doubtful => None,
                None => cell.clear_winner(lane, table.unobstructed(site), scale, margin, scores),
            };
            let (point, room) = match clear {
                Some(clear) => clear,
                None => (cell.cheapest(lane, table.all(site), scale, [1.0, 0.0]), 0.0),
            };
            self.choice.point.as_mut_array()[lane] = point;
            self.choice.moved.as_mut_array()[lane] = f32::from(site.index.is_none());
            self.horizon.as_mut_array()[lane] = scale - room;
        }
    }
}
