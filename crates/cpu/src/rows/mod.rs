//! The operations that make one row of their result at a time.

mod kernels;
mod rope;
mod route;
mod streams;

use std::iter::zip;

use hf2q_graph::{Batch, Node, Op};

use self::kernels::{RowKernel, RowOp};
pub use self::rope::RopeAngles;
use self::route::ChooseExperts;
use crate::memory::Disjoint;
use crate::simd::IsaDispatch;
use crate::step::StepContext;
use crate::values::Values;

/// Less work than this is not worth sharing out. A narrow result may still be slow to compute.
const ITEM_VALUES: usize = 1 << 14;
const MAX_ITEM_ROWS: usize = 32;

pub struct RowJob<'a> {
    pub node: &'a Node,
    pub constants: &'a [Vec<f32>],
    pub values: &'a Values,
    pub angles: Option<&'a RopeAngles>,
}

impl RowJob<'_> {
    pub fn run(&self, step: StepContext, target: &mut [f32]) {
        let width = self.node.width;
        let rows = target.len() / width;
        let item_rows = ITEM_VALUES.div_ceil(width).min(MAX_ITEM_ROWS);
        let target = Disjoint::new(target);
        step.machine.pool.for_each(rows.div_ceil(item_rows), step.scratch, |scratch, item| {
            for row in item * item_rows..rows.min((item + 1) * item_rows) {
                // SAFETY: an item is the only one with these rows.
                let target = unsafe { target.part(row * width, width) };
                self.run_row(step.machine.dispatch, step.batch, row, scratch.view_mut(), target);
            }
        });
    }

    /// Only routing needs `scratch`.
    pub fn run_row(
        &self,
        dispatch: IsaDispatch,
        batch: &Batch,
        row: usize,
        scratch: &mut [f32],
        target: &mut [f32],
    ) {
        let constants = self.constants;
        let of = |id| self.values.row(batch, id, row);
        let op = match self.node.op {
            Op::Embed { ref table } => return batch.embed(row, table.as_ref(), target),
            Op::Lookup { ref table, key } => return batch.look_up(row, table, key, target),
            Op::Ngrams { ref table, ref hash } => return batch.look_up_ngrams(row, table, hash, target),
            Op::Transpose { x, lines, size } => {
                let x = of(x);
                for (cell, target) in target.chunks_exact_mut(size).enumerate() {
                    target.copy_from_slice(
                        &x[cell % lines * (x.len() / lines) + cell / lines * size..][..size],
                    );
                }
                return;
            }
            Op::OutputRows { x } => {
                return target.copy_from_slice(self.values.row(batch, x, batch.outputs()[row] as usize));
            }
            Op::Slice { x, run, ref channels } => {
                for (target, run) in zip(target.chunks_exact_mut(channels.len()), of(x).chunks_exact(run)) {
                    target.copy_from_slice(&run[channels.clone()]);
                }
                return;
            }
            Op::Concat { a, b, runs } => {
                let parts =
                    zip(of(a).chunks_exact(of(a).len() / runs), of(b).chunks_exact(of(b).len() / runs));
                for (target, (a, b)) in zip(target.chunks_exact_mut(self.node.width / runs), parts) {
                    let (first, second) = target.split_at_mut(a.len());
                    first.copy_from_slice(a);
                    second.copy_from_slice(b);
                }
                return;
            }
            Op::Route { logits, fixed, ref routing } => {
                let logits = of(logits);
                let fixed = fixed.map(of);
                let bias = &constants[0];
                let expert_scales = &constants[1];
                return dispatch.run(ChooseExperts {
                    routing,
                    bias,
                    expert_scales,
                    logits,
                    fixed,
                    scratch,
                    target,
                });
            }
            Op::HyperShares { logits, ref connection } => {
                return streams::shares(connection, &constants[0], &constants[1], of(logits), target);
            }
            Op::RmsNorm { x, ref gain, eps } => {
                RowOp::RmsNorm { x: of(x), gain: &constants[0], run: gain.columns(), eps }
            }
            Op::LayerNorm { x, eps, .. } => RowOp::LayerNorm {
                x: of(x),
                gain: &constants[0],
                bias: constants.get(1).map(Vec::as_slice),
                eps,
            },
            Op::Bias { x, .. } => RowOp::Add(of(x), &constants[0]),
            Op::Add { a, b } => RowOp::Add(of(a), of(b)),
            Op::Gated { gate, up, activation } => RowOp::Gated { gate: of(gate), up: of(up), activation },
            Op::ClampedSwiglu { gate, up, swiglu } => {
                RowOp::ClampedSwiglu { gate: of(gate), up: of(up), swiglu }
            }
            Op::Map { x, function } => RowOp::Map(of(x), function),
            Op::Rotate { x, run, .. } => {
                RowOp::Rotate { x: of(x), run, signs: constants.first().map(Vec::as_slice) }
            }
            Op::GatedMean { gate, x } => RowOp::GatedMean { gate: of(gate), x: of(x) },
            Op::Spread { x, shares, onto } => {
                RowOp::Spread { x: of(x), shares: of(shares), onto: onto.map(of) }
            }
            Op::Mix { x, shares, first_share } => RowOp::Mix { x: of(x), shares: &of(shares)[first_share..] },
            Op::StepConv { x, changes, .. } => {
                let width = target.len();
                let so_far = batch.segment_of(row).rows.start * width..(row + 1) * width;
                RowOp::StepConv {
                    rows: &self.values.get(x)[so_far],
                    changes: of(changes),
                    taps: &constants[0],
                }
            }
            Op::ExpertScale { x, route, .. } => {
                RowOp::ExpertScale { x: of(x), route: of(route), scales: &constants[0] }
            }
            Op::ExpertBias { x, route, .. } => {
                RowOp::ExpertBias { x: of(x), route: of(route), biases: &constants[0] }
            }
            Op::HyperWrite { streams, update, shares } => {
                RowOp::WriteStreams { streams: of(streams), update: of(update), shares: of(shares) }
            }
            Op::Rope { x, head_dim, .. } => RowOp::Rope {
                x: of(x),
                head_dim,
                angles: self.angles.expect("each rope has its angles"),
                row,
            },
            Op::Matmul { .. }
            | Op::RoutedMatmul { .. }
            | Op::KvCache { .. }
            | Op::Attend { .. }
            | Op::AttendLatent { .. }
            | Op::Select { .. }
            | Op::Conv { .. }
            | Op::Compress { .. }
            | Op::Scan { .. }
            | Op::Delta { .. } => unreachable!("these have jobs of their own"),
        };
        dispatch.run(RowKernel(op, target));
    }
}
