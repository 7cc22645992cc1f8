//! Turns tasks into kernels: a template, its arguments, what it binds and how many workgroups it takes.
//! Nothing here touches a device, so every variant can be made and checked without one.

mod attention;
mod choices;
mod draft;
mod formulas;
mod launch;
mod pairs;
mod products;
mod recurrent;
mod rows;
#[cfg(test)]
pub mod tests;

use hf2q_graph::{Error, Graph, KvCacheId, KvType, Op, PlanLimits, RecurrentId, Rows, ValueId, Weight};
use minijinja::Value;

use draft::Draft;
use launch::Grid;
pub use launch::{Launch, Slice};
pub use pairs::{PAIR, renamed};
pub use products::MANY_OUTPUTS;

pub use self::choices::{DRAW_WORDS, ban_words};

use crate::adapter::Abilities;
use crate::fuse::fuse;
use crate::state::Side;
use crate::step::StepLayout;
use crate::task::{Form, Mode, NARROW_ROWS, Task};

pub struct Kernel {
    pub template: &'static str,
    pub arguments: Value,
    /// The template and its arguments, which are the same from layer to layer.
    pub key: String,
    pub name: String,
    pub bindings: Vec<Binding>,
    pub threads: usize,
    /// Whether it may have more threads, and leaves half of a workgroup's memory to another kernel.
    pub can_pair: bool,
    pub launch: Launch,
}

pub struct Binding {
    pub resource: Resource,
    pub is_written: bool,
}

pub enum Resource {
    Step,
    /// The tokens that may not be chosen, and then how each row chooses.
    Draws,
    Value(ValueId),
    Vector(Weight),
    Piece {
        weight: Weight,
        piece: usize,
        in_place: bool,
    },
    /// A codebook, or a number that would otherwise give each layer a kernel of its own.
    Constants(Vec<u32>),
    KvCache(KvCacheId, Side),
    Recurrent(RecurrentId),
    /// With its size in bytes.
    Scratch(Scratch, usize),
}

/// A buffer that carries something from one kernel to a later one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scratch {
    /// These two are by an operand's form and slot.
    Operand(Form, usize),
    Factors(Form, usize),
    Groups,
    Partials,
    Merits,
    Peaks,
    Counts,
    Leaders,
    Choices,
}

/// What the kernels of one mode of one plan have in common.
#[derive(Clone, Copy)]
pub struct Setting<'a> {
    pub graph: &'a Graph,
    pub abilities: Abilities,
    pub kv_type: KvType,
    /// The most that a sequence can have.
    pub pages: usize,
    pub mode: Mode,
    pub limits: PlanLimits,
    pub step: &'a StepLayout,
}

impl Setting<'_> {
    pub fn kernels(self) -> Result<Vec<Kernel>, Error> {
        let fusion = fuse(self.graph, self.abilities, self.kv_type, self.mode);
        let mut kernels = Vec::new();
        for task in &fusion.tasks {
            kernels.extend(Target { setting: self, inlined: &fusion.inlined }.kernels(task)?);
        }
        Ok(pairs::join(kernels))
    }

    /// The rounds of `draw.wgsl`, over the graph's output.
    pub fn choosers(self) -> [Kernel; 4] {
        choices::draw(Target { setting: self, inlined: &vec![false; self.graph.nodes().len()] })
    }

    /// Where the last of them leaves each row's token.
    pub fn choices(self) -> Resource {
        Resource::Scratch(Scratch::Choices, 4 * self.capacity(self.graph.node(self.graph.output()).rows))
    }

    /// The rows that a value's buffer has room for in this mode. Few modes differ in it, so that they share buffers.
    pub fn capacity(self, rows: Rows) -> usize {
        if self.mode.width(rows).is_narrow() { NARROW_ROWS } else { self.limits.row_count(rows) }
    }
}

/// A setting whose graph has been fused.
#[derive(Clone, Copy)]
struct Target<'a> {
    setting: Setting<'a>,
    inlined: &'a [bool],
}

impl<'a> Target<'a> {
    fn kernels(self, task: &Task) -> Result<Vec<Kernel>, Error> {
        Ok(match task {
            Task::Map(tail) => vec![rows::map(self, tail)?],
            Task::Norms(tails) => vec![rows::norms(self, tails)],
            Task::Stage(operand) => vec![products::stage(self, operand)],
            Task::Group(routed, precision) => vec![products::group(self, *routed, *precision)?],
            Task::Products { operand, kind, tails } => products::products(self, operand, *kind, tails)?,
            Task::AttendSpans(id) => vec![attention::spans(self, *id)?],
            Task::Alone(id) => match self.op(*id) {
                Op::Route { logits, fixed, routing } => {
                    vec![choices::route(self, *id, *logits, *fixed, routing)?]
                }
                Op::Select { q, shares, cache } => choices::select(self, *id, [*q, *shares, *cache])?,
                Op::Delta { qkv, alpha, beta, rule, state } => {
                    vec![recurrent::delta(self, *id, [*qkv, *alpha, *beta], rule, *state)?]
                }
                Op::HyperShares { logits, connection } => {
                    vec![rows::hyper_shares(self, *id, *logits, connection)]
                }
                _ => vec![attention::tiles(self, *id)?],
            },
        })
    }

    fn op(self, id: ValueId) -> &'a Op {
        &self.setting.graph.node(id).op
    }

    fn width_of(self, id: ValueId) -> usize {
        self.setting.graph.node(id).width
    }
}

/// A WGSL literal that reads back as the same f32.
fn literal(value: f32) -> String {
    format!("{:e}f", if value.is_nan() { 0.0 } else { value.clamp(f32::MIN, f32::MAX) })
}

/// Refuses a size that a kernel has no room for.
fn require_at_most(found: usize, most: usize, what: &str) -> Result<(), Error> {
    if found <= most {
        Ok(())
    } else {
        Err(Error::Unsupported(format!("{found} {what} (it takes up to {most})")))
    }
}
