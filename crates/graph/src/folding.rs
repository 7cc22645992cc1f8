//! Weights that are stored in a rotated basis, in which they quantize better.

use std::iter::zip;

/// The stored matrix multiplies `H·(signs ⊙ x)`, where `H` is [`Op::Rotate`](crate::Op::Rotate)'s transform. A stored
/// table holds that of each of its rows.
#[derive(Debug)]
pub struct Folding {
    pub run: usize,
    /// 1 or -1 for each column. It is empty if all are 1.
    pub signs: Vec<f32>,
    /// If given, `x` first passes through an [`Op::Transpose`](crate::Op::Transpose) of these `lines` and `size`.
    pub transposed: Option<[usize; 2]>,
}

impl Folding {
    pub const LONGEST_RUN: usize = 1 << 13;

    /// Takes a table's row back to the model's own basis.
    pub(crate) fn unfold(&self, row: &mut [f32]) {
        for distance in (0..self.run.ilog2()).map(|level| 1 << level) {
            for pair in row.chunks_exact_mut(2 * distance) {
                let (low, high) = pair.split_at_mut(distance);
                for (a, b) in zip(low, high) {
                    (*a, *b) = (*a + *b, *a - *b);
                }
            }
        }
        let gain = (self.run as f32).sqrt().recip();
        for x in row.iter_mut() {
            *x *= gain;
        }
        for (x, sign) in zip(row, &self.signs) {
            *x *= sign;
        }
    }
}
