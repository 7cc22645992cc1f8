//! How many workgroups a kernel takes in a step, and how much work they do.

use hf2q_graph::{PAGE_ROWS, Rows};

use crate::step::Shape;
use crate::task::Routed;

/// The most workgroups in a dimension. Only products have more across, and `parts.wgsl` finds them in the third.
const MOST_ACROSS: usize = 65_535;

#[derive(Clone, Copy)]
pub struct Launch {
    pub rows: Rows,
    pub grid: Grid,
    /// The second dimension of the grid.
    pub across: usize,
    /// Multiplications for each row, and further ones for each row of its sequence.
    pub work: [usize; 2],
}

/// The first dimension of a grid, and the third where there is one.
#[derive(Clone, Copy)]
pub enum Grid {
    Once,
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

impl Launch {
    pub fn workgroups(self, shape: Shape) -> [u32; 3] {
        let rows = shape.row_count(self.rows);
        let (first, third) = match self.grid {
            Grid::Once => (1, 1),
            Grid::Rows { each } => (rows.div_ceil(each), 1),
            Grid::Layers(layers) => (rows, layers),
            Grid::RowsUpTo(most) => (rows.min(most), 1),
            Grid::Picks(routed) => (rows * routed.chosen, 1),
            Grid::Groups { routed, each } => (Grid::most_groups(routed, rows, each), 1),
            Grid::Segments => (shape.segments, 1),
            Grid::Spans { most, each_page } => (rows, most.min(each_page * shape.pages)),
            Grid::QueryTiles => (1, shape.query_tiles),
        };
        [first, self.across.min(MOST_ACROSS), third * self.across.div_ceil(MOST_ACROSS)]
            .map(|count| count as u32)
    }

    pub fn multiplications(self, shape: Shape) -> u64 {
        let [own, each_earlier] = self.work.map(|work| work as u64);
        (own + each_earlier * (shape.pages * PAGE_ROWS) as u64) * shape.row_count(self.rows) as u64
    }
}
