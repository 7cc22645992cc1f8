//! Runs a planned graph. A step allocates nothing and looks nothing up by name.

use std::iter::zip;
use std::sync::Arc;

use arrayvec::ArrayVec;
use hf2q_graph::{
    Batch, BatchRules, Buffers, Error, Graph, Op, Plan, PlanLimits, Rope, Rows, State, Tap, ValueId,
};

use crate::Machine;
use crate::attention::{self, Logs};
use crate::matmul::{self, Finish, Part};
use crate::memory::{Disjoint, Region};
use crate::planner::{FinishTask, MAX_PARTS, PartTask, RowTask, Task, Tasks};
use crate::row_ops::{Row, RowOp};

/// A row job of fewer values than this is not worth sharing out.
const ITEM_VALUES: usize = 1 << 14;

pub struct Program {
    machine: Arc<Machine>,
    logs: Arc<Logs>,
    rules: BatchRules,
    tasks: Vec<Task>,
    values: Values,
    /// Each rope, and the step's turns for each row.
    turns: Vec<(Arc<Rope>, Vec<[f32; 2]>)>,
    products: matmul::Workspace,
    attention: attention::Workspace,
}

struct Values {
    graph: Graph,
    homes: Buffers,
    /// A buffer is taken out while a task writes it, so that no task can read it at the same time.
    buffers: Vec<Option<Region>>,
    all_rows: usize,
    output_rows: usize,
}

impl Program {
    pub fn new(
        machine: Arc<Machine>,
        graph: &Graph,
        planned: Tasks,
        logs: Arc<Logs>,
        limits: PlanLimits,
    ) -> Result<Self, Error> {
        let rules = BatchRules::new(graph, logs.layout(), limits)?;
        let homes = Buffers::assign(graph, limits, &planned.accesses);
        let buffers = homes
            .lengths
            .iter()
            .map(|&len| Region::new::<f32>(len, "a value").map(Some))
            .collect::<Result<_, _>>()?;
        let (mut columns, mut attentions) = (0, Vec::new());
        for node in graph.nodes() {
            match &node.op {
                Op::Matmul { weight, .. } => columns = columns.max(weight.columns()),
                Op::Attend { log, attention, .. } => attentions.push((*attention, graph.log_of(*log).1)),
                _ => {}
            }
        }
        let with_turns =
            |rope: Arc<Rope>| (rope.clone(), vec![[0.0; 2]; limits.rows * rope.frequencies.len()]);
        Ok(Self {
            products: matmul::Workspace::new(machine.pool.threads(), limits.rows, columns)?,
            attention: attention::Workspace::new(machine.pool.threads(), &attentions)?,
            turns: planned.ropes.into_iter().map(with_turns).collect(),
            values: Values { graph: graph.clone(), homes, buffers, all_rows: 0, output_rows: 0 },
            tasks: planned.tasks,
            machine,
            logs,
            rules,
        })
    }
}

impl Plan for Program {
    fn run(&mut self, batch: &Batch) -> Result<&[f32], Error> {
        self.rules.check(batch)?;
        let Self { machine, logs, values, turns, products, attention: workspace, .. } = self;
        (values.all_rows, values.output_rows) = (batch.row_count(Rows::All), batch.row_count(Rows::Output));
        for (rope, turns) in turns.iter_mut() {
            let pairs = rope.frequencies.len();
            zip(turns.chunks_mut(pairs.max(1)), batch.positions())
                .for_each(|(turns, &position)| rope.turns(position, turns));
        }
        for task in &self.tasks {
            match *task {
                Task::Rows { ref op, result } => values.write(result, |values, target| {
                    RowJob { machine, values, batch, turns, width: values.graph.node(result).width }
                        .run(op, target);
                }),
                Task::Matmul { x, ref parts } => values.multiply(machine, products, x, parts),
                Task::Append { log, keys, values: entries } => {
                    logs.append(machine, log, batch, values.get(keys), values.get(entries))
                }
                Task::Attend { q, log, attention, result } => values.write(result, |values, target| {
                    workspace.attend(machine, attention, &logs.read(log), batch, values.get(q), target);
                }),
            }
        }
        Ok(values.get(values.graph.output()))
    }

    fn tap(&mut self, tap: Tap) -> Result<&[f32], Error> {
        Ok(self.values.get(self.values.graph.tapped(tap).ok_or(Error::NoSuchTap(tap))?))
    }
}

impl Values {
    fn len(&self, id: ValueId) -> usize {
        let node = self.graph.node(id);
        node.width * if node.rows == Rows::All { self.all_rows } else { self.output_rows }
    }

    fn get(&self, id: ValueId) -> &[f32] {
        &self.buffers[self.homes.home(id)].as_ref().expect("no task reads what it writes").view()
            [..self.len(id)]
    }

    fn take(&mut self, id: ValueId) -> Region {
        self.buffers[self.homes.home(id)].take().expect("no two results share a buffer")
    }

    fn write(&mut self, id: ValueId, write: impl FnOnce(&Self, &mut [f32])) {
        let mut buffer = self.take(id);
        write(self, &mut buffer.view_mut()[..self.len(id)]);
        self.buffers[self.homes.home(id)] = Some(buffer);
    }

    fn multiply(
        &mut self,
        machine: &Machine,
        workspace: &mut matmul::Workspace,
        x: ValueId,
        tasks: &[PartTask],
    ) {
        let mut buffers: ArrayVec<Region, MAX_PARTS> =
            tasks.iter().map(|task| self.take(task.result)).collect();
        let parts = zip(tasks, &mut buffers).map(|(task, buffer)| {
            let finish = match &task.finish {
                FinishTask::Store => Finish::Store,
                FinishTask::Add(residual) => Finish::Add(self.get(*residual)),
                FinishTask::Gate { up, activation } => Finish::Gate { up, activation: *activation },
            };
            Part { weights: &task.weights, finish, output: Disjoint::new(buffer.view_mut()) }
        });
        workspace.multiply(machine, self.get(x), &parts.collect::<ArrayVec<Part, MAX_PARTS>>());
        for (task, buffer) in zip(tasks, buffers) {
            self.buffers[self.homes.home(task.result)] = Some(buffer);
        }
    }
}

struct RowJob<'a> {
    machine: &'a Machine,
    values: &'a Values,
    batch: &'a Batch,
    turns: &'a [(Arc<Rope>, Vec<[f32; 2]>)],
    width: usize,
}

impl RowJob<'_> {
    fn run(&self, task: &RowTask, target: &mut [f32]) {
        let item_rows = ITEM_VALUES.div_ceil(self.width);
        self.machine.pool.for_each_chunk(target, item_rows * self.width, |item, rows| {
            for (row, target) in zip(item * item_rows.., rows.chunks_exact_mut(self.width)) {
                self.run_row(task, row, target);
            }
        });
    }

    fn run_row(&self, task: &RowTask, row: usize, target: &mut [f32]) {
        let row_of = |id, row: usize| &self.values.get(id)[row * self.width..][..self.width];
        let op = match *task {
            RowTask::Embed(ref table) => return self.batch.embed(row, table.as_ref(), target),
            RowTask::Gather(x) => {
                return target.copy_from_slice(row_of(x, self.batch.outputs()[row] as usize));
            }
            RowTask::RmsNorm { x, ref gain, eps } => RowOp::RmsNorm { x: row_of(x, row), gain, eps },
            RowTask::Bias { x, ref bias } => RowOp::Add(row_of(x, row), bias),
            RowTask::Add(a, b) => RowOp::Add(row_of(a, row), row_of(b, row)),
            RowTask::Gated { gate, up, activation } => {
                RowOp::Gated { gate: row_of(gate, row), up: row_of(up, row), activation }
            }
            RowTask::Rope { x, head_dim, rope } => {
                let (rope, turns) = &self.turns[rope];
                let turns = &turns[row * rope.frequencies.len()..][..rope.frequencies.len()];
                RowOp::Rope { x: row_of(x, row), head_dim, pairs: rope.pairs, turns }
            }
        };
        self.machine.dispatch.run(Row(op, target));
    }
}
