//! The operations that make one row of their result from the same row of their inputs.

use std::iter::zip;

use hf2q_graph::{Activation, Pairs};

use crate::simd::{Kernel, LANES, Simd, load_part, math, store_part};

pub enum RowOp<'a> {
    RmsNorm { x: &'a [f32], gain: &'a [f32], eps: f32 },
    Add(&'a [f32], &'a [f32]),
    Gated { gate: &'a [f32], up: &'a [f32], activation: Activation },
    Rope { x: &'a [f32], head_dim: usize, pairs: Pairs, turns: &'a [[f32; 2]] },
}

pub struct Row<'a>(pub RowOp<'a>, pub &'a mut [f32]);

impl Kernel for Row<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Self(op, result) = self;
        match op {
            RowOp::RmsNorm { x, gain, eps } => {
                for (x, result) in zip(x.chunks_exact(gain.len()), result.chunks_exact_mut(gain.len())) {
                    rms_norm(s, x, gain, eps, result);
                }
            }
            RowOp::Add(a, b) => {
                for (result, (a, b)) in zip(result, zip(a, b)) {
                    *result = a + b;
                }
            }
            RowOp::Gated { gate, up, activation } => {
                for (result, (gate, up)) in
                    zip(result.chunks_mut(LANES), zip(gate.chunks(LANES), up.chunks(LANES)))
                {
                    store_part(s, math::gated(s, activation, load_part(s, gate), load_part(s, up)), result);
                }
            }
            RowOp::Rope { x, head_dim, pairs, turns } => {
                result.copy_from_slice(x);
                for head in result.chunks_exact_mut(head_dim) {
                    rotate(head, pairs, turns);
                }
            }
        }
    }
}

#[inline(always)]
fn rms_norm<S: Simd>(s: S, x: &[f32], gain: &[f32], eps: f32, result: &mut [f32]) {
    let mut squares = s.splat(0.0);
    for x in x.chunks(LANES) {
        let x = load_part(s, x);
        squares = s.mul_add(x, x, squares);
    }
    let scale = (math::sum_lanes(s, squares) / x.len() as f32 + eps).sqrt().recip();
    for (result, (x, gain)) in zip(result, zip(x, gain)) {
        *result = x * scale * gain;
    }
}

#[inline(always)]
fn rotate(head: &mut [f32], pairs: Pairs, turns: &[[f32; 2]]) {
    let turn = |a: f32, b: f32, [cos, sin]: [f32; 2]| [a * cos - b * sin, a * sin + b * cos];
    match pairs {
        Pairs::Adjacent => {
            for (pair, by) in zip(head.as_chunks_mut::<2>().0, turns) {
                *pair = turn(pair[0], pair[1], *by);
            }
        }
        Pairs::Halves => {
            let (firsts, seconds) = head.split_at_mut(turns.len());
            for ((a, b), by) in zip(zip(firsts, seconds), turns) {
                [*a, *b] = turn(*a, *b, *by);
            }
        }
    }
}
