//! Evens out the channels of a matrix's input, and leaves the model's function as it is.
//!
//! A large channel is divided where it is made, in a norm's gain or a row of the `up` matrix, and the columns that read
//! it are multiplied. Those columns then get finer steps, and an engine loses less when it rounds the input to 8 bits.

use std::collections::BTreeMap;

use hf2q_formats::gguf;
use hf2q_graph::{Graph, Op, ValueId, Weight};

use crate::factor::LEAST_ROWS;
use crate::layers::{Input, Part, block_of};
use crate::moments::Moments;

/// A channel's scale is this power of its mean square. More coarsens the columns that share its group.
const POWER: f32 = 0.2;
const SCALES: [f32; 2] = [0.7, 8.0];

/// The tensor that has a factor of each of an input's channels.
pub enum Origin {
    Gain(String),
    Rows(String),
}

/// What a tensor's weights are multiplied by. An empty list changes nothing.
#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct Scales {
    rows: Vec<f32>,
    columns: Vec<f32>,
}

/// By the tensor's name.
pub type Balance = BTreeMap<String, Scales>;

impl Scales {
    /// `values` are rows of this width, from the tensor's row `first` on. A vector is one column.
    pub fn apply(&self, first: usize, width: usize, values: &mut [f32]) {
        for (nth, row) in (first..).zip(values.chunks_mut(width)) {
            row.iter_mut().zip(&self.columns).for_each(|(value, scale)| *value *= scale);
            if let Some(scale) = self.rows.get(nth) {
                row.iter_mut().for_each(|value| *value *= scale);
            }
        }
    }
}

impl Origin {
    /// `None` if anything else would see the change.
    pub fn of(input: &Input, graph: &Graph, file: &gguf::File) -> Option<Self> {
        let ops = || graph.nodes().iter().map(|node| &node.op);
        let readers = |id: ValueId| ops().filter(move |op| op.inputs().contains(&id));
        // A drafter may share the tensors outside the blocks.
        let is_private = |weight: &Weight| {
            let uses = ops().flat_map(Op::weights).filter(|other| other.name() == weight.name());
            let is_whole = file.tensor(weight.name()).map(|tensor| file.data(tensor).len())
                == Some(weight.bytes().len());
            block_of(weight.name()).is_some()
                && Part::of(weight, file).is_some()
                && is_whole
                && uses.count() == 1
        };
        let is_plain = |op: &Op| matches!(op, Op::Matmul { weight, .. } if is_private(weight));
        if input.route.is_some() || !readers(input.value).all(is_plain) {
            return None;
        }
        match &graph.node(input.value).op {
            Op::RmsNorm { gain, .. } if gain.columns() == input.width() && is_private(gain) => {
                Some(Self::Gain(gain.name().to_owned()))
            }
            Op::Gated { up, gate, .. } if up != gate && readers(*up).count() == 1 => {
                let maker = Some(&graph.node(*up).op).filter(|op| is_plain(op))?;
                Some(Self::Rows(maker.weight()?.name().to_owned()))
            }
            _ => None,
        }
    }
}

/// What each of the input's channels is divided by, if that can be done with the matrices that `is_free`.
pub fn scales_of(input: &Input, moments: &Moments, is_free: impl Fn(&str) -> bool) -> Option<Vec<f32>> {
    let is_origin_free = match input.origin.as_ref()? {
        Origin::Gain(_) => true,
        Origin::Rows(name) => is_free(name),
    };
    let mut sorted = moments.shares.clone();
    sorted.sort_by(f32::total_cmp);
    let typical = sorted[sorted.len() / 2];
    let scale = |share: &f32| (share / typical).powf(POWER).clamp(SCALES[0], SCALES[1]);
    let can = is_origin_free && input.parts.iter().all(|part| is_free(part.name()));
    (can && typical > 0.0 && moments.rows >= LEAST_ROWS).then(|| moments.shares.iter().map(scale).collect())
}

/// Notes what dividing the input by `scales` does to each tensor.
pub fn add(balance: &mut Balance, input: &Input, scales: &[f32]) {
    for part in &input.parts {
        balance.entry(part.name().to_owned()).or_default().columns = scales.to_vec();
    }
    if let Some(Origin::Gain(name) | Origin::Rows(name)) = &input.origin {
        balance.entry(name.clone()).or_default().rows = scales.iter().map(|scale| scale.recip()).collect();
    }
}
