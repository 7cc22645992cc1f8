//! Graphs made from graphs, so that no device needs to know of layer ranges or unwanted values.

use std::collections::HashMap;
use std::ops::Range;

use crate::{Graph, KvCacheId, Node, Op, RecurrentId, Rows, Tap, ValueId, Weight};

/// Where to read what a weight multiplies.
#[derive(Clone, Debug)]
pub struct MatmulInput {
    /// Slices of one tensor share its name, and each is listed.
    pub weight: Weight,
    /// A row holds one run of the weight's columns, or one for each chosen expert.
    pub input: Tap,
    /// 1 for a plain matrix.
    pub experts: usize,
    /// A row holds the numbers of its experts, and then as many shares.
    pub route: Option<Tap>,
}

impl Graph {
    /// The graph with only the `wanted` taps, and only the work that they, the output and the state
    /// need. What follows the last attention is then computed for the output rows alone.
    pub fn with_taps(&self, wanted: &[Tap]) -> Self {
        let taps = self.taps.iter().filter(|(tap, _)| wanted.contains(tap)).copied().collect();
        Self { taps, ..self.clone() }.pruned()
    }

    /// The graph with a tap on what each `wanted` weight multiplies, and no others.
    pub fn with_matmul_inputs(&self, wanted: impl Fn(&Weight) -> bool) -> (Self, Vec<MatmulInput>) {
        let mut tapped = Self { taps: Vec::new(), ..self.clone() };
        let mut tap = |id: ValueId| {
            if tapped.tapped(Tap::Value(id.0)).is_none() {
                tapped.taps.push((Tap::Value(id.0), id));
            }
            Tap::Value(id.0)
        };
        let mut inputs = Vec::new();
        for node in &self.nodes {
            let (x, weight, experts, route) = match &node.op {
                Op::Matmul { x, weight } => (x, weight, 1, None),
                Op::RoutedMatmul { x, route, weight, experts } => (x, weight, *experts, Some(*route)),
                _ => continue,
            };
            if wanted(weight) {
                let (input, route) = (tap(*x), route.map(&mut tap));
                inputs.push(MatmulInput { weight: weight.clone(), input, experts, route });
            }
        }
        (tapped.pruned(), inputs)
    }

    /// The graph with other matrices, tables and gains, of the same shapes, wherever `replacement` gives one.
    pub fn with_weights(&self, mut replacement: impl FnMut(&Weight) -> Option<Weight>) -> Self {
        let mut changed = self.clone();
        for node in &mut changed.nodes {
            if let Op::Matmul { weight, .. }
            | Op::RoutedMatmul { weight, .. }
            | Op::RmsNorm { gain: weight, .. }
            | Op::Embed { table: Some(weight) }
            | Op::Lookup { table: weight, .. } = &mut node.op
                && let Some(other) = replacement(weight)
            {
                assert_eq!([other.rows(), other.columns()], [weight.rows(), weight.columns()], "{weight:?}");
                *weight = other;
            }
        }
        changed
    }

    /// These layers alone, with a state of their own. Unless they are the first, they take every row
    /// as a ready embedding; unless they are the last, their output is every row of the last of them.
    /// `None` if the range is empty, goes past the graph's [`Tap::Block`]s, or needs more of the layers
    /// before it than their last rows.
    pub fn layers(&self, layers: Range<usize>) -> Option<Self> {
        let block = |layer| self.tapped(Tap::Block(layer));
        let end = block(layers.clone().next_back()?)?;
        let mut part = self.clone();
        if block(layers.end).is_some() {
            part.output = end;
        }
        let first = match layers.start.checked_sub(1) {
            Some(before) => {
                let input = block(before)?.0;
                part.nodes[input].op = Op::Embed { table: None };
                input + 1
            }
            None => 0,
        };
        let inside = first..=part.output.0;
        part.taps.retain(|(_, id)| inside.contains(&id.0));
        part.kv_caches.clear();
        part.recurrent_states.clear();
        for (index, node) in part.nodes.iter_mut().enumerate() {
            if !inside.contains(&index) && node.op.writes_state() {
                // Pruning drops this stand-in, unless the range depends on state outside it.
                node.op = Op::Embed { table: None };
            } else if let Some(state) = node.op.recurrent_state_mut() {
                part.recurrent_states.push(self.recurrent_states[state.0]);
                *state = RecurrentId(part.recurrent_states.len() - 1);
            } else if let Op::KvCache { cache, .. } = &mut node.op {
                part.kv_caches.push(self.kv_caches[cache.0]);
                *cache = KvCacheId(part.kv_caches.len() - 1);
            }
        }
        let part = part.pruned();
        (part.nodes.iter().filter(|node| matches!(node.op, Op::Embed { .. })).count() == 1).then_some(part)
    }

    /// The rows of each value that something reads, if any.
    pub(crate) fn needed_rows(&self) -> Vec<Option<Rows>> {
        let mut needed = vec![None; self.nodes.len()];
        for id in self.kept() {
            needed[id.0] = Some(self.node(id).rows);
        }
        for (index, node) in self.nodes.iter().enumerate().rev() {
            if node.op.writes_state() {
                needed[index] = Some(Rows::All);
            }
            let Some(rows) = &mut needed[index] else { continue };
            if !node.op.is_row_wise() {
                *rows = node.rows;
            }
            let rows = *rows;
            for input in node.op.inputs() {
                if needed[input.0] != Some(Rows::All) {
                    needed[input.0] = Some(rows);
                }
            }
        }
        needed
    }

    fn pruned(&self) -> Self {
        let mut nodes = Vec::new();
        let mut moved = HashMap::new();
        for (index, (node, rows)) in self.nodes.iter().zip(self.needed_rows()).enumerate() {
            let Some(rows) = rows else { continue };
            let mut op = node.op.clone();
            for input in op.inputs_mut() {
                *input = moved.get(&(*input, rows)).copied().unwrap_or_else(|| {
                    let gather = Op::OutputRows { x: moved[&(*input, Rows::All)] };
                    nodes.push(Node { op: gather, width: self.node(*input).width, rows });
                    *moved.entry((*input, rows)).or_insert(ValueId(nodes.len() - 1))
                });
            }
            let id = if let Op::OutputRows { x } = op {
                x
            } else {
                nodes.push(Node { op, width: node.width, rows });
                ValueId(nodes.len() - 1)
            };
            moved.insert((ValueId(index), rows), id);
        }
        let new_id = |id: ValueId| moved[&(id, self.node(id).rows)];
        let taps = self.taps.iter().map(|&(tap, id)| (tap, new_id(id))).collect();
        Self {
            nodes,
            kv_caches: self.kv_caches.clone(),
            recurrent_states: self.recurrent_states.clone(),
            taps,
            output: new_id(self.output),
        }
    }
}
