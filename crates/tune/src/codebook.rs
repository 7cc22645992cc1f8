//! Rounds a block of an `iq2` or `iq3` type with error feedback, trying every point and every multiple.
//! A lane is a row.
//!
//! A point's cost is the sum of its halves' costs, of which there are few, so a search is one minimum for each point.

use std::iter::zip;
use std::ops::Range;

use hf2q_quant::{BlockType, LatticeFields, LatticeType};

use crate::feedback::Feedback;
use crate::tile::{LANES, Vector, lanes};

/// The weights that share a byte of signs. Errors pass between such runs.
pub const RUN: usize = 8;
const MULTIPLES: usize = 16;
/// More than the ways to fill half a point.
const HALVES: usize = 128;
/// The highest multiple reaches this far past a block's largest weight,
const HEADROOM: f32 = 1.05;
/// and makes a typical point this much longer than the longest group.
const SPREAD: f32 = 1.15;

pub struct Codebook {
    ty: LatticeType,
    levels: Vec<f32>,
    /// The root mean square of the points' magnitudes.
    typical: f32,
    points: Vec<&'static [u8]>,
    /// The points that share a first half.
    families: Vec<Family>,
}

/// A half is numbered by its levels, the first the lowest digit.
struct Family {
    first_half: u8,
    second_halves: Vec<u8>,
    indices: Vec<u16>,
}

/// What each first half and each second half costs.
#[repr(align(64))]
pub struct HalfCosts([[Vector; HALVES]; 2]);

impl HalfCosts {
    pub const ZERO: Self = Self([[[0.0; LANES]; HALVES]; 2]);
}

/// A run's values in the order of their columns, as the magnitudes that are wanted.
struct SignedRun {
    /// One is negative where the type cannot store its sign.
    wanted: [Vector; RUN],
    signs: [Vector; RUN],
    weights: [f32; RUN],
}

#[inline(always)]
fn lower(a: &Vector, b: &Vector) -> Vector {
    lanes(|lane| if a[lane] < b[lane] { a[lane] } else { b[lane] })
}

/// Where `cost` is below `least`, it becomes that, and `best` becomes `candidate`.
#[inline(always)]
fn keep_cheaper(cost: &Vector, candidate: f32, least: &mut Vector, best: &mut Vector) {
    *best = lanes(|lane| if cost[lane] < least[lane] { candidate } else { best[lane] });
    *least = lower(cost, least);
}

impl Codebook {
    pub fn of(ty: BlockType) -> Option<Self> {
        let ty = LatticeType::of(ty)?;
        let points = ty.points();
        let magnitudes = points.concat();
        let levels: Vec<u8> = (0..=u8::MAX).filter(|level| magnitudes.contains(level)).collect();
        let digit = |magnitude: &u8| levels.partition_point(|level| level < magnitude);
        let number = |half: &[u8]| half.iter().rfold(0, |sum, each| sum * levels.len() + digit(each)) as u8;
        let mut families: Vec<Family> = (0..HALVES as u8)
            .map(|first_half| Family { first_half, second_halves: Vec::new(), indices: Vec::new() })
            .collect();
        for (index, point) in (0..).zip(&points) {
            let (first, second) = point.split_at(point.len() / 2);
            let family = &mut families[usize::from(number(first))];
            family.second_halves.push(number(second));
            family.indices.push(index);
        }
        families.retain(|family| !family.indices.is_empty());
        let squares: f32 = magnitudes.iter().map(|&each| f32::from(each).powi(2)).sum();
        let typical = (squares / magnitudes.len() as f32).sqrt();
        Some(Self { ty, levels: levels.into_iter().map(f32::from).collect(), typical, points, families })
    }

    fn point_len(&self) -> usize {
        self.points[0].len()
    }

    fn top(&self) -> f32 {
        self.levels[self.levels.len() - 1]
    }

    /// Rounds the span at these places, whose best values are `ideal`, and writes each row's block.
    /// `weights` says what an error costs in each of the block's columns.
    #[inline(always)]
    pub fn round_block(
        &self,
        feedback: &mut Feedback,
        places: Range<usize>,
        ideal: &mut Vec<Vector>,
        weights: &[f32],
        costs: &mut HalfCosts,
        blocks: &mut [u8],
    ) {
        let order = &feedback.factor.order;
        let column_of = |place: usize| order[place] % weights.len();
        let group = self.ty.group();
        let block_bytes = blocks.len() / LANES;
        let wanted = self.unit_for(ideal);
        let units = lanes(|lane| self.ty.write_unit(wanted[lane], &mut blocks[lane * block_bytes..]));
        let mut fields = [LatticeFields::ZERO; LANES];
        let mut runs = Vec::new();
        for first in places.step_by(group) {
            feedback.ideal(first..first + group, ideal);
            runs.clear();
            for (place, values) in (first..).step_by(RUN).zip(ideal.as_chunks().0) {
                runs.push(self.signed(values, &order[place..], weights));
            }
            let multiples = self.best_multiples(&runs, &units, costs);
            for (fields, multiple) in zip(&mut fields, multiples) {
                fields.multiples[column_of(first) / group] = multiple as u8;
            }
            let scales = lanes(|lane| units[lane] * (2.0 * multiples[lane] + 1.0));
            feedback.advance::<RUN>(
                first..first + group,
                #[inline(always)]
                |place, values| {
                    let run = self.signed(&values, &order[place..], weights);
                    let taken = self.store(&run, column_of(place) / RUN, &scales, costs, &mut fields);
                    std::array::from_fn(|at| taken[order[place + at] % RUN])
                },
            );
        }
        for (fields, block) in zip(&fields, blocks.chunks_exact_mut(block_bytes)) {
            self.ty.write_fields(fields, block);
        }
    }

    /// What a magnitude of one should be worth at the lowest multiple.
    #[inline(always)]
    fn unit_for(&self, values: &[Vector]) -> Vector {
        let mut scales = [0.0f32; LANES];
        for group in values.chunks(self.ty.group()) {
            let mut squares = [0.0; LANES];
            for x in group {
                squares = lanes(|lane| squares[lane] + x[lane] * x[lane]);
                scales = lanes(|lane| scales[lane].max(x[lane].abs() * (HEADROOM / self.top())));
            }
            let size = |lane: usize| (squares[lane] / group.len() as f32).sqrt();
            scales = lanes(|lane| scales[lane].max(size(lane) * (SPREAD / self.typical)));
        }
        lanes(|lane| scales[lane] / (2 * MULTIPLES - 1) as f32)
    }

    #[inline(always)]
    fn signed(&self, values: &[Vector; RUN], columns: &[usize], weights: &[f32]) -> SignedRun {
        let mut run = SignedRun { wanted: *values, signs: *values, weights: [0.0; RUN] };
        let mut parity = [1.0; LANES];
        let mut least = [f32::INFINITY; LANES];
        let mut cheapest = [0.0; LANES];
        for (x, column) in zip(values, columns) {
            let at = column % RUN;
            run.weights[at] = weights[column % weights.len()];
            run.wanted[at] = lanes(|lane| x[lane].abs());
            run.signs[at] = lanes(|lane| if x[lane] < 0.0 { -1.0 } else { 1.0 });
            parity = lanes(|lane| parity[lane] * run.signs[at][lane]);
            keep_cheaper(
                &lanes(|lane| run.weights[at] * x[lane].abs()),
                at as f32,
                &mut least,
                &mut cheapest,
            );
        }
        if self.ty.has_even_signs() {
            for (at, (wanted, signs)) in zip(&mut run.wanted, &mut run.signs).enumerate() {
                let flips = lanes(|lane| if cheapest[lane] == at as f32 { parity[lane] } else { 1.0 });
                *wanted = lanes(|lane| wanted[lane] * flips[lane]);
                *signs = lanes(|lane| signs[lane] * flips[lane]);
            }
        }
        run
    }

    /// For the point that starts at `first` in the run.
    #[inline(always)]
    fn price_halves(&self, run: &SignedRun, first: usize, scales: &Vector, costs: &mut HalfCosts) {
        let len = self.point_len() / 2;
        for (start, costs) in (first..).step_by(len).zip(&mut costs.0) {
            costs[0] = [0.0; LANES];
            let mut count = 1;
            for (wanted, weight) in zip(&run.wanted[start..][..len], &run.weights[start..]) {
                for (digit, level) in self.levels.iter().enumerate().rev() {
                    let miss = lanes(|lane| wanted[lane] - level * scales[lane]);
                    let cost = lanes(|lane| weight * miss[lane] * miss[lane]);
                    for rest in 0..count {
                        let so_far = costs[rest % HALVES];
                        costs[(digit * count + rest) % HALVES] = lanes(|lane| so_far[lane] + cost[lane]);
                    }
                }
                count *= self.levels.len();
            }
        }
    }

    #[inline(always)]
    fn least_cost(&self, HalfCosts([firsts, seconds]): &HalfCosts) -> Vector {
        let mut least = [f32::INFINITY; LANES];
        for family in &self.families {
            let mut second = [f32::INFINITY; LANES];
            for &half in &family.second_halves {
                second = lower(&second, &seconds[usize::from(half) % HALVES]);
            }
            let first = &firsts[usize::from(family.first_half) % HALVES];
            least = lower(&least, &lanes(|lane| first[lane] + second[lane]));
        }
        least
    }

    #[inline(always)]
    fn best_multiples(&self, runs: &[SignedRun], units: &Vector, costs: &mut HalfCosts) -> Vector {
        let mut least = [f32::INFINITY; LANES];
        let mut best = [0.0; LANES];
        for multiple in (0..MULTIPLES).rev() {
            let scales = lanes(|lane| units[lane] * (2 * multiple + 1) as f32);
            // What lies past the top level only grows as the scale falls.
            let mut clipped = [0.0; LANES];
            for (wanted, weight) in runs.iter().flat_map(|run| zip(&run.wanted, run.weights)) {
                let past = lanes(|lane| (wanted[lane] - self.top() * scales[lane]).max(0.0));
                clipped = lanes(|lane| clipped[lane] + weight * past[lane] * past[lane]);
            }
            if zip(clipped, least).all(|(clipped, least)| clipped >= least) {
                break;
            }
            let mut total = [0.0; LANES];
            for run in runs {
                for first in (0..RUN).step_by(self.point_len()) {
                    self.price_halves(run, first, &scales, costs);
                    let cost = self.least_cost(costs);
                    total = lanes(|lane| total[lane] + cost[lane]);
                }
            }
            keep_cheaper(&total, multiple as f32, &mut least, &mut best);
        }
        best
    }

    /// Notes the best points for the block's `nth` run, and gives the values that they stand for.
    #[inline(always)]
    fn store(
        &self,
        run: &SignedRun,
        nth: usize,
        scales: &Vector,
        costs: &mut HalfCosts,
        fields: &mut [LatticeFields; LANES],
    ) -> [Vector; RUN] {
        let len = self.point_len();
        let mut taken = run.signs;
        for first in (0..RUN).step_by(len) {
            self.price_halves(run, first, scales, costs);
            let [firsts, seconds] = &costs.0;
            let mut least = [f32::INFINITY; LANES];
            let mut best = [0.0; LANES];
            for family in &self.families {
                let first = &firsts[usize::from(family.first_half) % HALVES];
                for (&half, &index) in zip(&family.second_halves, &family.indices) {
                    let second = &seconds[usize::from(half) % HALVES];
                    keep_cheaper(
                        &lanes(|lane| first[lane] + second[lane]),
                        index.into(),
                        &mut least,
                        &mut best,
                    );
                }
            }
            for (lane, fields) in fields.iter_mut().enumerate() {
                fields.set_index((nth * RUN + first) / len, best[lane] as u16);
                for (taken, &magnitude) in zip(&mut taken[first..], self.points[best[lane] as usize]) {
                    taken[lane] *= scales[lane] * f32::from(magnitude);
                }
            }
        }
        for (lane, fields) in fields.iter_mut().enumerate() {
            fields.signs[nth] =
                run.signs.iter().rfold(0, |bits, signs| bits << 1 | u8::from(signs[lane] < 0.0));
        }
        taken
    }
}
