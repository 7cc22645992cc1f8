//! The search of the IQ2 and IQ3 types: signs are taken out, and magnitudes become odd multiples of
//! a scale. It tries gains that put the greatest near the top level, then snaps again at the best scale.

use std::hint::black_box;
use std::iter::zip;

use super::neighbours::{Neighbours, levels};
use super::snapping::{Attempt, CELLS, Snapper};
use super::{BatchCells, Cells, odd_of};
use crate::lanes::{Kernel, LANES, LaneMask, Lanes};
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

/// A batch of groups whose signs are taken out. Several share a [`Snapper`], so each step has two halves.
struct MagnitudeSearch<V, const N: usize> {
    settings: MagnitudeSettings,
    groups: GroupBatch<V>,
    signs: [V; MAX_GROUP / 8],
    /// `w·x`.
    weighted: [V; MAX_GROUP],
    /// The number of its first cell in the snapper.
    first_cell: usize,
    searched: LaneMask<V>,
    /// The groups that are snapped again.
    again: LaneMask<V>,
    /// It may be negative.
    scale: V,
    /// The best try's point for each cell, negated if it is not the one that rounding gave.
    kept: [V; MAX_CELLS],
}

impl<V: Lanes, const N: usize> MagnitudeSearch<V, N> {
    const TOP: f32 = (2 * levels(N) - 1) as f32;

    #[inline(always)]
    fn new(source: &WeightedGroups, settings: MagnitudeSettings, first_cell: usize) -> Self {
        let zero = V::zero();
        MagnitudeSearch {
            settings,
            groups: GroupBatch::new(source),
            signs: [zero; _],
            weighted: [zero; _],
            first_cell,
            searched: LaneMask::none(),
            again: LaneMask::none(),
            scale: zero,
            kept: [zero; _],
        }
    }

    #[inline(always)]
    fn cells(&self) -> usize {
        self.groups.x().len() / N
    }

    #[inline(always)]
    fn add_sums(&self, sums: &mut ScaleSums<V>, nth: usize, point: V) {
        let weights = &self.groups.weights()[nth * N..][..N];
        let weighted = &self.weighted[nth * N..][..N];
        for i in 0..N {
            sums.add(weights[i], weighted[i], odd_of(point.abs(), i));
        }
    }

    /// Asks for the tries that put each group's extent near the top level.
    #[inline(always)]
    fn begin_tries(&mut self, snapper: &mut Snapper<V, N>, attempts: &mut Vec<Attempt<V>>) {
        let MagnitudeSettings { reach, step, even_signs, negligible, again, .. } = self.settings;
        self.signs = take_signs(&mut self.groups, even_signs);
        self.groups.weigh(&mut self.weighted);
        let mut extent = self.groups.range().1;
        self.scale = extent / V::splat(Self::TOP);
        self.searched = !extent.below(negligible);
        if N == 8 && again == Again::Always {
            self.scale = Descent::fit(&self.groups, CodeRange::Unsigned { top: 4.0 }).scale();
            extent = self.scale * V::splat(3.0);
            self.searched = self.searched & extent.is_positive();
        }
        attempts.clear();
        for steps in -reach..reach + 1 {
            let gain = V::splat(Self::TOP + steps as f32 * step) / extent;
            attempts.push(Attempt { gain, scale: V::splat(1.0) / gain });
        }
        let cells = zip(self.groups.x().as_chunks().0, self.groups.weights().as_chunks().0);
        for (cell, (x, weights)) in zip(self.first_cell.., cells) {
            snapper.load(cell, x, weights);
            snapper.begin(cell, attempts, self.searched);
        }
    }

    /// Keeps the points and the scale of the best try. If no try explains anything, every level is the lowest.
    #[inline(always)]
    fn keep_best_try(&mut self, snapper: &Snapper<V, N>) {
        let cells = self.cells();
        let lowest = f32::from_bits(0x1111_1111);
        self.kept.fill(V::splat(if self.settings.again == Again::All { -lowest } else { lowest }));
        let mut best = Best { scale: self.scale, explained: V::zero() };
        let mut points = [V::zero(); MAX_CELLS];
        for nth in 0..2 * self.settings.reach as usize + 1 {
            let mut sums = ScaleSums::zero();
            for (cell, point) in points[..cells].iter_mut().enumerate() {
                *point = snapper.point(self.first_cell + cell, nth, *point);
                self.add_sums(&mut sums, cell, *point);
            }
            let better = best.offer(sums);
            for (kept, &point) in zip(&mut self.kept, &points[..cells]) {
                let before = *kept;
                // This keeps the picks from becoming masked stores, which are slow on AMD's processors.
                *black_box(kept) = better.pick(point, before);
            }
        }
        self.scale = best.scale;
    }

    /// Asks for the cells that the settings name to be snapped at the best try's scale.
    #[inline(always)]
    fn begin_again(&mut self, snapper: &mut Snapper<V, N>) {
        let kept = &self.kept[..self.cells()];
        let mut again = if self.settings.again == Again::Always { self.searched } else { LaneMask::none() };
        for point in kept {
            again = again | point.below(0.0);
        }
        self.again = again & self.searched & self.scale.is_positive();
        let attempt = Attempt { gain: V::splat(1.0) / self.scale, scale: self.scale };
        for (cell, point) in zip(self.first_cell.., kept) {
            let wanted =
                if self.settings.again == Again::Moved { self.again & point.below(0.0) } else { self.again };
            snapper.begin(cell, &[attempt], wanted);
        }
    }

    /// Fits the scale to the last points.
    #[inline(always)]
    fn finish(&mut self, snapper: &Snapper<V, N>, found: &mut Cells) {
        let mut sums = ScaleSums::zero();
        for cell in 0..self.cells() {
            self.kept[cell] = snapper.point(self.first_cell + cell, 0, self.kept[cell]).abs();
            self.add_sums(&mut sums, cell, self.kept[cell]);
        }
        let scale = self.again.pick(sums.scale_or(self.scale), self.scale);
        for byte in &mut self.signs {
            *byte = scale.below(0.0).pick(V::splat(255.0) - *byte, *byte);
        }
        let points = &self.kept[..self.cells()];
        let signs = &self.signs[..self.groups.x().len() / 8];
        let cells = BatchCells { scale: scale.abs(), searched: self.searched, points, signs };
        found.push::<V, N>(self.settings.table, self.groups.count, cells);
    }
}

impl<const N: usize> Kernel for FitMagnitudes<'_, N> {
    type Output = Cells;

    #[inline(always)]
    fn run<V: Lanes>(self) -> Cells {
        let FitMagnitudes { source, settings } = self;
        let mut snapper = Snapper::new(settings.table);
        let mut searches = Vec::new();
        for first_cell in (0..CELLS).step_by(source.group / N) {
            searches.push(MagnitudeSearch::<V, N>::new(source, settings, first_cell));
        }
        let mut attempts = Vec::new();
        let mut found = Cells::default();
        for first in source.batches().step_by(searches.len()) {
            searches.truncate((source.groups() - first).div_ceil(LANES));
            for (nth, search) in searches.iter_mut().enumerate() {
                search.groups.load(source, first + nth * LANES);
                search.begin_tries(&mut snapper, &mut attempts);
            }
            snapper.finish();
            for search in &mut searches {
                search.keep_best_try(&snapper);
                search.begin_again(&mut snapper);
            }
            snapper.finish();
            for search in &mut searches {
                search.finish(&snapper, &mut found);
            }
        }
        found
    }
}
