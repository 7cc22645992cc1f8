//! Norms, matmuls and rope.

use std::iter::zip;

use super::dot;
use crate::{Rope, Weight};

pub fn rms_norm(x: &[f32], gain: &Weight, eps: f32) -> Vec<f32> {
    let mut result = Vec::with_capacity(x.len());
    for (run, gain) in zip(x.chunks(gain.columns()), gain.decode().chunks(gain.columns()).cycle()) {
        let scale = (dot(run, run) / run.len() as f64 + f64::from(eps)).sqrt().recip() as f32;
        result.extend(zip(run, gain).map(|(x, gain)| x * scale * gain));
    }
    result
}

/// Each row less its mean.
pub fn centred(x: &[f32], width: usize) -> Vec<f32> {
    let mut result = Vec::with_capacity(x.len());
    for row in x.chunks(width) {
        let mean = row.iter().map(|&x| f64::from(x)).sum::<f64>() / width as f64;
        result.extend(row.iter().map(|&x| (f64::from(x) - mean) as f32));
    }
    result
}

pub fn matmul(x: &[f32], weight: &Weight) -> Vec<f32> {
    let mut result = vec![0.0; x.len() / weight.columns() * weight.rows()];
    if result.is_empty() {
        return result;
    }
    let mut weights = vec![0.0; weight.columns()];
    for output in 0..weight.rows() {
        weight.decode_row(output, &mut weights);
        for (x, result) in zip(x.chunks(weight.columns()), result.chunks_mut(weight.rows())) {
            result[output] = dot(x, &weights) as f32;
        }
    }
    result
}

pub fn rotate(row: &[f32], head_dim: usize, rope: &Rope, place: [u32; 3]) -> Vec<f32> {
    let mut turns = vec![[0.0; 2]; rope.frequencies.len()];
    rope.turns_at(place, &mut turns);
    let mut result = row.to_vec();
    for head in result.chunks_mut(head_dim) {
        for (pair, [cos, sin]) in turns.iter().enumerate() {
            let (a, b) = rope.channels_of(pair);
            (head[a], head[b]) = (head[a] * cos - head[b] * sin, head[a] * sin + head[b] * cos);
        }
    }
    result
}

/// `rows` go back from the present one.
pub fn step_conv<'a>(rows: impl Iterator<Item = &'a [f32]>, changes: &[f32], taps: &Weight) -> Vec<f32> {
    let width = taps.columns();
    let groups = changes.len() / taps.rows();
    let mut sums = vec![0.0; width];
    for (x, (taps, changes)) in zip(rows, zip(taps.decode().chunks(width), changes.chunks(groups))) {
        for (channel, sum) in sums.iter_mut().enumerate() {
            *sum += f64::from(taps[channel] + changes[channel / (width / groups)]) * f64::from(x[channel]);
        }
    }
    sums.into_iter().map(|sum| sum as f32).collect()
}

pub fn hadamard(run: &[f32]) -> impl Iterator<Item = f32> {
    (0..run.len()).map(move |line| {
        let sign = |channel: usize| if (line & channel).count_ones().is_multiple_of(2) { 1.0 } else { -1.0 };
        let sum: f64 = run.iter().enumerate().map(|(channel, &x)| sign(channel) * f64::from(x)).sum();
        (sum / (run.len() as f64).sqrt()) as f32
    })
}

pub fn transpose(row: &[f32], lines: usize, size: usize) -> Vec<f32> {
    let line = row.len() / lines;
    let column = |first: usize| row.chunks(line).flat_map(move |line| &line[first..first + size]);
    (0..line).step_by(size).flat_map(column).copied().collect()
}
