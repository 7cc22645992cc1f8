//! Takes a recurrent state back into a step. A recurrent state cannot be cut like a KV cache, so what entered it is kept, and the rows
//! that are to stay go through its operations again, which read no large weight.

use std::collections::HashMap;

use crate::{Graph, Node, Op, Rows, Tap, ValueId};

#[derive(Clone, Debug)]
pub struct Journal {
    /// What enters the recurrent states, with each one's width.
    pub entries: Vec<(Tap, usize)>,
    /// Writes every recurrent state, and nothing else. A row of its input is a row of each entry, one after another.
    pub replay: Graph,
}

impl Graph {
    /// This graph with a tap on each entry of its journal, if it has a recurrent state.
    pub fn journaled(&self) -> Option<(Self, Journal)> {
        let folding = |id: ValueId| self.node(id).op.clone().recurrent_state_mut().is_some();
        let (mut tapped, mut entries, mut width) = (self.clone(), Vec::new(), 0);
        let mut nodes = vec![Node { op: Op::Embed { table: None }, width: 0, rows: Rows::All }];
        let mut moved = HashMap::new();
        for id in (0..self.nodes.len()).map(ValueId).filter(|&id| folding(id)) {
            let mut node = self.node(id).clone();
            for input in node.op.inputs_mut() {
                let source = *input;
                *input = *moved.entry(source).or_insert_with(|| {
                    let (tap, own) = (Tap::Value(source.0), self.node(source).width);
                    tapped.taps.push((tap, source));
                    entries.push((tap, own));
                    width += own;
                    let op = Op::Slice { x: ValueId(0), run: 0, channels: width - own..width };
                    nodes.push(Node { op, width: own, rows: Rows::All });
                    ValueId(nodes.len() - 1)
                });
            }
            nodes.push(node);
            moved.insert(id, ValueId(nodes.len() - 1));
        }
        if entries.is_empty() {
            return None;
        }
        nodes[0].width = width;
        for node in &mut nodes {
            if let Op::Slice { run, .. } = &mut node.op {
                *run = width;
            }
        }
        let last = ValueId(nodes.len() - 1);
        nodes.push(Node { op: Op::OutputRows { x: last }, width: nodes[last.0].width, rows: Rows::Output });
        let output = ValueId(nodes.len() - 1);
        let replay = Self {
            nodes,
            kv_caches: Vec::new(),
            recurrent_states: self.recurrent_states.clone(),
            taps: Vec::new(),
            output,
        };
        Some((tapped, Journal { entries, replay }))
    }
}
