//! The gradients of the short convolution and of the gated delta rule, over one sequence from its start.

use std::iter::zip;

use hf2q_graph::{Activation, DeltaRule, Function, Weight};
use rayon::prelude::*;

use super::add_scaled;
use super::rows::Curve;
use crate::tile::{VectorUnit, dot};

/// A head's state is kept once in this many rows, and computed again between them.
const SEGMENT: usize = 16;

pub fn conv(mut gradient: Vec<f32>, x: &[f32], taps: &Weight, bias: Option<&Weight>, silu: bool) -> Vec<f32> {
    let width = taps.rows();
    let values = taps.decode();
    // By how many rows back they reach.
    let by_reach = |tap: usize| values[tap..].iter().step_by(taps.columns()).copied().collect();
    let taps: Vec<Vec<f32>> = (0..taps.columns()).rev().map(by_reach).collect();
    let add_products = |sums: &mut [f32], taps: &[f32], row: &[f32]| {
        zip(sums, zip(taps, row)).for_each(|(sum, (tap, x))| *sum += tap * x);
    };
    if silu {
        let curve = Curve::new(Function::Activate(Activation::Silu));
        let biases = bias.map_or(vec![0.0; width], Weight::decode);
        gradient.par_chunks_mut(width).enumerate().for_each(|(nth, gradient)| {
            let mut sums = biases.clone();
            for (taps, row) in zip(&taps, x[..(nth + 1) * width].rchunks(width)) {
                add_products(&mut sums, taps, row);
            }
            zip(gradient, sums).for_each(|(each, sum)| *each *= curve.at(sum).slope);
        });
    }
    let mut of_x = vec![0.0; x.len()];
    of_x.par_chunks_mut(width).enumerate().for_each(|(nth, sums)| {
        for (taps, row) in zip(&taps, gradient[nth * width..].chunks(width)) {
            add_products(sums, taps, row);
        }
    });
    of_x
}

pub struct DeltaInputs<'a> {
    pub rule: &'a DeltaRule,
    pub qkv: &'a [f32],
    pub alpha: &'a [f32],
    pub beta: &'a [f32],
}

/// A vector that has been divided by its length.
struct Unit {
    values: Vec<f32>,
    length: f32,
}

impl Unit {
    fn of(x: &[f32]) -> Self {
        let length = (dot(x, x) + DeltaRule::EPS).sqrt();
        Self { values: x.iter().map(|x| x / length).collect(), length }
    }

    /// Makes a gradient of the unit vector that of the vector.
    fn undo(&self, gradient: &mut [f32]) {
        add_scaled(gradient, -dot(gradient, &self.values), &self.values);
        gradient.iter_mut().for_each(|each| *each /= self.length);
    }
}

/// What one row gives one head.
struct DeltaStep<'a> {
    q: Unit,
    k: Unit,
    v: &'a [f32],
    decay: f32,
    /// That of the decay's logarithm, by alpha.
    decay_slope: f32,
    strength: f32,
}

struct StepGradient {
    /// Of the query, the key and the value.
    vectors: [Vec<f32>; 3],
    alpha: f32,
    beta: f32,
}

impl DeltaStep<'_> {
    /// Updates the state, and returns what the value had that the state had not.
    #[inline(always)]
    fn forward(&self, state: &mut [f32]) -> Vec<f32> {
        let mut news = self.v.to_vec();
        for (row, k) in zip(state.chunks_mut(news.len()), &self.k.values) {
            row.iter_mut().for_each(|each| *each *= self.decay);
            add_scaled(&mut news, -k, row);
        }
        for (row, k) in zip(state.chunks_mut(news.len()), &self.k.values) {
            add_scaled(row, self.strength * k, &news);
        }
        news
    }

    /// Moves `of_state` from after this step to before it, where the state was `before`.
    #[inline(always)]
    fn backward(
        &self,
        before: &[f32],
        news: &[f32],
        of_result: &[f32],
        of_state: &mut [f32],
    ) -> StepGradient {
        let Self { q, k, decay, strength, .. } = self;
        let dim = news.len();
        let shrink = (q.values.len() as f32).sqrt().recip();
        let mut along_key = vec![0.0; dim];
        for (row, (q, k)) in zip(of_state.chunks_mut(dim), zip(&q.values, &k.values)) {
            add_scaled(row, shrink * q, of_result);
            add_scaled(&mut along_key, *k, row);
        }
        let of_v: Vec<f32> = along_key.iter().map(|each| strength * each).collect();
        let written = strength * dot(news, of_result);
        let (mut of_q, mut of_k, mut of_decay) = (Vec::new(), Vec::new(), 0.0);
        for ((row, before), k) in zip(zip(of_state.chunks_mut(dim), before.chunks(dim)), &k.values) {
            of_q.push(shrink * (decay * dot(before, of_result) + k * written));
            of_k.push(strength * dot(row, news) - decay * dot(before, &of_v));
            zip(&mut *row, &of_v).for_each(|(each, of_v)| *each = decay * (*each - k * of_v));
            of_decay += dot(row, before);
        }
        q.undo(&mut of_q);
        k.undo(&mut of_k);
        StepGradient {
            alpha: of_decay * self.decay_slope,
            beta: dot(&of_v, news) * (1.0 - strength),
            vectors: [of_q, of_k, of_v],
        }
    }
}

impl DeltaInputs<'_> {
    /// Those of `qkv`, `alpha` and `beta`.
    pub fn gradients(&self, gradient: &[f32], vectors: VectorUnit) -> [Vec<f32>; 3] {
        let heads = self.rule.value_heads;
        let of_head = |head| {
            vectors.run(
                #[inline(always)]
                || self.of_head(head, gradient),
            )
        };
        let of_heads: Vec<_> = (0..heads).into_par_iter().map(of_head).collect();
        let [mut qkv, mut alpha, mut beta] = [self.qkv, self.alpha, self.beta].map(|x| vec![0.0; x.len()]);
        for (head, steps) in of_heads.iter().enumerate() {
            for (row, step) in steps.iter().enumerate() {
                for (start, part) in zip(self.starts(row, head), &step.vectors) {
                    add_scaled(&mut qkv[start..], 1.0, part);
                }
                (alpha[row * heads + head], beta[row * heads + head]) = (step.alpha, step.beta);
            }
        }
        [qkv, alpha, beta]
    }

    /// Where a head's query, key and value are in `qkv`.
    fn starts(&self, row: usize, head: usize) -> [usize; 3] {
        let DeltaRule { key_heads, value_heads, key_dim, value_dim, .. } = *self.rule;
        let keys = key_heads * key_dim;
        let query = self.rule.key_head(head) * key_dim;
        [query, keys + query, 2 * keys + head * value_dim]
            .map(|at| row * (2 * keys + value_heads * value_dim) + at)
    }

    fn steps(&self, head: usize) -> Vec<DeltaStep<'_>> {
        let DeltaRule { value_heads, key_dim, value_dim, .. } = *self.rule;
        let [rate, bias] = [&self.rule.decay_rate, &self.rule.decay_bias].map(|each| each.decode()[head]);
        let step = |row: usize| {
            let [q, k, v] = self.starts(row, head);
            let time = self.alpha[row * value_heads + head] + bias;
            DeltaStep {
                q: Unit::of(&self.qkv[q..][..key_dim]),
                k: Unit::of(&self.qkv[k..][..key_dim]),
                v: &self.qkv[v..][..value_dim],
                decay: (rate * (time.max(0.0) + (-time.abs()).exp().ln_1p())).exp(),
                decay_slope: rate * Activation::Sigmoid.apply(time),
                strength: Activation::Sigmoid.apply(self.beta[row * value_heads + head]),
            }
        };
        (0..self.alpha.len() / value_heads).map(step).collect()
    }

    #[inline(always)]
    fn of_head(&self, head: usize, gradient: &[f32]) -> Vec<StepGradient> {
        let DeltaRule { value_heads, key_dim, value_dim, .. } = *self.rule;
        let size = key_dim * value_dim;
        let steps = self.steps(head);
        let mut state = vec![0.0; size];
        let mut kept = Vec::new();
        for segment in steps.chunks(SEGMENT) {
            kept.push(state.clone());
            for step in segment {
                step.forward(&mut state);
            }
        }
        let mut of_state = vec![0.0; size];
        let mut before = vec![0.0; SEGMENT * size];
        let mut found = Vec::new();
        for (nth, (segment, mut state)) in zip(steps.chunks(SEGMENT), kept).enumerate().rev() {
            let mut news = Vec::new();
            for (step, before) in zip(segment, before.chunks_mut(size)) {
                before.copy_from_slice(&state);
                news.push(step.forward(&mut state));
            }
            for (at, step) in segment.iter().enumerate().rev() {
                let of_result =
                    &gradient[((nth * SEGMENT + at) * value_heads + head) * value_dim..][..value_dim];
                found.push(step.backward(&before[at * size..][..size], &news[at], of_result, &mut of_state));
            }
        }
        found.reverse();
        found
    }
}
