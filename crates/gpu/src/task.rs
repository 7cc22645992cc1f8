//! The units of work that a graph is fused into. Most are one dispatch.

use hf2q_graph::{LogId, Rows, ValueId, Weight};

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
    /// A thread for each value of the tail. It has an origin if it merges attention's spans, convolves or pools.
    Map(Tail),
    /// Norms that do not depend on each other. Each is the origin of its tail.
    Norms(Vec<Tail>),
    /// Makes a tiled operand. A [`Tail`] makes any other.
    Stage(Operand),
    /// Sorts the picks of a route by expert, for tiled products of this precision.
    Group(Routed, Precision),
    /// The origins of a tail are one product, or a gate's and its up's.
    Products { operand: Operand, kind: Products, tails: Vec<Tail> },
    /// Leaves each span's result for a `Map` to merge.
    AttendSpans(ValueId),
    /// A node whose kernel is its own, and only stores its value.
    Alone(ValueId),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Products {
    Dense,
    /// With so few outputs that a narrow step must divide their sums finely to fill a GPU.
    Thin,
    Routed(Routed),
}

impl Products {
    pub fn routed(self) -> Option<Routed> {
        if let Self::Routed(routed) = self { Some(routed) } else { None }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Routed {
    pub route: ValueId,
    pub chosen: usize,
    pub experts: usize,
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

/// How products want their input laid out. Only operands of one form share a buffer, so that its
/// padding stays zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Form {
    pub precision: Precision,
    /// Whether it is for the kernels that take tiles of many rows.
    pub is_tiled: bool,
    pub columns: usize,
    /// The lines that a row is cut into: one, or one for each chosen expert.
    pub runs: usize,
}

/// The input of products. A norm's gain is applied to it, and its scale to them.
#[derive(Clone)]
pub struct Operand {
    pub x: ValueId,
    pub norm: Option<Norm>,
    pub form: Form,
    /// Tells apart the operands of one form that are alive together.
    pub slot: usize,
}

/// A value that a kernel finishes, and where it goes.
pub struct Tail {
    /// The nodes that the kernel itself computes.
    pub origins: Vec<ValueId>,
    /// An origin, or a formula of the origins and of what earlier tasks made.
    pub value: ValueId,
    /// Whether an earlier task stored the value, so that this only passes it on.
    pub is_copy: bool,
    pub is_stored: bool,
    /// No workgroup straddles a multiple of this many columns. `None` if the tail can make no operand.
    pub cut: Option<usize>,
    pub appends: Vec<(LogId, Side)>,
    pub operands: Vec<Operand>,
}

impl Task {
    pub fn tails(&self) -> &[Tail] {
        match self {
            Self::Map(tail) => std::slice::from_ref(tail),
            Self::Norms(tails) | Self::Products { tails, .. } => tails,
            _ => &[],
        }
    }

    pub fn tails_mut(&mut self) -> &mut [Tail] {
        match self {
            Self::Map(tail) => std::slice::from_mut(tail),
            Self::Norms(tails) | Self::Products { tails, .. } => tails,
            _ => &mut [],
        }
    }
}
