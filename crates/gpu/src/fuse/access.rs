//! Finds the stored values that each task touches.

use std::collections::HashSet;

use hf2q_graph::{Access, Graph, Op, ValueId};

use crate::task::{Products, Task};

/// Also stops tails from storing what nothing reads.
pub fn settle(graph: &Graph, inlined: &[bool], tasks: &mut [Task]) -> Vec<Access> {
    let reads: Vec<Vec<ValueId>> = tasks.iter().map(|task| reads_of(graph, inlined, task)).collect();
    let needed: HashSet<ValueId> = reads.iter().flatten().copied().chain(graph.kept()).collect();
    let access = |(task, reads): (&mut Task, Vec<ValueId>)| {
        task.tails_mut().iter_mut().for_each(|tail| tail.is_stored &= needed.contains(&tail.value));
        let writes = match task {
            Task::Alone(id) => vec![*id],
            _ => task.tails().iter().filter(|tail| tail.is_stored).map(|tail| tail.value).collect(),
        };
        Access { reads, writes }
    };
    tasks.iter_mut().zip(reads).map(access).collect()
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
