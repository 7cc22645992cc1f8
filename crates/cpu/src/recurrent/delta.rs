//! The gated delta rule, a row at a time.
//!
//! The columns of a head's matrix never meet, so a *strip* of 16 stays in the first-level cache while a
//! segment's rows pass over it. The recurrent state holds each head strip by strip.

use std::iter::zip;

use hf2q_graph::{DeltaRule, Segment};

use super::StateSlots;
use crate::memory::{Disjoint, carve};
use crate::simd::{Kernel, LANES, Simd, Vector, load_part, math, store_part};
use crate::step::StepContext;

/// The rows that are prepared at once, which stay in the second-level cache.
const CHUNK_ROWS: usize = 128;

pub struct DeltaJob<'a> {
    pub rule: &'a DeltaRule,
    pub decay_rate: &'a [f32],
    pub decay_bias: &'a [f32],
    pub qkv: &'a [f32],
    pub alpha: &'a [f32],
    pub beta: &'a [f32],
}

pub fn scratch_vectors(rule: &DeltaRule) -> usize {
    rule.key_dim * (1 + 2 * CHUNK_ROWS / LANES)
}

impl DeltaJob<'_> {
    pub fn run(&self, step: StepContext, state: &StateSlots, output: &mut [f32]) {
        let segments = step.batch.segments();
        let heads = self.rule.value_heads;
        let output = &Disjoint::new(output);
        step.machine.pool.for_each(segments.len() * heads, step.scratch, |scratch, item| {
            let segment = &segments[item / heads];
            let head = item % heads;
            step.machine.dispatch.run(DeltaHead {
                job: self,
                state,
                segment,
                head,
                output,
                scratch: scratch.view_mut(),
            });
        });
    }

    /// A row's queries, keys and values.
    #[inline(always)]
    fn inputs(&self, row: usize, head: usize) -> [&[f32]; 3] {
        let DeltaRule { key_heads, value_heads, key_dim, value_dim, .. } = *self.rule;
        let keys = key_heads * key_dim;
        let row = &self.qkv[row * (2 * keys + value_heads * value_dim)..];
        let key = self.rule.key_head(head) * key_dim;
        [
            &row[key..][..key_dim],
            &row[keys + key..][..key_dim],
            &row[2 * keys + head * value_dim..][..value_dim],
        ]
    }

    /// A row's decay and strength.
    fn gates(&self, row: usize, head: usize) -> [f32; 2] {
        let at = row * self.rule.value_heads + head;
        let time = math::softplus(self.alpha[at] + self.decay_bias[head]);
        [(self.decay_rate[head] * time).exp(), math::sigmoid(self.beta[at])]
    }
}

/// One value head of one sequence.
struct DeltaHead<'a> {
    job: &'a DeltaJob<'a>,
    state: &'a StateSlots<'a>,
    segment: &'a Segment,
    head: usize,
    output: &'a Disjoint<'a, f32>,
    scratch: &'a mut [Vector],
}

impl Kernel for DeltaHead<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Self { job, state, segment, head, output, mut scratch } = self;
        let DeltaRule { value_heads, key_dim, value_dim, .. } = *job.rule;
        let strip = carve(&mut scratch, key_dim);
        let units = scratch.as_flattened_mut();
        let own = head * key_dim * value_dim..(head + 1) * key_dim * value_dim;
        // SAFETY: an item is the only one with this head of this segment.
        let matrix = unsafe { state.after(segment, own.start, own.len()) };
        let mut gates = [[0.0; 2]; CHUNK_ROWS];

        for first in segment.rows.clone().step_by(CHUNK_ROWS) {
            let rows = first..segment.rows.end.min(first + CHUNK_ROWS);
            for ((row, units), gates) in
                zip(zip(rows.clone(), units.chunks_exact_mut(2 * key_dim)), &mut gates)
            {
                let [query, key, _] = job.inputs(row, head);
                let (unit_query, unit_key) = units.split_at_mut(key_dim);
                normalise(s, query, (key_dim as f32).sqrt(), unit_query);
                normalise(s, key, 1.0, unit_key);
                *gates = job.gates(row, head);
            }
            let unit = |nth: usize, which: usize| &units[(2 * nth + which) * key_dim..][..key_dim];

            for (nth_strip, kept) in matrix.chunks_mut(LANES * key_dim).enumerate() {
                let column = nth_strip * LANES;
                let width = kept.len() / key_dim;
                if first > segment.rows.start {
                    load_strip(s, kept, strip);
                } else if segment.first_index > 0 {
                    load_strip(
                        s,
                        &state.before(segment)[own.start + column * key_dim..][..kept.len()],
                        strip,
                    );
                } else {
                    strip.fill([0.0; LANES]);
                }
                let mut recalled = recall(s, strip, unit(0, 1));
                for (nth, row) in rows.clone().enumerate() {
                    let [decay, strength] = gates[nth];
                    let next = (nth + 1).min(rows.len() - 1);
                    s.prefetch(job.inputs(first + next, head)[2][column..].as_ptr());
                    let value = load_part(s, &job.inputs(row, head)[2][column..][..width]);
                    let change = s.mul(s.mul_add(recalled, s.splat(-decay), value), s.splat(strength));
                    let result;
                    [result, recalled] =
                        advance(s, strip, decay, change, [unit(nth, 0), unit(nth, 1), unit(next, 1)]);
                    // SAFETY: an item is the only one with this head of these rows.
                    store_part(s, result, unsafe {
                        output.part((row * value_heads + head) * value_dim + column, width)
                    });
                }
                for (line, kept) in zip(&*strip, kept.chunks_exact_mut(width)) {
                    store_part(s, s.load(line), kept);
                }
            }
        }
    }
}

#[inline(always)]
fn normalise<S: Simd>(s: S, x: &[f32], divisor: f32, unit: &mut [f32]) {
    let scale = ((math::sum_of_squares(s, x) + DeltaRule::EPS).sqrt() * divisor).recip();
    for (unit, x) in zip(unit, x) {
        *unit = x * scale;
    }
}

#[inline(always)]
fn load_strip<S: Simd>(s: S, kept: &[f32], strip: &mut [Vector]) {
    for (kept, line) in zip(kept.chunks_exact(kept.len() / strip.len()), strip) {
        *line = s.store(load_part(s, kept));
    }
}

/// The strip's transpose times a key.
#[inline(always)]
fn recall<S: Simd>(s: S, strip: &[Vector], key: &[f32]) -> S::F32 {
    let mut sum = s.splat(0.0);
    for (line, &key) in zip(strip, key) {
        sum = s.mul_add(s.load(line), s.splat(key), sum);
    }
    sum
}

/// Updates the strip, and in the same pass does a [`recall`] for the query and for the next row's key.
#[inline(always)]
fn advance<S: Simd>(
    s: S,
    strip: &mut [Vector],
    decay: f32,
    change: S::F32,
    [query, key, next_key]: [&[f32]; 3],
) -> [S::F32; 2] {
    let mut result = s.splat(0.0);
    let mut recalled = s.splat(0.0);
    for ((line, &key), (&query, &next_key)) in zip(zip(strip, key), zip(query, next_key)) {
        let updated = s.mul_add(change, s.splat(key), s.mul(s.load(line), s.splat(decay)));
        *line = s.store(updated);
        result = s.mul_add(updated, s.splat(query), result);
        recalled = s.mul_add(updated, s.splat(next_key), recalled);
    }
    [result, recalled]
}
