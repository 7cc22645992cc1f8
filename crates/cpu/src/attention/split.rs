//! Attention of a few queries at depth, where the threads share out the pages.
//!
//! Each page leaves each query a *record*: its output, then a vector that starts with its highest score and its
//! total. A second job merges them in order, so the bits are those that one thread would give.

use std::ops::Range;

use hf2q_graph::Error;

use super::flash::{FlashItem, ITEM_QUERIES, SequenceAttention};
use super::softmax::SoftmaxState;
use super::{divide, run_kv_kernel};
use crate::Machine;
use crate::memory::{Disjoint, Region};
use crate::simd::{Kernel, LANES, Simd, Vector};

/// Fewer are not worth a second job.
const LEAST_PAGES: usize = 4;
/// Pages are taken in waves of this many for each thread, whose records stay in cache.
const THREAD_PAGES: usize = 16;
const VECTORS: usize = 1 << 16;

/// The records of the pages so far, merged, and then those of a wave, as `[head][page][query]`.
pub struct Partials(Region);

fn record_vectors(sequence: &SequenceAttention) -> usize {
    sequence.cache.shape.result_dim().div_ceil(LANES) + 1
}

/// Those of one page, through all its heads.
fn page_vectors(sequence: &SequenceAttention) -> usize {
    sequence.cache.shape.heads * sequence.query_count() * record_vectors(sequence)
}

impl Partials {
    pub fn new() -> Result<Self, Error> {
        Region::new::<Vector>(VECTORS, "attention's partial results").map(Self)
    }

    pub fn suit(sequence: &SequenceAttention) -> bool {
        (1..=ITEM_QUERIES).contains(&sequence.query_count())
            && sequence.pages_seen(0..sequence.query_count()).len() >= LEAST_PAGES
            && page_vectors(sequence) * (1 + LEAST_PAGES) <= VECTORS
    }

    pub fn attend(&mut self, machine: &Machine, scratch: &mut [Region], sequence: SequenceAttention) {
        let heads = sequence.cache.shape.heads;
        let count = sequence.query_count();
        let record = record_vectors(&sequence);
        let (merged, wave) = self.0.view_mut::<Vector>().split_at_mut(page_vectors(&sequence));
        let pages = sequence.pages_seen(0..count);
        let threads = machine.pool.threads();
        let wave_pages = (wave.len() / merged.len()).min(THREAD_PAGES * threads);
        for first in pages.clone().step_by(wave_pages) {
            let len = wave_pages.min(pages.end - first);
            let parts = len.min(threads);
            let records = Disjoint::new(wave);
            machine.pool.for_each(heads * parts, scratch, |scratch, item| {
                let head = item / parts;
                let from = item % parts * len / parts;
                let to = (item % parts + 1) * len / parts;
                // SAFETY: an item is the only one with these pages of this head.
                let records = Some(unsafe {
                    records.part((head * len + from) * count * record, (to - from) * count * record)
                });
                let pages = first + from..first + to;
                let scratch = scratch.view_mut();
                run_kv_kernel(
                    machine.dispatch,
                    sequence.cache.kv_type,
                    FlashItem { sequence, head, own: 0..count, pages, records, scratch },
                );
            });
            let head_vectors = len * count * record;
            let is_first = first == pages.start;
            let is_last = first + len == pages.end;
            let item_queries = (heads * count).div_ceil(threads).min(LANES);
            let merged = Disjoint::new(merged);
            let parts = count.div_ceil(item_queries);
            machine.pool.for_each(heads * parts, scratch, |_, item| {
                let head = item / parts;
                let from = item % parts * item_queries;
                let own = from..count.min(from + item_queries);
                // SAFETY: an item is the only one with these queries of this head.
                let merged = unsafe { merged.part((head * count + from) * record, own.len() * record) };
                let pages = &wave[head * head_vectors..][..head_vectors];
                machine.dispatch.run(MergePages { sequence, head, own, pages, merged, is_first, is_last });
            });
        }
    }
}

/// Merges a wave for up to a vector's worth of queries. After the last wave, it writes their results.
struct MergePages<'a> {
    sequence: SequenceAttention<'a>,
    head: usize,
    own: Range<usize>,
    /// The records of all the head's queries.
    pages: &'a [Vector],
    merged: &'a mut [Vector],
    is_first: bool,
    is_last: bool,
}

impl Kernel for MergePages<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Self { sequence, head, own, pages, merged, is_first, is_last } = self;
        let record = record_vectors(&sequence);
        let value_dim = sequence.cache.shape.result_dim();
        let mut running =
            if is_first { sequence.first_state(head, own.clone()) } else { softmax_state(merged, record) };
        if is_first {
            merged.fill([0.0; LANES]);
        }
        for page in pages.chunks_exact(sequence.query_count() * record) {
            let page = &page[own.start * record..own.end * record];
            let [earlier, own] = running.merge(s, &softmax_state(page, record));
            for (lane, (sums, terms)) in
                merged.chunks_exact_mut(record).zip(page.chunks_exact(record)).enumerate()
            {
                for (sum, term) in sums.iter_mut().zip(&terms[..record - 1]) {
                    let kept = s.mul(s.load(sum), s.splat(earlier[lane]));
                    *sum = s.store(s.mul_add(s.load(term), s.splat(own[lane]), kept));
                }
            }
        }
        for (lane, (query, sums)) in own.zip(merged.chunks_exact_mut(record)).enumerate() {
            sums[record - 1][..2].copy_from_slice(&[running.highest[lane], running.total[lane]]);
            if is_last {
                // SAFETY: an item is the only one with these queries of this head.
                let target =
                    unsafe { sequence.output.part(sequence.place(head, query) * value_dim, value_dim) };
                divide(s, sums, running.total[lane], target);
            }
        }
    }
}

#[inline(always)]
fn softmax_state(records: &[Vector], record: usize) -> SoftmaxState {
    let mut softmax_state = SoftmaxState::EMPTY;
    for (lane, vectors) in records.chunks_exact(record).enumerate() {
        [softmax_state.highest[lane], softmax_state.total[lane], ..] = vectors[record - 1];
    }
    softmax_state
}
