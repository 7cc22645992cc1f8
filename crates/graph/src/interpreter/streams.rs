//! Hyper-connections: how several residual streams are read and written.

use std::iter::zip;

use super::{softmax, weighted_sum};
use crate::HyperConnection;
use crate::function::sigmoid;

pub fn shares(logits: &[f32], connection: &HyperConnection) -> Vec<f32> {
    let n = connection.streams;
    let eps = f64::from(connection.eps);
    let scales = connection.scales.decode();
    let base = connection.base.decode();
    let logit = |at: usize| f64::from(scales[(at / n).min(2)]) * f64::from(logits[at]) + f64::from(base[at]);
    let mut shares: Vec<f64> = (0..n).map(|i| sigmoid(logit(i)) + eps).collect();
    if logits.len() > n {
        shares.extend((n..2 * n).map(|j| 2.0 * sigmoid(logit(j))));
        let rows = (2..n + 2).flat_map(|i| softmax((i * n..(i + 1) * n).map(logit)));
        let mut carry: Vec<f64> = rows.map(|share| share + eps).collect();
        for pass in 0..2 * connection.iterations.max(1) - 1 {
            // Even passes sum over the source streams, and odd ones over the destinations.
            let (across, along) = if pass % 2 == 0 { (1, n) } else { (n, 1) };
            for line in 0..n {
                let places = (0..n).map(|at| line * across + at * along);
                let sum = places.clone().map(|place| carry[place]).sum::<f64>() + eps;
                for place in places {
                    carry[place] /= sum;
                }
            }
        }
        shares.extend(carry);
    }
    shares.into_iter().map(|share| share as f32).collect()
}

pub fn write(streams: &[f32], update: &[f32], shares: &[f32]) -> Vec<f32> {
    let width = update.len();
    let n = streams.len() / update.len();
    // After the shares of reading comes a row for the update, and then one for each stream.
    let stream = |j: usize| {
        let shares = shares[n + j..].iter().step_by(n).map(|&share| f64::from(share));
        weighted_sum(zip(shares, [update].into_iter().chain(streams.chunks(width))), width)
    };
    (0..n).flat_map(stream).collect()
}

pub fn gated_mean(gate: &[f32], x: &[f32], width: usize) -> Vec<f32> {
    let gated: Vec<f32> =
        zip(gate, x).map(|(&gate, &x)| (sigmoid(gate.into()) * f64::from(x)) as f32).collect();
    let share = width as f64 / x.len() as f64;
    weighted_sum(gated.chunks(width).map(|stream| (share, stream)), width)
}

pub fn spread(x: &[f32], shares: &[f32], onto: Option<&[f32]>) -> Vec<f32> {
    let products = shares.iter().flat_map(|share| x.iter().map(move |x| share * x));
    products.enumerate().map(|(at, product)| product + onto.map_or(0.0, |onto| onto[at])).collect()
}
