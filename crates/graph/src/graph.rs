//! A finished forward pass: nodes in the order that they run.

use std::collections::HashSet;
use std::fmt;

use crate::{KvCacheId, KvCacheShape, Node, Op, ValueId, Weight};

/// A name for a value that can be read after a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Tap {
    /// The rows as they enter the first layer.
    Embedding,
    /// The rows as they leave a layer. A graph is cut between devices at these.
    Block(usize),
    /// A value inside a layer.
    Stage(usize, &'static str),
    Named(&'static str),
    /// A value that [`Graph::with_matmul_inputs`] has tapped.
    Value(usize),
}

impl fmt::Display for Tap {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Embedding => f.write_str("embedding"),
            Self::Block(layer) => write!(f, "block_{layer}"),
            Self::Stage(layer, name) => write!(f, "block_{layer}_{name}"),
            Self::Value(number) => write!(f, "value_{number}"),
            Self::Named(name) => f.write_str(name),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Graph {
    pub(crate) nodes: Vec<Node>,
    pub(crate) kv_caches: Vec<KvCacheShape>,
    pub(crate) recurrent_states: Vec<usize>,
    pub(crate) taps: Vec<(Tap, ValueId)>,
    pub(crate) output: ValueId,
}

impl Graph {
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    pub fn node(&self, id: ValueId) -> &Node {
        &self.nodes[id.0]
    }

    pub fn kv_caches(&self) -> &[KvCacheShape] {
        &self.kv_caches
    }

    /// The f32 values in each recurrent state.
    pub fn recurrent_states(&self) -> &[usize] {
        &self.recurrent_states
    }

    /// The KV cache that a `KvCache` node stands for, such as the one that an `Attend` node reads.
    pub fn kv_cache_of(&self, id: ValueId) -> (KvCacheId, KvCacheShape) {
        match self.node(id).op {
            Op::KvCache { cache, .. } => (cache, self.kv_caches[cache.0]),
            _ => unreachable!("the builder attends only to KV caches"),
        }
    }

    /// The values that a plan keeps readable. [`Graph::with_taps`] drops those that nobody wants.
    pub fn taps(&self) -> &[(Tap, ValueId)] {
        &self.taps
    }

    pub fn tapped(&self, tap: Tap) -> Option<ValueId> {
        self.taps.iter().find(|(name, _)| *name == tap).map(|(_, id)| *id)
    }

    pub fn output(&self) -> ValueId {
        self.output
    }

    /// The values that outlive a step: the output and the taps.
    pub fn kept(&self) -> Vec<ValueId> {
        self.taps.iter().map(|(_, id)| *id).chain([self.output]).collect()
    }

    /// For each value, how often it is read. Outliving the step counts as a read, so a planner may
    /// fuse away any value whose count is 1.
    pub fn read_counts(&self) -> Vec<usize> {
        let mut counts = vec![0; self.nodes.len()];
        for id in self.nodes.iter().flat_map(|node| node.op.inputs()).chain(self.kept()) {
            counts[id.0] += 1;
        }
        counts
    }

    /// Each weight once, however many nodes use it.
    pub fn weights(&self) -> impl Iterator<Item = &Weight> {
        let mut seen = HashSet::new();
        self.nodes
            .iter()
            .flat_map(|node| node.op.weights())
            .filter(move |weight| seen.insert(weight.identity()))
    }

    pub fn weight_bytes(&self) -> u64 {
        self.weights().map(|weight| weight.bytes().len() as u64).sum()
    }

    /// Whether every weight is f32, so that the whole pass should be.
    pub fn is_f32(&self) -> bool {
        // A table of experts' numbers holds integers.
        let computed = self.nodes.iter().filter(|node| !matches!(node.op, Op::Lookup { .. }));
        computed.flat_map(|node| node.op.weights()).all(|weight| weight.ty() == hf2q_quant::BlockType::F32)
    }
}
