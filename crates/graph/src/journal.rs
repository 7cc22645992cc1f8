//! Takes a recurrent state back to a row inside a step. A recurrent state cannot be cut like a KV cache. So what
//! entered it is kept, and the rows that are to stay go through its operations again, which read no large weight.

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
        let is_recurrent = |id: &ValueId| self.node(*id).op.recurrent_state().is_some();
        let mut tapped = self.clone();
        let mut entries = Vec::new();
        let mut width = 0;
        let mut nodes = vec![Node { op: Op::Embed { table: None }, width: 0, rows: Rows::All }];
        let mut moved = HashMap::new();
        for id in (0..self.nodes.len()).map(ValueId).filter(is_recurrent) {
            let mut node = self.node(id).clone();
            for input in node.op.inputs_mut() {
                let source = *input;
                *input = *moved.entry(source).or_insert_with(|| {
                    let tap = Tap::Value(source.0);
                    let own_width = self.node(source).width;
                    tapped.taps.push((tap, source));
                    entries.push((tap, own_width));
                    let channels = width..width + own_width;
                    width = channels.end;
                    // The run is the input's width, which is known only at the end.
                    let op = Op::Slice { x: ValueId(0), run: 0, channels };
                    nodes.push(Node { op, width: own_width, rows: Rows::All });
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
