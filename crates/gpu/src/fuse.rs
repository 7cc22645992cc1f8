//! Groups a graph's nodes into as few tasks as the kernels allow.
//! Invariant: a task reads only what earlier tasks wrote, and an operand is used before the next is made.

use std::collections::HashSet;

use hf2q_graph::{Activation, Graph, KvType, LogId, Op, Pairs, ValueId, Weight};
use hf2q_quant::BlockType;

use crate::adapter::Abilities;
use crate::state::Side;
use crate::task::{Attend, Mode, Norm, Operand, Part, Precision, Source, Step, Tail, Task, Width};

/// Each part of a kernel takes a few bindings, and Metal has 31.
const MOST_PARTS: usize = 3;
const MOST_STEPS: usize = 3;
/// The sizes of heads that are whole matrices, and of which a page fits in a workgroup's memory.
const MATRIX_HEADS: [usize; 8] = [16, 32, 48, 64, 80, 96, 112, 128];

pub fn supported(graph: &Graph) -> Result<(), hf2q_graph::Error> {
    for node in graph.nodes() {
        let is_known = match &node.op {
            Op::Matmul { weight, .. } => !crate::weights::format_of(weight.ty()).0.is_empty(),
            Op::Gated { activation, .. } => *activation == Activation::Silu,
            Op::Attend { attention, .. } => {
                matches!(attention.mask, hf2q_graph::Mask::Causal | hf2q_graph::Mask::Window(_))
            }
            Op::Embed { .. }
            | Op::RmsNorm { .. }
            | Op::Bias { .. }
            | Op::Add { .. }
            | Op::Rope { .. }
            | Op::Log { .. }
            | Op::OutputRows { .. } => true,
            _ => false,
        };
        if !is_known {
            return Err(hf2q_graph::Error::Unsupported(format!("{:?}", node.op)));
        }
    }
    Ok(())
}

pub fn fuse(graph: &Graph, abilities: Abilities, kv_type: KvType, mode: Mode) -> Vec<Task> {
    let count = graph.nodes().len();
    let mut readers = vec![Vec::new(); count];
    for (index, node) in graph.nodes().iter().enumerate() {
        node.op.inputs().iter().for_each(|input| readers[input.0].push(ValueId(index)));
    }
    let mut fuser = Fuser {
        graph,
        abilities,
        kv_type,
        mode,
        readers,
        kept: graph.kept(),
        task_of: vec![None; count],
        appended: HashSet::new(),
        turn: false,
        tasks: Vec::new(),
    };
    for index in 0..count {
        if fuser.task_of[index].is_none() {
            fuser.start_at(ValueId(index));
        }
    }
    let Fuser { mut tasks, kept, .. } = fuser;
    let needed: HashSet<ValueId> = tasks.iter().flat_map(|task| task.access().reads).chain(kept).collect();
    for tail in tasks.iter_mut().flat_map(Task::tails_mut) {
        tail.is_stored &= needed.contains(&tail.value);
    }
    tasks
}

struct Fuser<'g> {
    graph: &'g Graph,
    abilities: Abilities,
    kv_type: KvType,
    mode: Mode,
    readers: Vec<Vec<ValueId>>,
    kept: Vec<ValueId>,
    /// For each node that has been taken, the number of tasks after which its value exists.
    task_of: Vec<Option<usize>>,
    appended: HashSet<(LogId, Side)>,
    /// That of the last operand.
    turn: bool,
    tasks: Vec<Task>,
}

impl<'g> Fuser<'g> {
    fn start_at(&mut self, id: ValueId) {
        match self.op(id) {
            Op::Embed { .. } => self.task_of[id.0] = Some(0),
            Op::RmsNorm { .. } if self.absorbed_norm(id).is_some() => {}
            Op::RmsNorm { x, gain, eps, .. } => {
                self.take(id);
                self.tasks.push(Task::Norm {
                    x: *x,
                    norm: Norm { gain: gain.clone(), eps: *eps },
                    result: id,
                });
            }
            Op::Matmul { x, .. } => self.products(id, *x),
            Op::Bias { x, .. } | Op::Gated { up: x, .. } | Op::Add { a: x, .. } | Op::Rope { x, .. } => {
                self.map(Source::Load(*x), id, self.step(id, *x));
            }
            Op::OutputRows { x, .. } => self.map(Source::OutputRows(*x), id, None),
            Op::Log { append: None, .. } => {}
            Op::Log { log, append: Some((keys, values)), .. } => {
                for (x, side) in [(*keys, Side::Keys), (*values, Side::Values)] {
                    if self.appended.insert((*log, side)) {
                        self.copy(x, vec![(*log, side)], None);
                    }
                }
            }
            Op::Attend { q, log, attention, .. } => {
                self.attend(id, Attend { q: *q, log: *log, attention: *attention })
            }
            _ => unreachable!("`supported` has passed the graph"),
        }
    }

    fn op(&self, id: ValueId) -> &'g Op {
        &self.graph.node(id).op
    }

    fn is_wide(&self, id: ValueId) -> bool {
        self.mode.width(self.graph.node(id).rows) == Width::Wide
    }

    /// Gives a node to the task that is being made.
    fn take(&mut self, id: ValueId) {
        self.task_of[id.0] = Some(self.tasks.len() + 1);
    }

    fn exists(&self, id: ValueId) -> bool {
        self.task_of[id.0].is_some_and(|after| after <= self.tasks.len())
    }

    fn sole_reader(&self, id: ValueId) -> Option<ValueId> {
        match self.readers[id.0][..] {
            [reader] if !self.kept.contains(&id) => Some(reader),
            _ => None,
        }
    }

    /// The input and the parameters of a norm of whole rows that only products read.
    fn absorbed_norm(&self, id: ValueId) -> Option<(ValueId, Norm)> {
        let Op::RmsNorm { x, gain, eps, .. } = self.op(id) else { return None };
        let feeds_products =
            self.readers[id.0].iter().all(|&reader| matches!(self.op(reader), Op::Matmul { .. }));
        (feeds_products && !self.kept.contains(&id) && gain.columns() == self.graph.node(id).width)
            .then(|| (*x, Norm { gain: gain.clone(), eps: *eps }))
    }

    /// The step that makes node `id` from `input`, if its other inputs exist.
    fn step(&self, id: ValueId, input: ValueId) -> Option<Step> {
        let existing = |other| Some(other).filter(|&other| self.exists(other));
        match self.op(id) {
            Op::Bias { bias, .. } => Some(Step::Bias(bias.clone())),
            Op::Add { a, b, .. } => existing(if *a == input { *b } else { *a }).map(Step::Add),
            Op::Gated { gate, up, activation, .. } if *up == input => {
                existing(*gate).map(|gate| Step::GateBy(gate, *activation))
            }
            Op::Rope { head_dim, rope, .. } => Some(Step::Rope { head_dim: *head_dim, rope: rope.clone() }),
            _ => None,
        }
    }

    /// Takes `value` and as much of what follows as one thread can do.
    fn tail(&mut self, mut value: ValueId, mut steps: Vec<Step>, has_whole_rows: bool) -> Tail {
        self.take(value);
        while let Some(reader) = self.sole_reader(value).filter(|_| steps.len() < MOST_STEPS) {
            match self.step(reader, value) {
                // A product's workgroup has only a few neighbouring columns.
                Some(Step::Rope { head_dim, rope })
                    if !has_whole_rows && (rope.pairs != Pairs::Adjacent || head_dim % 2 == 1) =>
                {
                    break;
                }
                Some(step) => steps.push(step),
                None => break,
            }
            value = reader;
            self.take(value);
        }
        let mut appends = Vec::new();
        for &reader in &self.readers[value.0] {
            if let Op::Log { log, append: Some((keys, values)), .. } = *self.op(reader) {
                let sides =
                    [(keys, Side::Keys), (values, Side::Values)].into_iter().filter(|(x, _)| *x == value);
                appends.extend(
                    sides.map(|(_, side)| (log, side)).filter(|append| self.appended.insert(*append)),
                );
            }
        }
        Tail { steps, value, is_stored: true, appends, operand: None }
    }

    fn map(&mut self, source: Source, value: ValueId, step: Option<Step>) {
        let tail = self.tail(value, step.into_iter().collect(), true);
        self.tasks.push(Task::Map { source, tail });
    }

    fn copy(&mut self, x: ValueId, appends: Vec<(LogId, Side)>, operand: Option<Operand>) {
        let tail = Tail { steps: Vec::new(), value: x, is_stored: false, appends, operand };
        self.tasks.push(Task::Map { source: Source::Load(x), tail });
    }

    fn attend(&mut self, id: ValueId, attend: Attend) {
        let (_, shape) = self.graph.log_of(attend.log);
        let fits = Side::BOTH.iter().all(|side| MATRIX_HEADS.contains(&side.dim(shape)));
        if fits && self.abilities.matrix.is_some() && self.is_wide(id) && self.kv_type == KvType::F16 {
            self.take(id);
            self.tasks.push(Task::AttendTiles { attend, result: id });
        } else {
            self.tasks.push(Task::AttendSpans(attend));
            self.map(Source::Merge(attend), id, None);
        }
    }

    /// The weight of a product that no task has taken yet.
    fn waiting_product(&self, id: ValueId) -> Option<&'g Weight> {
        match self.op(id) {
            Op::Matmul { weight, .. } if self.task_of[id.0].is_none() => Some(weight),
            _ => None,
        }
    }

    fn precision(&self, product: ValueId) -> Option<Precision> {
        let ty = self.waiting_product(product)?.ty();
        Some(match self.is_wide(product) {
            true if self.abilities.matrix.is_some() && ty != BlockType::F32 => Precision::F16,
            false if self.abilities.int8_dots && !ty.is_float() => Precision::Int8,
            _ => Precision::F32,
        })
    }

    /// Takes the product `first`, and others of `input` that can share its operand.
    fn products(&mut self, first: ValueId, input: ValueId) {
        let precision = self.precision(first).expect("the first product is waiting");
        let operand = self.operand(input, precision);
        let mut parts = Vec::new();
        for id in self.readers[input.0].clone() {
            if parts.len() == MOST_PARTS || self.precision(id) != Some(precision) {
                continue;
            }
            let weight = self.waiting_product(id).expect("it has a precision").clone();
            let (up, value) = match self.up_of(id) {
                Some((up, gated, activation)) => {
                    let weight = self.waiting_product(up).expect("it has the gate's type").clone();
                    self.take(id);
                    self.take(up);
                    (Some((weight, activation)), gated)
                }
                None => (None, id),
            };
            parts.push(Part { weight, up, tail: self.tail(value, Vec::new(), false) });
        }
        self.tasks.push(Task::Products { operand, parts });
    }

    /// In a narrow step, the product of the same input and type that `gate` gates, and their result.
    fn up_of(&self, gate: ValueId) -> Option<(ValueId, ValueId, Activation)> {
        let gated = self.sole_reader(gate).filter(|_| !self.is_wide(gate))?;
        let Op::Gated { up, activation, .. } = *self.op(gated) else { return None };
        let is_twin = up != gate
            && self.sole_reader(up) == Some(gated)
            && self.op(up).inputs() == self.op(gate).inputs()
            && self.waiting_product(up)?.ty() == self.waiting_product(gate)?.ty();
        is_twin.then_some((up, gated, activation))
    }

    /// Has `input` made into an operand: by the kernel that computes it, where that can be done.
    fn operand(&mut self, input: ValueId, precision: Precision) -> Operand {
        self.turn = !self.turn;
        let (x, norm) = self.absorbed_norm(input).map_or((input, None), |(x, norm)| (x, Some(norm)));
        let operand = Operand { x, norm, precision, turn: self.turn };
        if self.is_wide(x) {
            self.tasks.push(Task::Stage(operand.clone()));
        } else {
            let mut tails = self.tasks.last_mut().into_iter().flat_map(Task::tails_mut);
            match tails.find(|tail| tail.value == x) {
                Some(tail) => tail.operand = Some(operand.clone()),
                None => self.copy(x, Vec::new(), Some(operand.clone())),
            }
        }
        operand
    }
}
