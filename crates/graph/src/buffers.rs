//! Shares a few buffers among a plan's values.
//! Invariant: values that are alive at the same time, a task's inputs and outputs among them, never share.

use crate::{Graph, PlanLimits, ValueId};

/// The values that one of a planner's tasks touches. Values that it fused away are in neither list.
#[derive(Clone, Debug, Default)]
pub struct Access {
    pub reads: Vec<ValueId>,
    pub writes: Vec<ValueId>,
}

#[derive(Clone, Debug)]
pub struct Buffers {
    /// Each buffer's length, in f32 values.
    pub lengths: Vec<usize>,
    homes: Vec<Option<usize>>,
}

impl Buffers {
    /// `tasks` are in the order that they run. The graph's output and taps stay alive to the end.
    pub fn assign(graph: &Graph, limits: PlanLimits, tasks: &[Access]) -> Self {
        let mut last_use = vec![0; graph.nodes().len()];
        for (step, task) in tasks.iter().enumerate() {
            for id in task.reads.iter().chain(&task.writes) {
                last_use[id.0] = step;
            }
        }
        for id in graph.kept().iter() {
            last_use[id.0] = usize::MAX;
        }

        let mut buffers = Self { lengths: Vec::new(), homes: vec![None; last_use.len()] };
        let mut busy_until: Vec<usize> = Vec::new();
        for (step, task) in tasks.iter().enumerate() {
            for id in &task.writes {
                let node = graph.node(*id);
                let length = node.width * limits.row_count(node.rows);
                // Only an exact fit: a model's values come in a handful of sizes.
                let is_free = |&home: &usize| busy_until[home] < step && buffers.lengths[home] == length;
                let home = (0..busy_until.len()).find(is_free).unwrap_or_else(|| {
                    buffers.lengths.push(length);
                    busy_until.push(0);
                    busy_until.len() - 1
                });
                busy_until[home] = last_use[id.0];
                buffers.homes[id.0] = Some(home);
            }
        }
        buffers
    }

    /// The index of the buffer that holds a value, which some task must have written.
    pub fn home(&self, id: ValueId) -> usize {
        self.homes[id.0].expect("a task writes each value that is read")
    }

    /// The bytes that a plan which fuses nothing would need for its values.
    pub fn unfused_bytes(graph: &Graph, limits: PlanLimits) -> u64 {
        let access = |(index, node): (usize, &crate::Node)| Access {
            reads: node.op.inputs(),
            writes: vec![ValueId(index)],
        };
        let tasks: Vec<Access> = graph.nodes().iter().enumerate().map(access).collect();
        Self::assign(graph, limits, &tasks).lengths.iter().map(|&length| 4 * length as u64).sum()
    }
}
