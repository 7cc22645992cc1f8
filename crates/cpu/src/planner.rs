//! Turns a graph into tasks. Matmuls of one input become one job, which also does the gating or the
//! residual sum that follows. Fusing changes no bit of the result.

use std::sync::Arc;

use hf2q_graph::{Access, Activation, Attention, Error, Graph, LogId, Op, Rope, ValueId, Weight};

use crate::matmul::Panels;

/// The most results of one matmul job.
pub const MAX_PARTS: usize = 4;

pub enum Task {
    /// One row at a time.
    Rows {
        op: RowTask,
        result: ValueId,
    },
    Matmul {
        x: ValueId,
        parts: Vec<PartTask>,
    },
    Append {
        log: LogId,
        keys: ValueId,
        values: ValueId,
    },
    Attend {
        q: ValueId,
        log: LogId,
        attention: Attention,
        result: ValueId,
    },
}

pub enum RowTask {
    Embed(Option<Weight>),
    RmsNorm {
        x: ValueId,
        gain: Vec<f32>,
        eps: f32,
    },
    Bias {
        x: ValueId,
        bias: Vec<f32>,
    },
    Gated {
        gate: ValueId,
        up: ValueId,
        activation: Activation,
    },
    Add(ValueId, ValueId),
    /// `rope` is an index into [`Tasks::ropes`].
    Rope {
        x: ValueId,
        head_dim: usize,
        rope: usize,
    },
    Gather(ValueId),
}

pub struct PartTask {
    pub weights: Arc<Panels>,
    pub finish: FinishTask,
    pub result: ValueId,
}

pub enum FinishTask {
    Store,
    Add(ValueId),
    Gate { up: Arc<Panels>, activation: Activation },
}

pub struct Tasks {
    pub tasks: Vec<Task>,
    pub accesses: Vec<Access>,
    /// Each distinct rope once, so that a step computes its turns once.
    pub ropes: Vec<Arc<Rope>>,
}

pub fn plan(graph: &Graph, pack: impl Fn(&Weight) -> Result<Arc<Panels>, Error>) -> Result<Tasks, Error> {
    let mut planner = Planner {
        graph,
        pack,
        read_counts: graph.read_counts(),
        is_planned: vec![false; graph.nodes().len()],
        planned: Tasks { tasks: Vec::new(), accesses: Vec::new(), ropes: Vec::new() },
    };
    for id in (0..graph.nodes().len()).map(ValueId) {
        if !planner.is_planned[id.0] {
            planner.add(id)?;
        }
    }
    Ok(planner.planned)
}

struct Planner<'a, Pack> {
    graph: &'a Graph,
    pack: Pack,
    read_counts: Vec<usize>,
    is_planned: Vec<bool>,
    planned: Tasks,
}

impl<'a, Pack: Fn(&Weight) -> Result<Arc<Panels>, Error>> Planner<'a, Pack> {
    fn add(&mut self, id: ValueId) -> Result<(), Error> {
        let op = &self.graph.node(id).op;
        let mut access = Access { reads: op.inputs(), writes: vec![id] };
        let rows = |op| Task::Rows { op, result: id };
        let task = match *op {
            Op::Matmul { x, .. } => return self.add_matmuls(id, x),
            Op::Log { append: None, .. } => return Ok(()),
            Op::Log { log, append: Some((keys, values)), .. } => {
                access.writes.clear();
                Task::Append { log, keys, values }
            }
            Op::Attend { q, log, attention, .. } => {
                Task::Attend { q, log: self.graph.log_of(log).0, attention, result: id }
            }
            Op::Embed { ref table, .. } => rows(RowTask::Embed(table.clone())),
            Op::RmsNorm { x, ref gain, eps, .. } => rows(RowTask::RmsNorm { x, gain: gain.decode(), eps }),
            Op::Bias { x, ref bias, .. } => rows(RowTask::Bias { x, bias: bias.decode() }),
            Op::Gated { gate, up, activation, .. } => rows(RowTask::Gated { gate, up, activation }),
            Op::Add { a, b, .. } => rows(RowTask::Add(a, b)),
            Op::Rope { x, head_dim, ref rope, .. } => {
                rows(RowTask::Rope { x, head_dim, rope: self.rope_index(rope) })
            }
            Op::OutputRows { x, .. } => rows(RowTask::Gather(x)),
            _ => return Err(Error::Unsupported(format!("{op:?}"))),
        };
        self.planned.tasks.push(task);
        self.planned.accesses.push(access);
        Ok(())
    }

    fn rope_index(&mut self, rope: &Arc<Rope>) -> usize {
        let ropes = &mut self.planned.ropes;
        ropes.iter().position(|known| known == rope).unwrap_or_else(|| {
            ropes.push(rope.clone());
            ropes.len() - 1
        })
    }

    /// Plans the matmul `first`, together with later ones of the same input.
    fn add_matmuls(&mut self, first: ValueId, x: ValueId) -> Result<(), Error> {
        let mut parts = Vec::new();
        let mut access = Access { reads: vec![x], writes: Vec::new() };
        for id in (first.0..self.graph.nodes().len()).map(ValueId) {
            let Some(weight) = self.unplanned_matmul(id, x) else { continue };
            let part = self.part(id, weight, x, first)?;
            if let FinishTask::Add(residual) = part.finish {
                access.reads.push(residual);
            }
            access.writes.push(part.result);
            self.is_planned[id.0] = true;
            self.is_planned[part.result.0] = true;
            parts.push(part);
            if parts.len() == MAX_PARTS {
                break;
            }
        }
        self.planned.tasks.push(Task::Matmul { x, parts });
        self.planned.accesses.push(access);
        Ok(())
    }

    fn part(&mut self, id: ValueId, weight: &Weight, x: ValueId, first: ValueId) -> Result<PartTask, Error> {
        let part = |weight, finish, result| Ok(PartTask { weights: (self.pack)(weight)?, finish, result });
        let Some(reader) = self.only_reader(id) else { return part(weight, FinishTask::Store, id) };
        let fusable = |id: ValueId| self.unplanned_matmul(id, x).filter(|_| self.read_counts[id.0] == 1);
        match self.graph.node(reader).op {
            // The residual must exist before the job starts.
            Op::Add { a, b, .. } if a.min(b) < first => part(weight, FinishTask::Add(a.min(b)), reader),
            Op::Gated { gate, up, activation, .. } => {
                let Some((gate_weight, up_weight)) = fusable(gate).zip(fusable(up)) else {
                    return part(weight, FinishTask::Store, id);
                };
                let fused =
                    part(gate_weight, FinishTask::Gate { up: (self.pack)(up_weight)?, activation }, reader);
                self.is_planned[gate.max(up).0] = true;
                fused
            }
            _ => part(weight, FinishTask::Store, id),
        }
    }

    fn unplanned_matmul(&self, id: ValueId, input: ValueId) -> Option<&'a Weight> {
        match &self.graph.node(id).op {
            Op::Matmul { x, weight, .. } if *x == input && !self.is_planned[id.0] => Some(weight),
            _ => None,
        }
    }

    fn only_reader(&self, id: ValueId) -> Option<ValueId> {
        let mut later = (id.0..self.graph.nodes().len()).map(ValueId);
        later
            .find(|&reader| self.graph.node(reader).op.inputs().contains(&id))
            .filter(|_| self.read_counts[id.0] == 1)
    }
}
