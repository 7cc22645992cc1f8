//! The scalar interpreter, which defines each operation. It decodes weights to f32, sums in f64 and
//! fuses nothing: it is there to be read and trusted, and every kernel is tested against it.

mod attention;
mod experts;
mod recurrent;
mod rows;
mod store;
mod streams;

use std::fmt;
use std::iter::zip;
use std::sync::{Arc, Mutex, PoisonError};

use self::store::{InterpreterState, Kept};
use crate::{
    Batch, BatchRules, Device, Error, Graph, KvType, Node, Op, Plan, PlanLimits, State, StateLayout, Tap,
    ValueId, Weight, host_memory, own_state,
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
        Ok(Arc::new(InterpreterState { layout: layout.clone(), kept: Mutex::default() }))
    }

    fn plan(
        &self,
        graph: &Graph,
        state: &Arc<dyn State>,
        limits: PlanLimits,
    ) -> Result<Box<dyn Plan>, Error> {
        let rules = BatchRules::new(graph, state.layout(), limits)?;
        let values = vec![Vec::new(); graph.nodes().len()];
        Ok(Box::new(InterpreterPlan { graph: graph.clone(), store: own_state(state)?, rules, values }))
    }
}

struct InterpreterPlan {
    graph: Graph,
    store: Arc<InterpreterState>,
    rules: BatchRules,
    values: Vec<Vec<f32>>,
}

impl Plan for InterpreterPlan {
    fn run(&mut self, batch: &Batch) -> Result<&[f32], Error> {
        self.rules.check(batch)?;
        let mut kept = self.store.kept.lock().unwrap_or_else(PoisonError::into_inner);
        let mut reads_left = self.graph.read_counts();
        for (index, node) in self.graph.nodes().iter().enumerate() {
            let step = InterpreterStep {
                graph: &self.graph,
                values: &self.values,
                batch,
                kv_type: self.store.layout.kv_type,
            };
            self.values[index] = step.evaluate(node, &mut kept)?;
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

/// A step, with the values that it has computed so far.
struct InterpreterStep<'a> {
    graph: &'a Graph,
    values: &'a [Vec<f32>],
    batch: &'a Batch,
    kv_type: KvType,
}

impl InterpreterStep<'_> {
    fn evaluate(&self, node: &Node, kept: &mut Kept) -> Result<Vec<f32>, Error> {
        let batch = self.batch;
        let width = node.width;
        let value = |id: &ValueId| self.values[id.0].as_slice();
        let each_row =
            |result: &dyn Fn(usize) -> Vec<f32>| (0..batch.row_count(node.rows)).flat_map(result).collect();
        let filled = |fill: &dyn Fn(usize, &mut [f32])| {
            let mut rows = vec![0.0; batch.row_count(node.rows) * width];
            for (row, values) in rows.chunks_mut(width).enumerate() {
                fill(row, values);
            }
            rows
        };
        Ok(match &node.op {
            Op::Embed { table } => filled(&|row, values| batch.embed(row, table.as_ref(), values)),
            Op::Lookup { table, key } => filled(&|row, values| batch.look_up(row, table, *key, values)),
            Op::Ngrams { table, hash } => {
                filled(&|row, values| batch.look_up_ngrams(row, table, hash, values))
            }
            Op::RmsNorm { x, gain, eps } => rows::rms_norm(value(x), gain, *eps),
            Op::LayerNorm { x, gain, eps } => rows::rms_norm(&rows::centred(value(x), width), gain, *eps),
            Op::Matmul { x, weight } => rows::matmul(value(x), weight),
            Op::Bias { x, bias } => zip(value(x), bias.decode().iter().cycle()).map(|(x, b)| x + b).collect(),
            Op::Gated { gate, up, activation } => {
                zip(value(gate), value(up)).map(|(&gate, up)| activation.apply(gate) * up).collect()
            }
            Op::ClampedSwiglu { gate, up, swiglu } => {
                zip(value(gate), value(up)).map(|(&gate, &up)| swiglu.apply(gate, up)).collect()
            }
            Op::Add { a, b } => zip(value(a), value(b)).map(|(a, b)| a + b).collect(),
            Op::Map { x, function } => value(x).iter().map(|&x| function.apply(x)).collect(),
            Op::Rotate { x, run, signs } => {
                let signs = signs.as_ref().map_or(vec![1.0], Weight::decode);
                let signed: Vec<f32> =
                    zip(value(x), signs.iter().cycle()).map(|(x, sign)| x * sign).collect();
                signed.chunks(*run).flat_map(rows::hadamard).collect()
            }
            Op::Transpose { x, lines, size } => {
                each_row(&|row| rows::transpose(self.row(*x, row), *lines, *size))
            }
            Op::Slice { x, run, channels } => {
                value(x).chunks(*run).flat_map(|run| &run[channels.clone()]).copied().collect()
            }
            Op::Concat { a, b, runs } => {
                let [a, b] = [a, b].map(|id| value(id).chunks(self.graph.node(*id).width / runs));
                zip(a, b).flat_map(|(a, b)| [a, b].concat()).collect()
            }
            Op::Mix { x, shares, first_share } => each_row(&|row| {
                let shares = self.row(*shares, row)[*first_share..].iter().map(|&share| f64::from(share));
                weighted_sum(zip(shares, self.row(*x, row).chunks(width)), width)
            }),
            Op::StepConv { x, changes, taps } => each_row(&|row| {
                let earlier = (batch.segment_of(row).rows.start..=row).rev().map(|row| self.row(*x, row));
                rows::step_conv(earlier, self.row(*changes, row), taps)
            }),
            Op::Route { logits, fixed, routing } => each_row(&|row| {
                experts::route(self.row(*logits, row), fixed.map(|fixed| self.row(fixed, row)), routing)
            }),
            Op::RoutedMatmul { x, route, weight, experts } => experts::routed_matmul(
                value(x),
                value(route),
                self.graph.node(*route).width / 2,
                weight,
                *experts,
            ),
            Op::ExpertScale { x, route, scales } => {
                each_row(&|row| experts::scale(self.row(*x, row), self.row(*route, row), &scales.decode()))
            }
            Op::ExpertBias { x, route, biases } => {
                each_row(&|row| experts::bias(self.row(*x, row), self.row(*route, row), biases))
            }
            Op::Conv { x, taps, bias, silu, state } => {
                self.conv(*x, taps, bias.as_ref(), *silu, *state, kept)?
            }
            Op::Scan { inputs, time, scan, state } => {
                self.selective_scan([*inputs, *time], scan, *state, kept)?
            }
            Op::Delta { qkv, alpha, beta, rule, state } => {
                self.delta([*qkv, *alpha, *beta], rule, *state, kept)?
            }
            Op::Compress { values, scores, compression } => {
                self.compress([*values, *scores], *compression, kept)?
            }
            Op::HyperShares { logits, connection } => {
                each_row(&|row| streams::shares(self.row(*logits, row), connection))
            }
            Op::HyperWrite { streams, update, shares } => each_row(&|row| {
                streams::write(self.row(*streams, row), self.row(*update, row), self.row(*shares, row))
            }),
            Op::GatedMean { gate, x } => {
                each_row(&|row| streams::gated_mean(self.row(*gate, row), self.row(*x, row), width))
            }
            Op::Spread { x, shares, onto } => each_row(&|row| {
                streams::spread(
                    self.row(*x, row),
                    self.row(*shares, row),
                    onto.map(|onto| self.row(onto, row)),
                )
            }),
            Op::Rope { x, head_dim, rope } => {
                each_row(&|row| rows::rotate(self.row(*x, row), *head_dim, rope, batch.place(row)))
            }
            Op::KvCache { cache, append } => {
                if let Some((keys, values)) = *append {
                    self.append(*cache, [keys, values], kept);
                }
                Vec::new()
            }
            Op::Attend { q, cache, attention, terms, chosen } => {
                self.attend(*q, *cache, attention, terms, *chosen, kept)?
            }
            Op::AttendLatent { q, recent, compressed, chosen, attention } => {
                self.attend_latent(*q, *recent, *compressed, *chosen, attention, kept)?
            }
            Op::Select { q, shares, cache } => self.select(*q, *shares, *cache, width, kept)?,
            Op::OutputRows { x } => each_row(&|row| self.row(*x, batch.outputs()[row] as usize).to_vec()),
        })
    }

    fn row(&self, id: ValueId, row: usize) -> &[f32] {
        let width = self.graph.node(id).width;
        &self.values[id.0][row * width..][..width]
    }
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    zip(a, b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

fn weighted_sum<'a>(terms: impl Iterator<Item = (f64, &'a [f32])>, width: usize) -> Vec<f32> {
    let mut sums = vec![0.0; width];
    for (share, run) in terms {
        for (sum, &x) in zip(&mut sums, run) {
            *sum += share * f64::from(x);
        }
    }
    sums.into_iter().map(|sum| sum as f32).collect()
}

fn softmax(scores: impl Iterator<Item = f64>) -> Vec<f64> {
    let scores: Vec<f64> = scores.collect();
    let highest = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let total: f64 = scores.iter().map(|score| (score - highest).exp()).sum();
    scores.iter().map(|score| (score - highest).exp() / total).collect()
}

/// The indices of the `most` highest scores, the highest first and the lower index in a tie.
fn highest(scores: &[f64], most: usize) -> Vec<usize> {
    let mut order: Vec<usize> = (0..scores.len()).collect();
    // Adding zero makes the two zeros equal.
    order.sort_by(|&a, &b| (scores[b] + 0.0).total_cmp(&(scores[a] + 0.0)));
    order.truncate(most);
    order
}
