//! Mamba-2's selective scan. The recurrent state holds each head's matrix line by line.
//!
//! No two of a matrix's values meet, so a *tile* of a few lines by 16 columns stays in registers while a chunk of rows
//! passes over it.
//! Invariant: a result adds its lines in order, whatever the sizes of the tiles and the chunks.

use std::iter::zip;
use std::ops::Range;

use hf2q_graph::{Segment, SelectiveScan};

use super::StateSlots;
use crate::memory::{Disjoint, carve};
use crate::simd::{Kernel, LANES, Simd, Vector, load_part, math, store_part, unrolled};
use crate::step::StepContext;

/// What a tile reads and writes of this many rows stays in the first-level cache.
const CHUNK_ROWS: usize = 32;

pub struct ScanJob<'a> {
    pub scan: &'a SelectiveScan,
    /// The rates of decay, the biases of time, and the skips.
    pub constants: &'a [Vec<f32>],
    pub inputs: &'a [f32],
    pub time: &'a [f32],
}

/// The vectors that hold a row's `B` and `C`. An odd number spreads the rows over the cache's sets.
fn selector_vectors(scan: &SelectiveScan) -> usize {
    (2 * scan.state_dim).div_ceil(LANES) | 1
}

pub fn scratch_vectors(scan: &SelectiveScan) -> usize {
    CHUNK_ROWS * (2 * scan.head_dim.div_ceil(LANES) + selector_vectors(scan))
}

impl ScanJob<'_> {
    pub fn run(&self, step: StepContext, state: &StateSlots, output: &mut [f32]) {
        let segments = step.batch.segments();
        let heads = self.scan.heads;
        let output = &Disjoint::new(output);
        step.machine.pool.for_each(segments.len() * heads, step.scratch, |scratch, item| {
            let segment = &segments[item / heads];
            let scratch = scratch.view_mut();
            step.machine.dispatch.run(ScanHead {
                job: self,
                state,
                segment,
                head: item % heads,
                output,
                scratch,
            });
        });
    }
}

/// One head of one sequence.
struct ScanHead<'a> {
    job: &'a ScanJob<'a>,
    state: &'a StateSlots<'a>,
    segment: &'a Segment,
    head: usize,
    output: &'a Disjoint<'a, f32>,
    scratch: &'a mut [Vector],
}

impl Kernel for ScanHead<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Self { job, state, segment, head, output, mut scratch } = self;
        let SelectiveScan { heads, head_dim, state_dim, .. } = *job.scan;
        let own = head * state_dim * head_dim..(head + 1) * state_dim * head_dim;
        // SAFETY: an item is the only one with this head of this segment.
        let matrix = unsafe { state.after(segment, own.start, own.len()) };
        let mut earlier = None;
        if segment.first_index == 0 {
            matrix.fill(0.0);
        } else {
            earlier = Some(&state.before(segment)[own]);
        }
        let strips = head_dim.div_ceil(LANES);
        let mut chunk = Chunk {
            scan: job.scan,
            rows: 0,
            decays: [0.0; CHUNK_ROWS],
            changes: carve(&mut scratch, strips * CHUNK_ROWS),
            results: carve(&mut scratch, strips * CHUNK_ROWS),
            selectors: scratch.as_flattened_mut(),
        };

        for first in segment.rows.clone().step_by(CHUNK_ROWS) {
            let rows = first..segment.rows.end.min(first + CHUNK_ROWS);
            chunk.prepare(s, job, head, rows.clone());
            let mut line = 0;
            while line < state_dim {
                line += match state_dim - line {
                    8.. if const { S::ACCUMULATORS >= 16 } => chunk.advance::<S, 8>(s, earlier, matrix, line),
                    4.. => chunk.advance::<S, 4>(s, earlier, matrix, line),
                    _ => chunk.advance::<S, 1>(s, earlier, matrix, line),
                };
            }
            earlier = None;
            for (nth, row) in rows.enumerate() {
                // SAFETY: an item is the only one with this head of these rows.
                let target = unsafe { output.part((row * heads + head) * head_dim, head_dim) };
                for (strip, target) in target.chunks_mut(LANES).enumerate() {
                    store_part(s, s.load(&chunk.results[strip * CHUNK_ROWS + nth]), target);
                }
            }
        }
    }
}

/// Some rows of one head.
struct Chunk<'a> {
    scan: &'a SelectiveScan,
    rows: usize,
    decays: [f32; CHUNK_ROWS],
    /// `Δ·x`. This and the results are `[16 columns][row]`.
    changes: &'a mut [Vector],
    results: &'a mut [Vector],
    /// Each row's `B`, and then its `C`.
    selectors: &'a mut [f32],
}

impl Chunk<'_> {
    #[inline(always)]
    fn prepare<S: Simd>(&mut self, s: S, job: &ScanJob, head: usize, rows: Range<usize>) {
        let scan = self.scan;
        let [rate, bias, skip] = [0, 1, 2].map(|nth| job.constants[nth][head]);
        self.rows = rows.len();
        let selectors = self.selectors.chunks_exact_mut(selector_vectors(scan) * LANES);
        for (nth, (row, selectors)) in zip(rows, selectors).enumerate() {
            let inputs = &job.inputs[row * scan.input_width()..];
            let [x, b, c] = scan.channels_of(head).map(|channels| &inputs[channels]);
            selectors[..b.len()].copy_from_slice(b);
            selectors[b.len()..][..c.len()].copy_from_slice(c);
            let step = math::softplus(job.time[row * scan.heads + head] + bias);
            self.decays[nth] = (rate * step).exp();
            for (strip, x) in x.chunks(LANES).enumerate() {
                let x = load_part(s, x);
                self.changes[strip * CHUNK_ROWS + nth] = s.store(s.mul(x, s.splat(step)));
                self.results[strip * CHUNK_ROWS + nth] = s.store(s.mul(x, s.splat(skip)));
            }
        }
    }

    /// Takes `LINES` lines through the rows, from the `earlier` matrix if there is one. Returns `LINES`.
    #[inline(always)]
    fn advance<S: Simd, const LINES: usize>(
        &mut self,
        s: S,
        earlier: Option<&[f32]>,
        matrix: &mut [f32],
        first_line: usize,
    ) -> usize {
        let SelectiveScan { head_dim, state_dim, .. } = *self.scan;
        let strips = zip(self.changes.chunks_exact(CHUNK_ROWS), self.results.chunks_exact_mut(CHUNK_ROWS));
        for (column, (changes, results)) in zip((0..head_dim).step_by(LANES), strips) {
            let place = |line: usize| {
                let first = (first_line + line) * head_dim + column;
                first..first + LANES.min(head_dim - column)
            };
            let mut tile = [s.splat(0.0); LINES];
            unrolled!(line in LINES => {
                tile[line] = load_part(s, &earlier.unwrap_or(matrix)[place(line)]);
            });
            let selectors = self.selectors.chunks_exact(selector_vectors(self.scan) * LANES);
            for ((&decay, selectors), (change, result)) in
                zip(zip(&self.decays[..self.rows], selectors), zip(changes, results))
            {
                let b = &selectors[first_line..][..LINES];
                let c = &selectors[state_dim + first_line..][..LINES];
                let decay = s.splat(decay);
                let change = s.load(change);
                let mut sum = s.load(result);
                unrolled!(line in LINES => {
                    tile[line] = s.mul_add(tile[line], decay, s.mul(change, s.splat(b[line])));
                    sum = s.mul_add(tile[line], s.splat(c[line]), sum);
                });
                *result = s.store(sum);
            }
            unrolled!(line in LINES => {
                store_part(s, tile[line], &mut matrix[place(line)]);
            });
        }
        LINES
    }
}
