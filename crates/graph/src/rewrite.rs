//! Graphs made from graphs, so that no device needs to know of layer ranges or unwanted values.

use std::collections::HashMap;
use std::ops::Range;

use crate::{Graph, LogId, Node, Op, Rows, Tap, ValueId};

impl Graph {
    /// The graph with only the `wanted` taps, and only the work that they, the output and the state
    /// need. What follows the last attention is then computed for the output rows alone.
    pub fn with_taps(&self, wanted: &[Tap]) -> Self {
        let taps = self.taps.iter().filter(|(tap, _)| wanted.contains(tap)).copied().collect();
        Self { taps, ..self.clone() }.pruned()
    }

    /// These layers alone, with a state of their own. Unless they are the first, they take every row
    /// as a ready embedding; unless they are the last, their output is every row of the last of them.
    /// `None` if the range is empty or goes past the graph's [`Tap::Block`]s.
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
        part.logs.clear();
        for (index, node) in part.nodes.iter_mut().enumerate() {
            let Op::Log { log, append } = &mut node.op else { continue };
            if inside.contains(&index) {
                part.logs.push(self.logs[log.0]);
                *log = LogId(part.logs.len() - 1);
            } else {
                *append = None;
            }
        }
        Some(part.pruned())
    }

    /// The rows of each value that something reads, if any.
    fn needed_rows(&self) -> Vec<Option<Rows>> {
        let mut needed = vec![None; self.nodes.len()];
        for id in self.kept() {
            needed[id.0] = Some(self.node(id).rows);
        }
        for (index, node) in self.nodes.iter().enumerate().rev() {
            if matches!(node.op, Op::Log { append: Some(_), .. }) {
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
        Self { nodes, logs: self.logs.clone(), taps, output: new_id(self.output) }
    }
}
