//! Fits `scale·code` to each group by changing one code at a time, for as long as that helps.

use std::iter::zip;

use super::{GroupBatch, MAX_GROUP, NEGLIGIBLE, ScaleSums, WeightedGroups};
use crate::lanes::{Kernel, LaneMask, Lanes};

const PASSES: usize = 5;

/// The codes that a fit may use.
#[derive(Clone, Copy)]
pub enum CodeRange {
    /// From `−middle` to `middle − 1`.
    Centred { middle: f32 },
    /// Up to `top`. They are kept in a byte, so that of a negative value wraps.
    Unsigned { top: f32 },
}

pub struct Descent<V> {
    sums: ScaleSums<V>,
    /// The groups that are not negligible.
    live: LaneMask<V>,
    codes: [V; MAX_GROUP],
}

impl<V: Lanes> Descent<V> {
    #[inline(always)]
    pub fn fit(groups: &GroupBatch<V>, allowed: CodeRange) -> Self {
        let (gain, extent) = match allowed {
            CodeRange::Centred { middle } => {
                let peak = groups.peak();
                (V::splat(-middle) / peak, peak.abs())
            }
            CodeRange::Unsigned { top } => {
                let high = groups.range().1;
                (unsigned_gain(groups, high, top), high)
            }
        };
        let live = !extent.below(NEGLIGIBLE);
        let mut fit = Descent { sums: ScaleSums::zero(), live, codes: [V::zero(); MAX_GROUP] };
        for ((&x, &weight), kept) in zip(groups.terms(), &mut fit.codes) {
            let code = allowed.nearest(gain * x);
            fit.sums.add(weight, weight * x, code);
            *kept = allowed.kept(code);
        }
        for _ in 0..PASSES {
            if !fit.improve(groups, allowed) {
                break;
            }
        }
        fit
    }

    /// Offers each value the code that suits the scale of the others. Returns whether any took it.
    #[inline(always)]
    fn improve(&mut self, groups: &GroupBatch<V>, allowed: CodeRange) -> bool {
        let mut changed = LaneMask::none();
        for ((&x, &weight), code) in zip(groups.terms(), &mut self.codes) {
            let ScaleSums { cross, square } = self.sums;
            let others =
                ScaleSums { cross: cross - weight * x * *code, square: square - weight * *code * *code };
            let new_code = allowed.nearest(x * others.square / others.cross);
            let differs = self.live & others.cross.is_positive() & !new_code.equals(*code);
            if !differs.any() {
                continue;
            }
            let mut new = others;
            new.add(weight, weight * x, new_code);
            let sound = if let CodeRange::Centred { .. } = allowed { new.square } else { others.square }
                .is_positive();
            let better = differs & sound & (new.cross * new.cross * square).above(cross * cross * new.square);
            *code = better.pick(allowed.kept(new_code), *code);
            self.sums =
                ScaleSums { cross: better.pick(new.cross, cross), square: better.pick(new.square, square) };
            changed = changed | better;
        }
        changed.any()
    }

    #[inline(always)]
    pub fn scale(&self) -> V {
        self.live.keep(self.sums.scale_or(V::zero()))
    }
}

impl CodeRange {
    #[inline(always)]
    fn nearest<V: Lanes>(self, exact: V) -> V {
        match self {
            CodeRange::Centred { middle } => exact.nearest().level(-middle, middle - 1.0),
            CodeRange::Unsigned { top } => exact.nearest().at_most(V::splat(top)),
        }
    }

    #[inline(always)]
    fn kept<V: Lanes>(self, code: V) -> V {
        if let CodeRange::Unsigned { .. } = self { code.nearest_byte() } else { code }
    }
}

/// The best of nine gains that put the greatest value, `high`, near `top`.
#[inline(always)]
fn unsigned_gain<V: Lanes>(groups: &GroupBatch<V>, high: V, top: f32) -> V {
    let mut best_gain = V::zero();
    let mut least_error = V::zero();
    for step in [0, -4, -3, -2, -1, 1, 2, 3, 4] {
        let gain = V::splat(0.1 * step as f32 + top) / high;
        let scale = V::splat(1.0) / gain;
        let mut error = V::zero();
        for (&x, &weight) in groups.terms() {
            let code = if step == 0 {
                (gain * x).nearest_byte()
            } else {
                CodeRange::Unsigned { top }.nearest(gain * x)
            };
            let miss = x - scale * code;
            error = error + weight * miss * miss;
        }
        let better = if step == 0 { !LaneMask::none() } else { least_error.above(error) };
        best_gain = better.pick(gain, best_gain);
        least_error = better.pick(error, least_error);
    }
    best_gain
}

/// Returns each group's scale, and each value's code counted from the lowest.
pub struct FitByDescent<'a> {
    pub source: &'a WeightedGroups<'a>,
    pub codes: CodeRange,
}

impl Kernel for FitByDescent<'_> {
    type Output = (Vec<f32>, Vec<u8>);

    #[inline(always)]
    fn run<V: Lanes>(self) -> Self::Output {
        let source = self.source;
        let middle = V::splat(if let CodeRange::Centred { middle } = self.codes { middle } else { 0.0 });
        let mut scales = Vec::with_capacity(source.groups());
        let mut codes = vec![0; source.values.len()];
        let mut groups = GroupBatch::<V>::new(source);
        for first in source.batches() {
            groups.load(source, first);
            let fit = Descent::fit(&groups, self.codes);
            scales.extend(&fit.scale().as_array()[..groups.count]);
            let codes = &mut codes[first * source.group..];
            for (nth, &code) in fit.codes[..source.group].iter().enumerate() {
                for (group, byte) in zip(
                    codes.chunks_exact_mut(source.group),
                    fit.live.keep(code + middle).to_codes(0, u8::MAX),
                ) {
                    group[nth] = byte;
                }
            }
        }
        (scales, codes)
    }
}
