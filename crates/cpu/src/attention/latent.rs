//! Attention over latent caches, where all of a row's heads share each entry.
//!
//! Invariant: an item has one row, whose entries are taken in spans of a fixed length from its first.
//! So the order of every sum depends on that row alone.

use std::iter::zip;
use std::ops::Range;

use arrayvec::ArrayVec;
use hf2q_graph::{Batch, LatentAttention, Mask};

use super::kv_cache::{Entry, PagedCache, Stored};
use super::scorer::{BATCH_ENTRIES, Scorer};
use super::{Reader, divide, run_reader};
use crate::float_tile::{FloatProduct, IN_TURN, Results};
use crate::memory::{Disjoint, carve};
use crate::simd::{Dispatch, LANES, Simd, Vector, load_part, math};
use crate::step::Step;

const SPAN_ENTRIES: usize = 6 * BATCH_ENTRIES;
const ITEM_VECTORS: usize = 4;
const ITEM_HEADS: usize = ITEM_VECTORS * LANES;

pub struct Latent<'a> {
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

impl Latent<'_> {
    pub fn run(&self, step: Step, output: &mut [f32]) {
        let Step { machine, batch, scratch } = step;
        let (rows, heads, output) = (batch.tokens().len(), self.attention.heads, &Disjoint::new(output));
        let item_vectors = (rows * heads.div_ceil(LANES) / machine.pool.threads()).clamp(1, ITEM_VECTORS);
        let row_items = heads.div_ceil(item_vectors * LANES);
        machine.pool.for_each(rows * row_items, scratch, |scratch, item| {
            let first = item % row_items * item_vectors * LANES;
            let heads = first..heads.min(first + item_vectors * LANES);
            let item =
                Item { job: self, batch, row: item / row_items, heads, output, room: scratch.view_mut() };
            run_reader(machine.dispatch, self.recent.kv_type, item);
        });
    }

    /// The window, and then the compressed entries.
    fn entries<E: Stored>(&self, batch: &Batch, row: usize) -> impl Iterator<Item = Entry<'_, E>> {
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

struct Item<'a> {
    job: &'a Latent<'a>,
    batch: &'a Batch,
    row: usize,
    heads: Range<usize>,
    output: &'a Disjoint<'a, f32>,
    room: &'a mut [Vector],
}

impl Reader for Item<'_> {
    #[inline(always)]
    fn run<S: Simd, E: Stored>(self, s: S, dispatch: Dispatch) {
        let Item { job, batch, row, heads, output, mut room } = self;
        let (dim, count, first) =
            (job.recent.shape.key_dim, heads.len(), row * job.attention.heads + heads.start);
        let mut scorer =
            Scorer::new(&job.queries[first * dim..][..count * dim], dim, job.attention.scale, &mut room);
        let (runs, head_vectors) = (dim.div_ceil(LANES), scorer.head_vectors());
        let scores = carve(&mut room, SPAN_ENTRIES * head_vectors);
        let shares = carve(&mut room, SPAN_ENTRIES * head_vectors).as_flattened_mut();
        let outputs = carve(&mut room, count * runs);
        let values: &mut [[E; LANES]] = bytemuck::cast_slice_mut(room);
        outputs.fill([0.0; LANES]);

        // The sink is a first entry that has no value.
        let (mut highest, mut totals) = ([[0.0; LANES]; ITEM_VECTORS], [[1.0; LANES]; ITEM_VECTORS]);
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
            for (nth, shares) in shares.chunks_exact_mut(LANES * SPAN_ENTRIES).enumerate() {
                let scores = scores[nth..].iter().step_by(head_vectors);
                let kept = add_span(s, scores, &mut highest[nth], &mut totals[nth], shares);
                zip(&mut weights[nth * LANES..], kept).for_each(|(weights, kept)| weights[0] = kept);
            }
            if E::IS_CODE {
                for shares in shares.chunks_exact_mut(SPAN_ENTRIES).take(count) {
                    zip(shares, &span).for_each(|(share, entry)| *share *= entry.step);
                }
            }
            dispatch.run(FloatProduct {
                scalars: shares,
                rows: &IN_TURN[..count],
                row_stride: SPAN_ENTRIES,
                vectors: values,
                next: values.as_ptr(),
                columns: 0..runs,
                column_stride: SPAN_ENTRIES,
                terms: 0..span.len(),
                results: Results { vectors: outputs, strides: [runs, 1], merge: Some(&weights) },
            });
        }

        for (nth, (sums, &total)) in zip(outputs.chunks_exact(runs), totals.as_flattened()).enumerate() {
            // SAFETY: an item is the only one with these heads of this row.
            divide(s, sums, total, unsafe { output.part((first + nth) * dim, dim) });
        }
    }
}

/// Writes 16 heads' unnormalised shares, a head's together. Returns the weight of the earlier spans.
#[inline(always)]
fn add_span<'a, S: Simd>(
    s: S,
    scores: impl Iterator<Item = &'a Vector> + Clone,
    highest: &mut Vector,
    total: &mut Vector,
    shares: &mut [f32],
) -> Vector {
    let mut top = s.load(highest);
    for score in scores.clone() {
        top = s.max(top, s.load(score));
    }
    let kept = math::exp(s, s.sub(s.load(highest), top));
    let mut sum = s.splat(0.0);
    for (entry, score) in zip(0..SPAN_ENTRIES, scores) {
        let share = math::exp(s, s.sub(s.load(score), top));
        sum = s.add(sum, share);
        for (shares, share) in zip(shares.as_chunks_mut::<SPAN_ENTRIES>().0, s.store(share)) {
            shares[entry] = share;
        }
    }
    (*highest, *total) = (s.store(top), s.store(s.mul_add(s.load(total), kept, sum)));
    s.store(kept)
}
