//! Fits `scale·code + floor` to each group, with codes from zero up and a floor of at most zero.
//!
//! It tries spans of a little under to a little over the top code. Each try rounds the values, fits
//! a line to the codes by weighted least squares, and replaces the best line if it errs less.

use std::hint::black_box;
use std::iter::zip;

use super::rounding::Rounding;
use super::{Groups, MAX_GROUP, Source};
use crate::lanes::{Kernel, LANES, Lanes, Mask, WRAP};

/// The spans to try, as differences from the top code, and how to judge them.
#[derive(Clone, Copy)]
pub struct Tries {
    pub first: f32,
    pub step: f32,
    pub count: usize,
    /// Whether errors count by their magnitudes rather than their squares.
    pub absolute: bool,
    /// Whether rounding saturates far from the codes, rather than wrapping.
    pub saturates: bool,
}

impl Tries {
    /// What every type tries when it has importances.
    pub const WEIGHTED: Tries =
        Tries { first: -0.9, step: 0.05, count: 37, absolute: false, saturates: true };
}

#[derive(Clone, Copy)]
pub struct Line {
    pub scale: f32,
    pub floor: f32,
    /// What gave the codes that the line was fitted to.
    pub rounding: Rounding,
    /// The sum of the group's weights.
    pub weight: f32,
}

pub struct FitLines<'a> {
    pub source: &'a Source<'a>,
    pub top: i32,
    pub tries: Tries,
}

/// A line, and the rounding that gave its codes: `code = nearest(gain·(x − origin))`.
#[derive(Clone, Copy)]
struct Fit<V> {
    scale: V,
    floor: V,
    gain: V,
    origin: V,
}

/// How far from the codes a try puts the values. The nearer, the less rounding has to do.
#[derive(Clone, Copy)]
enum Reach {
    Within,
    Beyond,
    Wrapping,
}

struct Search<V> {
    groups: Groups<V>,
    low: V,
    high: V,
    /// The groups whose values differ, or are positive. The rest need no search.
    spread: Mask<V>,
    /// `Σ w` and `Σ w·x`.
    w: V,
    wx: V,
    best: Fit<V>,
    least_error: V,
    tried: Fit<V>,
    /// Where `tried` is a line at all.
    solved: Mask<V>,
    codes: [V; MAX_GROUP],
}

impl<V: Lanes> Search<V> {
    #[inline(always)]
    fn new(source: &Source) -> Self {
        let (zero, none) = (V::zero(), Mask::none());
        let fit = Fit { scale: zero, floor: zero, gain: zero, origin: zero };
        Search {
            groups: Groups::new(source),
            low: zero,
            high: zero,
            spread: none,
            w: zero,
            wx: zero,
            best: fit,
            least_error: zero,
            tried: fit,
            solved: none,
            codes: [zero; MAX_GROUP],
        }
    }

    /// Starts from the line through each group's extremes.
    #[inline(always)]
    fn start(&mut self, top: f32, tries: Tries) {
        let (low, high) = self.groups.range();
        let low = low.at_most(V::zero());
        (self.low, self.high, self.spread) = (low, high, high.above(low));
        let gain = V::splat(top) / (high - low);
        let scale = self.spread.keep(V::splat(1.0) / gain);
        let gain = (self.spread & gain.below(f32::INFINITY)).keep(gain);
        self.best = Fit { scale, floor: low, gain, origin: low };

        let (mut w, mut wx) = (V::zero(), V::splat(-0.0));
        for ((&x, &weight), code) in zip(self.groups.terms(), &mut self.codes) {
            *code = (gain * (x - low)).level(-0.0, top);
            (w, wx) = (w + weight, wx + weight * x);
        }
        (self.w, self.wx) = (w, wx);
        self.least_error = self.error(self.best, tries);
    }

    #[inline(always)]
    fn error(&self, Fit { scale, floor, .. }: Fit<V>, tries: Tries) -> V {
        let mut error = V::zero();
        if tries.absolute {
            for ((&x, &weight), &code) in zip(self.groups.terms(), &self.codes) {
                error = error + weight * (scale * code + floor - x).abs();
            }
        } else {
            for ((x, weights), codes) in zip(self.groups.quads(), self.codes.as_chunks::<4>().0) {
                for i in 0..4 {
                    let miss = scale * codes[i] + floor - x[i];
                    error = error + weights[i] * (miss * miss);
                }
            }
        }
        error
    }

    /// Rounds the values, and returns `Σ w·code`, `Σ w·code²` and `Σ w·code·x`.
    #[inline(always)]
    fn round(&mut self, gain: V, origin: V, top: f32, reach: Reach) -> [V; 3] {
        let (mut wc, mut wcc, mut wcx) = (V::zero(), V::zero(), V::zero());
        for ((x, weights), codes) in zip(self.groups.quads(), self.codes.as_chunks_mut::<4>().0) {
            for i in 0..4 {
                let exact = gain * (x[i] - origin);
                let code = match reach {
                    Reach::Within => exact.rounded(),
                    Reach::Beyond => exact.level(-0.0, top),
                    Reach::Wrapping => exact.nearest().level(-0.0, top),
                };
                let weighted = weights[i] * code;
                (wc, wcc, wcx) = (wc + weighted, wcc + weighted * code, wcx + weighted * x[i]);
                codes[i] = code;
            }
        }
        [wc, wcc, wcx]
    }

    /// Fits a line to the codes that put the greatest value at `span`.
    #[inline(always)]
    fn try_span(&mut self, span: f32, top: f32, tries: Tries) {
        let origin = self.best.floor;
        let gain = V::splat(span) / (self.high - origin);
        // The least value lands here, and the greatest at `span`.
        let start = gain * (self.low - origin);
        let within = start.above(V::splat(-0.5)) & start.below(top);
        let [wc, wcc, wcx] = if span < top + 0.49 && !(self.spread & !within).any() {
            self.round(gain, origin, top, Reach::Within)
        } else if tries.saturates || !(self.spread & !start.abs().below(WRAP - 1.0)).any() {
            self.round(gain, origin, top, Reach::Beyond)
        } else {
            self.round(gain, origin, top, Reach::Wrapping)
        };
        let determinant = self.w * wcc - wc * wc;
        let floor = (wcc * self.wx - wc * wcx) / determinant;
        // The formats cannot store a positive floor, so such a line is refitted through zero.
        let positive = floor.is_positive();
        let scale = positive.pick(wcx, self.w * wcx - self.wx * wc) / positive.pick(wcc, determinant);
        self.tried = Fit { scale, floor: (!positive).keep(floor), gain, origin };
        self.solved = self.spread & determinant.is_positive();
    }

    #[inline(always)]
    fn keep_if_better(&mut self, tries: Tries) {
        let tried = self.tried;
        let error = self.error(tried, tries);
        let better = self.solved & self.least_error.above(error);
        let (best, least_error) = (self.best, self.least_error);
        // This keeps the picks from becoming masked stores, which are slow on AMD's processors.
        black_box(&mut *self);
        self.least_error = better.pick(error, least_error);
        self.best = Fit {
            scale: better.pick(tried.scale, best.scale),
            floor: better.pick(tried.floor, best.floor),
            gain: better.pick(tried.gain, best.gain),
            origin: better.pick(tried.origin, best.origin),
        };
    }
}

impl Kernel for FitLines<'_> {
    type Output = Vec<Line>;

    #[inline(always)]
    fn run<V: Lanes>(self) -> Vec<Line> {
        let FitLines { source, tries, .. } = self;
        let top = self.top as f32;
        let mut lines = Vec::with_capacity(source.groups());
        // Each step waits for the divisions of the one before, so two batches take turns.
        let mut pair = [Search::<V>::new(source), Search::new(source)];
        for first in source.batches().step_by(pair.len()) {
            for (nth, search) in pair.iter_mut().enumerate() {
                search.groups.load(source, first + nth * LANES);
                search.start(top, tries);
            }
            for nth in 0..tries.count {
                for search in &mut pair {
                    search.try_span(tries.first + tries.step * nth as f32 + top, top, tries);
                }
                for search in &mut pair {
                    search.keep_if_better(tries);
                }
            }
            for Search { groups, best, w, .. } in &pair {
                let (scale, floor, weight) = (best.scale.as_array(), best.floor.as_array(), w.as_array());
                let (gain, origin) = (best.gain.as_array(), best.origin.as_array());
                lines.extend((0..groups.count).map(|lane| {
                    let (offset, gain) = (-origin[lane], gain[lane]);
                    let rounding = if tries.saturates {
                        Rounding::Saturating { offset, gain }
                    } else {
                        Rounding::Times { offset, gain }
                    };
                    Line { scale: scale[lane], floor: floor[lane], rounding, weight: weight[lane] }
                }));
            }
        }
        lines
    }
}
