//! Convolution and compression. Their recurrent states hold only the last rows of their inputs, so rows run in parallel.

use std::iter::zip;

use hf2q_graph::{Activation, Compression, Segment};

use super::StateSlots;
use crate::simd::{Kernel, LANES, Simd, load_part, math, store_part};
use crate::step::StepContext;

/// An input's rows in this step, and those before it.
#[derive(Clone, Copy)]
struct InputHistory<'a> {
    x: &'a [f32],
    width: usize,
    state: &'a StateSlots<'a>,
    /// Where in a slot the kept rows start.
    start: usize,
    kept: usize,
}

impl InputHistory<'_> {
    #[inline(always)]
    fn row(&self, segment: &Segment, index: usize) -> &[f32] {
        let rows = match index.checked_sub(segment.first_index) {
            Some(nth) => &self.x[(segment.rows.start + nth) * self.width..],
            None => &self.state.before(segment)
                [self.start + (self.kept + index - segment.first_index) * self.width..],
        };
        &rows[..self.width]
    }

    /// Keeps the last rows that exist, if `row` ends its segment.
    fn keep_after(&self, segment: &Segment, row: usize) {
        if row + 1 == segment.rows.end {
            // SAFETY: one item has the segment's last row, and each history has its own part of the slot.
            let rows = unsafe { self.state.after(segment, self.start, self.kept * self.width) };
            for (target, index) in zip(rows.rchunks_exact_mut(self.width), (0..segment.end_index()).rev()) {
                target.copy_from_slice(self.row(segment, index));
            }
        }
    }
}

/// `constants` has each tap's weight for every channel, and then the bias.
pub fn convolve(
    step: StepContext,
    state: &StateSlots,
    x: &[f32],
    constants: &[Vec<f32>],
    silu: bool,
    output: &mut [f32],
) {
    let (bias, taps) = constants.split_last().expect("the planner gives a bias");
    let history = InputHistory { x, width: taps[0].len(), state, start: 0, kept: taps.len() - 1 };
    step.machine.pool.for_each_chunk(output, history.width, |row, target| {
        let segment = step.batch.segment_of(row);
        step.machine.dispatch.run(Convolve {
            history,
            taps,
            bias,
            silu,
            segment,
            index: segment.index_of(row),
            target,
        });
        history.keep_after(segment, row);
    });
}

struct Convolve<'a> {
    history: InputHistory<'a>,
    taps: &'a [Vec<f32>],
    bias: &'a [f32],
    silu: bool,
    segment: &'a Segment,
    index: usize,
    target: &'a mut [f32],
}

impl Kernel for Convolve<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        self.target.copy_from_slice(self.bias);
        for (taps, index) in zip(self.taps.iter().rev(), (0..self.index + 1).rev()) {
            for (sum, (tap, x)) in zip(&mut *self.target, zip(taps, self.history.row(self.segment, index))) {
                *sum += tap * x;
            }
        }
        if self.silu {
            for sums in self.target.chunks_mut(LANES) {
                store_part(s, math::activate(s, Activation::Silu, load_part(s, sums)), sums);
            }
        }
    }
}

pub fn compress(
    step: StepContext,
    state: &StateSlots,
    [values, scores]: [&[f32]; 2],
    compression: Compression,
    output: &mut [f32],
) {
    let rows = step.batch.tokens().len();
    let kept = compression.reach() - 1;
    let values = InputHistory { x: values, width: values.len() / rows, state, start: 0, kept };
    let scores = InputHistory { x: scores, start: kept * values.width, ..values };
    step.machine.pool.for_each_chunk(output, output.len() / rows, |row, target| {
        let segment = step.batch.segment_of(row);
        match segment.index_of(row) + 1 {
            end if end.is_multiple_of(compression.stride) => {
                step.machine.dispatch.run(PoolBlock { values, scores, compression, segment, end, target });
            }
            _ => target.fill(0.0),
        }
        values.keep_after(segment, row);
        scores.keep_after(segment, row);
    });
}

/// Pools the block that ends before the index `end`.
struct PoolBlock<'a> {
    values: InputHistory<'a>,
    scores: InputHistory<'a>,
    compression: Compression,
    segment: &'a Segment,
    end: usize,
    target: &'a mut [f32],
}

impl Kernel for PoolBlock<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Self { values, scores, compression, segment, end, target } = self;
        let indices = end.saturating_sub(compression.reach())..end;
        let second_half = values.width - target.len();
        for (run, target) in target.chunks_mut(LANES).enumerate() {
            let channels = |index: usize| {
                let first = run * LANES + if index + compression.stride >= end { second_half } else { 0 };
                first..first + target.len()
            };
            let mut highest = s.splat(f32::NEG_INFINITY);
            for index in indices.clone() {
                highest = s.max(highest, load_part(s, &scores.row(segment, index)[channels(index)]));
            }
            let mut sum = s.splat(0.0);
            let mut total = s.splat(0.0);
            for index in indices.clone() {
                let share =
                    math::exp(s, s.sub(load_part(s, &scores.row(segment, index)[channels(index)]), highest));
                sum = s.mul_add(share, load_part(s, &values.row(segment, index)[channels(index)]), sum);
                total = s.add(total, share);
            }
            store_part(s, s.div(sum, total), target);
        }
    }
}
