//! Carries a gradient back through a layer, to learn what each matrix's errors do to the final distribution.
//!
//! Invariant: an operation without a rule here stops the gradient. The residual stream always has one, so the
//! matrices behind such an operation lose their guide, and earlier layers lose only one of their paths.

mod attention;
mod recurrent;
mod rows;
#[cfg(test)]
mod tests;
mod transposed;

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::iter::zip;
use std::ops::Range;

use hf2q_graph::{Device, Function, Graph, Op, ValueId};
use rayon::prelude::*;
pub use rows::seed;

use self::attention::AttentionInputs;
use self::recurrent::DeltaInputs;
use self::rows::Curve;
use self::transposed::Transposed;
use crate::Result;
use crate::layers::Carried;
use crate::tile::VectorUnit;

/// The keys and values of a KV cache, if this graph writes one entry for each row.
fn entries(graph: &Graph, cache: ValueId) -> Option<(ValueId, ValueId)> {
    match graph.node(cache).op {
        Op::KvCache { append, .. } if graph.kv_cache_of(cache).1.stride == 1 => append,
        _ => None,
    }
}

/// The values of the forward pass that the rules read.
pub fn values_read(graph: &Graph) -> Vec<ValueId> {
    let read = |op: &Op| match *op {
        Op::RmsNorm { x, .. } | Op::Map { x, .. } | Op::Conv { x, .. } => vec![x],
        Op::Gated { .. } | Op::Delta { .. } => op.inputs(),
        Op::Mix { shares: route, .. } | Op::RoutedMatmul { route, .. } => vec![route],
        Op::Attend { q, cache, .. } => entries(graph, cache).map_or(Vec::new(), |(k, v)| vec![q, k, v]),
        _ => Vec::new(),
    };
    graph.nodes().iter().flat_map(|node| read(&node.op)).chain([graph.output()]).collect()
}

/// Some nodes of a graph, ready to be run backward.
pub struct Backward<'a> {
    graph: &'a Graph,
    nodes: Range<usize>,
    /// By the matmul's node. One is planned when a gradient first reaches it.
    transposed: BTreeMap<ValueId, Transposed>,
    device: &'a dyn Device,
    vectors: VectorUnit,
}

impl<'a> Backward<'a> {
    pub fn new(graph: &'a Graph, nodes: Range<usize>, device: &'a dyn Device, vectors: VectorUnit) -> Self {
        Self { graph, nodes, transposed: BTreeMap::new(), device, vectors }
    }

    /// Replaces the `gradients` of these nodes' values by those of earlier values, for one sequence.
    /// Returns the gradient of each matmul's result.
    pub fn run<'v>(
        &mut self,
        value: impl Fn(ValueId) -> &'v [f32],
        gradients: &mut Carried,
    ) -> Result<Carried> {
        let mut of_matmuls = Carried::new();
        for id in self.nodes.clone().rev().map(ValueId) {
            let Some(gradient) = gradients.remove(&id) else { continue };
            let parts = match self.graph.node(id).op {
                Op::Matmul { x, .. } | Op::RoutedMatmul { x, .. } => {
                    let part = self.through_matmul(id, &gradient, &value)?;
                    of_matmuls.insert(id, gradient);
                    vec![(x, part)]
                }
                _ => self.through(id, gradient, &value),
            };
            for (input, part) in parts {
                match gradients.entry(input) {
                    Entry::Vacant(entry) => drop(entry.insert(part)),
                    Entry::Occupied(entry) => add_scaled(entry.into_mut(), 1.0, &part),
                }
            }
        }
        Ok(of_matmuls)
    }

    fn through_matmul<'v>(
        &mut self,
        id: ValueId,
        gradient: &[f32],
        value: impl Fn(ValueId) -> &'v [f32],
    ) -> Result<Vec<f32>> {
        let transposed = match self.transposed.entry(id) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(Transposed::plan(self.graph, id, self.device)?),
        };
        match self.graph.node(id).op {
            Op::RoutedMatmul { route, .. } => transposed.run(gradient, value(route)),
            _ => transposed.run(gradient, &[]),
        }
    }

    /// The gradient of each input of any other node.
    fn through<'v>(
        &self,
        id: ValueId,
        mut gradient: Vec<f32>,
        value: impl Fn(ValueId) -> &'v [f32],
    ) -> Vec<(ValueId, Vec<f32>)> {
        let Self { graph, vectors, .. } = *self;
        let width_of = |id: ValueId| graph.node(id).width;
        let width = width_of(id);
        match graph.node(id).op {
            Op::Bias { x, .. } | Op::ExpertBias { x, .. } | Op::OutputRows { x } => vec![(x, gradient)],
            Op::Add { a, b } => vec![(a, gradient.clone()), (b, gradient)],
            Op::RmsNorm { x, ref gain, eps } => {
                rows::rms_norm(&mut gradient, value(x), gain, eps);
                vec![(x, gradient)]
            }
            Op::Map { x, function } => {
                let curve = Curve::new(function);
                gradient.par_chunks_mut(width).zip(value(x).par_chunks(width)).for_each(|(gradient, x)| {
                    zip(gradient, x).for_each(|(gradient, x)| *gradient *= curve.at(*x).slope);
                });
                vec![(x, gradient)]
            }
            Op::Gated { gate, up, activation } => {
                let curve = Curve::new(Function::Activate(activation));
                let of_up = rows::gated(&mut gradient, value(gate), value(up), &curve);
                vec![(gate, gradient), (up, of_up)]
            }
            Op::Rope { x, head_dim, ref rope } => {
                rows::rope(&mut gradient, width, head_dim, rope);
                vec![(x, gradient)]
            }
            Op::Slice { x, run, ref channels } => {
                let mut whole = vec![0.0; gradient.len() / channels.len() * run];
                for (whole, part) in zip(whole.chunks_mut(run), gradient.chunks(channels.len())) {
                    whole[channels.clone()].copy_from_slice(part);
                }
                vec![(x, whole)]
            }
            Op::Concat { a, b, runs } => {
                let halves = gradient.chunks(width / runs).map(|run| run.split_at(width_of(a) / runs));
                let (of_a, of_b): (Vec<_>, Vec<_>) = halves.unzip();
                vec![(a, of_a.concat()), (b, of_b.concat())]
            }
            // The shares get none, since a change of route has no gradient.
            Op::Mix { x, shares, first_share } => {
                let mut runs = Vec::new();
                for (gradient, shares) in zip(gradient.chunks(width), value(shares).chunks(width_of(shares)))
                {
                    for share in &shares[first_share..][..width_of(x) / width] {
                        runs.extend(gradient.iter().map(|each| each * share));
                    }
                }
                vec![(x, runs)]
            }
            Op::Conv { x, ref taps, ref bias, silu, .. } => {
                vec![(x, recurrent::conv(gradient, value(x), taps, bias.as_ref(), silu))]
            }
            Op::Delta { qkv, alpha, beta, ref rule, .. } => {
                let inputs = DeltaInputs { rule, qkv: value(qkv), alpha: value(alpha), beta: value(beta) };
                zip([qkv, alpha, beta], inputs.gradients(&gradient, vectors)).collect()
            }
            // A choice of blocks leaves out nothing in a text as short as a chunk.
            Op::Attend { q, cache, attention, ref terms, .. } => {
                let Some((k, v)) = entries(graph, cache) else { return Vec::new() };
                let shape = graph.kv_cache_of(cache).1;
                let v = if shape.is_latent() { k } else { v };
                let sinks = terms.sinks.as_ref().map(|sinks| sinks.decode());
                let inputs = AttentionInputs { attention, shape, sinks, rows: [q, k, v].map(&value) };
                zip([q, k, v], inputs.gradients(&gradient, vectors)).collect()
            }
            _ => Vec::new(),
        }
    }
}

#[inline(always)]
fn add_scaled(sums: &mut [f32], gain: f32, values: &[f32]) {
    for (sum, value) in zip(sums, values) {
        *sum += gain * value;
    }
}
