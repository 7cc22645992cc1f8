//! The units of work that a graph is fused into. Most are one dispatch.

use std::sync::Arc;

use hf2q_graph::{Access, Activation, Attention, LogId, Rope, Rows, ValueId, Weight};

use crate::state::Side;

/// The most rows for which a row's bits do not depend on the others.
pub const NARROW_ROWS: usize = 16;

/// Which kernels a number of rows takes. `One` and `Few` differ only in how many rows a thread sums.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Width {
    One,
    Few,
    Wide,
}

/// The widths of a step's rows and of its output rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mode {
    rows: Width,
    outputs: Width,
}

impl Mode {
    pub fn of(rows: usize, outputs: usize) -> Self {
        let width = |count| match count {
            _ if rows == 1 => Width::One,
            ..=NARROW_ROWS => Width::Few,
            _ => Width::Wide,
        };
        Self { rows: width(rows), outputs: width(outputs) }
    }

    /// Every mode that steps of up to this size can have.
    pub fn up_to(rows: usize, outputs: usize) -> Vec<Self> {
        let steps = [(1, 0), (rows.min(2), 0), (rows, 0), (rows, outputs.min(rows))];
        let mut modes = steps.map(|(rows, outputs)| Self::of(rows, outputs)).to_vec();
        modes.dedup();
        modes
    }

    pub fn width(self, rows: Rows) -> Width {
        match rows {
            Rows::All => self.rows,
            Rows::Output => self.outputs,
        }
    }
}

pub enum Task {
    Map {
        source: Source,
        tail: Tail,
    },
    Norm {
        x: ValueId,
        norm: Norm,
        result: ValueId,
    },
    /// Makes a wide step's operand. In a narrow step a [`Tail`] does.
    Stage(Operand),
    Products {
        operand: Operand,
        parts: Vec<Part>,
    },
    /// Leaves each span's result for a [`Source::Merge`].
    AttendSpans(Attend),
    AttendTiles {
        attend: Attend,
        result: ValueId,
    },
}

pub enum Source {
    Load(ValueId),
    OutputRows(ValueId),
    Merge(Attend),
}

#[derive(Clone, Copy)]
pub struct Attend {
    pub q: ValueId,
    pub log: ValueId,
    pub attention: Attention,
}

#[derive(Clone)]
pub struct Norm {
    pub gain: Weight,
    pub eps: f32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Precision {
    Int8,
    F16,
    F32,
}

/// The input of products, in their own layout. A norm's gain is applied to it, and its scale to them.
#[derive(Clone)]
pub struct Operand {
    pub x: ValueId,
    pub norm: Option<Norm>,
    pub precision: Precision,
    /// Alternates, since a task may read one operand while it writes the next.
    pub turn: bool,
}

/// One product, or a gate's with its up's.
pub struct Part {
    pub weight: Weight,
    pub up: Option<(Weight, Activation)>,
    pub tail: Tail,
}

/// What a kernel does with each value before the value reaches memory, and where it goes.
pub struct Tail {
    pub steps: Vec<Step>,
    /// What the last step gives.
    pub value: ValueId,
    pub is_stored: bool,
    pub appends: Vec<(LogId, Side)>,
    pub operand: Option<Operand>,
}

pub enum Step {
    Bias(Weight),
    Add(ValueId),
    GateBy(ValueId, Activation),
    Rope { head_dim: usize, rope: Arc<Rope> },
}

impl Task {
    pub fn tails_mut(&mut self) -> Vec<&mut Tail> {
        match self {
            Self::Map { tail, .. } => vec![tail],
            Self::Products { parts, .. } => parts.iter_mut().map(|part| &mut part.tail).collect(),
            _ => Vec::new(),
        }
    }

    pub fn access(&self) -> Access {
        let (read, written, tails) = match self {
            Self::Map { source: Source::Load(x) | Source::OutputRows(x), tail } => {
                (Some(*x), None, vec![tail])
            }
            Self::Map { source: Source::Merge(_), tail } => (None, None, vec![tail]),
            Self::Norm { x, result, .. } => (Some(*x), Some(*result), vec![]),
            Self::Stage(operand) => (Some(operand.x), None, vec![]),
            Self::Products { parts, .. } => (None, None, parts.iter().map(|part| &part.tail).collect()),
            Self::AttendSpans(attend) => (Some(attend.q), None, vec![]),
            Self::AttendTiles { attend, result } => (Some(attend.q), Some(*result), vec![]),
        };
        let others = tails.iter().flat_map(|tail| &tail.steps).filter_map(|step| match step {
            Step::Add(other) | Step::GateBy(other, _) => Some(*other),
            Step::Bias(_) | Step::Rope { .. } => None,
        });
        let stored = tails.iter().filter(|tail| tail.is_stored).map(|tail| tail.value);
        Access { reads: others.chain(read).collect(), writes: stored.chain(written).collect() }
    }
}
