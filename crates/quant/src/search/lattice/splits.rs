//! The search of the IQ1 types, whose levels are −1, 0 and 1, shifted by ±⅛.
//!
//! It sorts a group, tries every split of the order into three levels under every shift, and snaps
//! the best to the codebook. Equal values keep their order, as they do under a stable `qsort`.

use std::iter::zip;

use super::cell::LatticeCell;
use super::neighbours::IQ1;
use super::{BatchCells, Cells, is_doubtful, keys_of, level_of, site_of};
use crate::lanes::{Kernel, LANES, LaneMask, Lanes};
use crate::search::{Best, GroupBatch, MAX_GROUP, ScaleSums, WeightedGroups};

pub const SHIFT: f32 = 0.125;
/// The values of the levels, shifted up and shifted down.
const VALUES: [[f32; 3]; 2] = [[-1.0 + SHIFT, SHIFT, 1.0 + SHIFT], [-1.0 - SHIFT, -SHIFT, 1.0 - SHIFT]];

/// A group of 32 has one shift. A group of 16 has one for each half.
pub struct FitSplits<'a> {
    pub source: &'a WeightedGroups<'a>,
    /// A group whose magnitudes are all below this is not searched.
    pub negligible: f32,
}

/// Each value's place in its group's ascending order.
#[inline(always)]
fn ranks<V: Lanes>(x: &[V]) -> [V; MAX_GROUP] {
    let mut ranks = [V::zero(); MAX_GROUP];
    for later in 0..x.len() {
        let mut rank = V::splat(later as f32);
        for (earlier, &value) in zip(&mut ranks, &x[..later]) {
            let swapped = value.above(x[later]).keep(V::splat(1.0));
            *earlier = *earlier + swapped;
            rank = rank - swapped;
        }
        ranks[later] = rank;
    }
    ranks
}

/// `Σ w·x` and `Σ w` over the values that rank below each place.
struct Prefixes<V> {
    wx: [V; MAX_GROUP + 1],
    w: [V; MAX_GROUP + 1],
}

impl<V: Lanes> Prefixes<V> {
    /// Sums the values from `first` to `end` alone.
    #[inline(always)]
    fn new(groups: &GroupBatch<V>, ranks: &[V], first: usize, end: usize) -> Self {
        let mut sorted = [[[0.0; LANES]; 2]; MAX_GROUP];
        for ((&x, &weight), rank) in zip(groups.terms(), ranks).take(end).skip(first) {
            let wx = *(weight * x).as_array();
            let w = weight.as_array();
            let places = rank.to_codes(0, MAX_GROUP as u8 - 1);
            for (lane, place) in places.into_iter().enumerate() {
                let [sorted_wx, sorted_w] = &mut sorted[usize::from(place)];
                sorted_wx[lane] = wx[lane];
                sorted_w[lane] = w[lane];
            }
        }
        let mut sums = Prefixes { wx: [V::zero(); MAX_GROUP + 1], w: [V::zero(); MAX_GROUP + 1] };
        for (place, [wx, w]) in sorted[..groups.x().len()].iter().enumerate() {
            sums.wx[place + 1] = sums.wx[place] + V::load(wx);
            sums.w[place + 1] = sums.w[place] + V::load(w);
        }
        sums
    }

    /// The sums of a group of 32, split at two places.
    #[inline(always)]
    fn of_whole(&self, first: usize, second: usize, [low, middle, high]: [f32; 3]) -> ScaleSums<V> {
        let Prefixes { wx, w } = self;
        let low = V::splat(low);
        let middle = V::splat(middle);
        let high = V::splat(high);
        ScaleSums {
            cross: wx[first] * low + (wx[second] - wx[first]) * middle + (wx[32] - wx[second]) * high,
            square: w[first] * low * low
                + (w[second] - w[first]) * middle * middle
                + (w[32] - w[second]) * high * high,
        }
    }

    /// The same for half of a group of 16. The reference arranges these sums otherwise.
    #[inline(always)]
    fn of_half(&self, first: usize, second: usize, [low, middle, high]: [f32; 3]) -> ScaleSums<V> {
        let Prefixes { wx, w } = self;
        ScaleSums {
            cross: wx[16] * V::splat(high) - (wx[first] + wx[second]),
            square: w[16] * V::splat(high) * V::splat(high)
                + w[first] * V::splat(low * low - middle * middle)
                + w[second] * V::splat(middle * middle - high * high),
        }
    }
}

/// The best split so far. The bits of `choice` are a byte for each place, a bit for each half that
/// shifts down, and whether there is a split at all.
struct Split<V> {
    best: Best<V>,
    choice: V,
}

impl<V: Lanes> Split<V> {
    const DOWN: [u32; 2] = [16, 17];
    const EXISTS: u32 = 18;

    #[inline(always)]
    fn offer(&mut self, sums: ScaleSums<V>, first: usize, second: usize, down: [usize; 2]) {
        let choice =
            first | second << 8 | down[0] << Self::DOWN[0] | down[1] << Self::DOWN[1] | 1 << Self::EXISTS;
        self.choice = self.best.offer(sums).pick(V::splat(f32::from_bits(choice as u32)), self.choice);
    }

    #[inline(always)]
    fn search(groups: &GroupBatch<V>, ranks: &[V]) -> Self {
        let mut split =
            Split { best: Best { scale: V::zero(), explained: V::splat(f32::MIN) }, choice: V::zero() };
        if groups.x().len() == 32 {
            let sums = Prefixes::new(groups, ranks, 0, 32);
            for first in 0..33 {
                for second in first..33 {
                    split.offer(sums.of_whole(first, second, VALUES[0]), first, second, [0, 0]);
                    split.offer(sums.of_whole(first, second, VALUES[1]), first, second, [1, 1]);
                }
            }
            return split;
        }
        let front = Prefixes::new(groups, ranks, 0, 8);
        let back = Prefixes::new(groups, ranks, 8, 16);
        for first in 0..17 {
            for second in first..17 {
                let front =
                    [front.of_half(first, second, VALUES[0]), front.of_half(first, second, VALUES[1])];
                let back = [back.of_half(first, second, VALUES[0]), back.of_half(first, second, VALUES[1])];
                for down in [[0, 0], [0, 1], [1, 0], [1, 1]] {
                    let front = front[down[0]];
                    let back = back[down[1]];
                    let both =
                        ScaleSums { cross: front.cross + back.cross, square: front.square + back.square };
                    split.offer(both, first, second, down);
                }
            }
        }
        split
    }
}

/// The codebook's point for these levels, and the lanes where that is another point.
#[inline(always)]
fn snap<V: Lanes>(cell: LatticeCell<V, 8>, levels: &[V; 8], scale: V, lowest: V) -> (V, LaneMask<V>) {
    let table = &*IQ1;
    let keys = keys_of(levels);
    let mut drift = V::zero();
    for (&x, &level) in zip(cell.x, levels) {
        drift = drift.at_least(((x / scale - lowest).raised(-0.0).lowered(2.0) - level).abs());
    }
    let doubtful = is_doubtful(drift, scale).bits();
    let mut points = V::zero();
    let mut moved = V::zero();
    for lane in 0..LANES {
        let site = site_of(table, &keys, lane);
        let doubtful = doubtful >> lane & 1 == 1;
        moved.as_mut_array()[lane] = f32::from(site.index.is_none());
        points.as_mut_array()[lane] = match site.settled(doubtful) {
            Some(point) => point,
            None => {
                let list = if doubtful { table.all(site) } else { table.unobstructed(site) };
                cell.cheapest(lane, list, scale.as_array()[lane], [0.5, lowest.as_array()[lane] - 0.5])
            }
        };
    }
    (points, moved.is_positive())
}

impl Kernel for FitSplits<'_> {
    type Output = Cells;

    #[inline(always)]
    fn run<V: Lanes>(self) -> Cells {
        let source = self.source;
        let one = V::splat(1.0);
        let mut found = Cells::default();
        let mut groups = GroupBatch::<V>::new(source);
        let cells = source.group / 8;
        for first in source.batches() {
            groups.load(source, first);
            let ranks = ranks(groups.x());
            let Split { best, choice } = Split::search(&groups, &ranks);
            let mirrored = best.scale.below(0.0);
            let scale = best.scale.abs();

            let mut points = [V::zero(); MAX_GROUP / 8];
            let mut downs = [V::zero(); MAX_GROUP / 8];
            let mut sums = ScaleSums::zero();
            let mut any_moved = LaneMask::none();
            for cell in 0..cells {
                let x = &groups.x().as_chunks::<8>().0[cell];
                let weights = &groups.weights().as_chunks().0[cell];
                let mut levels = ranks.as_chunks::<8>().0[cell];
                for rank in &mut levels {
                    let short =
                        choice.field(0, 8).above(*rank).keep(one) + choice.field(8, 8).above(*rank).keep(one);
                    *rank = mirrored.pick(short, V::splat(2.0) - short);
                }
                let down = choice.field(Split::<V>::DOWN[cell % 2], 1).is_positive() ^ mirrored;
                let lowest = down.pick(V::splat(VALUES[1][0]), V::splat(VALUES[0][0]));
                let (point, moved) = snap(LatticeCell { x, weights }, &levels, scale, lowest);
                for i in 0..8 {
                    sums.add_code_first(weights[i], x[i], lowest + level_of(point, i));
                }
                points[cell] = point;
                downs[cell] = down.keep(one);
                any_moved = any_moved | moved;
            }
            let scale = (any_moved & sums.cross.is_positive()).pick(sums.scale_or(scale), scale);
            let searched = choice.field(Split::<V>::EXISTS, 1).is_positive()
                & !groups.peak().abs().below(self.negligible);
            found.push::<V, 8>(
                &IQ1,
                groups.count,
                BatchCells { scale, searched, points: &points[..cells], signs: &downs[..cells] },
            );
        }
        found
    }
}
