//! Turns tasks into kernels: a template, its arguments, what it binds and how many workgroups it takes.
//! Nothing here touches a device, so every variant can be made and checked without one.

mod attention;
mod products;
mod rows;
#[cfg(test)]
mod tests;

use hf2q_graph::{Error, Graph, KvType, LogId, PAGE_ROWS, PlanLimits, Rows, ValueId, Weight};
use minijinja::{Value, context};

use crate::adapter::Abilities;
use crate::state::Side;
use crate::step::{Shape, StepLayout};
use crate::task::{Mode, NARROW_ROWS, Precision, Task, Width};

pub struct Kernel {
    pub template: &'static str,
    pub arguments: Value,
    pub bindings: Vec<Binding>,
    pub launch: Launch,
}

pub struct Binding {
    pub resource: Resource,
    pub is_written: bool,
}

pub enum Resource {
    Step,
    Value(ValueId),
    Vector(Weight),
    Piece(Weight, usize),
    Log(LogId, Side),
    /// With its size in bytes.
    Scratch(Scratch, usize),
}

/// A buffer that carries something from one kernel to the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scratch {
    /// Only operands of one layout share a buffer, so that its padding stays zero.
    Operand {
        precision: Precision,
        width: usize,
        is_wide: bool,
        turn: bool,
    },
    Factors,
    Partials,
}

#[derive(Clone, Copy)]
pub struct Launch {
    pub rows: Rows,
    pub grid: Grid,
    /// Workgroups across a row.
    pub across: usize,
    /// Multiplications for each row, and in attention for each entry too.
    pub work: usize,
}

#[derive(Clone, Copy)]
pub enum Grid {
    Rows { each: usize },
    Spans { most: usize },
    QueryTiles,
}

impl Launch {
    pub fn workgroups(self, shape: Shape) -> [u32; 3] {
        let rows = shape.row_count(self.rows);
        let counts = match self.grid {
            Grid::Rows { each } => [rows.div_ceil(each), self.across, 1],
            Grid::Spans { most } => [rows, self.across, most.min(shape.pages)],
            Grid::QueryTiles => [1, self.across, shape.query_tiles],
        };
        counts.map(|count| count as u32)
    }

    pub fn multiplications(self, shape: Shape) -> u64 {
        let entries = if matches!(self.grid, Grid::Rows { .. }) { 1 } else { shape.pages * PAGE_ROWS };
        self.work as u64 * shape.row_count(self.rows) as u64 * entries as u64
    }
}

/// What the kernels of one mode of one plan have in common.
#[derive(Clone, Copy)]
pub struct Target<'a> {
    pub graph: &'a Graph,
    pub abilities: Abilities,
    pub kv_type: KvType,
    pub mode: Mode,
    pub limits: PlanLimits,
    pub step: &'a StepLayout,
}

impl Target<'_> {
    pub fn kernels(self, task: &Task) -> Result<Vec<Kernel>, Error> {
        Ok(match task {
            Task::Map { source, tail } => vec![rows::map(self, source, tail)],
            Task::Norm { x, norm, result } => vec![rows::norm(self, *x, norm, *result)],
            Task::Stage(operand) => vec![products::stage(self, operand)],
            Task::Products { operand, parts } => products::products(self, operand, parts),
            Task::AttendSpans(attend) => vec![attention::spans(self, attend)?],
            Task::AttendTiles { attend, result } => vec![attention::tiles(self, attend, *result)],
        })
    }

    /// The most rows that a value has in this mode.
    pub fn capacity(self, rows: Rows) -> usize {
        if self.mode.width(rows) == Width::Wide { self.limits.row_count(rows) } else { NARROW_ROWS }
    }
}

/// A kernel in the making. Binding a resource gives the name by which the template knows it.
struct Draft<'a> {
    target: Target<'a>,
    rows: Rows,
    bindings: Vec<Binding>,
    declarations: Vec<Value>,
    tails: Vec<Value>,
}

impl<'a> Draft<'a> {
    /// For a kernel over the rows that `value` has.
    fn new(target: Target<'a>, value: ValueId) -> Self {
        let rows = target.graph.node(value).rows;
        let mut draft =
            Self { target, rows, bindings: Vec::new(), declarations: Vec::new(), tails: Vec::new() };
        draft.bind("batch".to_owned(), Resource::Step, "u32", false);
        draft
    }

    fn width(&self) -> Width {
        self.target.mode.width(self.rows)
    }

    fn read(&mut self, resource: Resource, element: &str) -> String {
        self.bind(format!("in_{}", self.bindings.len()), resource, element, false)
    }

    fn write(&mut self, resource: Resource, element: &str) -> String {
        self.bind(format!("out_{}", self.bindings.len()), resource, element, true)
    }

    fn bind(&mut self, name: String, resource: Resource, element: &str, is_written: bool) -> String {
        let access = if is_written { "read_write" } else { "read" };
        self.declarations.push(context! { name => &name, element, access });
        self.bindings.push(Binding { resource, is_written });
        name
    }

    fn finish(
        self,
        template: &'static str,
        threads: usize,
        tiling: (Grid, usize),
        work: usize,
        own: Value,
    ) -> Kernel {
        let arguments = context! {
            threads,
            page_rows => PAGE_ROWS,
            count_at => usize::from(self.rows == Rows::Output),
            unroll => self.target.abilities.unroll,
            bindings => self.declarations,
            tails => self.tails,
            ..own
        };
        let (grid, across) = tiling;
        Kernel {
            template,
            arguments,
            bindings: self.bindings,
            launch: Launch { rows: self.rows, grid, across, work },
        }
    }
}

/// A WGSL literal that reads back as the same f32.
fn literal(value: f32) -> String {
    format!("{value:e}f")
}
