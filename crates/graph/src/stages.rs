//! Cuts a graph into stages that several devices run in turn. What a stage needs from earlier ones comes side by side
//! in its ready rows, and what later ones need leaves through taps.
//! Invariant: the stages compute each node of the graph once, in its order.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use crate::{Batch, Graph, KvCacheId, Node, Op, RecurrentId, Rows, StateLayout, Tap, ValueId};

pub struct Stage {
    pub side: usize,
    pub graph: Graph,
    /// The values that a ready row holds, by their numbers in the whole graph. The first stage has none.
    pub imports: Vec<ValueId>,
    /// The values to read after it, each under [`Tap::Value`] of its number in the whole graph.
    pub exports: Vec<ValueId>,
}

/// Where a graph's nodes and state are.
/// Each side has a state of its own, with its KV caches and recurrent states in their order.
pub struct Stages<'a> {
    /// The side of each node, KV cache and recurrent state, which is the number of a device.
    /// What touches a KV cache or a recurrent state must be on its side.
    pub nodes: &'a [usize],
    pub kv_caches: &'a [usize],
    pub recurrent_states: &'a [usize],
}

impl Stages<'_> {
    /// One side's part of a state.
    pub fn layout(&self, whole: &StateLayout, side: usize) -> StateLayout {
        let kv_caches = on_side(&whole.kv_caches, self.kv_caches, side);
        let recurrent_states = on_side(&whole.recurrent_states, self.recurrent_states, side);
        StateLayout { kv_caches, recurrent_states, ..*whole }
    }

    /// The last stage's output is the graph's.
    pub fn of(&self, graph: &Graph) -> Vec<Stage> {
        let mut ranges: Vec<Range<usize>> = Vec::new();
        for run in self.nodes.chunk_by(|a, b| a == b) {
            let first = ranges.last().map_or(0, |range| range.end);
            ranges.push(first..first + run.len());
        }
        let earlier = |range: &Range<usize>| {
            let inputs = graph.nodes[range.clone()].iter().flat_map(|node| node.op.inputs());
            let output = (range.end == graph.nodes.len()).then_some(graph.output);
            inputs
                .chain(output)
                .filter(|&id| id.0 < range.start || only_names_a_cache(graph, id))
                .collect::<BTreeSet<_>>()
        };
        let needs: Vec<_> = ranges.iter().map(earlier).collect();
        let tapped = graph.taps.iter().map(|(_, id)| id);
        let wanted: BTreeSet<ValueId> = needs.iter().flatten().chain(tapped).copied().collect();
        ranges
            .into_iter()
            .zip(needs)
            .map(|(range, needs)| self.stage(graph, range, &needs, &wanted))
            .collect()
    }

    fn stage(
        &self,
        graph: &Graph,
        range: Range<usize>,
        needs: &BTreeSet<ValueId>,
        wanted: &BTreeSet<ValueId>,
    ) -> Stage {
        let side = self.nodes[range.start];
        let is_value = |id: &ValueId| !matches!(graph.node(*id).op, Op::KvCache { .. });
        let imports: Vec<ValueId> = needs.iter().copied().filter(is_value).collect();
        let run = imports.iter().map(|&id| graph.node(id).width).sum::<usize>().max(1);
        let place = |sides: &[usize], index: usize| sides[..index].iter().filter(|&&own| own == side).count();

        let mut nodes = Vec::new();
        let mut moved = BTreeMap::new();
        let mut end = 0;
        let mut push = |op, width, rows| {
            nodes.push(Node { op, width, rows });
            ValueId(nodes.len() - 1)
        };
        if range.start > 0 {
            push(Op::Embed { table: None }, run, Rows::All);
        }
        for &id in needs {
            let Node { width, rows, ref op } = *graph.node(id);
            end += width;
            let own = match *op {
                Op::KvCache { cache, .. } => push(
                    Op::KvCache { cache: KvCacheId(place(self.kv_caches, cache.0)), append: None },
                    width,
                    rows,
                ),
                _ => {
                    let x =
                        push(Op::Slice { x: ValueId(0), run, channels: end - width..end }, width, Rows::All);
                    if rows == Rows::Output { push(Op::OutputRows { x }, width, rows) } else { x }
                }
            };
            moved.insert(id, own);
        }
        for index in range.clone().filter(|&index| !only_names_a_cache(graph, ValueId(index))) {
            let Node { width, rows, mut op } = graph.nodes[index].clone();
            for input in op.inputs_mut() {
                *input = moved[input];
            }
            if let Some(state) = op.recurrent_state_mut() {
                *state = RecurrentId(place(self.recurrent_states, state.0));
            } else if let Op::KvCache { cache, .. } = &mut op {
                *cache = KvCacheId(place(self.kv_caches, cache.0));
            }
            moved.insert(ValueId(index), push(op, width, rows));
        }

        let inside = ValueId(range.start)..ValueId(range.end);
        let exports: Vec<ValueId> = wanted.range(inside).copied().filter(is_value).collect();
        let output = if range.end == graph.nodes.len() {
            moved[&graph.output]
        } else {
            exports.last().map_or(ValueId(0), |last| moved[last])
        };
        let graph = Graph {
            nodes,
            kv_caches: on_side(&graph.kv_caches, self.kv_caches, side),
            recurrent_states: on_side(&graph.recurrent_states, self.recurrent_states, side),
            taps: exports.iter().map(|id| (Tap::Value(id.0), moved[id])).collect(),
            output,
        };
        Stage { side, graph, imports, exports }
    }
}

/// Such a node is made anew in each stage that reads it, so its own side does not matter.
fn only_names_a_cache(graph: &Graph, id: ValueId) -> bool {
    matches!(graph.node(id).op, Op::KvCache { append: None, .. })
}

fn on_side<T: Copy>(items: &[T], sides: &[usize], side: usize) -> Vec<T> {
    items.iter().zip(sides).filter(|(_, own)| **own == side).map(|(item, _)| *item).collect()
}

impl Stage {
    /// Turns a copy of a step's batch into this stage's. `value` gives an earlier stage's export.
    pub fn feed<'a>(&self, whole: &Graph, batch: &mut Batch, value: impl Fn(ValueId) -> &'a [f32]) {
        let rows = batch.row_count(Rows::All);
        let run = self.graph.nodes[0].width;
        let mut ready = std::mem::take(&mut batch.ready_values);
        ready.clear();
        ready.resize(rows * run, 0.0);
        let mut first = 0;
        for &id in &self.imports {
            let node = whole.node(id);
            for (nth, values) in value(id).chunks_exact(node.width).enumerate() {
                let row = if node.rows == Rows::Output { batch.outputs()[nth] as usize } else { nth };
                ready[row * run + first..][..node.width].copy_from_slice(values);
            }
            first += node.width;
        }
        batch.ready_values = ready;
        batch.ready_rows.clear();
        batch.ready_rows.extend(0..rows as u32);
    }
}
