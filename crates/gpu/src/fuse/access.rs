//! Finds the values that tasks read, so that no other is stored.

use std::collections::HashSet;

use hf2q_graph::{Graph, Op, ValueId};

use crate::task::{Products, Task};

pub fn store_only_what_is_read(graph: &Graph, inlined: &[bool], tasks: &mut [Task]) {
    let reads = tasks.iter().flat_map(|task| reads_of(graph, inlined, task));
    let needed: HashSet<ValueId> = reads.chain(graph.kept()).collect();
    tasks
        .iter_mut()
        .flat_map(Task::tails_mut)
        .for_each(|tail| tail.is_stored &= needed.contains(&tail.value));
}

fn reads_of(graph: &Graph, inlined: &[bool], task: &Task) -> Vec<ValueId> {
    let op = |id: ValueId| &graph.node(id).op;
    let mut wanted = match task {
        Task::Stage(operand) => vec![operand.x],
        Task::Group(routed, _) | Task::Products { kind: Products::Routed(routed), .. } => vec![routed.route],
        Task::AttendSpans(id) | Task::Alone(id) => op(*id).inputs(),
        Task::Map(_) | Task::Norms(_) | Task::Products { .. } => Vec::new(),
    };
    let origins: Vec<ValueId> = task.tails().iter().flat_map(|tail| tail.origins.clone()).collect();
    for &origin in &origins {
        // A product reads its operand instead, and attention's merge the spans' results.
        if matches!(
            op(origin),
            Op::RmsNorm { .. } | Op::LayerNorm { .. } | Op::Conv { .. } | Op::Compress { .. }
        ) {
            wanted.extend(op(origin).inputs());
        }
    }
    for tail in task.tails().iter().filter(|tail| !origins.contains(&tail.value)) {
        wanted.extend(if tail.is_copy { vec![tail.value] } else { op(tail.value).inputs() });
    }

    let mut reads = Vec::new();
    while let Some(id) = wanted.pop() {
        if inlined[id.0] {
            wanted.extend(op(id).inputs());
        } else if !origins.contains(&id) {
            reads.push(id);
        }
    }
    reads
}
