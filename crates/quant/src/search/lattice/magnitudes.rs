//! The search of the IQ2 and IQ3 types: signs are taken out, and magnitudes become odd multiples of
//! a scale. It tries gains that put the greatest near the top level, then snaps again at the best scale.

use std::hint::black_box;
use std::iter::zip;

use super::cell::{LatticeCell, PointScores};
use super::neighbours::{Neighbours, levels};
use super::tracked::{Attempt, CellPoint, Tracked};
use super::{BatchCells, Cells, odd_of};
use crate::lanes::{Kernel, LaneMask, Lanes};
use crate::search::descent::{CodeRange, Descent};
use crate::search::{Best, GroupBatch, MAX_GROUP, ScaleSums, WeightedGroups};

/// Which cells are snapped again, in a group where the best try moved any.
#[derive(Clone, Copy, PartialEq)]
pub enum Again {
    Moved,
    All,
    /// All cells of eight, whether or not any moved. The tries then start from a fit, not from the greatest magnitude.
    Always,
}

#[derive(Clone, Copy)]
pub struct MagnitudeSettings {
    pub table: &'static Neighbours,
    /// The tries on each side of the top level, and how far apart they are.
    pub reach: i32,
    pub step: f32,
    /// Whether each eight values must have an even number of negative signs.
    pub even_signs: bool,
    /// A group whose magnitudes are all below this is not searched.
    pub negligible: f32,
    pub again: Again,
}

/// Searches cells of `N` values.
pub struct FitMagnitudes<'a, const N: usize> {
    pub source: &'a WeightedGroups<'a>,
    pub settings: MagnitudeSettings,
}

/// Divides each value by its sign, and returns a byte of signs for each eight. If these must be even
/// and are not, the value that matters least gets the wrong one.
#[inline(always)]
fn take_signs<V: Lanes>(groups: &mut GroupBatch<V>, even: bool) -> [V; MAX_GROUP / 8] {
    let mut bytes = [V::zero(); MAX_GROUP / 8];
    for (first, byte) in zip((0..groups.x().len()).step_by(8), &mut bytes) {
        let mut odd = LaneMask::none();
        let mut least = V::splat(f32::INFINITY);
        let mut wrong_bit = V::splat(1.0);
        for (i, (&x, &weight)) in zip(&groups.x()[first..first + 8], &groups.weights()[first..]).enumerate() {
            let loss = weight * x * x;
            wrong_bit = least.above(loss).pick(V::splat((1 << i) as f32), wrong_bit);
            odd = odd ^ x.below(0.0);
            least = least.at_most(loss);
        }
        let wrong_bit = if even { odd.keep(wrong_bit) } else { V::zero() };
        for (i, x) in groups.x_mut()[first..first + 8].iter_mut().enumerate() {
            let bit = V::splat((1 << i) as f32);
            let negative = x.below(0.0) ^ wrong_bit.equals(bit);
            *x = negative.pick(x.negated(), *x);
            *byte = *byte + negative.keep(bit);
        }
    }
    bytes
}

const MAX_CELLS: usize = MAX_GROUP / 4;

/// A batch of groups whose signs are taken out.
struct MagnitudeSearch<V, const N: usize> {
    settings: MagnitudeSettings,
    groups: GroupBatch<V>,
    /// `w·x`, and `sqrt(w)`, by which points are priced.
    weighted: [V; MAX_GROUP],
    roots: [V; MAX_GROUP],
    /// The best try's choice for each cell.
    kept: [CellPoint<V>; MAX_CELLS],
}

impl<V: Lanes, const N: usize> MagnitudeSearch<V, N> {
    const TOP: f32 = (2 * levels(N) - 1) as f32;

    #[inline(always)]
    fn cells(&self) -> usize {
        self.groups.x().len() / N
    }

    #[inline(always)]
    fn cell(&self, nth: usize) -> LatticeCell<'_, V, N> {
        LatticeCell { x: &self.groups.x().as_chunks().0[nth], weights: &self.roots.as_chunks().0[nth] }
    }

    #[inline(always)]
    fn add_sums(&self, sums: &mut ScaleSums<V>, nth: usize, point: V) {
        let weights = &self.groups.weights()[nth * N..][..N];
        let weighted = &self.weighted[nth * N..][..N];
        for i in 0..N {
            sums.add(weights[i], weighted[i], odd_of(point, i));
        }
    }

    /// The try that puts `extent` at `step` steps from the top level.
    #[inline(always)]
    fn attempt(&self, step: i32, extent: V) -> Attempt<V> {
        let gain = V::splat(Self::TOP + step as f32 * self.settings.step) / extent;
        Attempt { gain, scale: V::splat(1.0) / gain }
    }

    /// Keeps the choices of the best try, and returns their scale. If no try explains anything, every
    /// level is the lowest and the scale is `otherwise`.
    #[inline(always)]
    fn try_gains(
        &mut self,
        extent: V,
        otherwise: V,
        searched: LaneMask<V>,
        scores: &mut PointScores<V>,
    ) -> V {
        let MagnitudeSettings { table, reach, again, .. } = self.settings;
        let cells = self.cells();
        let lowest = V::splat(f32::from_bits(0x1111_1111));
        self.kept.fill(CellPoint { point: lowest, moved: V::splat(f32::from(again == Again::All)) });
        let low = self.attempt(reach, extent).scale;
        let high = self.attempt(-reach, extent).scale;
        let mut tracked = [Tracked::new(self.cell(0), low, high); MAX_CELLS];
        for (nth, tracked) in tracked.iter_mut().enumerate().take(cells).skip(1) {
            *tracked = Tracked::new(self.cell(nth), low, high);
        }
        let mut best = Best { scale: otherwise, explained: V::zero() };
        for step in -reach..reach + 1 {
            let attempt = self.attempt(step, extent);
            let mut sums = ScaleSums::zero();
            for (nth, tracked) in tracked[..cells].iter_mut().enumerate() {
                tracked.snap(self.cell(nth), table, attempt, searched, scores);
            }
            for (nth, tracked) in tracked[..cells].iter().enumerate() {
                self.add_sums(&mut sums, nth, tracked.choice.point);
            }
            let better = best.offer(sums);
            for (kept, Tracked { choice, .. }) in zip(&mut self.kept, &tracked[..cells]) {
                let before = *kept;
                // This keeps the picks from becoming masked stores, which are slow on AMD's processors.
                *black_box(kept) = CellPoint {
                    point: better.pick(choice.point, before.point),
                    moved: better.pick(choice.moved, before.moved),
                };
            }
        }
        best.scale
    }

    /// Snaps the cells that the plan names at the best try's scale, and returns the scale that fits then.
    #[inline(always)]
    fn snap_again(&mut self, scale: V, searched: LaneMask<V>, scores: &mut PointScores<V>) -> V {
        let mut again = if self.settings.again == Again::Always { searched } else { LaneMask::none() };
        for choice in &self.kept[..self.cells()] {
            again = again | choice.moved.is_positive();
        }
        let again = again & searched & scale.is_positive();
        let attempt = Attempt { gain: V::splat(1.0) / scale, scale };
        let mut sums = ScaleSums::zero();
        for nth in 0..self.cells() {
            let CellPoint { point, moved } = self.kept[nth];
            let mut tracked = Tracked::new(self.cell(nth), scale, scale);
            let wanted =
                if self.settings.again == Again::Moved { again & moved.is_positive() } else { again };
            tracked.snap(self.cell(nth), self.settings.table, attempt, wanted, scores);
            self.kept[nth].point = wanted.pick(tracked.choice.point, point);
            self.add_sums(&mut sums, nth, self.kept[nth].point);
        }
        again.pick(sums.scale_or(scale), scale)
    }

    /// Fills `kept`. Returns the scales, which may be negative, and the groups that were searched.
    #[inline(always)]
    fn fit(&mut self, scores: &mut PointScores<V>) -> (V, LaneMask<V>) {
        self.groups.weigh(&mut self.weighted);
        for (root, weight) in zip(&mut self.roots, self.groups.weights()) {
            *root = weight.sqrt();
        }
        let mut extent = self.groups.range().1;
        let mut scale = extent / V::splat(Self::TOP);
        let mut searched = !extent.below(self.settings.negligible);
        if N == 8 && self.settings.again == Again::Always {
            scale = Descent::fit(&self.groups, CodeRange::Unsigned { top: 4.0 }).scale();
            extent = scale * V::splat(3.0);
            searched = searched & extent.is_positive();
        }
        let scale = self.try_gains(extent, scale, searched, scores);
        (self.snap_again(scale, searched, scores), searched)
    }
}

impl<const N: usize> Kernel for FitMagnitudes<'_, N> {
    type Output = Cells;

    #[inline(always)]
    fn run<V: Lanes>(self) -> Cells {
        let FitMagnitudes { source, settings } = self;
        let zeros = [V::zero(); MAX_GROUP];
        let kept = [CellPoint { point: V::zero(), moved: V::zero() }; MAX_CELLS];
        let mut search = MagnitudeSearch::<V, N> {
            settings,
            groups: GroupBatch::new(source),
            weighted: zeros,
            roots: zeros,
            kept,
        };
        let mut found = Cells::default();
        let mut scores = PointScores::new();
        for first in source.batches() {
            search.groups.load(source, first);
            let mut signs = take_signs(&mut search.groups, settings.even_signs);
            let (scale, searched) = search.fit(&mut scores);
            for byte in &mut signs {
                *byte = scale.below(0.0).pick(V::splat(255.0) - *byte, *byte);
            }
            let points = search.kept.map(|choice| choice.point);
            let points = &points[..search.cells()];
            let signs = &signs[..source.group / 8];
            found.push::<V, N>(
                settings.table,
                search.groups.count,
                BatchCells { scale: scale.abs(), searched, points, signs },
            );
        }
        found
    }
}
