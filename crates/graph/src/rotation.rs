//! Turns keys and values before they are stored in 8 bits. A few large channels would set a head's step,
//! and a rotation spreads them over the rest.
//! Invariant: queries turn with their keys and results turn back, so only rounding changes the output.

use std::collections::HashMap;

use crate::{Graph, Node, Op, Rows, ValueId};

/// Longer runs gain little, and a GPU reads a whole run for each channel.
const LONGEST_RUN: usize = 64;

#[derive(Default)]
struct Rewritten {
    nodes: Vec<Node>,
    turned: HashMap<(ValueId, usize), ValueId>,
}

impl Rewritten {
    fn push(&mut self, node: Node) -> ValueId {
        self.nodes.push(node);
        ValueId(self.nodes.len() - 1)
    }

    fn turn(&mut self, x: ValueId, head: usize) -> ValueId {
        let run = 1 << head.trailing_zeros().min(LONGEST_RUN.ilog2());
        if let Some(&known) = self.turned.get(&(x, run)) {
            return known;
        }
        let id = self.push(Node {
            op: Op::Rotate { x, run, signs: None },
            width: self.nodes[x.0].width,
            rows: Rows::All,
        });
        self.turned.insert((x, run), id);
        id
    }
}

impl Graph {
    /// The same function, with KV caches that hold rotated entries.
    pub fn rotated(&self) -> Self {
        let mut graph = Rewritten::default();
        let mut moved = Vec::<ValueId>::new();
        for node in &self.nodes {
            let mut op = node.op.clone();
            for input in op.inputs_mut() {
                *input = moved[input.0];
            }
            let shape = match node.op {
                Op::KvCache { cache, .. } => Some(self.kv_caches[cache.0]),
                Op::Attend { cache, .. }
                | Op::AttendLatent { recent: cache, .. }
                | Op::Select { cache, .. } => Some(self.kv_cache_of(cache).1),
                _ => None,
            };
            // No run may straddle the end of a latent cache's values.
            let key_dim = shape.map_or(0, |shape| shape.key_dim | shape.latent_values);
            let value_dim = shape.filter(|shape| !shape.is_latent()).map_or(key_dim, |shape| shape.value_dim);
            match &mut op {
                Op::KvCache { append: Some((keys, values)), .. } => {
                    *keys = graph.turn(*keys, key_dim);
                    *values = graph.turn(*values, value_dim);
                }
                Op::Attend { q, .. } | Op::AttendLatent { q, .. } | Op::Select { q, .. } => {
                    *q = graph.turn(*q, key_dim)
                }
                _ => {}
            }
            let attends = matches!(op, Op::Attend { .. } | Op::AttendLatent { .. });
            let id = graph.push(Node { op, ..*node });
            moved.push(if attends { graph.turn(id, value_dim) } else { id });
        }
        let taps = self.taps.iter().map(|&(tap, id)| (tap, moved[id.0])).collect();
        Self { nodes: graph.nodes, taps, output: moved[self.output.0], ..self.clone() }
    }
}

#[cfg(test)]
mod tests {
    use hf2q_quant::BlockType::F32;

    use crate::check::{Random, Trial, decoder, indexed, nmse, sparse};
    use crate::{Graph, Interpreter, KvType, Mask, Weight};

    fn run(graph: &Graph, kv_type: KvType) -> Vec<f32> {
        Trial::new(&Interpreter, graph, kv_type).unwrap().run(&[vec![30], vec![2]]).unwrap().swap_remove(0)
    }

    #[test]
    fn rotating_changes_no_result() {
        for graph in [decoder(F32), sparse(), indexed()] {
            assert!(nmse(&run(&graph.rotated(), KvType::F32), &run(&graph, KvType::F32)) < 1e-9);
        }
    }

    #[test]
    fn rotating_spares_the_channels_beside_a_large_one() {
        let mut offsets = [0.0; 64];
        offsets[5] = 60.0;
        let offsets = Weight::encode("offsets", F32, [1, 64], &offsets);
        let mixer = Random::new(1).matrix(F32, [64, 64]);
        let graph = Graph::build(|g| {
            let x = g.input(64);
            x.matmul(&mixer).attend(g.kv_cache(x.bias(Some(&offsets)), x), Mask::Causal)
        });
        let error = |rounded: &Graph| nmse(&run(rounded, KvType::Q8), &run(&graph, KvType::F32));
        assert!(10.0 * error(&graph.rotated()) < error(&graph));
    }
}
