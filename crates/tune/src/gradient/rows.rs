//! The gradients of the operations that see one row at a time.

use std::iter::zip;

use hf2q_graph::{Function, Rope, Weight};
use rayon::prelude::*;
use twox_hash::XxHash3_128;

use crate::tile::dot;

/// Turns logits into a random gradient whose covariance is the Hessian of the KL divergence, `diag(p) − p·pᵀ`.
/// Every token adds to it, which is far less noisy than the gradient of one sampled token.
pub fn seed(logits: &mut [f32], vocabulary: usize, key: u64) {
    logits.par_chunks_mut(vocabulary).enumerate().for_each(|(nth, row)| {
        let highest = row.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        let mut along = 0.0;
        for (word, run) in row.chunks_mut(128).enumerate() {
            let signs =
                XxHash3_128::oneshot_with_seed(key, &((nth as u64) << 32 | word as u64).to_le_bytes());
            for (bit, root) in run.iter_mut().enumerate() {
                let sign = 1.0 - 2.0 * (signs >> bit & 1) as f32;
                // The floor keeps squares from being subnormal, which is slow.
                *root = sign * (0.5 * (*root - highest)).max(-30.0).exp();
                along += *root;
            }
        }
        let sum = dot(row, row);
        let gain = sum.sqrt().recip();
        for root in row {
            *root = gain * (*root - *root * *root * along / sum);
        }
    });
}

/// A function as straight pieces, since the exact one is too slow to call for every value.
pub struct Curve {
    function: Function,
    knots: Vec<f32>,
}

pub struct Tangent {
    pub value: f32,
    pub slope: f32,
}

impl Curve {
    const REACH: f32 = 32.0;
    const KNOTS_PER_UNIT: f32 = 64.0;

    pub fn new(function: Function) -> Self {
        let count = (2.0 * Self::REACH * Self::KNOTS_PER_UNIT) as usize;
        let knot = |nth: usize| function.apply(nth as f32 / Self::KNOTS_PER_UNIT - Self::REACH);
        Self { function, knots: (0..=count).map(knot).collect() }
    }

    #[inline(always)]
    pub fn at(&self, x: f32) -> Tangent {
        let place = (x + Self::REACH) * Self::KNOTS_PER_UNIT;
        let piece = place as i32;
        match self.knots.get(piece as usize..) {
            Some(&[low, high, ..]) => Tangent {
                value: low + (place - piece as f32) * (high - low),
                slope: (high - low) * Self::KNOTS_PER_UNIT,
            },
            _ => self.far_out(x),
        }
    }

    #[cold]
    fn far_out(&self, x: f32) -> Tangent {
        let value = self.function.apply(x);
        let step = x / 1024.0;
        Tangent { value, slope: (self.function.apply(x + step) - value) / step }
    }
}

pub fn rms_norm(gradient: &mut [f32], x: &[f32], gain: &Weight, eps: f32) {
    let run = gain.columns();
    let gains = gain.decode();
    gradient.par_chunks_mut(run).zip(x.par_chunks(run)).enumerate().for_each(|(nth, (gradient, x))| {
        for (each, gain) in zip(&mut *gradient, &gains[nth % gain.rows() * run..]) {
            *each *= gain;
        }
        let mean_square = dot(x, x) / run as f32 + eps;
        let along = dot(gradient, x) / run as f32 / mean_square;
        let shrink = mean_square.sqrt().recip();
        for (each, x) in zip(gradient, x) {
            *each = shrink * (*each - along * x);
        }
    });
}

/// Leaves the gate's gradient in `gradient`, and returns the other's.
pub fn gated(gradient: &mut [f32], gate: &[f32], up: &[f32], activation: &Curve) -> Vec<f32> {
    let each = gradient.par_iter_mut().zip(gate.par_iter().zip(up));
    each.map(|(gradient, (gate, up))| {
        let Tangent { value, slope } = activation.at(*gate);
        let of_up = *gradient * value;
        *gradient *= slope * up;
        of_up
    })
    .collect()
}

/// A row's position is its number.
pub fn rope(gradient: &mut [f32], width: usize, head_dim: usize, rope: &Rope) {
    gradient.par_chunks_mut(width).enumerate().for_each(|(position, row)| {
        let mut turns = vec![[0.0; 2]; rope.frequencies.len()];
        rope.turns(position as u32, &mut turns);
        for head in row.chunks_mut(head_dim) {
            for (pair, [cos, sin]) in turns.iter().enumerate() {
                let (a, b) = rope.channels_of(pair);
                (head[a], head[b]) = (head[a] * cos + head[b] * sin, head[b] * cos - head[a] * sin);
            }
        }
    });
}
