//! Norms, sums and functions of one row.

use std::iter::zip;

use hf2q_graph::{Activation, ClampedSwiglu, Function};

use super::RopeAngles;
use crate::simd::{Kernel, LANES, Simd, load_part, math, store_part, unrolled};

pub enum RowOp<'a> {
    RmsNorm { x: &'a [f32], gain: &'a [f32], run: usize, eps: f32 },
    LayerNorm { x: &'a [f32], gain: &'a [f32], bias: Option<&'a [f32]>, eps: f32 },
    Add(&'a [f32], &'a [f32]),
    Gated { gate: &'a [f32], up: &'a [f32], activation: Activation },
    ClampedSwiglu { gate: &'a [f32], up: &'a [f32], swiglu: ClampedSwiglu },
    Map(&'a [f32], Function),
    Rotate { x: &'a [f32], run: usize, signs: Option<&'a [f32]> },
    GatedMean { gate: &'a [f32], x: &'a [f32] },
    Spread { x: &'a [f32], shares: &'a [f32], onto: Option<&'a [f32]> },
    Mix { x: &'a [f32], shares: &'a [f32] },
    StepConv { rows: &'a [f32], changes: &'a [f32], taps: &'a [f32] },
    ExpertScale { x: &'a [f32], route: &'a [f32], scales: &'a [f32] },
    ExpertBias { x: &'a [f32], route: &'a [f32], biases: &'a [f32] },
    WriteStreams { streams: &'a [f32], update: &'a [f32], shares: &'a [f32] },
    Rope { x: &'a [f32], head_dim: usize, angles: &'a RopeAngles, row: usize },
}

pub struct RowKernel<'a>(pub RowOp<'a>, pub &'a mut [f32]);

impl Kernel for RowKernel<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Self(op, result) = self;
        match op {
            RowOp::RmsNorm { x, gain, run, eps } => {
                let runs = zip(x.chunks_exact(run), result.chunks_exact_mut(run));
                for ((x, result), gain) in zip(runs, gain.chunks_exact(run).cycle()) {
                    let scale = inverse_rms(s, x, eps);
                    for (result, (x, gain)) in zip(result, zip(x, gain)) {
                        *result = x * scale * gain;
                    }
                }
            }
            RowOp::LayerNorm { x, gain, bias, eps } => {
                let mean = math::sum(s, x) / x.len() as f32;
                for (result, x) in zip(&mut *result, x) {
                    *result = x - mean;
                }
                let scale = inverse_rms(s, result, eps);
                for (result, gain) in zip(&mut *result, gain) {
                    *result = *result * scale * gain;
                }
                for (result, bias) in zip(result, bias.unwrap_or_default()) {
                    *result += bias;
                }
            }
            RowOp::Add(a, b) => add(a, b, result),
            RowOp::ClampedSwiglu { gate, up, swiglu } => clamped_swiglu(s, gate, up, swiglu, result),
            RowOp::Gated { gate, up, activation } => {
                activate(s, gate, 1.0, activation, result);
                for (result, up) in zip(result, up) {
                    *result *= up;
                }
            }
            RowOp::Map(x, Function::Activate(activation)) => activate(s, x, 1.0, activation, result),
            RowOp::Map(x, Function::SoftCap(cap)) => {
                activate(s, x, cap.recip(), Activation::Tanh, result);
                for result in result {
                    *result *= cap;
                }
            }
            RowOp::Rotate { x, run, signs } => rotate(x, run, signs, result),
            RowOp::GatedMean { gate, x } => gated_mean(s, gate, x, result),
            RowOp::Spread { x, shares, onto } => spread(x, shares, onto, result),
            RowOp::Map(x, function @ Function::SignedRoot { .. }) => {
                for (result, &x) in zip(result, x) {
                    *result = function.apply(x);
                }
            }
            RowOp::Map(x, Function::Scale(factor)) => scale(x, factor, result),
            RowOp::Map(x, Function::Clamp(low, high)) => {
                for (result, x) in zip(result, x) {
                    *result = x.max(low).min(high);
                }
            }
            RowOp::Mix { x, shares } => weighted_sum(zip(shares, x.chunks_exact(result.len())), result),
            RowOp::StepConv { rows, changes, taps } => step_conv(rows, changes, taps, result),
            RowOp::ExpertScale { x, route, scales } => {
                let run = x.len() / (route.len() / 2);
                for ((result, x), &expert) in
                    zip(zip(result.chunks_exact_mut(run), x.chunks_exact(run)), route)
                {
                    scale(x, scales[expert as usize], result);
                }
            }
            RowOp::ExpertBias { x, route, biases } => {
                let run = x.len() / (route.len() / 2);
                for ((result, x), &expert) in
                    zip(zip(result.chunks_exact_mut(run), x.chunks_exact(run)), route)
                {
                    add(x, &biases[expert as usize * run..][..run], result);
                }
            }
            RowOp::WriteStreams { streams, update, shares } => {
                let count = streams.len() / update.len();
                for (stream, result) in result.chunks_exact_mut(update.len()).enumerate() {
                    // After the shares of reading comes a row for the update, and then one for each stream.
                    let sources = [update].into_iter().chain(streams.chunks_exact(update.len()));
                    weighted_sum(zip(shares[count + stream..].iter().step_by(count), sources), result);
                }
            }
            RowOp::Rope { x, head_dim, angles, row } => {
                result.copy_from_slice(x);
                for head in result.chunks_exact_mut(head_dim) {
                    angles.rotate(row, head);
                }
            }
        }
    }
}

#[inline(always)]
fn inverse_rms<S: Simd>(s: S, x: &[f32], eps: f32) -> f32 {
    (math::sum_of_squares(s, x) / x.len() as f32 + eps).sqrt().recip()
}

#[inline(always)]
fn add(a: &[f32], b: &[f32], result: &mut [f32]) {
    for (result, (a, b)) in zip(result, zip(a, b)) {
        *result = a + b;
    }
}

#[inline(always)]
fn clamped_swiglu<S: Simd>(s: S, gate: &[f32], up: &[f32], swiglu: ClampedSwiglu, result: &mut [f32]) {
    let limit = s.splat(swiglu.limit);
    for (result, (gate, up)) in zip(result.chunks_mut(LANES), zip(gate.chunks(LANES), up.chunks(LANES))) {
        let gate = s.min(limit, load_part(s, gate));
        let up = s.min(limit, s.max(s.splat(-swiglu.limit), load_part(s, up)));
        let open = math::activate(s, Activation::Sigmoid, s.mul(gate, s.splat(swiglu.alpha)));
        store_part(s, s.mul(s.mul(gate, open), s.add(up, s.splat(1.0))), result);
    }
}

#[inline(always)]
fn scale(x: &[f32], factor: f32, result: &mut [f32]) {
    for (result, x) in zip(result, x) {
        *result = x * factor;
    }
}

#[inline(always)]
fn activate<S: Simd>(s: S, x: &[f32], factor: f32, activation: Activation, result: &mut [f32]) {
    for (result, x) in zip(result.chunks_mut(LANES), x.chunks(LANES)) {
        store_part(s, math::activate(s, activation, s.mul(load_part(s, x), s.splat(factor))), result);
    }
}

#[inline(always)]
fn weighted_sum<'a>(terms: impl Iterator<Item = (&'a f32, &'a [f32])>, result: &mut [f32]) {
    result.fill(0.0);
    for (&share, run) in terms {
        for (sum, x) in zip(&mut *result, run) {
            *sum += share * x;
        }
    }
}

/// `rows` end with the present one.
#[inline(always)]
fn step_conv(rows: &[f32], changes: &[f32], taps: &[f32], result: &mut [f32]) {
    let width = result.len();
    let group = taps.len() / changes.len();
    let mut tap_groups = zip(taps.chunks_exact(group), changes);
    result.fill(0.0);
    for x in rows.rchunks_exact(width).take(taps.len() / width) {
        let groups = zip(result.chunks_exact_mut(group), x.chunks_exact(group));
        for ((sums, x), (taps, change)) in zip(groups, &mut tap_groups) {
            for (sum, (x, tap)) in zip(sums, zip(x, taps)) {
                *sum += (tap + change) * x;
            }
        }
    }
}

#[inline(always)]
fn gated_mean<S: Simd>(s: S, gate: &[f32], x: &[f32], result: &mut [f32]) {
    let width = result.len();
    let share = s.splat(width as f32 / x.len() as f32);
    for (first, result) in zip((0..).step_by(LANES), result.chunks_mut(LANES)) {
        let mut sum = s.splat(0.0);
        for at in (first..x.len()).step_by(width) {
            let open = math::activate(s, Activation::Sigmoid, load_part(s, &gate[at..at + result.len()]));
            sum = s.mul_add(open, load_part(s, &x[at..at + result.len()]), sum);
        }
        store_part(s, s.mul(sum, share), result);
    }
}

#[inline(always)]
fn spread(x: &[f32], shares: &[f32], onto: Option<&[f32]>, result: &mut [f32]) {
    for (stream, (result, &share)) in zip(result.chunks_exact_mut(x.len()), shares).enumerate() {
        let Some(onto) = onto else {
            scale(x, share, result);
            continue;
        };
        for (result, (x, onto)) in zip(result, zip(x, &onto[stream * x.len()..])) {
            *result = share * x + onto;
        }
    }
}

#[inline(always)]
fn butterflies(pair: &mut [f32]) {
    let (low, high) = pair.split_at_mut(pair.len() / 2);
    for (a, b) in zip(low, high) {
        (*a, *b) = (*a + *b, *a - *b);
    }
}

#[inline(always)]
fn rotate(x: &[f32], run: usize, signs: Option<&[f32]>, result: &mut [f32]) {
    scale(x, (run as f32).sqrt().recip(), result);
    if let Some(signs) = signs {
        for result in result.chunks_exact_mut(signs.len()) {
            for (result, sign) in zip(result, signs) {
                *result *= sign;
            }
        }
    }
    // With each distance a constant, the compiler turns the short ones into shuffles.
    unrolled!(level in 6 => {
        if run > 1 << level {
            for pair in result.as_chunks_mut::<{ 2 << level }>().0 {
                butterflies(pair);
            }
        }
    });
    for level in 6..run.ilog2() {
        for pair in result.chunks_exact_mut(2 << level) {
            butterflies(pair);
        }
    }
}
