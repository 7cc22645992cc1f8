//! Groups a graph's nodes into as few tasks as the kernels allow.
//!
//! A *formula* is a node whose every value one thread can compute, such as a sum or a slice. It is
//! *inlined* where that saves a task: nothing stores it, and the kernel that reads it computes it.
//! Invariant: a task reads only what earlier tasks wrote.

mod access;
mod matmuls;

use std::collections::HashSet;

use hf2q_graph::{Graph, Key, KvCacheId, KvType, Op, Pairs, ValueId};

use crate::device::adapter::Abilities;
use crate::kernels::KernelSetting;
use crate::kernels::kv_cache::KvSide;
use crate::kernels::task::{Epilogue, FusedTask, Fusion, Mode, Precision, Routed, norm_threads};
use crate::weights::expert_cache::CacheLayout;

/// The most buffers that an inlined formula may read, and that those of one task's epilogues may read together.
/// Metal has 31 bindings for a kernel.
const FORMULA_LOADS: usize = 6;
const TASK_LOADS: usize = 8;
const MOST_STEPS: usize = 6;
const MOST_NORMS: usize = 3;
/// The longest run of a rotation that each thread sums by itself.
const FORMULA_RUN: usize = 64;

pub fn fuse(setting: KernelSetting) -> Fusion {
    let KernelSetting { graph, abilities, kv_type, mode, experts, .. } = setting;
    let count = graph.nodes().len();
    let mut readers = vec![Vec::new(); count];
    for (index, node) in graph.nodes().iter().enumerate() {
        for input in node.op.inputs().iter() {
            readers[input.0].push(ValueId(index));
        }
    }
    let mut fuser = Fuser {
        graph,
        abilities,
        kv_type,
        mode,
        experts,
        readers,
        kept: graph.kept(),
        task_of: vec![None; count],
        inlined: vec![false; count],
        appended: HashSet::new(),
        loads: 0,
        operands: Vec::new(),
        grouped: None,
        fetched: None,
        tasks: Vec::new(),
    };
    for index in 0..count {
        if fuser.task_of[index].is_none() {
            fuser.start_at(ValueId(index));
        }
    }
    let Fuser { mut tasks, inlined, .. } = fuser;
    access::store_only_what_is_read(graph, &inlined, &mut tasks);
    Fusion { tasks, inlined }
}

/// Whether the host writes a node's value before each step. A table by token is too large to be on the device in f32.
pub fn is_uploaded(op: &Op) -> bool {
    matches!(op, Op::Embed { .. } | Op::Lookup { key: Key::Token, .. } | Op::Ngrams { .. })
}

/// Whether a formula only renames values, so that it is free to compute for each of its readers.
fn is_view(op: &Op) -> bool {
    matches!(
        op,
        Op::Slice { .. }
            | Op::Transpose { .. }
            | Op::Concat { .. }
            | Op::OutputRows { .. }
            | Op::Lookup { .. }
    ) && !is_uploaded(op)
}

struct Fuser<'g> {
    graph: &'g Graph,
    abilities: Abilities,
    kv_type: KvType,
    mode: Mode,
    experts: &'g CacheLayout,
    readers: Vec<Vec<ValueId>>,
    kept: Vec<ValueId>,
    /// For each node that has been taken, the number of tasks after which its value can be had.
    task_of: Vec<Option<usize>>,
    inlined: Vec<bool>,
    /// By the node that appends, since layers may use one KV cache in turn.
    appended: HashSet<(ValueId, KvSide)>,
    /// The buffers that the formulas of the latest task read.
    loads: usize,
    operands: Vec<matmuls::HeldOperand>,
    /// What the latest `Group` task sorted.
    grouped: Option<(Routed, Precision)>,
    /// What the latest `Fetch` task brought.
    fetched: Option<(Routed, usize)>,
    tasks: Vec<FusedTask>,
}

/// What a kernel offers to its epilogue.
#[derive(Clone, Copy)]
struct Reach {
    /// A thread can have any value of the aligned run of this many columns that holds its own.
    neighbours: usize,
    cut: Option<usize>,
}

impl Reach {
    fn within(columns: usize) -> Self {
        Self { neighbours: columns, cut: Some(columns) }
    }
}

impl<'g> Fuser<'g> {
    fn start_at(&mut self, id: ValueId) {
        let op = self.op(id);
        match op {
            _ if is_uploaded(op) => self.task_of[id.0] = Some(0),
            Op::RmsNorm { .. } if self.absorbed_norm(id).is_some() && !self.kept.contains(&id) => {}
            Op::RmsNorm { x, gain, .. } | Op::LayerNorm { x, gain, .. } => self.norm(id, *x, gain.columns()),
            Op::Matmul { x, .. } | Op::RoutedMatmul { x, .. } => self.matmuls(id, *x),
            Op::Conv { .. } | Op::Compress { .. } => self.map(id, vec![id]),
            Op::Rotate { run, .. } if *run > FORMULA_RUN => {
                self.loads = 0;
                // A workgroup holds only its own part of the result.
                let reach = Reach { neighbours: 2, cut: Some(self.graph.node(id).width) };
                let epilogue = self.epilogue(vec![id], id, reach);
                self.tasks.push(FusedTask::Map(epilogue));
            }
            // Each value reads a whole run, so it is stored for its readers.
            Op::Rotate { .. } => self.map(id, Vec::new()),
            // Each value reads several rows.
            Op::StepConv { .. } => self.map(id, Vec::new()),
            Op::Route { .. }
            | Op::Delta { .. }
            | Op::Scan { .. }
            | Op::HyperShares { .. }
            | Op::Select { .. } => self.alone(id),
            Op::Attend { .. } | Op::AttendLatent { .. } => self.attend(id),
            Op::KvCache { append: None, .. } => {}
            &Op::KvCache { append: Some((keys, values)), .. } => {
                for x in [keys, values] {
                    let appends = self.appends_of(x);
                    if !appends.is_empty() {
                        self.tasks.push(FusedTask::Map(Epilogue { appends, ..self.copy(x) }));
                    }
                }
            }
            Op::Embed { .. }
            | Op::Lookup { .. }
            | Op::Bias { .. }
            | Op::Gated { .. }
            | Op::ClampedSwiglu { .. }
            | Op::Add { .. }
            | Op::Map { .. }
            | Op::Slice { .. }
            | Op::Concat { .. }
            | Op::Mix { .. }
            | Op::ExpertScale { .. }
            | Op::ExpertBias { .. }
            | Op::HyperWrite { .. }
            | Op::Ngrams { .. }
            | Op::Transpose { .. }
            | Op::GatedMean { .. }
            | Op::Spread { .. }
            | Op::Rope { .. }
            | Op::OutputRows { .. } => {
                if !self.inline(id) {
                    self.map(id, Vec::new());
                }
            }
        }
    }

    fn op(&self, id: ValueId) -> &'g Op {
        &self.graph.node(id).op
    }

    fn is_wide(&self, id: ValueId) -> bool {
        !self.mode.width(self.graph.node(id).rows).is_narrow()
    }

    /// Gives a node to the task that is being made.
    fn take(&mut self, id: ValueId) {
        self.task_of[id.0] = Some(self.tasks.len() + 1);
    }

    /// Whether the task that is being made can read a value. A view need not have been reached yet.
    fn is_ready(&mut self, id: ValueId) -> bool {
        let op = self.op(id);
        if self.task_of[id.0].is_none() && is_view(op) && op.inputs().into_iter().all(|x| self.is_ready(x)) {
            self.inline(id);
        }
        is_uploaded(op) || self.task_of[id.0].is_some_and(|after| after <= self.tasks.len())
    }

    fn sole_reader(&self, id: ValueId) -> Option<ValueId> {
        match self.readers[id.0][..] {
            [reader] if !self.kept.contains(&id) => Some(reader),
            _ => None,
        }
    }

    /// The buffers that it takes to compute a formula.
    fn formula_loads(&self, id: ValueId) -> usize {
        let own = matches!(self.op(id), Op::Map { .. }) || !self.op(id).weights().is_empty();
        usize::from(own) + self.op(id).inputs().into_iter().map(|x| self.input_loads(x)).sum::<usize>()
    }

    fn input_loads(&self, id: ValueId) -> usize {
        if self.inlined[id.0] { self.formula_loads(id) } else { 1 }
    }

    /// Leaves a formula to its readers, if that repeats no work.
    fn inline(&mut self, id: ValueId) -> bool {
        let is_free = is_view(self.op(id)) && !self.kept.contains(&id);
        if (is_free || self.sole_reader(id).is_some()) && self.formula_loads(id) <= FORMULA_LOADS {
            self.inlined[id.0] = true;
            let after = self.op(id).inputs().into_iter().filter_map(|x| self.task_of[x.0]).max();
            self.task_of[id.0] = Some(after.unwrap_or(0));
        }
        self.inlined[id.0]
    }

    /// Whether an epilogue that has `value` can go on to `reader`. If so, the reader's loads are counted.
    fn can_step(&mut self, value: ValueId, reader: ValueId, reach: Reach) -> bool {
        let is_in_reach = match self.op(reader) {
            Op::Bias { .. }
            | Op::Add { .. }
            | Op::Gated { .. }
            | Op::ClampedSwiglu { .. }
            | Op::Map { .. } => true,
            Op::ExpertScale { x, .. } | Op::ExpertBias { x, .. } => *x == value,
            Op::Rope { head_dim, rope, .. } => {
                let is_paired = rope.pairs == Pairs::Adjacent && head_dim.is_multiple_of(2);
                reach.neighbours.is_multiple_of(if is_paired { 2 } else { *head_dim })
            }
            _ => false,
        };
        let mut others = self.op(reader).inputs().into_iter().filter(|&x| x != value);
        if !is_in_reach || !others.all(|x| self.is_ready(x)) {
            return false;
        }
        let loads = self.loads + self.formula_loads(reader) - 1;
        if loads > TASK_LOADS {
            return false;
        }
        self.loads = loads;
        true
    }

    /// Takes `value` and as much of what follows as one thread can do.
    fn epilogue(&mut self, origins: Vec<ValueId>, mut value: ValueId, reach: Reach) -> Epilogue {
        self.take(value);
        for _ in 0..MOST_STEPS {
            let Some(reader) = self.sole_reader(value) else { break };
            if !self.can_step(value, reader, reach) {
                break;
            }
            self.inlined[value.0] = !origins.contains(&value);
            value = reader;
            self.take(value);
        }
        // Two values of f16 share a word, and codes wait for their whole head's peak.
        let can_append = reach.neighbours.is_multiple_of(2) && self.kv_type != KvType::Q8;
        let appends = if can_append { self.appends_of(value) } else { Vec::new() };
        Epilogue {
            origins,
            value,
            is_copy: false,
            is_stored: true,
            cut: reach.cut,
            appends,
            operands: Vec::new(),
        }
    }

    /// Takes the sides of KV caches that hold `value`.
    fn appends_of(&mut self, value: ValueId) -> Vec<(KvCacheId, KvSide)> {
        let mut appends = Vec::new();
        for &reader in &self.readers[value.0] {
            if let Op::KvCache { cache, append: Some((keys, values)) } = *self.op(reader) {
                for (x, side) in [(keys, KvSide::Keys), (values, KvSide::Values)] {
                    if x == value
                        && side.dim(self.graph.kv_caches()[cache.0]) > 0
                        && self.appended.insert((reader, side))
                    {
                        appends.push((cache, side));
                    }
                }
            }
        }
        appends
    }

    fn map(&mut self, id: ValueId, origins: Vec<ValueId>) {
        self.loads = 0;
        let epilogue = self.epilogue(origins, id, Reach::within(self.graph.node(id).width));
        self.tasks.push(FusedTask::Map(epilogue));
    }

    fn copy(&self, value: ValueId) -> Epilogue {
        let cut = Some(self.graph.node(value).width);
        Epilogue {
            origins: vec![],
            value,
            is_copy: true,
            is_stored: false,
            cut,
            appends: vec![],
            operands: vec![],
        }
    }

    fn alone(&mut self, id: ValueId) {
        self.take(id);
        self.tasks.push(FusedTask::Alone(id));
    }

    /// A norm joins those of the latest task, if it needs none of them.
    fn norm(&mut self, id: ValueId, x: ValueId, length: usize) {
        let rows = self.graph.node(id).rows;
        let loads = self.input_loads(x);
        let can_join = self.task_of[x.0].is_some_and(|after| after < self.tasks.len())
            && self.loads + loads <= TASK_LOADS;
        let is_alike = |epilogue: &Epilogue| {
            let other = self.graph.node(epilogue.origins[0]);
            other.rows == rows
                && other.op.weight().is_some_and(|gain| norm_threads(gain.columns()) == norm_threads(length))
        };
        let mut epilogues = Vec::new();
        if can_join
            && let Some(FusedTask::Norms(latest)) = self.tasks.last_mut()
            && latest.len() < MOST_NORMS
            && is_alike(&latest[0])
        {
            epilogues = std::mem::take(latest);
            self.tasks.pop();
            self.loads += loads;
        } else {
            self.loads = loads;
        }
        epilogues.push(self.epilogue(vec![id], id, Reach::within(length)));
        self.tasks.push(FusedTask::Norms(epilogues));
    }

    fn attend(&mut self, id: ValueId) {
        let has_tiles = self.abilities.matrix.is_some() && self.abilities.attention_tiles;
        if has_tiles && self.is_wide(id) && !self.mode.is_decoding() && self.kv_type != KvType::F32 {
            self.alone(id);
        } else {
            self.tasks.push(FusedTask::AttendSpans(id));
            self.map(id, vec![id]);
        }
    }
}
