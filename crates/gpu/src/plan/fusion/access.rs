//! Finds the values that tasks read, so that no other is stored.

use std::collections::HashSet;

use hf2q_graph::{Graph, Op, ValueId};

use crate::kernels::task::{FusedTask, MatmulKind};

pub fn store_only_what_is_read(graph: &Graph, inlined: &[bool], tasks: &mut [FusedTask]) {
    let reads = tasks.iter().flat_map(|task| reads_of(graph, inlined, task));
    let needed: HashSet<ValueId> = reads.chain(graph.kept()).collect();
    for epilogue in tasks.iter_mut().flat_map(FusedTask::epilogues_mut) {
        epilogue.is_stored &= needed.contains(&epilogue.value);
    }
}

fn reads_of(graph: &Graph, inlined: &[bool], task: &FusedTask) -> Vec<ValueId> {
    let op = |id: ValueId| &graph.node(id).op;
    let mut wanted = match task {
        FusedTask::Stage(operand) => vec![operand.x],
        FusedTask::Group(routed, _)
        | FusedTask::Fetch(routed, _)
        | FusedTask::Matmuls { kind: MatmulKind::Routed(routed), .. } => {
            vec![routed.route]
        }
        FusedTask::AttendSpans(id) | FusedTask::Alone(id) => op(*id).inputs(),
        FusedTask::Map(_) | FusedTask::Norms(_) | FusedTask::Matmuls { .. } => Vec::new(),
    };
    let origins: Vec<ValueId> =
        task.epilogues().iter().flat_map(|epilogue| epilogue.origins.clone()).collect();
    for &origin in &origins {
        // A matmul reads its operand instead, and attention's merge the spans' results.
        if matches!(
            op(origin),
            Op::RmsNorm { .. }
                | Op::LayerNorm { .. }
                | Op::Rotate { .. }
                | Op::Conv { .. }
                | Op::Compress { .. }
        ) {
            wanted.extend(op(origin).inputs());
        }
    }
    for epilogue in task.epilogues().iter().filter(|epilogue| !origins.contains(&epilogue.value)) {
        wanted.extend(if epilogue.is_copy { vec![epilogue.value] } else { op(epilogue.value).inputs() });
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
