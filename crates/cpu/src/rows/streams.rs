//! The shares of a hyper-connection: a few dozen numbers a row.

use hf2q_graph::HyperConnection;

use crate::simd::math::sigmoid;

pub fn shares(
    connection: &HyperConnection,
    scales: &[f32],
    base: &[f32],
    logits: &[f32],
    shares: &mut [f32],
) {
    let HyperConnection { streams, iterations, eps, .. } = *connection;
    for (at, share) in shares.iter_mut().enumerate() {
        let logit = scales[(at / streams).min(2)] * logits[at] + base[at];
        *share = match at / streams {
            0 => sigmoid(logit) + eps,
            1 => 2.0 * sigmoid(logit),
            _ => logit,
        };
    }
    let Some(carry) = shares.get_mut(2 * streams..) else { return };
    for line in carry.chunks_exact_mut(streams) {
        let highest = line.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        for share in line.iter_mut() {
            *share = (*share - highest).exp();
        }
        let total: f32 = line.iter().sum();
        for share in line.iter_mut() {
            *share = *share / total + eps;
        }
    }
    for iteration in 0..iterations.max(1) {
        let mut totals = [eps; HyperConnection::MAX_STREAMS];
        for line in carry.chunks_exact_mut(streams) {
            let total = if iteration == 0 { 1.0 } else { line.iter().sum::<f32>() + eps };
            for (share, column_total) in line.iter_mut().zip(&mut totals) {
                *share /= total;
                *column_total += *share;
            }
        }
        for line in carry.chunks_exact_mut(streams) {
            for (share, total) in line.iter_mut().zip(totals) {
                *share /= total;
            }
        }
    }
}
