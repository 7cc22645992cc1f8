//! Decides which parts of a model the CPU keeps. Experts go first, a layer's at a time, since a token reads few of
//! them. Whole layers follow, from the first on, with their state. The output head always stays on the GPU.

use std::collections::HashSet;
use std::fmt;

use hf2q_graph::{Graph, KvCacheShape, Node, Op, Stage, Stages, StateLayout, Tap, Weight};

use super::{CPU, GPU};

pub struct CpuShare {
    expert_layers: usize,
    whole_layers: usize,
    weights: HashSet<u64>,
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

impl CpuShare {
    pub fn most_moves(graph: &Graph) -> usize {
        layers(graph).iter().map(|layer| 1 + usize::from(layer.iter().any(is_of_experts))).sum()
    }

    /// A move takes one layer's experts off the GPU or, when none are left, the rest of one layer.
    pub fn new(graph: &Graph, moves: usize) -> Self {
        let layers = layers(graph);
        let mixtures: Vec<_> =
            layers.iter().filter(|layer| layer.iter().any(is_of_experts)).take(moves).collect();
        let whole = &layers[..layers.len().min(moves - mixtures.len())];
        let experts = mixtures.iter().flat_map(|layer| layer.iter().filter(|node| is_of_experts(node)));
        let weights = experts.chain(whole.iter().copied().flatten()).flat_map(held_weights);
        let mut share = Self {
            expert_layers: mixtures.len(),
            whole_layers: whole.len(),
            weights: weights.map(Weight::identity).collect(),
            kv_caches: graph.kv_caches().iter().map(|&cache| (cache, GPU)).collect(),
            recurrent_states: graph.recurrent_states().iter().map(|&recurrent| (recurrent, GPU)).collect(),
        };
        for node in whole.iter().copied().flatten() {
            if let Op::KvCache { cache, .. } = node.op {
                share.kv_caches[cache.0].1 = CPU;
            } else if let Some(recurrent) = node.op.recurrent_state() {
                share.recurrent_states[recurrent.0].1 = CPU;
            }
        }
        share
    }

    /// Whether a state is the model's. Any other, such as a draft model's, is wholly on the GPU.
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
    pub fn layouts(&self, layout: &StateLayout) -> [StateLayout; 2] {
        let [kv_caches, recurrent_states] =
            self.sides(layout.kv_caches.len(), layout.recurrent_states.len(), self.divides(layout));
        [GPU, CPU].map(|side| {
            Stages { nodes: &[], kv_caches: &kv_caches, recurrent_states: &recurrent_states }
                .layout(layout, side)
        })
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
                Some(if self.weights.contains(&weight.identity()) { CPU } else { GPU })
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

impl fmt::Display for CpuShare {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let layers = |count: usize| format!("{count} layer{}", if count == 1 { "" } else { "s" });
        match (self.expert_layers, self.whole_layers) {
            (experts, 0) => write!(f, "the experts of {}", layers(experts)),
            (0, whole) => f.write_str(&layers(whole)),
            (_, whole) => write!(f, "all experts and {}", layers(whole)),
        }
    }
}
