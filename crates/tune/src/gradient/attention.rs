//! The gradients of softmax attention, 16 queries at a time.

use std::iter::zip;

use hf2q_graph::{Attention, KvCacheShape};
use rayon::prelude::*;

use super::add_scaled;
use crate::tile::{LANES, Square, Vector, VectorUnit, ZERO, columns_of, lanes};

/// A key whose score is this far below the highest gets no share.
const NEGLIGIBLE: f32 = -20.0;

pub struct AttentionInputs<'a> {
    pub attention: Attention,
    pub shape: KvCacheShape,
    pub sinks: Option<Vec<f32>>,
    /// One sequence's queries, keys and values. A latent cache's values are its keys.
    pub rows: [&'a [f32]; 3],
}

/// Where one head's channels lie in rows.
#[derive(Clone, Copy)]
struct HeadPlace {
    width: usize,
    first: usize,
    dim: usize,
}

/// One head's rows, with zeros up to whole tiles.
struct Head {
    /// For each 16 rows, their channels.
    by_rows: Vec<Vec<Vector>>,
    /// For each 16 channels, their rows.
    by_channels: Vec<Vec<Vector>>,
}

/// One head's gradient: for each 16 rows, a tile for each 16 channels.
struct HeadSums(Vec<Vec<Square>>);

impl Head {
    fn of(values: &[f32], HeadPlace { width, first, dim }: HeadPlace) -> Self {
        let padded = dim.next_multiple_of(LANES);
        let mut own = vec![0.0; (values.len() / width).next_multiple_of(LANES) * padded];
        for (own, row) in zip(own.chunks_mut(padded), values.chunks(width)) {
            own[..dim].copy_from_slice(&row[first..][..dim]);
        }
        let parts = padded / LANES;
        let part = |nth: usize| own.as_chunks().0[nth..].iter().step_by(parts).copied().collect();
        Self {
            by_rows: own.chunks(LANES * padded).map(|rows| columns_of(rows, padded)).collect(),
            by_channels: (0..parts).map(part).collect(),
        }
    }

    fn zero_sums(&self) -> HeadSums {
        HeadSums(vec![vec![ZERO; self.by_channels.len()]; self.by_rows.len()])
    }
}

impl HeadSums {
    /// Adds to one strip the rows of `head` from `first` on. `shares` has a lane for each of the strip's rows.
    fn add(&mut self, strip: usize, shares: &[Vector], head: &Head, first: usize, vectors: VectorUnit) {
        for (sums, rows) in zip(&mut self.0[strip], &head.by_channels) {
            vectors.add_matmul(shares, &rows[first..][..shares.len()], sums);
        }
    }

    fn add_to(&self, values: &mut [f32], HeadPlace { width, first, dim }: HeadPlace) {
        for (nth, row) in values.chunks_mut(width).enumerate() {
            for (part, tile) in zip(row[first..][..dim].chunks_mut(LANES), &self.0[nth / LANES]) {
                add_scaled(part, 1.0, &tile[nth % LANES]);
            }
        }
    }
}

fn transposed(tile: &Square) -> Square {
    std::array::from_fn(|i| lanes(|j| tile[j][i]))
}

impl AttentionInputs<'_> {
    /// Those of the queries, the keys and the values.
    pub fn gradients(&self, gradient: &[f32], vectors: VectorUnit) -> [Vec<f32>; 3] {
        let of_heads: Vec<_> = (0..self.attention.heads)
            .into_par_iter()
            .map(|head| self.of_head(head, gradient, vectors))
            .collect();
        let mut gradients = self.rows.map(|rows| vec![0.0; rows.len()]);
        gradients.par_iter_mut().enumerate().for_each(|(nth, rows)| {
            for (head, sums) in of_heads.iter().enumerate() {
                sums[nth].add_to(rows, self.places(head)[nth]);
            }
        });
        gradients
    }

    /// Of a query head's query, key, value and result.
    fn places(&self, head: usize) -> [HeadPlace; 4] {
        let Self { shape, attention: Attention { heads, .. }, .. } = *self;
        let place = |head, heads, run, dim| HeadPlace { width: heads * run, first: head * run, dim };
        let shared = head / (heads / shape.heads);
        let value_run = if shape.is_latent() { shape.key_dim } else { shape.value_dim };
        [
            place(head, heads, shape.key_dim, shape.key_dim),
            place(shared, shape.heads, shape.key_dim, shape.key_dim),
            place(shared, shape.heads, value_run, shape.result_dim()),
            place(head, heads, shape.result_dim(), shape.result_dim()),
        ]
    }

    fn of_head(&self, head: usize, gradient: &[f32], vectors: VectorUnit) -> [HeadSums; 3] {
        let Attention { scale, mask, .. } = self.attention;
        let places = self.places(head);
        let count = gradient.len() / places[3].width;
        let [q, k, v] = std::array::from_fn(|nth| Head::of(self.rows[nth], places[nth]));
        let of_result = Head::of(gradient, places[3]);
        let [mut of_q, mut of_k, mut of_v] = [&q, &k, &v].map(Head::zero_sums);
        let sink = self.sinks.as_ref().map_or(f32::NEG_INFINITY, |sinks| sinks[head]);
        for strip in 0..q.by_rows.len() {
            let seen: [_; LANES] =
                std::array::from_fn(|lane| mask.seen((strip * LANES + lane).min(count - 1), count));
            let strips = seen[0].start / LANES..seen[LANES - 1].end.div_ceil(LANES);
            let first = strips.start * LANES;
            // A vector is one key's products with the 16 queries.
            let products = |keys: &Head, queries: &Head| -> Vec<Square> {
                let product = |keys: &Vec<Vector>| vectors.matmul(keys, &queries.by_rows[strip]);
                keys.by_rows[strips.clone()].iter().map(product).collect()
            };
            let mut shares = products(&k, &q);
            for (key, scores) in (first..).zip(shares.as_flattened_mut()) {
                *scores =
                    lanes(|lane| if seen[lane].contains(&key) { scale * scores[lane] } else { f32::MIN });
            }
            softmax(shares.as_flattened_mut(), sink);
            let mut of_scores = products(&v, &of_result);
            through_softmax(of_scores.as_flattened_mut(), shares.as_flattened(), scale);

            of_q.add(strip, of_scores.as_flattened(), &k, first, vectors);
            for (keys, (shares, of_scores)) in zip(strips, zip(&shares, &of_scores)) {
                of_k.add(keys, &transposed(of_scores), &q, strip * LANES, vectors);
                of_v.add(keys, &transposed(shares), &of_result, strip * LANES, vectors);
            }
        }
        [of_q, of_k, of_v]
    }
}

/// Each lane is apart.
fn softmax(scores: &mut [Vector], sink: f32) {
    let highest =
        scores.iter().fold([sink; LANES], |high, scores| lanes(|lane| high[lane].max(scores[lane])));
    let mut sums = lanes(|lane| (sink - highest[lane]).exp());
    for scores in &mut *scores {
        let share = |below: f32| if below > NEGLIGIBLE { below.exp() } else { 0.0 };
        *scores = lanes(|lane| share(scores[lane] - highest[lane]));
        add_scaled(&mut sums, 1.0, scores);
    }
    let gains = sums.map(f32::recip);
    for shares in scores {
        *shares = lanes(|lane| shares[lane] * gains[lane]);
    }
}

fn through_softmax(gradients: &mut [Vector], shares: &[Vector], scale: f32) {
    let mut means = [0.0; LANES];
    for (gradients, shares) in zip(&*gradients, shares) {
        means = lanes(|lane| means[lane] + gradients[lane] * shares[lane]);
    }
    for (gradients, shares) in zip(gradients, shares) {
        *gradients = lanes(|lane| scale * shares[lane] * (gradients[lane] - means[lane]));
    }
}
