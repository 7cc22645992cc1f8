//! How many workgroups a kernel takes in a step, and how much work they do.

use hf2q_graph::{PAGE_ROWS, Rows};

use super::step::StepShape;
use super::task::Routed;

/// The most workgroups in a dimension. Only matmuls have more across.
const MOST_ACROSS: usize = 65_535;

#[derive(Clone, Copy)]
pub struct Launch {
    pub rows: Rows,
    pub grid: Grid,
    /// The second dimension of the grid.
    pub across: usize,
    /// Whether the kernel can be told where in that dimension to start, and so run in slices.
    pub is_divisible: bool,
    /// Multiplications for each row, and further ones for each row of its sequence.
    pub work: [usize; 2],
}

/// The first dimension of a grid, and the third where there is one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Grid {
    Once,
    /// Once. Past this many rows every expert is fetched, so further ones add no work.
    Fetch {
        most_rows: usize,
        /// Whether it is to run beside the next kernel, which needs nothing of it.
        is_ahead: bool,
    },
    Rows {
        each: usize,
    },
    /// Every row, in this many layers.
    Layers(usize),
    /// Every row, up to this many.
    RowsUpTo(usize),
    /// Every row's every choice of an expert.
    Picks(Routed),
    /// As many tiles of `each` picks as sorting them by expert can give.
    Groups {
        routed: Routed,
        each: usize,
    },
    Segments,
    /// Every row, in up to `each_page` layers for each of its pages.
    Spans {
        most: usize,
        each_page: usize,
    },
    QueryTiles,
}

impl Grid {
    pub fn most_groups(routed: Routed, rows: usize, each: usize) -> usize {
        let picks = rows * routed.chosen;
        picks / each + routed.experts.min(picks)
    }
}

/// One dispatch of a kernel.
pub struct Slice {
    pub first_across: u32,
    pub workgroups: [u32; 3],
    pub multiplications: u64,
}

impl Launch {
    /// The dispatches that cover a step, each within `most_work` multiplications if the kernel can be cut that finely.
    pub fn slices(self, shape: StepShape, most_work: u64) -> impl Iterator<Item = Slice> {
        let [first, third] = self.outer_counts(shape);
        let work = self.multiplications(shape);
        let each = if self.is_divisible && work > most_work {
            (most_work / work.div_ceil(self.across as u64)) as usize
        } else {
            self.across
        };
        // Equal slices leave no small one at the end, which would not fill the GPU.
        let count = self.across.div_ceil(each.clamp(1, MOST_ACROSS));
        let each = self.across.div_ceil(count.max(1)).max(1);
        let end = if shape.row_count(self.rows) == 0 { 0 } else { self.across };
        (0..end).step_by(each).map(move |start| {
            let across = each.min(end - start);
            Slice {
                first_across: start as u32,
                workgroups: [first, across, third].map(|count| count as u32),
                multiplications: work / end as u64 * across as u64,
            }
        })
    }

    /// The workgroups in the first dimension and in the third.
    fn outer_counts(self, shape: StepShape) -> [usize; 2] {
        let rows = shape.row_count(self.rows);
        let (first, third) = match self.grid {
            Grid::Once | Grid::Fetch { .. } => (1, 1),
            Grid::Rows { each } => (rows.div_ceil(each), 1),
            Grid::Layers(layers) => (rows, layers),
            Grid::RowsUpTo(most) => (rows.min(most), 1),
            Grid::Picks(routed) => (rows * routed.chosen, 1),
            Grid::Groups { routed, each } => (Grid::most_groups(routed, rows, each), 1),
            Grid::Segments => (shape.segments, 1),
            Grid::Spans { most, each_page } => (rows, most.min(each_page * shape.pages)),
            Grid::QueryTiles => (1, shape.query_tiles),
        };
        [first, third]
    }

    pub fn multiplications(self, shape: StepShape) -> u64 {
        let most_rows = if let Grid::Fetch { most_rows, .. } = self.grid { most_rows } else { usize::MAX };
        let rows = shape.row_count(self.rows).min(most_rows);
        self.row_work(shape.pages * PAGE_ROWS) * rows as u64
    }

    /// The multiplications for a row whose sequence is this long.
    pub fn row_work(self, length: usize) -> u64 {
        self.work[0] as u64 + self.work[1] as u64 * length as u64
    }

    /// wgpu puts a barrier before a dispatch unless its pass has not used its written buffers yet. So two run side by
    /// side only at the start of a pass.
    pub fn starts_a_pass(self) -> bool {
        matches!(self.grid, Grid::Fetch { is_ahead: true, .. })
    }
}
