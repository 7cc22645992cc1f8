//! Attention over latent caches, where all of a row's heads share each entry.
//!
//! Invariant: an item has one row, whose entries are taken in spans of a fixed length from its first.
//! So the order of every sum depends on that row alone.

use std::iter::zip;
use std::ops::Range;

use arrayvec::ArrayVec;
use hf2q_graph::{Batch, LatentAttention, Mask};

use super::kv_cache::{KvElement, LatentEntry, PagedCache};
use super::scorer::{BATCH_ENTRIES, Scorer};
use super::{KvKernel, divide, run_kv_kernel};
use crate::float_tile::{CONSECUTIVE_ROWS, FloatMatmul, FloatOutput};
use crate::memory::{Disjoint, carve};
use crate::simd::{IsaDispatch, LANES, Simd, Vector, load_part, math};
use crate::step::StepContext;

const SPAN_ENTRIES: usize = 6 * BATCH_ENTRIES;
const ITEM_VECTORS: usize = 4;
const ITEM_HEADS: usize = ITEM_VECTORS * LANES;

pub struct LatentJob<'a> {
    pub attention: &'a LatentAttention,
    pub sinks: &'a [f32],
    pub queries: &'a [f32],
    pub recent: &'a PagedCache,
    pub compressed: Option<&'a PagedCache>,
    pub chosen: Option<&'a [f32]>,
}

pub fn scratch_vectors(dim: usize) -> usize {
    let runs = dim.div_ceil(LANES);
    Scorer::scratch_vectors(ITEM_HEADS, dim) + SPAN_ENTRIES * (2 * ITEM_VECTORS + runs) + ITEM_HEADS * runs
}

impl LatentJob<'_> {
    pub fn run(&self, step: StepContext, output: &mut [f32]) {
        let StepContext { machine, batch, scratch } = step;
        let rows = batch.tokens().len();
        let heads = self.attention.heads;
        let output = &Disjoint::new(output);
        let item_vectors = (rows * heads.div_ceil(LANES) / machine.pool.threads()).clamp(1, ITEM_VECTORS);
        let row_items = heads.div_ceil(item_vectors * LANES);
        machine.pool.for_each(rows * row_items, scratch, |scratch, item| {
            let first = item % row_items * item_vectors * LANES;
            let heads = first..heads.min(first + item_vectors * LANES);
            let item = LatentItem {
                job: self,
                batch,
                row: item / row_items,
                heads,
                output,
                scratch: scratch.view_mut(),
            };
            run_kv_kernel(machine.dispatch, self.recent.kv_type, item);
        });
    }

    /// The window, and then the compressed entries.
    fn entries<E: KvElement>(&self, batch: &Batch, row: usize) -> impl Iterator<Item = LatentEntry<'_, E>> {
        let segment = batch.segment_of(row);
        let index = segment.index_of(row);
        let ended = self.compressed.map_or(0, |cache| cache.shape.entries_at(index));
        let chosen = self.chosen.map_or(&[][..], |all| {
            let width = all.len() / batch.tokens().len();
            &all[row * width..][..width]
        });
        let chosen = chosen.iter().map(|&entry| entry as isize as usize).filter(move |&entry| entry < ended);
        let compressed = (0..if self.chosen.is_some() { 0 } else { ended }).chain(chosen);
        let window = Mask::Window(self.attention.window).seen(index, 0);
        let numbers = window.map(|entry| (self.recent, entry));
        let numbers = numbers.chain(compressed.filter_map(|entry| Some((self.compressed?, entry))));
        numbers.map(move |(cache, entry)| cache.entry(batch.pages_in(segment, cache.shape), entry))
    }
}

struct LatentItem<'a> {
    job: &'a LatentJob<'a>,
    batch: &'a Batch,
    row: usize,
    heads: Range<usize>,
    output: &'a Disjoint<'a, f32>,
    scratch: &'a mut [Vector],
}

impl KvKernel for LatentItem<'_> {
    #[inline(always)]
    fn run<S: Simd, E: KvElement>(self, s: S, dispatch: IsaDispatch) {
        let LatentItem { job, batch, row, heads, output, mut scratch } = self;
        let dim = job.recent.shape.key_dim;
        let count = heads.len();
        let first = row * job.attention.heads + heads.start;
        let mut scorer =
            Scorer::new(&job.queries[first * dim..][..count * dim], dim, job.attention.scale, &mut scratch);
        let runs = dim.div_ceil(LANES);
        let head_vectors = scorer.head_vectors();
        let scores = carve(&mut scratch, SPAN_ENTRIES * head_vectors);
        let probabilities = carve(&mut scratch, SPAN_ENTRIES * head_vectors).as_flattened_mut();
        let outputs = carve(&mut scratch, count * runs);
        let values: &mut [[E; LANES]] = bytemuck::cast_slice_mut(scratch);
        outputs.fill([0.0; LANES]);

        // The sink is a first entry that has no value.
        let mut highest = [[0.0; LANES]; ITEM_VECTORS];
        let mut totals = [[1.0; LANES]; ITEM_VECTORS];
        for (highest, sinks) in zip(&mut highest, job.sinks[heads].chunks(LANES)) {
            *highest = s.store(load_part(s, sinks));
        }
        let mut entries = job.entries::<E>(batch, row);
        while let span = entries.by_ref().take(SPAN_ENTRIES).collect::<ArrayVec<_, SPAN_ENTRIES>>()
            && !span.is_empty()
        {
            for (nth, entry) in span.iter().enumerate() {
                for (run, vector) in entry.vectors.iter().enumerate() {
                    values[run * SPAN_ENTRIES + nth] = *vector;
                }
            }
            let scores = &mut scores[..span.len() * head_vectors];
            scorer.score(s, dispatch, &span, scores);

            let mut weights = [[1.0; 2]; ITEM_HEADS];
            for (nth, probabilities) in probabilities.chunks_exact_mut(LANES * SPAN_ENTRIES).enumerate() {
                let scores = scores[nth..].iter().step_by(head_vectors);
                let kept = add_span(s, scores, &mut highest[nth], &mut totals[nth], probabilities);
                for (weights, kept) in zip(&mut weights[nth * LANES..], kept) {
                    weights[0] = kept;
                }
            }
            if E::IS_CODE {
                for probabilities in probabilities.chunks_exact_mut(SPAN_ENTRIES).take(count) {
                    for (probability, entry) in zip(probabilities, &span) {
                        *probability *= entry.scale;
                    }
                }
            }
            dispatch.run(FloatMatmul {
                scalars: probabilities,
                rows: &CONSECUTIVE_ROWS[..count],
                row_stride: SPAN_ENTRIES,
                vectors: values,
                next: values.as_ptr(),
                columns: 0..runs,
                column_stride: SPAN_ENTRIES,
                terms: 0..span.len(),
                results: FloatOutput { vectors: outputs, strides: [runs, 1], merge: Some(&weights) },
            });
        }

        for (nth, (sums, &total)) in zip(outputs.chunks_exact(runs), totals.as_flattened()).enumerate() {
            // SAFETY: an item is the only one with these heads of this row.
            divide(s, sums, total, unsafe { output.part((first + nth) * dim, dim) });
        }
    }
}

/// Writes 16 heads' unnormalised probabilities, a head's together. Returns the weight of the earlier spans.
#[inline(always)]
fn add_span<'a, S: Simd>(
    s: S,
    scores: impl Iterator<Item = &'a Vector> + Clone,
    highest: &mut Vector,
    total: &mut Vector,
    probabilities: &mut [f32],
) -> Vector {
    let mut top = s.load(highest);
    for score in scores.clone() {
        top = s.max(top, s.load(score));
    }
    let kept = math::exp(s, s.sub(s.load(highest), top));
    let mut sum = s.splat(0.0);
    for (entry, score) in zip(0..SPAN_ENTRIES, scores) {
        let probability = math::exp(s, s.sub(s.load(score), top));
        sum = s.add(sum, probability);
        for (probabilities, probability) in
            zip(probabilities.as_chunks_mut::<SPAN_ENTRIES>().0, s.store(probability))
        {
            probabilities[entry] = probability;
        }
    }
    *highest = s.store(top);
    *total = s.store(s.mul_add(s.load(total), kept, sum));
    s.store(kept)
}
