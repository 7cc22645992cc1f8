//! The scalar interpreter, which defines each operation. It decodes weights to f32, sums in f64 and
//! fuses nothing: it is there to be read and trusted, and every kernel is tested against it.

use std::collections::HashMap;
use std::fmt;
use std::iter::zip;
use std::sync::{Arc, Mutex, PoisonError};

use half::f16;

use crate::{
    Activation, Attention, Batch, BatchRules, Device, Error, Graph, KvType, LogId, LogShape, Node, Op, Plan,
    PlanLimits, Rope, State, StateLayout, Tap, ValueId, Weight, host_memory, own_state,
};

pub struct Interpreter;

impl fmt::Display for Interpreter {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("reference (scalar interpreter)")
    }
}

impl Device for Interpreter {
    fn memory(&self) -> u64 {
        host_memory()
    }

    fn state(&self, layout: &StateLayout) -> Result<Arc<dyn State>, Error> {
        Ok(Arc::new(Logs { layout: layout.clone(), entries: Mutex::default() }))
    }

    fn plan(
        &self,
        graph: &Graph,
        state: &Arc<dyn State>,
        limits: PlanLimits,
    ) -> Result<Box<dyn Plan>, Error> {
        let rules = BatchRules::new(graph, state.layout(), limits)?;
        let values = vec![Vec::new(); graph.nodes().len()];
        Ok(Box::new(Program { graph: graph.clone(), logs: own_state(state)?, rules, values }))
    }
}

struct Logs {
    layout: StateLayout,
    entries: Mutex<Entries>,
}

/// By log and slot.
type Entries = HashMap<(LogId, usize), Entry>;

struct Entry {
    keys: Vec<f32>,
    values: Vec<f32>,
}

impl State for Logs {
    fn layout(&self) -> &StateLayout {
        &self.layout
    }
}

struct Program {
    graph: Graph,
    logs: Arc<Logs>,
    rules: BatchRules,
    values: Vec<Vec<f32>>,
}

impl Plan for Program {
    fn run(&mut self, batch: &Batch) -> Result<&[f32], Error> {
        self.rules.check(batch)?;
        let mut reads_left = self.graph.read_counts();
        for (index, node) in self.graph.nodes().iter().enumerate() {
            self.values[index] = self.evaluate(node, batch)?;
            for input in node.op.inputs() {
                reads_left[input.0] -= 1;
                if reads_left[input.0] == 0 {
                    self.values[input.0] = Vec::new();
                }
            }
        }
        Ok(&self.values[self.graph.output().0])
    }

    fn tap(&mut self, tap: Tap) -> Result<&[f32], Error> {
        Ok(&self.values[self.graph.tapped(tap).ok_or(Error::NoSuchTap(tap))?.0])
    }
}

impl Program {
    fn evaluate(&self, node: &Node, batch: &Batch) -> Result<Vec<f32>, Error> {
        let value = |id: &ValueId| self.values[id.0].as_slice();
        Ok(match &node.op {
            Op::Embed { table } => {
                let mut rows = vec![0.0; batch.tokens().len() * node.width];
                for (row, values) in rows.chunks_mut(node.width).enumerate() {
                    batch.embed(row, table.as_ref(), values);
                }
                rows
            }
            Op::RmsNorm { x, gain, eps } => rms_norm(value(x), &gain.decode(), *eps),
            Op::Matmul { x, weight } => matmul(value(x), weight),
            Op::Bias { x, bias } => zip(value(x), bias.decode().iter().cycle()).map(|(x, b)| x + b).collect(),
            Op::Gated { gate, up, activation } => {
                zip(value(gate), value(up)).map(|(&gate, up)| activate(*activation, gate) * up).collect()
            }
            Op::Add { a, b } => zip(value(a), value(b)).map(|(a, b)| a + b).collect(),
            Op::Rope { x, head_dim, rope } => zip(value(x).chunks(node.width), batch.positions())
                .flat_map(|(row, &position)| rotate(row, *head_dim, rope, position))
                .collect(),
            Op::Log { log, append } => {
                if let Some((keys, values)) = append {
                    self.append(*log, *keys, *values, batch);
                }
                Vec::new()
            }
            Op::Attend { q, log, attention } => self.attend(*q, *log, attention, batch)?,
            Op::OutputRows { x } => {
                batch.outputs().iter().flat_map(|&row| self.row(*x, row as usize)).copied().collect()
            }
        })
    }

    fn row(&self, id: ValueId, row: usize) -> &[f32] {
        let width = self.graph.node(id).width;
        &self.values[id.0][row * width..][..width]
    }

    fn append(&self, log: LogId, keys: ValueId, values: ValueId, batch: &Batch) {
        let round = |&x: &f32| match self.logs.layout.kv_type {
            KvType::F32 => x,
            KvType::F16 => f16::from_f32(x.clamp(f16::MIN.to_f32(), f16::MAX.to_f32())).to_f32(),
        };
        let mut entries = self.logs.entries.lock().unwrap_or_else(PoisonError::into_inner);
        for segment in batch.segments() {
            for row in segment.rows.clone() {
                let [keys, values] = [keys, values].map(|id| self.row(id, row).iter().map(round).collect());
                entries.insert((log, batch.slot_of(segment, segment.index_of(row))), Entry { keys, values });
            }
        }
    }

    fn attend(
        &self,
        q: ValueId,
        log: ValueId,
        attention: &Attention,
        batch: &Batch,
    ) -> Result<Vec<f32>, Error> {
        let (log, shape) = self.graph.log_of(log);
        let entries = self.logs.entries.lock().unwrap_or_else(PoisonError::into_inner);
        let mut result = Vec::new();
        for segment in batch.segments() {
            for row in segment.rows.clone() {
                let index = segment.index_of(row);
                let seen: Option<Vec<&Entry>> = (attention.mask.first_seen(index)..=index)
                    .map(|seen| entries.get(&(log, batch.slot_of(segment, seen))))
                    .collect();
                let seen = seen.ok_or(Error::BadBatch("a row attends to an entry that no step wrote"))?;
                for (head, query) in self.row(q, row).chunks(shape.key_dim).enumerate() {
                    let log_head = head / (attention.heads / shape.heads);
                    result.extend(attend_head(query, &seen, shape, log_head, attention.scale));
                }
            }
        }
        Ok(result)
    }
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    zip(a, b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

fn rms_norm(x: &[f32], gain: &[f32], eps: f32) -> Vec<f32> {
    let mut result = Vec::with_capacity(x.len());
    for run in x.chunks(gain.len()) {
        let scale = (dot(run, run) / run.len() as f64 + f64::from(eps)).sqrt().recip() as f32;
        result.extend(zip(run, gain).map(|(x, gain)| x * scale * gain));
    }
    result
}

fn matmul(x: &[f32], weight: &Weight) -> Vec<f32> {
    let mut result = vec![0.0; x.len() / weight.columns() * weight.rows()];
    if result.is_empty() {
        return result;
    }
    let mut weights = vec![0.0; weight.columns()];
    for output in 0..weight.rows() {
        weight.decode_row(output, &mut weights);
        for (x, result) in zip(x.chunks(weight.columns()), result.chunks_mut(weight.rows())) {
            result[output] = dot(x, &weights) as f32;
        }
    }
    result
}

fn activate(activation: Activation, x: f32) -> f32 {
    let x = f64::from(x);
    match activation {
        Activation::Silu => (x / (1.0 + (-x).exp())) as f32,
    }
}

fn rotate(row: &[f32], head_dim: usize, rope: &Rope, position: u32) -> Vec<f32> {
    let mut turns = vec![[0.0; 2]; rope.frequencies.len()];
    rope.turns(position, &mut turns);
    let mut result = row.to_vec();
    for head in result.chunks_mut(head_dim) {
        for (pair, [cos, sin]) in turns.iter().enumerate() {
            let (a, b) = rope.channels_of(pair);
            (head[a], head[b]) = (head[a] * cos - head[b] * sin, head[a] * sin + head[b] * cos);
        }
    }
    result
}

fn attend_head(query: &[f32], seen: &[&Entry], shape: LogShape, head: usize, scale: f32) -> Vec<f32> {
    let score = |entry: &&Entry| dot(query, &entry.keys[head * shape.key_dim..]) * f64::from(scale);
    let scores: Vec<f64> = seen.iter().map(score).collect();
    let highest = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let shares: Vec<f64> = scores.iter().map(|score| (score - highest).exp()).collect();
    let total: f64 = shares.iter().sum();
    let channel = |channel: usize| {
        let weighted = zip(&shares, seen).map(|(share, entry)| share * f64::from(entry.values[channel]));
        (weighted.sum::<f64>() / total) as f32
    };
    (head * shape.value_dim..(head + 1) * shape.value_dim).map(channel).collect()
}
