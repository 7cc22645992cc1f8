//! Finds where the channels of a matmul's input can be rescaled without a change to the model's function.

use hf2q_formats::gguf;
use hf2q_graph::{Graph, Op, ValueId, Weight};

use crate::weight_rows::{WeightRows, block_of};

/// The tensor that has a factor of each of an input's channels.
pub enum ChannelOrigin {
    Gain(String),
    Rows(String),
}

impl ChannelOrigin {
    /// Of the value `input`, which matrices of this width multiply. `None` if anything else would see the change.
    pub fn of(input: ValueId, width: usize, graph: &Graph, file: &gguf::File) -> Option<Self> {
        let ops = || graph.nodes().iter().map(|node| &node.op);
        let readers = |id: ValueId| ops().filter(move |op| op.inputs().contains(&id));
        // A drafter may share the tensors outside the blocks.
        let is_private = |weight: &Weight| {
            let uses = ops().flat_map(Op::weights).filter(|other| other.name() == weight.name());
            let is_whole = file.tensor(weight.name()).map(|tensor| file.data(tensor).len())
                == Some(weight.bytes().len());
            block_of(weight.name()).is_some()
                && WeightRows::of(weight, file).is_some()
                && is_whole
                && uses.count() == 1
        };
        let is_plain = |op: &Op| matches!(op, Op::Matmul { weight, .. } if is_private(weight));
        if !readers(input).all(is_plain) {
            return None;
        }
        match &graph.node(input).op {
            Op::RmsNorm { gain, .. } if gain.columns() == width && is_private(gain) => {
                Some(Self::Gain(gain.name().to_owned()))
            }
            Op::Gated { up, gate, .. } if up != gate && readers(*up).count() == 1 => {
                let maker = &graph.node(*up).op;
                if !is_plain(maker) {
                    return None;
                }
                Some(Self::Rows(maker.weight()?.name().to_owned()))
            }
            _ => None,
        }
    }
}
