//! The operations that make one row of their result from one row of their inputs.

mod kernels;
mod rope;
mod route;
mod streams;

use std::iter::zip;

use hf2q_graph::{Batch, Node, Op};

use self::kernels::{Row, RowOp};
pub use self::rope::Turns;
use self::route::Route;
use crate::memory::Disjoint;
use crate::simd::Dispatch;
use crate::step::Step;
use crate::values::Values;

/// Less work than this is not worth sharing out. A narrow result may still be slow to compute.
const ITEM_VALUES: usize = 1 << 14;
const MAX_ITEM_ROWS: usize = 32;

pub struct RowJob<'a> {
    pub node: &'a Node,
    pub constants: &'a [Vec<f32>],
    pub values: &'a Values,
    pub turns: Option<&'a Turns>,
}

impl RowJob<'_> {
    pub fn run(&self, step: Step, target: &mut [f32]) {
        let width = self.node.width;
        let (rows, item_rows) = (target.len() / width, ITEM_VALUES.div_ceil(width).min(MAX_ITEM_ROWS));
        let target = Disjoint::new(target);
        step.machine.pool.for_each(rows.div_ceil(item_rows), step.scratch, |scratch, item| {
            for row in item * item_rows..rows.min((item + 1) * item_rows) {
                // SAFETY: an item is the only one with these rows.
                let target = unsafe { target.part(row * width, width) };
                self.run_row(step.machine.dispatch, step.batch, row, scratch.view_mut(), target);
            }
        });
    }

    /// Only routing needs `room`.
    pub fn run_row(
        &self,
        dispatch: Dispatch,
        batch: &Batch,
        row: usize,
        room: &mut [f32],
        target: &mut [f32],
    ) {
        let (constants, of) = (self.constants, |id| self.values.row(batch, id, row));
        let op = match self.node.op {
            Op::Embed { ref table } => return batch.embed(row, table.as_ref(), target),
            Op::Lookup { ref table, key } => return batch.look_up(row, table, key, target),
            Op::OutputRows { x } => {
                return target.copy_from_slice(self.values.row(batch, x, batch.outputs()[row] as usize));
            }
            Op::Slice { x, run, ref channels } => {
                let runs = zip(target.chunks_exact_mut(channels.len()), of(x).chunks_exact(run));
                return runs.for_each(|(target, run)| target.copy_from_slice(&run[channels.clone()]));
            }
            Op::Concat { a, b } => {
                let (first, second) = target.split_at_mut(of(a).len());
                first.copy_from_slice(of(a));
                return second.copy_from_slice(of(b));
            }
            Op::Route { logits, fixed, ref routing } => {
                let (logits, fixed) = (of(logits), fixed.map(of));
                let (bias, expert_scales) = (&constants[0], &constants[1]);
                return dispatch.run(Route { routing, bias, expert_scales, logits, fixed, room, target });
            }
            Op::HyperShares { logits, ref connection } => {
                return streams::shares(connection, &constants[0], &constants[1], of(logits), target);
            }
            Op::RmsNorm { x, eps, .. } => RowOp::RmsNorm { x: of(x), gain: &constants[0], eps },
            Op::LayerNorm { x, eps, .. } => RowOp::LayerNorm { x: of(x), gain: &constants[0], eps },
            Op::Bias { x, .. } => RowOp::Add(of(x), &constants[0]),
            Op::Add { a, b } => RowOp::Add(of(a), of(b)),
            Op::Gated { gate, up, activation } => RowOp::Gated { gate: of(gate), up: of(up), activation },
            Op::Map { x, function } => RowOp::Map(of(x), function),
            Op::Rotate { x, run } => RowOp::Rotate { x: of(x), run },
            Op::Mix { x, shares, first_share } => RowOp::Mix { x: of(x), shares: &of(shares)[first_share..] },
            Op::ExpertScale { x, route, .. } => {
                RowOp::ExpertScale { x: of(x), route: of(route), scales: &constants[0] }
            }
            Op::HyperWrite { streams, update, shares } => {
                RowOp::WriteStreams { streams: of(streams), update: of(update), shares: of(shares) }
            }
            Op::Rope { x, head_dim, .. } => {
                RowOp::Rope { x: of(x), head_dim, turns: self.turns.expect("each rope has its turns"), row }
            }
            Op::Matmul { .. }
            | Op::RoutedMatmul { .. }
            | Op::KvCache { .. }
            | Op::Attend { .. }
            | Op::AttendLatent { .. }
            | Op::Select { .. }
            | Op::Conv { .. }
            | Op::Compress { .. }
            | Op::Delta { .. } => unreachable!("these have jobs of their own"),
        };
        dispatch.run(Row(op, target));
    }
}
