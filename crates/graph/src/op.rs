//! The operations. A value is a matrix of f32 with a row for each row of the step.
//! Invariant: a node's inputs come before it, and only `Log` changes anything but its own value.

use std::sync::Arc;

use crate::{LogId, Rope, Weight};

/// The value that a node computes, which is also the node's index in its graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ValueId(pub usize);

/// Which of a step's rows a value has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Rows {
    All,
    /// Those in [`Batch::outputs`](crate::Batch::outputs), in that order. There may be none.
    Output,
}

#[derive(Clone, Debug)]
pub struct Node {
    pub op: Op,
    pub width: usize,
    pub rows: Rows,
}

#[derive(Clone, Debug)]
pub enum Op {
    /// A token's row of `table`, or the row's ready embedding. With no table, every row is ready.
    Embed {
        table: Option<Weight>,
    },
    /// `x / sqrt(mean(x²) + eps) * gain`, over each run of as many channels as `gain` has.
    RmsNorm {
        x: ValueId,
        gain: Weight,
        eps: f32,
    },
    /// `x` times the transpose of `weight`.
    Matmul {
        x: ValueId,
        weight: Weight,
    },
    /// Adds a vector to each row.
    Bias {
        x: ValueId,
        bias: Weight,
    },
    /// `activation(gate) * up`.
    Gated {
        gate: ValueId,
        up: ValueId,
        activation: Activation,
    },
    Add {
        a: ValueId,
        b: ValueId,
    },
    /// Turns each head by the row's position.
    Rope {
        x: ValueId,
        head_dim: usize,
        rope: Arc<Rope>,
    },
    /// Stores each row's keys and values at its index in its sequence's pages, rounded to the
    /// state's type. With nothing to append, it names a log that another graph writes. It has no width.
    Log {
        log: LogId,
        append: Option<(ValueId, ValueId)>,
    },
    /// Softmax attention of each row's query heads over its sequence's entries in a `Log` node.
    Attend {
        q: ValueId,
        log: ValueId,
        attention: Attention,
    },
    /// Keeps the rows whose output is wanted.
    OutputRows {
        x: ValueId,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Activation {
    Silu,
}

/// Query head `i` reads the log's head `i / (heads / log heads)`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Attention {
    pub heads: usize,
    /// Multiplies each score.
    pub scale: f32,
    pub mask: Mask,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Mask {
    /// A row sees itself and everything before it.
    Causal,
    /// A row sees this many entries, ending with itself.
    Window(usize),
}

impl Mask {
    /// The first index in its sequence that the row at `index` sees.
    pub fn first_seen(self, index: usize) -> usize {
        match self {
            Self::Causal => 0,
            Self::Window(entries) => (index + 1).saturating_sub(entries),
        }
    }
}

impl Op {
    pub fn inputs(&self) -> Vec<ValueId> {
        self.clone().inputs_mut().into_iter().map(|input| *input).collect()
    }

    pub(crate) fn inputs_mut(&mut self) -> Vec<&mut ValueId> {
        match self {
            Self::Embed { .. } | Self::Log { append: None, .. } => vec![],
            Self::RmsNorm { x, .. }
            | Self::Matmul { x, .. }
            | Self::Bias { x, .. }
            | Self::Rope { x, .. }
            | Self::OutputRows { x } => vec![x],
            Self::Gated { gate: a, up: b, .. }
            | Self::Add { a, b }
            | Self::Log { append: Some((a, b)), .. }
            | Self::Attend { q: a, log: b, .. } => vec![a, b],
        }
    }

    pub fn weight(&self) -> Option<&Weight> {
        match self {
            Self::Embed { table } => table.as_ref(),
            Self::RmsNorm { gain: weight, .. }
            | Self::Matmul { weight, .. }
            | Self::Bias { bias: weight, .. } => Some(weight),
            _ => None,
        }
    }

    /// Whether a row of the result needs only that row of the inputs, and not its place in the step.
    pub(crate) fn is_row_wise(&self) -> bool {
        matches!(
            self,
            Self::RmsNorm { .. }
                | Self::Matmul { .. }
                | Self::Bias { .. }
                | Self::Gated { .. }
                | Self::Add { .. }
        )
    }
}
