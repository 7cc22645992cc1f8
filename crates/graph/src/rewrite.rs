//! Graphs made from graphs, so that no device needs to know of unwanted values.

use std::collections::HashMap;

use crate::{Graph, Node, Op, Rows, Tap, ValueId, Weight};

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
                let input = tap(*x);
                let route = route.map(&mut tap);
                inputs.push(MatmulInput { weight: weight.clone(), input, experts, route });
            }
        }
        (tapped.pruned(), inputs)
    }

    /// The same nodes, with a [`Tap::Value`] on each of these and on each that has a tap.
    pub fn also_tapping(&self, values: Vec<ValueId>) -> Self {
        let mut tapped = Self { taps: Vec::new(), ..self.clone() };
        // Pruning renumbers values, so an old tap's name may be another value's number.
        for id in self.taps.iter().map(|(_, id)| *id).chain(values) {
            if tapped.tapped(Tap::Value(id.0)).is_none() {
                tapped.taps.push((Tap::Value(id.0), id));
            }
        }
        tapped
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
                *weight = other.with_folding(weight.folding().cloned());
            }
        }
        changed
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
