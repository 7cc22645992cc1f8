//! The sizes into which kernels cut their work, and the layout in which they read weights.
//! Invariant: no choice among them changes a bit of a matmul, or of a narrow step.

use hf2q_graph::{Graph, Op, Rows};
use serde::{Deserialize, Serialize};

/// The values of a matmul's result whose tiles fill a large card twice over.
const FILLING_VALUES: usize = 8 << 20;
/// The rows of an expert that fill its tiles.
const FILLING_PICKS: usize = 128;
/// With no more values than these, large tiles leave much of it idle.
const FEW_VALUES: usize = 3 << 19;
pub const MANY_COLUMNS: usize = 2048;
/// Several rows of a matmul with more outputs than these fill a GPU with half the threads, and so in fewer waves.
pub const MANY_OUTPUTS: usize = 4096;
const MOST_PREFILL_ROWS: usize = 8192;

/// Square matrices of f16 that a subgroup multiplies into f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Matrix {
    pub size: usize,
    pub subgroup: usize,
}

impl Matrix {
    pub const APPLE: Self = Self { size: 8, subgroup: 32 };

    fn is_apples(self) -> bool {
        self == Self::APPLE
    }

    /// The workgroup memory that the kernels for this size may take.
    pub fn workgroup_bytes(self) -> u32 {
        if self.size == 16 { 48 << 10 } else { 32 << 10 }
    }
}

/// The rows of a step whose narrowest matmuls fill a large card, if a buffer can hold its widest value.
pub fn prefill_rows(graph: &Graph, binding_bytes: u64) -> usize {
    let mut rows = 1;
    let mut widest = 1;
    for node in graph.nodes().iter().filter(|node| node.rows == Rows::All) {
        widest = widest.max(node.width);
        match node.op {
            Op::Embed { .. } => rows = rows.max(FILLING_VALUES / node.width),
            Op::RoutedMatmul { route, experts, .. } => {
                let chosen = graph.node(route).width / 2;
                rows = rows.max(FILLING_PICKS * experts / chosen);
            }
            _ => {}
        }
    }
    let fitting = binding_bytes as usize / (4 * widest);
    rows.next_power_of_two().min(MOST_PREFILL_ROWS).min(1 << fitting.max(1).ilog2())
}

/// What a thread of `matvec.wgsl` takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ThreadShare {
    pub rows: usize,
    pub outputs: usize,
}

/// The rows and outputs that a workgroup of `matmul_matrix.wgsl` makes, and those of each subgroup.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tile {
    pub whole: [usize; 2],
    pub each: [usize; 2],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tiles {
    pub one: ThreadShare,
    pub few: ThreadShare,
    pub several: ThreadShare,
    pub wide: Tile,
    /// Whether weights stay in their file's layout, and so need no copy on unified memory.
    #[serde(default)]
    pub in_place: bool,
    /// Whether neighbouring threads take different rows of weights in place, as they do of repacked ones. They then
    /// share their inputs, but read bytes that lie a row apart.
    #[serde(default)]
    pub lanes_across_rows: bool,
    /// Whether flash attention takes few entries at a time, so that more workgroups fit in one of Apple's cores.
    #[serde(default)]
    pub small_attention: bool,
}

const fn share(rows: usize, outputs: usize) -> ThreadShare {
    ThreadShare { rows, outputs }
}

const fn tile(whole: [usize; 2], each: [usize; 2]) -> Tile {
    Tile { whole, each }
}

impl Tile {
    /// The columns that a workgroup holds at a time. Apple's GPUs are busy only if workgroups take little memory.
    pub fn depth(self, matrix: Matrix) -> usize {
        match (matrix.size, self.whole[0] + self.whole[1]) {
            (16, ..=128) => 128,
            (16, _) => 64,
            _ => 32,
        }
    }
}

impl Tiles {
    /// The choices for each size, with the usual one first.
    pub const ONES: [ThreadShare; 2] = [share(1, 1), share(1, 2)];
    pub const FEWS: [ThreadShare; 2] = [share(4, 1), share(4, 2)];
    pub const SEVERALS: [ThreadShare; 5] = [share(8, 1), share(8, 2), share(4, 1), share(4, 2), share(4, 4)];

    pub fn wides(matrix: Option<Matrix>) -> &'static [Tile] {
        match matrix {
            Some(Matrix { size: 16, subgroup: 32 }) => {
                const { &[tile([128, 128], [64, 64]), tile([128, 128], [64, 32]), tile([64, 128], [64, 32])] }
            }
            Some(Matrix { subgroup: 64, .. }) => {
                const { &[tile([128, 128], [64, 64]), tile([64, 128], [32, 64])] }
            }
            Some(Matrix { subgroup: 32, .. }) => {
                const { &[tile([64, 64], [32, 32]), tile([64, 128], [32, 32]), tile([32, 64], [16, 32])] }
            }
            _ => const { &[tile([32, 32], [16, 16])] },
        }
    }

    /// The tile for experts that get about this many rows each.
    pub fn for_experts(self, matrix: Matrix, rows: usize) -> Tile {
        match (matrix.size, matrix.subgroup, rows) {
            (16, 32, ..24) => tile([32, 128], [32, 32]),
            (16, 32, ..64) => tile([64, 128], [64, 32]),
            (16, 64, ..24) => tile([32, 128], [32, 32]),
            (16, 64, ..64) => tile([64, 128], [32, 64]),
            (8, 32, ..24) => tile([32, 64], [16, 32]),
            _ => self.wide,
        }
    }

    /// Where large tiles would be few and long, small ones spread a matmul over all of a large card.
    pub fn for_large_card(self, matrix: Matrix, [rows, outputs, columns]: [usize; 3]) -> Tile {
        match (matrix.size, matrix.subgroup) {
            (16, 32) if rows * outputs <= FEW_VALUES && columns >= MANY_COLUMNS => tile([64, 64], [32, 32]),
            _ => self.wide,
        }
    }

    /// Those of an adapter that has not been tuned.
    pub fn usual(matrix: Option<Matrix>, is_software: bool) -> Self {
        let few = Self::FEWS[0];
        // A software renderer spends its time compiling, so it shares kernels.
        let several = if is_software { few } else { Self::SEVERALS[0] };
        Self {
            one: Self::ONES[0],
            few,
            several,
            wide: Self::wides(matrix)[0],
            in_place: false,
            lanes_across_rows: false,
            small_attention: false,
        }
    }

    /// These tiles with one choice changed, in every way that tuning tries.
    pub fn variants(self, matrix: Option<Matrix>) -> Vec<Self> {
        let alternatives = TileChoice::ALL.map(|choice| choice.alternatives(self, matrix));
        let mut variants = alternatives.concat();
        variants.dedup();
        variants
    }

    /// Whether each size is one of its choices. Kernels are not safe with others.
    pub fn are_offered(self, matrix: Option<Matrix>) -> bool {
        Self::ONES.contains(&self.one)
            && Self::FEWS.contains(&self.few)
            && Self::SEVERALS.contains(&self.several)
            && Self::wides(matrix).contains(&self.wide)
            && (!self.small_attention || matrix.is_some_and(Matrix::is_apples))
    }
}

/// A choice that tuning makes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TileChoice {
    Lanes,
    LayoutForDecode,
    LayoutForPrefill,
    One,
    Few,
    Several,
    Wide,
    Attention,
}

impl TileChoice {
    pub const ALL: [Self; 8] = [
        Self::Lanes,
        Self::LayoutForDecode,
        Self::LayoutForPrefill,
        Self::One,
        Self::Few,
        Self::Several,
        Self::Wide,
        Self::Attention,
    ];

    /// The rows of a step whose time depends on it.
    pub fn rows(self) -> usize {
        match self {
            Self::Lanes | Self::LayoutForDecode | Self::One => 1,
            Self::Few => 4,
            Self::Several => 8,
            Self::LayoutForPrefill | Self::Wide | Self::Attention => 512,
        }
    }

    /// `tiles`, with each other way of making this choice.
    pub fn alternatives(self, tiles: Tiles, matrix: Option<Matrix>) -> Vec<Tiles> {
        let mut all: Vec<Tiles> = match self {
            Self::Lanes if !tiles.in_place => Vec::new(),
            Self::Lanes => vec![Tiles { lanes_across_rows: !tiles.lanes_across_rows, ..tiles }],
            Self::LayoutForDecode | Self::LayoutForPrefill => vec![Tiles { in_place: false, ..tiles }],
            Self::One => Tiles::ONES.map(|one| Tiles { one, ..tiles }).into(),
            Self::Few => Tiles::FEWS.map(|few| Tiles { few, ..tiles }).into(),
            Self::Several => Tiles::SEVERALS.map(|several| Tiles { several, ..tiles }).into(),
            Self::Wide if matrix.is_none() => Vec::new(),
            Self::Wide => Tiles::wides(matrix).iter().map(|&wide| Tiles { wide, ..tiles }).collect(),
            Self::Attention if !matrix.is_some_and(Matrix::is_apples) => Vec::new(),
            Self::Attention => vec![Tiles { small_attention: !tiles.small_attention, ..tiles }],
        };
        all.retain(|other| *other != tiles);
        all
    }
}
