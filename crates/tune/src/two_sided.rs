//! Error feedback between a matrix's rows as well as its columns, as in YAQA.
//!
//! The divergence that the misses `Δ` cause is near `tr(G·Δ·H·Δᵀ)`, with `G` the Hessian of the outputs. Along `G`'s
//! factor that is a sum over rows, each of which is rounded toward values that make up for the rows before it.

use std::iter::zip;

use rayon::prelude::*;

use crate::factor::CholeskyFactor;
use crate::feedback::Feedback;
use crate::round::Rounder;
use crate::tile::{LANES, Vector};
use crate::weight_rows::ReadRow;

impl Rounder<'_> {
    /// [`Rounder::round`], along a factor for each window of the rows. There may be none.
    pub fn round_along(&self, factors: &[CholeskyFactor], width: usize, read: ReadRow, out: &mut [u8]) {
        let Some(first) = factors.first() else { return self.round(width, read, out) };
        let windows = out.par_chunks_mut(first.columns.len() * self.format.row_bytes(width));
        windows.zip(factors).for_each(|(out, factor)| self.round_window(factor, width, read, out));
    }

    fn round_window(&self, factor: &CholeskyFactor, width: usize, read: ReadRow, out: &mut [u8]) {
        let row_bytes = self.format.row_bytes(width);
        let strips = width / LANES;
        let mut feedbacks: Vec<_> =
            (0..strips).map(|_| (Feedback::new(factor, self.vectors()), Vec::new())).collect();
        let mut values: Vec<Vector> = vec![[0.0; LANES]; factor.span * strips];
        let mut bytes = vec![0; factor.span * row_bytes];
        for (start, rows) in (0..).step_by(factor.span).zip(factor.order.chunks(factor.span)) {
            let places = start..start + factor.span;
            for (row, values) in zip(rows, values.chunks_mut(strips)) {
                read(factor.columns.start + row, values.as_flattened_mut());
            }
            feedbacks.par_iter_mut().enumerate().for_each(|(strip, (feedback, ideal))| {
                feedback.begin_span(start, |place| values[(place - start) * strips + strip]);
                self.vectors().run(
                    #[inline(always)]
                    || feedback.ideal(places.clone(), ideal),
                );
            });
            let read_ideal = |row: usize, values: &mut [f32]| {
                zip(values.as_chunks_mut().0, &feedbacks)
                    .for_each(|(values, (_, ideal))| *values = ideal[row]);
            };
            self.round(width, &read_ideal, &mut bytes);
            self.format.decode(&bytes, values.as_flattened_mut());
            feedbacks.par_iter_mut().enumerate().for_each(|(strip, (feedback, _))| {
                for place in places.clone() {
                    feedback.take(place, values[(place - start) * strips + strip]);
                }
            });
            for (row, bytes) in zip(rows, bytes.chunks(row_bytes)) {
                out[row * row_bytes..][..row_bytes].copy_from_slice(bytes);
            }
        }
    }
}
