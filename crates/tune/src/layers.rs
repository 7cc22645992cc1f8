//! Runs a model one layer at a time, over all of a text, so that only that layer's weights are in memory.

use std::collections::BTreeMap;
use std::ops::Range;

use hf2q_formats::gguf;
use hf2q_graph::{
    Batch, Device, Graph, KvType, Op, PAGE_ROWS, Plan, PlanLimits, Stage, Stages, StateLayout, Tap, ValueId,
    Weight,
};
use hf2q_state::{PagePool, Room};

use crate::Result;
use crate::origin::ChannelOrigin;
use crate::weight_rows::{WeightRows, block_of};

/// Every row is an output, so this also bounds the logits of a step.
pub const STEP_ROWS: usize = 256;

/// For one chunk of text, the values that later layers need, row after row.
pub type Carried = BTreeMap<ValueId, Vec<f32>>;

/// A value that matrices multiply.
pub struct SharedInput {
    pub value: ValueId,
    pub route: Option<ValueId>,
    pub experts: usize,
    /// The experts that each row goes through.
    pub chosen: usize,
    pub matrices: Vec<WeightRows>,
    /// The node of each matrix.
    pub results: Vec<ValueId>,
    pub origin: Option<ChannelOrigin>,
}

#[derive(Clone, Copy)]
pub enum Pass {
    Forward,
    /// It also gives the values that a gradient needs, which keeps a device from fusing them away.
    Recorded,
}

pub struct LayerStage {
    pub nodes: Range<usize>,
    /// For each [`Pass`].
    stages: [Stage; 2],
    pub inputs: Vec<SharedInput>,
    /// The tables that it looks rows up in.
    pub tables: Vec<WeightRows>,
    /// What is carried past it.
    passes_on: Vec<ValueId>,
}

pub struct Layers {
    whole: Graph,
    /// The last one is the head.
    pub all: Vec<LayerStage>,
}

/// Each node's layer. Blocks that read an earlier one's keys and values stay with it.
fn layer_of_nodes(graph: &Graph) -> Vec<usize> {
    let nodes = graph.nodes();
    let block = |at: usize| Some(block_of(nodes[at].op.weight()?.name())?.0);
    let last_in_block = (0..nodes.len()).rfind(|at| block(*at).is_some()).unwrap_or(0);
    let head = (last_in_block + 1..nodes.len()).find(|at| nodes[*at].op.weight().is_some());
    let mut last_reader = vec![0; nodes.len()];
    for (at, node) in nodes.iter().enumerate() {
        let kv_caches =
            node.op.inputs().into_iter().filter(|id| matches!(graph.node(*id).op, Op::KvCache { .. }));
        for cache in kv_caches {
            last_reader[cache.0] = at;
        }
    }
    let mut layer = 0;
    let mut current = 0;
    let mut held_until = 0;
    let mut layers = Vec::new();
    for (at, &reader) in last_reader.iter().enumerate() {
        let begins = block(at).is_some_and(|block| block > current) || Some(at) == head;
        if begins && at > held_until {
            layer += 1;
        }
        current = current.max(block(at).unwrap_or(0));
        held_until = held_until.max(reader);
        layers.push(layer);
    }
    layers
}

impl Layers {
    /// A recorded pass gives the values that `to_record` lists.
    pub fn new(graph: &Graph, file: &gguf::File, to_record: fn(&Graph) -> Vec<ValueId>) -> Self {
        let (whole, _) = graph.with_matmul_inputs(|weight| WeightRows::of(weight, file).is_some());
        let nodes = layer_of_nodes(&whole);
        let mut kv_caches = vec![0; whole.kv_caches().len()];
        let mut recurrent_states = vec![0; whole.recurrent_states().len()];
        for (node, &layer) in whole.nodes().iter().zip(&nodes) {
            if let Some(recurrent) = node.op.recurrent_state() {
                recurrent_states[recurrent.0] = layer;
            }
            if let Op::KvCache { cache, .. } = node.op {
                kv_caches[cache.0] = layer;
            }
        }
        let cut = Stages { nodes: &nodes, kv_caches: &kv_caches, recurrent_states: &recurrent_states };
        let recorded = cut.of(&whole.also_tapping(to_record(&whole)));
        let mut all = Vec::new();
        for (layer, (forward, recorded)) in cut.of(&whole).into_iter().zip(recorded).enumerate() {
            all.push(LayerStage {
                nodes: nodes.partition_point(|own| *own < layer)..nodes.partition_point(|own| *own <= layer),
                stages: [forward, recorded],
                inputs: Vec::new(),
                tables: Vec::new(),
                passes_on: Vec::new(),
            });
        }
        for (at, (node, &layer)) in whole.nodes().iter().zip(&nodes).enumerate() {
            let Some(part) = node.op.weight().and_then(|weight| WeightRows::of(weight, file)) else {
                continue;
            };
            let LayerStage { inputs, tables, .. } = &mut all[layer];
            let (value, route, experts) = match node.op {
                Op::Matmul { x, .. } => (x, None, 1),
                Op::RoutedMatmul { x, route, experts, .. } => (x, Some(route), experts),
                Op::Embed { .. } | Op::Lookup { .. } => {
                    tables.push(part);
                    continue;
                }
                _ => continue,
            };
            // Every row is an output here, so a selection of them is what it selects from.
            let kept = |id: ValueId| match whole.node(id).op {
                Op::OutputRows { x } if whole.taps().iter().all(|(_, tapped)| *tapped != id) => x,
                _ => id,
            };
            let value = kept(value);
            let route = route.map(kept);
            let width = part.weight.columns();
            let is_same = |input: &&mut SharedInput| {
                input.value == value && input.route == route && input.width() == width
            };
            match inputs.iter_mut().find(is_same) {
                Some(input) => {
                    input.matrices.push(part);
                    input.results.push(ValueId(at));
                }
                None => {
                    let chosen = route.map_or(1, |route| whole.node(route).width / 2);
                    let (matrices, results) = (vec![part], vec![ValueId(at)]);
                    inputs.push(SharedInput {
                        value,
                        route,
                        experts,
                        chosen,
                        matrices,
                        results,
                        origin: None,
                    });
                }
            }
        }
        for input in all.iter_mut().flat_map(|layer| &mut layer.inputs) {
            if input.route.is_none() {
                input.origin = ChannelOrigin::of(input.value, input.width(), &whole, file);
            }
        }
        for layer in (1..all.len()).rev() {
            let mut needed = [&all[layer].passes_on[..], &all[layer].stages[0].imports].concat();
            needed.retain(|id| nodes[id.0] < layer);
            needed.sort();
            needed.dedup();
            all[layer - 1].passes_on = needed;
        }
        Self { whole, all }
    }

    pub fn graph(&self) -> &Graph {
        &self.whole
    }

    /// Whether a matmul's outputs mean the same whichever expert made them, as they do if they are summed.
    pub fn has_one_output_space(&self, result: ValueId) -> bool {
        let sums_it = |node: &hf2q_graph::Node| {
            let Op::Mix { mut x, .. } = node.op else { return false };
            while let Op::ExpertBias { x: earlier, .. } = self.whole.node(x).op {
                x = earlier;
            }
            x == result
        };
        matches!(self.whole.node(result).op, Op::Matmul { .. }) || self.whole.nodes().iter().any(sums_it)
    }

    /// Plans a layer for chunks of up to `length` tokens, with the weights that `replacement` gives.
    pub fn plan(
        &self,
        layer: usize,
        device: &dyn Device,
        length: usize,
        replacement: impl FnMut(&Weight) -> Option<Weight>,
    ) -> Result<LayerRunner<'_>> {
        self.plan_pass(layer, Pass::Forward, device, length, replacement)
    }

    pub fn plan_pass(
        &self,
        layer: usize,
        pass: Pass,
        device: &dyn Device,
        length: usize,
        replacement: impl FnMut(&Weight) -> Option<Weight>,
    ) -> Result<LayerRunner<'_>> {
        let stage = &self.all[layer].stages[pass as usize];
        let graph = stage.graph.with_weights(replacement);
        let empty = StateLayout::empty(&graph, KvType::F16);
        let rows = length.min(STEP_ROWS);
        let room = Room { sequences: 1, step_rows: rows, snapshots: 0 };
        let layout = StateLayout {
            pages: length.div_ceil(PAGE_ROWS),
            window_pages: empty.window().map_or(0, |window| room.window_pages(window.min(length))),
            recurrent_slots: room.recurrent_slots(),
            ..empty
        };
        let plan =
            device.plan(&graph, &device.state(&layout)?, PlanLimits { rows, outputs: rows, sequences: 1 })?;
        Ok(LayerRunner { layers: self, layer, stage, plan, pool: PagePool::of(&layout) })
    }
}

impl LayerStage {
    /// The matrices and the tables.
    pub fn weights(&self) -> impl Iterator<Item = &WeightRows> {
        self.inputs.iter().flat_map(|input| &input.matrices).chain(&self.tables)
    }
}

impl SharedInput {
    pub fn width(&self) -> usize {
        self.matrices[0].weight.columns()
    }

    /// The rows of each matrix, or of one of its experts.
    pub fn heights(&self) -> impl Iterator<Item = usize> {
        self.matrices.iter().map(|matrix| matrix.rows.len() / self.experts)
    }

    /// How many of each matrix's weights multiply a token.
    pub fn active_weights(&self) -> impl Iterator<Item = usize> {
        self.heights().map(|height| height * self.chosen * self.width())
    }

    /// Each row's expert and input, for each of its experts in turn.
    pub fn rows<'a>(
        &self,
        values: &'a [f32],
        routes: Option<&'a [f32]>,
    ) -> impl Iterator<Item = (usize, &'a [f32])> + Send {
        let (width, chosen) = (self.width(), self.chosen);
        let count = routes.map_or(values.len() / width, |routes| routes.len() / 2);
        // A row is one input for all its experts, or one for each.
        let repeats = count * width / values.len();
        (0..count).map(move |nth| {
            // A route is its experts and then their shares.
            let expert = routes.map_or(0, |routes| routes[nth / chosen * 2 * chosen + nth % chosen] as usize);
            (expert, &values[nth / repeats * width..][..width])
        })
    }
}

/// Hears each row that a matrix multiplies: the number of its [`SharedInput`], the expert, and the row.
pub type Listener<'a> = &'a mut dyn FnMut(usize, usize, &[f32]);

pub struct LayerRunner<'a> {
    layers: &'a Layers,
    layer: usize,
    stage: &'a Stage,
    plan: Box<dyn Plan>,
    pool: PagePool,
}

/// Appends a value's rows in the step that has just run.
type StepValue<'a> = &'a mut dyn FnMut(ValueId, &mut Vec<f32>) -> Result<()>;

impl LayerRunner<'_> {
    /// Runs a chunk, and gives what the next layer takes.
    pub fn run(
        &mut self,
        tokens: &[u32],
        carried: &Carried,
        mut listener: Option<Listener>,
    ) -> Result<Carried> {
        let LayerStage { inputs, passes_on, .. } = &self.layers.all[self.layer];
        let mut next = Carried::new();
        self.steps(tokens, carried, &mut |_| {}, &mut |append| {
            for &id in passes_on {
                append(id, next.entry(id).or_default())?;
            }
            let Some(listener) = &mut listener else { return Ok(()) };
            for (nth, input) in inputs.iter().enumerate() {
                let (mut values, mut routes) = (Vec::new(), Vec::new());
                append(input.value, &mut values)?;
                input.route.map(|route| append(route, &mut routes)).transpose()?;
                for (expert, row) in input.rows(&values, input.route.map(|_| &routes[..])) {
                    listener(nth, expert, row);
                }
            }
            Ok(())
        })?;
        Ok(next)
    }

    /// Runs a chunk through the head.
    pub fn logits(&mut self, tokens: &[u32], carried: &Carried) -> Result<Vec<f32>> {
        let mut logits = Vec::new();
        self.steps(tokens, carried, &mut |step| logits.extend_from_slice(step), &mut |_| Ok(()))?;
        Ok(logits)
    }

    /// Runs a chunk, and leaves every tapped value in `tape`, whose buffers are used again.
    pub fn record(&mut self, tokens: &[u32], carried: &Carried, tape: &mut Carried) -> Result<()> {
        let stage = self.stage;
        tape.values_mut().for_each(Vec::clear);
        self.steps(tokens, carried, &mut |_| {}, &mut |append| {
            stage.exports.iter().try_for_each(|&id| append(id, tape.entry(id).or_default()))
        })
    }

    fn steps(
        &mut self,
        tokens: &[u32],
        carried: &Carried,
        output: &mut dyn FnMut(&[f32]),
        after_step: &mut dyn FnMut(StepValue) -> Result<()>,
    ) -> Result<()> {
        let whole = &self.layers.whole;
        let mut sequence = self.pool.sequence();
        let mut batch = Batch::default();
        for step in tokens.chunks(STEP_ROWS) {
            let first = sequence.len();
            sequence.reserve(step.len()).map_err(hf2q_engine::Error::from)?;
            batch.clear();
            batch.begin_with_block_table(first, sequence.block_table());
            batch.set_earlier_tokens(&tokens[..first]);
            for (position, token) in (first as u32..).zip(step) {
                batch.push_token(*token, position, true);
            }
            let earlier = |id: ValueId| {
                let width = whole.node(id).width;
                carried.get(&id).map(|rows| &rows[first * width..][..step.len() * width])
            };
            if self.layer > 0 {
                self.stage.feed(whole, &mut batch, |id| earlier(id).expect("an import is carried"));
            }
            output(self.plan.run(&batch)?);
            sequence.commit(step.len());
            after_step(&mut |id, rows| {
                match earlier(id) {
                    Some(earlier) => rows.extend_from_slice(earlier),
                    None => rows.extend_from_slice(self.plan.tap(Tap::Value(id.0))?),
                }
                Ok(())
            })?;
        }
        Ok(())
    }
}
