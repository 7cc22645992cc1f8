//! The units of work that a graph is fused into. Most are one dispatch.

use hf2q_graph::{KvCacheId, Rows, ValueId, Weight};

use super::kv_cache::KvSide;

/// The most rows for which a row's bits do not depend on the others.
pub const NARROW_ROWS: usize = 16;
/// The most rows that are too few to fill a GPU with large tiles.
pub const MEDIUM_ROWS: usize = 64;

/// Which kernels a number of rows takes. The narrow widths differ only in how a thread's work is cut, and the
/// last three in their tiles.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Width {
    One,
    Few,
    Several,
    Medium,
    Short,
    Wide,
    Long,
}

impl Width {
    const ALL: [Self; 7] =
        [Self::One, Self::Few, Self::Several, Self::Medium, Self::Short, Self::Wide, Self::Long];

    pub fn most_rows(self) -> usize {
        [1, 4, NARROW_ROWS, MEDIUM_ROWS, 256, 512, usize::MAX][self as usize]
    }

    pub fn is_narrow(self) -> bool {
        self < Self::Medium
    }
}

/// The widths of a step's rows and of its output rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mode {
    rows: Width,
    outputs: Width,
}

impl Mode {
    pub fn of(rows: usize, outputs: usize) -> Self {
        let rows = Width::ALL[Width::ALL.partition_point(|width| width.most_rows() < rows)];
        Self { rows, outputs: if !rows.is_narrow() && outputs <= NARROW_ROWS { Width::Few } else { rows } }
    }

    /// Every mode that steps of up to this size can have, the widest last.
    pub fn up_to(rows: usize, outputs: usize) -> Vec<Self> {
        let mut sizes = Width::ALL.map(|width| width.most_rows().min(rows)).to_vec();
        sizes.dedup();
        let mut modes: Vec<Self> = sizes
            .into_iter()
            .flat_map(|rows| [Self::of(rows, 0), Self::of(rows, outputs.min(rows))])
            .collect();
        modes.dedup();
        modes
    }

    /// Whether most rows are likely to be the last of their sequences, and so share few entries.
    pub fn is_decoding(self) -> bool {
        self.rows.is_narrow() || self.outputs == Width::Medium
    }

    pub fn width(self, rows: Rows) -> Width {
        match rows {
            Rows::All => self.rows,
            Rows::Output => self.outputs,
        }
    }
}

/// A graph, as tasks in the order that they run.
pub struct Fusion {
    pub tasks: Vec<FusedTask>,
    /// For each node, whether its readers compute it.
    pub inlined: Vec<bool>,
}

pub enum FusedTask {
    /// A thread for each value of the epilogue. It has an origin if it merges attention's spans, convolves or pools.
    Map(Epilogue),
    /// Norms that do not depend on each other. Each is the origin of its epilogue.
    Norms(Vec<Epilogue>),
    /// Makes a tiled operand. An [`Epilogue`] makes any other.
    Stage(Operand),
    /// Sorts the picks of a route by expert, for tiled matmuls of this precision.
    Group(Routed, Precision),
    /// Brings the experts of a route into the expert cache, from the bank of this number.
    Fetch(Routed, usize),
    /// The origins of an epilogue are one matmul, or a gate's and its up's.
    Matmuls { operand: Operand, kind: MatmulKind, epilogues: Vec<Epilogue> },
    /// Leaves each span's result for a `Map` to merge.
    AttendSpans(ValueId),
    /// A node whose kernel is its own, and only stores its value.
    Alone(ValueId),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum MatmulKind {
    Dense,
    /// With so few outputs that a narrow step must divide their sums finely to fill a GPU.
    Thin,
    Routed(Routed),
}

impl MatmulKind {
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

/// How matmuls want their input laid out. Only operands of one form share a buffer, so that its
/// padding stays zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct OperandForm {
    pub precision: Precision,
    /// Whether it is for the kernels that take tiles of many rows.
    pub is_tiled: bool,
    pub columns: usize,
    /// The columns of a line that lie together, if it is tiled.
    pub depth: usize,
    /// The lines that a row is cut into: one, or one for each chosen expert.
    pub runs: usize,
    /// Whether a narrow operand in f32 also has each run's sum, which quantized weights need for their offsets.
    pub has_sums: bool,
}

/// The input of matmuls. A norm's gain is applied to it, and its scale to them.
#[derive(Clone)]
pub struct Operand {
    pub x: ValueId,
    pub norm: Option<Norm>,
    pub form: OperandForm,
    /// Tells apart the operands of one form that are alive together.
    pub slot: usize,
}

/// A value that a kernel finishes, and where it goes.
pub struct Epilogue {
    /// The nodes that the kernel itself computes.
    pub origins: Vec<ValueId>,
    /// An origin, or a formula of the origins and of what earlier tasks made.
    pub value: ValueId,
    /// Whether an earlier task stored the value, so that this only passes it on.
    pub is_copy: bool,
    pub is_stored: bool,
    /// No workgroup straddles a multiple of this many columns. `None` if the epilogue can make no operand.
    pub cut: Option<usize>,
    pub appends: Vec<(KvCacheId, KvSide)>,
    pub operands: Vec<Operand>,
}

impl FusedTask {
    pub fn epilogues(&self) -> &[Epilogue] {
        match self {
            Self::Map(epilogue) => std::slice::from_ref(epilogue),
            Self::Norms(epilogues) | Self::Matmuls { epilogues, .. } => epilogues,
            _ => &[],
        }
    }

    pub fn epilogues_mut(&mut self) -> &mut [Epilogue] {
        match self {
            Self::Map(epilogue) => std::slice::from_mut(epilogue),
            Self::Norms(epilogues) | Self::Matmuls { epilogues, .. } => epilogues,
            _ => &mut [],
        }
    }
}

/// The threads that measure a head of this length. They decide the order of its sums.
pub fn norm_threads(length: usize) -> usize {
    length.next_power_of_two().clamp(16, 256)
}
