//! Fits `scale·code + floor` to each group, with codes from zero up and a floor of at most zero.
//!
//! It tries spans of a little under to a little over the top code. Each try rounds the values, fits
//! a line to the codes by weighted least squares, and replaces the best line if it errs less.

use std::hint::black_box;
use std::iter::zip;

use super::rounding::Rounding;
use super::{GroupBatch, MAX_GROUP, WeightedGroups};
use crate::lanes::{Kernel, LANES, LaneMask, Lanes, WRAP};

/// The spans to try, as differences from the top code, and how to judge them.
#[derive(Clone, Copy)]
pub struct Tries {
    pub first: f32,
    pub step: f32,
    pub count: usize,
    pub judge: Judge,
    /// Whether rounding saturates far from the codes, rather than wrapping.
    pub saturates: bool,
}

/// How a line's error is measured.
#[derive(Clone, Copy, PartialEq)]
pub enum Judge {
    /// `Σ w·|miss|`.
    Magnitudes,
    /// `Σ w·miss²`.
    Squares,
    /// The verdicts of `Squares` from estimates at less cost, measured only when they are close.
    ///
    /// Two tries with the very same line count as having the same codes, so no weight may be too
    /// small to show in its group's sums.
    Estimates,
}

impl Tries {
    /// What every type tries when it has importances.
    pub const WEIGHTED: Tries =
        Tries { first: -0.9, step: 0.05, count: 37, judge: Judge::Squares, saturates: true };
}

#[derive(Clone, Copy)]
pub struct FittedLine {
    pub scale: f32,
    pub floor: f32,
    /// What gave the codes that the line was fitted to.
    pub rounding: Rounding,
    /// The sum of the group's weights.
    pub weight: f32,
}

pub struct FitLines<'a> {
    pub source: &'a WeightedGroups<'a>,
    pub top: i32,
    pub tries: Tries,
}

/// A line, and the rounding that gave its codes: `code = nearest(gain·(x − origin))`.
#[derive(Clone, Copy)]
struct LineFit<V> {
    scale: V,
    floor: V,
    gain: V,
    origin: V,
}

/// How far from the codes a try puts the values. The nearer, the less rounding has to do.
#[derive(Clone, Copy)]
enum Overshoot {
    Within,
    Above,
    Beyond,
    Wrapping,
}

/// More values in a turn of the rounding loop would spill registers on AVX2.
const UNROLL: usize = 2;

struct LineSearch<V> {
    groups: GroupBatch<V>,
    low: V,
    high: V,
    /// The groups whose values differ, or are positive. The rest need no search.
    spread: LaneMask<V>,
    /// `Σ w` and `Σ w·x`.
    w: V,
    wx: V,
    best: LineFit<V>,
    least_error: V,
    tried: LineFit<V>,
    /// Where `tried` is a line at all.
    solved: LaneMask<V>,
    /// What [`LineSearch::round`] gave for `tried`.
    sums: [V; 3],
    codes: [V; MAX_GROUP],
    /// `−x`. With a second copy, each use of a value is an operand in memory and needs no register.
    negated: [V; MAX_GROUP],
}

impl<V: Lanes> LineSearch<V> {
    #[inline(always)]
    fn new(source: &WeightedGroups) -> Self {
        let zero = V::zero();
        let none = LaneMask::none();
        let fit = LineFit { scale: zero, floor: zero, gain: zero, origin: zero };
        LineSearch {
            groups: GroupBatch::new(source),
            low: zero,
            high: zero,
            spread: none,
            w: zero,
            wx: zero,
            best: fit,
            least_error: zero,
            tried: fit,
            solved: none,
            sums: [zero; 3],
            codes: [zero; MAX_GROUP],
            negated: [zero; MAX_GROUP],
        }
    }

    /// Starts from the line through each group's extremes.
    #[inline(always)]
    fn start(&mut self, top: f32, tries: Tries) {
        let (low, high) = self.groups.range();
        let low = low.at_most(V::zero());
        self.low = low;
        self.high = high;
        self.spread = high.above(low);
        let gain = V::splat(top) / (high - low);
        let scale = self.spread.keep(V::splat(1.0) / gain);
        let gain = (self.spread & gain.below(f32::INFINITY)).keep(gain);
        self.best = LineFit { scale, floor: low, gain, origin: low };

        let mut w = V::zero();
        let mut wx = V::splat(-0.0);
        for ((&x, &weight), code) in zip(self.groups.terms(), &mut self.codes) {
            *code = (gain * (x - low)).level(-0.0, top);
            w = w + weight;
            wx = wx + weight * x;
        }
        self.w = w;
        self.wx = wx;
        for (negated, x) in zip(&mut self.negated, self.groups.x()) {
            *negated = x.negated();
        }
        self.least_error = self.error(self.best, tries.judge);
    }

    /// The error of a line through the latest codes.
    #[inline(always)]
    fn error(&self, LineFit { scale, floor, .. }: LineFit<V>, judge: Judge) -> V {
        let mut error = V::zero();
        let quads = self.codes[..self.groups.x().len()].as_chunks::<4>().0;
        match judge {
            Judge::Magnitudes => {
                for ((&x, &weight), &code) in zip(self.groups.terms(), &self.codes) {
                    error = error + weight * (scale * code + floor - x).abs();
                }
            }
            Judge::Squares => {
                for ((x, weights), codes) in zip(self.groups.quads(), quads) {
                    for i in 0..4 {
                        let miss = scale * codes[i] + floor - x[i];
                        error = error + weights[i] * (miss * miss);
                    }
                }
            }
            Judge::Estimates => {
                let mut halves = [V::zero(); 2];
                for ((x, weights), codes) in zip(self.groups.quads(), quads) {
                    for i in 0..4 {
                        let miss = scale.estimate_mul_add(codes[i], floor - x[i]);
                        halves[i % 2] = (weights[i] * miss).estimate_mul_add(miss, halves[i % 2]);
                    }
                }
                error = halves[0] + halves[1];
            }
        }
        error
    }

    /// Where the estimated errors of the latest try and the best are too close to give the verdict.
    ///
    /// In units of 2⁻²⁴, rounding moves a miss by at most `3·|x| + 2·|floor| + 4·|miss|` between estimate
    /// and measure, and so an error `E` by less than `180·E + Σ w·(x² / 5 + floor² / 12)`.
    #[inline(always)]
    fn is_close(&self, estimate: V) -> LaneMask<V> {
        let tried = self.tried;
        let best = self.best;
        let floors = tried.floor.estimate_mul_add(tried.floor, best.floor * best.floor);
        let values = self.low.estimate_mul_add(self.low, self.high * self.high);
        let size = floors.estimate_mul_add(V::splat(0.125), values) * self.w;
        let units = self.least_error.estimate_mul_add(V::splat(512.0), size);
        let margin = units.estimate_mul_add(V::splat(0.5 * f32::EPSILON), V::splat(1e-30));
        let same_line = tried.scale.equals(best.scale) & tried.floor.equals(best.floor);
        self.solved & !same_line & !(estimate - self.least_error).abs().above(margin)
    }

    /// Rounds the values, and returns `Σ w·code`, `Σ w·code²` and `Σ w·code·x`.
    #[inline(always)]
    fn round(&mut self, gain: V, origin: V, top: f32, reach: Overshoot) -> [V; 3] {
        let mut wc = V::zero();
        let mut wcc = V::zero();
        let mut wcx = V::zero();
        let x = self.groups.x().as_chunks::<UNROLL>().0;
        let weights = self.groups.weights().as_chunks::<UNROLL>().0;
        let negated = self.negated.as_chunks::<UNROLL>().0;
        let gain = gain.negated();
        for ((x, weights), (negated, codes)) in
            zip(zip(x, weights), zip(negated, self.codes.as_chunks_mut::<UNROLL>().0))
        {
            for i in 0..UNROLL {
                let exact = gain * (origin + negated[i]);
                let code = match reach {
                    Overshoot::Within => exact.rounded(),
                    Overshoot::Above => exact.lowered(top).rounded(),
                    Overshoot::Beyond => exact.level(-0.0, top),
                    Overshoot::Wrapping => exact.nearest().level(-0.0, top),
                };
                let weighted = weights[i] * code;
                wc = wc + weighted;
                wcc = wcc + weighted * code;
                wcx = wcx + weighted * x[i];
                codes[i] = code;
            }
        }
        [wc, wcc, wcx]
    }

    /// Prepares the try that puts the greatest value at `span`.
    #[inline(always)]
    fn aim(&mut self, span: f32) {
        self.tried.origin = self.best.floor;
        self.tried.gain = V::splat(span) / (self.high - self.best.floor);
    }

    /// Rounds for the try that has been prepared.
    #[inline(always)]
    fn try_span(&mut self, span: f32, top: f32, tries: Tries) {
        let LineFit { gain, origin, .. } = self.tried;
        // The least value lands here, and the greatest at `span`.
        let start = gain * (self.low - origin);
        let starts_within = !(self.spread & !(start.above(V::splat(-0.5)) & start.below(top))).any();
        self.sums = if starts_within && span < top + 0.49 {
            self.round(gain, origin, top, Overshoot::Within)
        } else if starts_within {
            self.round(gain, origin, top, Overshoot::Above)
        } else if tries.saturates || !(self.spread & !start.abs().below(WRAP - 1.0)).any() {
            self.round(gain, origin, top, Overshoot::Beyond)
        } else {
            self.round(gain, origin, top, Overshoot::Wrapping)
        };
    }

    /// Fits a line to the latest codes.
    #[inline(always)]
    fn solve(&mut self) {
        let [wc, wcc, wcx] = self.sums;
        let determinant = self.w * wcc - wc * wc;
        let mut floor = (wcc * self.wx - wc * wcx) / determinant;
        let mut scale = (self.w * wcx - self.wx * wc) / determinant;
        // The formats cannot store a positive floor, so such a line is refitted through zero.
        let positive = floor.is_positive();
        if positive.any() {
            scale = positive.pick(wcx / wcc, scale);
            floor = (!positive).keep(floor);
        }
        self.tried.scale = scale;
        self.tried.floor = floor;
        self.solved = self.spread & determinant.is_positive();
    }

    #[inline(always)]
    fn keep_if_better(&mut self, top: f32, judge: Judge) {
        let tried = self.tried;
        let error = self.error(tried, judge);
        let mut better = self.solved & self.least_error.above(error);
        if judge == Judge::Estimates && self.is_close(error).any() {
            let measured = self.error(tried, Judge::Squares);
            self.round(self.best.gain, self.best.origin, top, Overshoot::Wrapping);
            better = self.solved & self.error(self.best, Judge::Squares).above(measured);
        }
        let best = self.best;
        let least_error = self.least_error;
        // This keeps the picks from becoming masked stores, which are slow on AMD's processors.
        black_box(&mut *self);
        self.least_error = better.pick(error, least_error);
        self.best = LineFit {
            scale: better.pick(tried.scale, best.scale),
            floor: better.pick(tried.floor, best.floor),
            gain: better.pick(tried.gain, best.gain),
            origin: better.pick(tried.origin, best.origin),
        };
    }
}

impl Kernel for FitLines<'_> {
    type Output = Vec<FittedLine>;

    #[inline(always)]
    fn run<V: Lanes>(self) -> Vec<FittedLine> {
        let FitLines { source, tries, .. } = self;
        let top = self.top as f32;
        let mut lines = Vec::with_capacity(source.groups());
        // Each step waits for the divisions of the one before, so two batches take turns.
        let mut searches = [LineSearch::<V>::new(source), LineSearch::new(source)];
        for first in source.batches().step_by(searches.len()) {
            for (nth, search) in searches.iter_mut().enumerate() {
                search.groups.load(source, first + nth * LANES);
                search.start(top, tries);
            }
            for nth in 0..tries.count {
                let span = tries.first + tries.step * nth as f32 + top;
                for search in &mut searches {
                    search.aim(span);
                }
                for search in &mut searches {
                    search.try_span(span, top, tries);
                }
                for search in &mut searches {
                    search.solve();
                }
                for search in &mut searches {
                    search.keep_if_better(top, tries.judge);
                }
            }
            for LineSearch { groups, best, w, .. } in &searches {
                let scale = best.scale.as_array();
                let floor = best.floor.as_array();
                let weight = w.as_array();
                let gain = best.gain.as_array();
                let origin = best.origin.as_array();
                lines.extend((0..groups.count).map(|lane| {
                    let offset = -origin[lane];
                    let gain = gain[lane];
                    let rounding = if tries.saturates {
                        Rounding::Saturating { offset, gain }
                    } else {
                        Rounding::Times { offset, gain }
                    };
                    FittedLine { scale: scale[lane], floor: floor[lane], rounding, weight: weight[lane] }
                }));
            }
        }
        lines
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::search::ErrorWeights;
    use crate::{Isa, lanes};

    #[test]
    fn estimated_errors_choose_the_same_lines_as_measured_ones() {
        let mut state = 1_u32;
        // Few distinct values make for many close calls, and a negative mean for large floors.
        let values: Vec<f32> = (0..1 << 18)
            .map(|index: u32| {
                state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
                let bits = 3 + index / 32 % 8;
                let mean = [0.0, 0.0, -3.0, -500.0][index as usize / 256 % 4];
                (state.cast_signed() >> (32 - bits)) as f32 / (1 << bits) as f32 + mean
            })
            .collect();
        let source = &WeightedGroups { values: &values, group: 32, weights: ErrorWeights::MagnitudeAndRms };
        for top in [15, 31] {
            let [estimated, measured] = [Judge::Estimates, Judge::Squares].map(|judge| {
                let tries = Tries { first: -1.0, step: 0.1, count: 21, judge, saturates: false };
                lanes::run(Isa::best(None), FitLines { source, top, tries })
            });
            for (group, (a, b)) in zip(estimated, measured).enumerate() {
                assert_eq!((a.scale, a.floor), (b.scale, b.floor), "group {group}, top {top}");
            }
        }
    }
}
