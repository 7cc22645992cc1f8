//! Turns tasks into kernels: a template, its arguments, what it binds and how many workgroups it takes.
//! Only `pipelines`, `subgroup_probe` and `sampling::draws` touch a device, so every variant can be made without one.

mod attention;
mod builder;
mod experts;
mod formulas;
pub mod kv_cache;
pub mod launch;
mod matmul;
mod operand;
pub mod pairs;
pub mod pipelines;
mod recurrent;
mod rows;
pub mod sampling;
pub mod step;
mod subgroup_probe;
pub mod task;
pub mod templates;

use hf2q_graph::{Error, Graph, KvCacheId, KvType, Op, PlanLimits, RecurrentId, Rows, ValueId, Weight};
use minijinja::Value;

use self::kv_cache::KvSide;
use self::launch::Launch;
use self::step::StepLayout;
use self::task::{FusedTask, Fusion, Mode, NARROW_ROWS, OperandForm};
use crate::device::adapter::Abilities;
use crate::weights::expert_cache::{CacheBuffer, CacheLayout};

pub struct GpuKernel {
    pub template: &'static str,
    pub arguments: Value,
    /// The template and its arguments, which are the same from layer to layer.
    pub key: String,
    pub name: String,
    pub bindings: Vec<Binding>,
    pub threads: usize,
    /// Whether it may have more threads, and leaves half of a workgroup's memory to another kernel.
    pub can_pair: bool,
    /// The lanes that it is written for, where a driver may compile it for others. See `subgroup_probe`.
    pub probed_subgroup: Option<usize>,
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
    Experts(CacheBuffer),
    /// A codebook, or a number that would otherwise give each layer a kernel of its own.
    Constants(Vec<u32>),
    KvCache {
        cache: KvCacheId,
        side: KvSide,
        piece: usize,
    },
    Recurrent(RecurrentId),
    /// With its size in bytes.
    Scratch(ScratchBuffer, usize),
}

/// A buffer that carries something from one kernel to a later one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ScratchBuffer {
    /// These two are by an operand's form and slot.
    Operand(OperandForm, usize),
    Factors(OperandForm, usize),
    Groups,
    Fetches,
    Partials,
    Merits,
    Peaks,
    Counts,
    Leaders,
    Choices,
    SubgroupSize,
}

/// What the kernels of one mode of one plan have in common.
#[derive(Clone, Copy)]
pub struct KernelSetting<'a> {
    pub graph: &'a Graph,
    pub abilities: Abilities,
    pub kv_type: KvType,
    /// The most that a sequence can have.
    pub pages: usize,
    pub window_pages: usize,
    pub mode: Mode,
    pub limits: PlanLimits,
    pub step: &'a StepLayout,
    pub experts: &'a CacheLayout,
}

impl KernelSetting<'_> {
    pub fn kernels_of(self, fusion: &Fusion) -> Result<Vec<GpuKernel>, Error> {
        let mut kernels = Vec::new();
        let shared_banks = &experts::misses::shared_banks(self, &fusion.tasks);
        for task in &fusion.tasks {
            FusedGraph { setting: self, inlined: &fusion.inlined, shared_banks }
                .add_kernels(task, &mut kernels)?;
        }
        Ok(pairs::join(kernels))
    }

    /// The rounds of `draw.wgsl`, over the graph's output.
    pub fn sampling_kernels(self) -> [GpuKernel; 4] {
        let inlined = &vec![false; self.graph.nodes().len()];
        sampling::draw(FusedGraph { setting: self, inlined, shared_banks: &[] })
    }

    /// Where the last of them leaves each row's token.
    pub fn choices(self) -> Resource {
        Resource::Scratch(
            ScratchBuffer::Choices,
            4 * self.capacity(self.graph.node(self.graph.output()).rows),
        )
    }

    /// The rows that a value's buffer has room for in this mode. Few modes differ in it, so that they share buffers.
    pub fn capacity(self, rows: Rows) -> usize {
        if self.mode.width(rows).is_narrow() { NARROW_ROWS } else { self.limits.row_count(rows) }
    }
}

/// A setting whose graph has been fused.
#[derive(Clone, Copy)]
struct FusedGraph<'a> {
    setting: KernelSetting<'a>,
    inlined: &'a [bool],
    /// For each bank of the expert cache, whether its matmuls share their misses with the host.
    shared_banks: &'a [bool],
}

impl<'a> FusedGraph<'a> {
    fn add_kernels(self, task: &FusedTask, kernels: &mut Vec<GpuKernel>) -> Result<(), Error> {
        let own = match task {
            FusedTask::Map(epilogue) => vec![rows::map(self, epilogue)?],
            FusedTask::Norms(epilogues) => vec![rows::norms(self, epilogues)],
            FusedTask::Stage(operand) => vec![matmul::stage(self, operand)],
            FusedTask::Group(routed, precision) => {
                let tile_rows = matmul::expert_tile_rows(self, *routed, *precision);
                vec![experts::group(self, *routed, tile_rows)?]
            }
            &FusedTask::Fetch(routed, bank) => {
                experts::cache::bring(kernels, self, routed, bank);
                return Ok(());
            }
            FusedTask::Matmuls { operand, kind, epilogues } => {
                matmul::kernels(self, operand, *kind, epilogues)?
            }
            FusedTask::AttendSpans(id) => vec![attention::spans(self, *id)?],
            FusedTask::Alone(id) => match self.op(*id) {
                Op::Route { logits, fixed, routing } => {
                    vec![experts::route(self, *id, *logits, *fixed, routing)?]
                }
                Op::Select { q, shares, cache } => attention::select(self, *id, [*q, *shares, *cache])?,
                Op::Delta { qkv, alpha, beta, rule, state } => {
                    vec![recurrent::delta(self, *id, [*qkv, *alpha, *beta], rule, *state)?]
                }
                Op::Scan { inputs, time, scan, state } => {
                    vec![recurrent::scan(self, *id, [*inputs, *time], scan, *state)?]
                }
                Op::HyperShares { logits, connection } => {
                    vec![rows::hyper_shares(self, *id, *logits, connection)]
                }
                _ => vec![attention::flash(self, *id)?],
            },
        };
        kernels.extend(own);
        Ok(())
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
