//! Flash attention over pages. The queries of a key head's group, from several rows, share each page.
//!
//! Invariant: each page gives a query its own maximum, total and output, and pages merge in order.
//! A masked entry adds exactly nothing, so a query's result does not depend on those beside it.

use std::iter::zip;
use std::ops::Range;

use hf2q_graph::{Attention, KvCacheShape, PAGE_ROWS, Segment};

use super::blocks::{GatheredPage, RowBlocks};
use super::kv_cache::{KvElement, PagedCache, head_vectors};
use super::latent_page::{self, LatentPage};
use super::softmax::{self, SoftmaxState};
use super::terms::DecodedTerms;

use super::{KvKernel, divide};
use crate::float_tile::{CONSECUTIVE_ROWS, FloatMatmul, FloatOutput};
use crate::memory::{Disjoint, carve};

use crate::simd::{IsaDispatch, LANES, Simd, Vector};

pub const ITEM_QUERIES: usize = 48;
const PAGE_VECTORS: usize = PAGE_ROWS / LANES;

pub fn scratch_vectors(shape: KvCacheShape) -> usize {
    let latent = if shape.is_latent() { latent_page::scratch_vectors(ITEM_QUERIES, shape) } else { 0 };
    latent
        + ITEM_QUERIES * (PAGE_VECTORS + shape.result_dim().div_ceil(LANES) + shape.key_dim.div_ceil(LANES))
        + head_vectors(shape)
}

/// The attention of some rows of one sequence. Its queries are counted through a head's group in each of its rows.
#[derive(Clone, Copy)]
pub struct SequenceAttention<'a> {
    pub attention: Attention,
    pub terms: DecodedTerms<'a>,
    pub cache: &'a PagedCache,
    pub segment: &'a Segment,
    pub first_row: usize,
    pub rows: usize,
    /// With these it has one row, which counts its entries from 0 through them.
    pub blocks: Option<RowBlocks<'a>>,
    pub pages: &'a [u32],
    pub queries: &'a [f32],
    pub output: &'a Disjoint<'a, f32>,
}

impl SequenceAttention<'_> {
    fn group(&self) -> usize {
        self.attention.heads / self.cache.shape.heads
    }

    /// The queries of each head.
    pub fn query_count(&self) -> usize {
        self.rows * self.group()
    }

    /// A query's number among all those of the step.
    pub fn place(&self, head: usize, query: usize) -> usize {
        let group = self.group();
        (self.first_row + query / group) * self.attention.heads + head * group + query % group
    }

    /// The softmax of up to a vector's worth of queries, before any page. A sink is a first entry that has no value.
    pub(super) fn first_state(&self, head: usize, queries: Range<usize>) -> SoftmaxState {
        let mut state = SoftmaxState::EMPTY;
        if let Some(sinks) = self.terms.sinks {
            for (lane, query) in queries.enumerate() {
                state.highest[lane] = sinks[self.place(head, query) % sinks.len()];
                state.total[lane] = 1.0;
            }
        }
        state
    }

    /// Adds the relative bias, if there is one, to a query's scores for a page.
    #[inline(always)]
    fn add_bias(&self, head: usize, query: usize, nth_page: usize, scores: &mut [f32; PAGE_ROWS]) {
        let Some(biases) = self.terms.relative_bias else { return };
        let own_head = head * self.group() + query % self.group();
        let index = self.segment.index_of(self.first_row + query / self.group());
        for (score, bias) in zip(scores, biases.of_page(own_head, index, nth_page)) {
            *score += bias;
        }
    }

    fn seen(&self, query: usize) -> Range<usize> {
        match self.blocks {
            Some(blocks) => 0..blocks.count(),
            None => self.segment.seen(self.first_row + query / self.group(), self.attention.mask),
        }
    }

    /// Which of its pages any of these queries sees.
    pub fn pages_seen(&self, queries: Range<usize>) -> Range<usize> {
        self.seen(queries.start).start / PAGE_ROWS..self.seen(queries.end - 1).end.div_ceil(PAGE_ROWS)
    }
}

/// Some queries of one sequence, against some pages of one head.
pub struct FlashItem<'a> {
    pub sequence: SequenceAttention<'a>,
    pub head: usize,
    pub own: Range<usize>,
    pub pages: Range<usize>,
    /// Takes each page's [records](super::split) as they are. Without it, pages are merged into the result.
    pub records: Option<&'a mut [Vector]>,
    pub scratch: &'a mut [Vector],
}

/// What remains to be read of a page whose keys have been scored.
struct ScoredPage<'a, E> {
    values: &'a [[E; LANES]],
    /// Those that the scores still lack, and those of the values.
    scales: [Option<&'a [f32; PAGE_ROWS]>; 2],
    /// What to prefetch meanwhile.
    next: *const [E; LANES],
}

impl KvKernel for FlashItem<'_> {
    #[inline(always)]
    fn run<S: Simd, E: KvElement>(self, s: S, dispatch: IsaDispatch) {
        let FlashItem { sequence, head, own, pages, mut records, mut scratch } = self;
        let SequenceAttention { attention, cache, queries, output, .. } = sequence;
        let key_dim = cache.shape.key_dim;
        let value_dim = cache.shape.result_dim();
        let count = own.len();
        let value_runs = value_dim.div_ceil(LANES);
        let scores = carve(&mut scratch, count * PAGE_VECTORS);
        let outputs = carve(&mut scratch, count * value_runs);
        let mut gathered = GatheredPage::new(cache.shape, carve(&mut scratch, head_vectors(cache.shape)));
        let scaled =
            &mut carve(&mut scratch, count * key_dim.div_ceil(LANES)).as_flattened_mut()[..count * key_dim];
        let mut seen = [const { 0..0 }; ITEM_QUERIES];
        for (query, (scaled, seen)) in zip(own.clone(), zip(scaled.chunks_exact_mut(key_dim), &mut seen)) {
            let values = &queries[sequence.place(head, query) * key_dim..][..key_dim];
            for (scaled, value) in zip(scaled, values) {
                *scaled = value * attention.scale;
            }
            *seen = sequence.seen(query);
        }
        let mut latent = cache.shape.is_latent().then(|| LatentPage::<E>::new(scaled, cache.shape, scratch));
        outputs.fill([0.0; LANES]);
        let [mut running, mut of_page] = [[SoftmaxState::EMPTY; ITEM_QUERIES / LANES]; 2];
        for (state, first) in zip(&mut running, own.clone().step_by(LANES)) {
            *state = sequence.first_state(head, first..own.end.min(first + LANES));
        }
        let mut weights = [[0.0; 2]; ITEM_QUERIES];

        for nth_page in pages.clone() {
            let in_page = |index: usize| index.saturating_sub(nth_page * PAGE_ROWS).min(PAGE_ROWS);
            let entries = in_page(seen[0].start)..in_page(seen[count - 1].end);
            let ScoredPage { values, scales: [key_scales, value_scales], next } = if let Some(latent) =
                &mut latent
            {
                let page = sequence.pages[nth_page];
                latent.read(
                    s,
                    dispatch,
                    cache,
                    page,
                    entries.clone(),
                    scores.as_flattened_mut().as_chunks_mut().0,
                );
                let values = &*latent.values;
                ScoredPage { values, scales: [None, cache.latent_scales::<E>(page)], next: values.as_ptr() }
            } else {
                let (keys, values, scales, next_keys) = if let Some(blocks) = sequence.blocks {
                    blocks.gather::<E>(cache, sequence.pages, head, nth_page, &mut gathered);
                    (
                        &*gathered.keys,
                        &*gathered.values,
                        E::IS_CODE.then_some(&gathered.scales),
                        &*gathered.keys,
                    )
                } else {
                    let (keys, values) = cache.page::<E>(sequence.pages[nth_page], head);
                    let next_keys =
                        cache.page::<E>(sequence.pages[(pages.end - 1).min(nth_page + 1)], head).0;
                    (keys, values, cache.page_scales::<E>(sequence.pages[nth_page], head), next_keys)
                };
                FloatMatmul {
                    scalars: scaled,
                    rows: &CONSECUTIVE_ROWS[..count],
                    row_stride: key_dim,
                    vectors: keys,
                    next: values.as_ptr(),
                    columns: entries.start / LANES..entries.end.div_ceil(LANES),
                    column_stride: key_dim,
                    terms: 0..key_dim,
                    results: FloatOutput { vectors: scores, strides: [PAGE_VECTORS, 1], merge: None },
                }
                .compute(dispatch);
                let scales = scales.map_or([None; 2], |both| both.each_ref().map(Some));
                ScoredPage { values, scales, next: next_keys.as_ptr() }
            };
            for (nth, scores) in scores.as_flattened_mut().as_chunks_mut().0.iter_mut().enumerate() {
                if let Some(of_keys) = key_scales {
                    multiply(scores, of_keys);
                }
                sequence.add_bias(head, own.start + nth, nth_page, scores);
                let SoftmaxState { highest, total } = &mut of_page[nth / LANES];
                [highest[nth % LANES], total[nth % LANES]] =
                    softmax::probabilities(s, scores, in_page(seen[nth].start)..in_page(seen[nth].end));
                if let Some(of_values) = value_scales {
                    multiply(scores, of_values);
                }
            }
            let results = if let Some(records) = &mut records {
                let vectors = carve(records, count * (value_runs + 1));
                for (nth, record) in vectors.chunks_exact_mut(value_runs + 1).enumerate() {
                    let SoftmaxState { highest, total } = &of_page[nth / LANES];
                    record[value_runs][..2].copy_from_slice(&[highest[nth % LANES], total[nth % LANES]]);
                }
                FloatOutput { vectors, strides: [value_runs + 1, 1], merge: None }
            } else {
                for nth in 0..count.div_ceil(LANES) {
                    let [earlier, own] = running[nth].merge(s, &of_page[nth]);
                    for lane in 0..LANES {
                        weights[nth * LANES + lane] = [earlier[lane], own[lane]];
                    }
                }
                FloatOutput { vectors: &mut *outputs, strides: [value_runs, 1], merge: Some(&weights) }
            };
            FloatMatmul {
                scalars: scores.as_flattened(),
                rows: &CONSECUTIVE_ROWS[..count],
                row_stride: PAGE_ROWS,
                vectors: values,
                next,
                columns: 0..value_runs,
                column_stride: PAGE_ROWS,
                terms: entries,
                results,
            }
            .compute(dispatch);
        }

        if records.is_none() {
            for (nth, (query, sums)) in zip(own, outputs.chunks_exact(value_runs)).enumerate() {
                // SAFETY: an item without records is the only one with these queries.
                let target = unsafe { output.part(sequence.place(head, query) * value_dim, value_dim) };
                divide(s, sums, running[nth / LANES].total[nth % LANES], target);
            }
        }
    }
}

#[inline(always)]
fn multiply(scores: &mut [f32; PAGE_ROWS], scales: &[f32; PAGE_ROWS]) {
    for (score, step) in scores.iter_mut().zip(scales) {
        *score *= step;
    }
}
