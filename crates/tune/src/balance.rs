//! Evens out the channels of a matrix's input, and leaves the model's function as it is, as in SmoothQuant.
//!
//! A large channel is divided where it is made, in a norm's gain or a row of the `up` matrix, and the columns that read
//! it are multiplied. Those columns then get finer steps, and an engine loses less when it rounds the input to 8 bits.

use std::collections::BTreeMap;

use crate::factor::LEAST_ROWS;
use crate::hessian::Hessian;
use crate::layers::SharedInput;
use crate::origin::ChannelOrigin;

/// A channel's scale is this power of its mean square. More coarsens the columns that share its group.
const POWER: f32 = 0.2;
const SCALES: [f32; 2] = [0.7, 8.0];

/// What a tensor's weights are multiplied by. An empty list changes nothing.
#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct Scales {
    pub(crate) rows: Vec<f32>,
    columns: Vec<f32>,
}

/// By the tensor's name.
pub type Balance = BTreeMap<String, Scales>;

impl Scales {
    /// `values` are rows of this width, from the tensor's row `first` on. A vector is one column.
    pub fn apply(&self, first: usize, width: usize, values: &mut [f32]) {
        for (nth, row) in (first..).zip(values.chunks_mut(width)) {
            for (value, scale) in row.iter_mut().zip(&self.columns) {
                *value *= scale;
            }
            if let Some(scale) = self.rows.get(nth) {
                for value in row.iter_mut() {
                    *value *= scale;
                }
            }
        }
    }
}

/// What each of the input's channels is divided by, if that can be done with the matrices that `is_free`.
pub fn scales_of(input: &SharedInput, hessian: &Hessian, is_free: impl Fn(&str) -> bool) -> Option<Vec<f32>> {
    let is_origin_free = match input.origin.as_ref()? {
        ChannelOrigin::Gain(_) => true,
        ChannelOrigin::Rows(name) => is_free(name),
    };
    let mut sorted = hessian.shares.clone();
    sorted.sort_by(f32::total_cmp);
    let typical = sorted[sorted.len() / 2];
    let scale = |share: &f32| (share / typical).powf(POWER).clamp(SCALES[0], SCALES[1]);
    let are_matrices_free = input.matrices.iter().all(|matrix| is_free(matrix.name()));
    let is_measured = typical > 0.0 && hessian.rows >= LEAST_ROWS;
    if !(is_origin_free && are_matrices_free && is_measured) {
        return None;
    }
    Some(hessian.shares.iter().map(scale).collect())
}

/// Notes what dividing the input by `scales` does to each tensor.
pub fn add(balance: &mut Balance, input: &SharedInput, scales: &[f32]) {
    for matrix in &input.matrices {
        balance.entry(matrix.name().to_owned()).or_default().columns = scales.to_vec();
    }
    if let Some(ChannelOrigin::Gain(name) | ChannelOrigin::Rows(name)) = &input.origin {
        balance.entry(name.clone()).or_default().rows = scales.iter().map(|scale| scale.recip()).collect();
    }
}
