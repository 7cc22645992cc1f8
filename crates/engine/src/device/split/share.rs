//! Decides which parts of a model each device keeps. The CPU takes experts first, a layer's at a time, since a token
//! reads few of them. Whole layers follow, from the first on, with their state. The GPUs each take a range of the
//! rest, in proportion to their memory. The last range and the output head are the first GPU's.

use std::collections::HashMap;

use hf2q_graph::{Graph, KvCacheShape, Node, Op, Stage, Stages, StateLayout, Tap, Weight};

use super::{CPU, GPU};

pub struct Shares {
    expert_layers: usize,
    /// The side of each layer, but for its experts.
    layers: Vec<usize>,
    /// Each side's part of the GPUs' memory.
    parts: Vec<f64>,
    /// The sides of the weights that are not the first GPU's.
    weights: HashMap<u64, usize>,
    /// The model's KV caches and recurrent states, each with its side.
    kv_caches: Vec<(KvCacheShape, usize)>,
    recurrent_states: Vec<(usize, usize)>,
}

/// The nodes of each layer.
fn layers(graph: &Graph) -> Vec<&[Node]> {
    let ends: Vec<usize> =
        (0..).map_while(|layer| graph.tapped(Tap::Block(layer))).map(|id| id.0 + 1).collect();
    [0].iter().chain(&ends).zip(&ends).map(|(&start, &end)| &graph.nodes()[start..end]).collect()
}

fn is_of_experts(node: &Node) -> bool {
    matches!(node.op, Op::RoutedMatmul { .. } | Op::ExpertScale { .. } | Op::ExpertBias { .. })
}

/// Those that a device holds. Tables are read on the host, and the head may share one.
fn held_weights(node: &Node) -> Vec<&Weight> {
    if matches!(node.op, Op::Embed { .. } | Op::Lookup { .. }) { Vec::new() } else { node.op.weights() }
}

impl Shares {
    pub fn expert_moves(graph: &Graph) -> usize {
        layers(graph).iter().filter(|layer| layer.iter().any(is_of_experts)).count()
    }

    pub fn most_moves(graph: &Graph) -> usize {
        Self::expert_moves(graph) + layers(graph).len()
    }

    /// A move takes one layer's experts to the CPU or, when none are left, the rest of one layer. `sizes` has each
    /// side's memory.
    pub fn new(graph: &Graph, moves: usize, sizes: &[u64]) -> Self {
        let layers = layers(graph);
        let mixtures: Vec<_> =
            layers.iter().filter(|layer| layer.iter().any(is_of_experts)).take(moves).collect();
        let experts = mixtures.iter().flat_map(|layer| layer.iter().filter(|node| is_of_experts(node)));
        let size_of = |side: usize| if side == CPU { 0.0 } else { sizes[side].max(1) as f64 };
        let all: f64 = (0..sizes.len()).map(size_of).sum();
        let mut share = Self {
            expert_layers: mixtures.len(),
            layers: vec![CPU; layers.len().min(moves - mixtures.len())],
            parts: (0..sizes.len()).map(|side| size_of(side) / all).collect(),
            weights: experts.flat_map(held_weights).map(|weight| (weight.identity(), CPU)).collect(),
            kv_caches: graph.kv_caches().iter().map(|&cache| (cache, GPU)).collect(),
            recurrent_states: graph.recurrent_states().iter().map(|&recurrent| (recurrent, GPU)).collect(),
        };
        share.deal_layers(graph, &layers);
        for (nodes, &side) in layers.iter().zip(&share.layers).filter(|(_, side)| **side != GPU) {
            for node in *nodes {
                for weight in held_weights(node) {
                    share.weights.entry(weight.identity()).or_insert(side);
                }
                if let Op::KvCache { cache, append: Some(_) } = node.op {
                    share.kv_caches[cache.0].1 = side;
                } else if let Some(recurrent) = node.op.recurrent_state() {
                    share.recurrent_states[recurrent.0].1 = side;
                }
            }
        }
        share
    }

    /// Gives each layer that has no side yet to the GPU in whose part of the remaining weights its middle lies.
    fn deal_layers(&mut self, graph: &Graph, layers: &[&[Node]]) {
        let bytes_of = |nodes: &[Node]| {
            let left = nodes
                .iter()
                .flat_map(held_weights)
                .filter(|weight| !self.weights.contains_key(&weight.identity()));
            left.map(|weight| weight.bytes().len() as f64).sum::<f64>()
        };
        let (taken, rest) = layers.split_at(self.layers.len());
        let all = bytes_of(&graph.nodes()[taken.iter().map(|layer| layer.len()).sum()..]);
        let mut before = 0.0;
        for layer in rest {
            let middle = (before + bytes_of(layer) / 2.0) / all;
            before += bytes_of(layer);
            let mut end = 0.0;
            let reaches = |&side: &usize| {
                end += self.parts[side];
                middle < end
            };
            self.layers.push((CPU + 1..self.parts.len()).find(reaches).unwrap_or(GPU));
        }
    }

    /// A side's part of the GPUs' memory.
    pub fn part_of(&self, side: usize) -> f64 {
        self.parts[side]
    }

    /// What a side other than the first GPU has, if anything.
    pub fn describe(&self, side: usize) -> Option<String> {
        let layers = |count: usize| format!("{count} layer{}", if count == 1 { "" } else { "s" });
        let experts = if side == CPU { self.expert_layers } else { 0 };
        Some(match (experts, self.layers.iter().filter(|&&own| own == side).count()) {
            (0, 0) => return None,
            (experts, 0) => format!("the experts of {}", layers(experts)),
            (0, whole) => layers(whole),
            (_, whole) => format!("all experts and {}", layers(whole)),
        })
    }

    /// Whether a state is the model's. Any other, such as a draft model's, is wholly on the first GPU.
    pub fn divides(&self, layout: &StateLayout) -> bool {
        layout.kv_caches.iter().take(self.kv_caches.len()).eq(self.kv_caches.iter().map(|(cache, _)| cache))
    }

    /// The side of each of so many KV caches and recurrent states. Those that a drafter added are on the GPU.
    pub fn sides(&self, kv_caches: usize, recurrent_states: usize, is_divided: bool) -> [Vec<usize>; 2] {
        let side = |found: Option<usize>| if is_divided { found.unwrap_or(GPU) } else { GPU };
        [
            (0..kv_caches).map(|cache| side(self.kv_caches.get(cache).map(|(_, side)| *side))).collect(),
            (0..recurrent_states)
                .map(|recurrent| side(self.recurrent_states.get(recurrent).map(|(_, side)| *side)))
                .collect(),
        ]
    }

    /// Each side's part of a state.
    pub fn layouts(&self, layout: &StateLayout) -> Vec<StateLayout> {
        let [kv_caches, recurrent_states] =
            self.sides(layout.kv_caches.len(), layout.recurrent_states.len(), self.divides(layout));
        let stages = Stages { nodes: &[], kv_caches: &kv_caches, recurrent_states: &recurrent_states };
        (0..self.parts.len()).map(|side| stages.layout(layout, side)).collect()
    }

    /// A node is where its state or its weights are. Any other stays beside the node before it.
    pub fn stages(&self, graph: &Graph, is_divided: bool) -> Vec<Stage> {
        let [kv_caches, recurrent_states] =
            self.sides(graph.kv_caches().len(), graph.recurrent_states().len(), is_divided);
        let pinned = |node: &Node| match node.op {
            Op::KvCache { cache, append } => append.map(|_| kv_caches[cache.0]),
            Op::Attend { cache, .. } | Op::AttendLatent { recent: cache, .. } | Op::Select { cache, .. } => {
                Some(kv_caches[graph.kv_cache_of(cache).0.0])
            }
            _ => node.op.recurrent_state().map(|recurrent| recurrent_states[recurrent.0]).or_else(|| {
                let weight = *held_weights(node).first()?;
                Some(self.weights.get(&weight.identity()).copied().unwrap_or(GPU))
            }),
        };
        let mut side = graph.nodes().iter().find_map(pinned).unwrap_or(GPU);
        let place = |node| {
            side = pinned(node).unwrap_or(side);
            side
        };
        let nodes: Vec<usize> = graph.nodes().iter().map(place).collect();
        Stages { nodes: &nodes, kv_caches: &kv_caches, recurrent_states: &recurrent_states }.of(graph)
    }
}
