//! Attention of a few queries at depth, where the threads share out the pages.
//!
//! Each page leaves each query a *record*: its output, then a vector that starts with its highest score and its
//! total. A second job merges them in order, so the bits are those that one thread would give.

use std::ops::Range;

use hf2q_graph::Error;

use super::flash::{ITEM_QUERIES, Item, Sequence};
use super::softmax::Summary;
use super::{divide, run_reader};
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

fn record_vectors(sequence: &Sequence) -> usize {
    sequence.cache.shape.value_dim.div_ceil(LANES) + 1
}

/// Those of one page, through all its heads.
fn page_vectors(sequence: &Sequence) -> usize {
    sequence.cache.shape.heads * sequence.query_count() * record_vectors(sequence)
}

impl Partials {
    pub fn new() -> Result<Self, Error> {
        Region::new::<Vector>(VECTORS, "attention's partial results").map(Self)
    }

    pub fn suit(sequence: &Sequence) -> bool {
        (1..=ITEM_QUERIES).contains(&sequence.query_count())
            && sequence.pages_seen(0..sequence.query_count()).len() >= LEAST_PAGES
            && page_vectors(sequence) * (1 + LEAST_PAGES) <= VECTORS
    }

    pub fn attend(&mut self, machine: &Machine, scratch: &mut [Region], sequence: Sequence) {
        let (heads, count, record) =
            (sequence.cache.shape.heads, sequence.query_count(), record_vectors(&sequence));
        let (merged, wave) = self.0.view_mut::<Vector>().split_at_mut(page_vectors(&sequence));
        let (pages, threads) = (sequence.pages_seen(0..count), machine.pool.threads());
        let wave_pages = (wave.len() / merged.len()).min(THREAD_PAGES * threads);
        for first in pages.clone().step_by(wave_pages) {
            let len = wave_pages.min(pages.end - first);
            let (parts, records) = (len.min(threads), Disjoint::new(wave));
            machine.pool.for_each(heads * parts, scratch, |scratch, item| {
                let (head, [from, to]) =
                    (item / parts, [0, 1].map(|edge| (item % parts + edge) * len / parts));
                // SAFETY: an item is the only one with these pages of this head.
                let records = Some(unsafe {
                    records.part((head * len + from) * count * record, (to - from) * count * record)
                });
                let (pages, room) = (first + from..first + to, scratch.view_mut());
                run_reader(
                    machine.dispatch,
                    sequence.cache.kv_type,
                    Item { sequence, head, own: 0..count, pages, records, room },
                );
            });
            let (head_vectors, is_first, is_last) =
                (len * count * record, first == pages.start, first + len == pages.end);
            let (item_queries, merged) =
                ((heads * count).div_ceil(threads).min(LANES), Disjoint::new(merged));
            let parts = count.div_ceil(item_queries);
            machine.pool.for_each(heads * parts, scratch, |_, item| {
                let (head, from) = (item / parts, item % parts * item_queries);
                let own = from..count.min(from + item_queries);
                // SAFETY: an item is the only one with these queries of this head.
                let merged = unsafe { merged.part((head * count + from) * record, own.len() * record) };
                let pages = &wave[head * head_vectors..][..head_vectors];
                machine.dispatch.run(Merge { sequence, head, own, pages, merged, is_first, is_last });
            });
        }
    }
}

/// Merges a wave for up to a vector's worth of queries. After the last wave, it writes their results.
struct Merge<'a> {
    sequence: Sequence<'a>,
    head: usize,
    own: Range<usize>,
    /// The records of all the head's queries.
    pages: &'a [Vector],
    merged: &'a mut [Vector],
    is_first: bool,
    is_last: bool,
}

impl Kernel for Merge<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Self { sequence, head, own, pages, merged, is_first, is_last } = self;
        let (record, value_dim) = (record_vectors(&sequence), sequence.cache.shape.value_dim);
        let mut running = if is_first { Summary::EMPTY } else { summary(merged, record) };
        if is_first {
            merged.fill([0.0; LANES]);
        }
        for page in pages.chunks_exact(sequence.query_count() * record) {
            let page = &page[own.start * record..own.end * record];
            let [earlier, own] = running.merge(s, &summary(page, record));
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
fn summary(records: &[Vector], record: usize) -> Summary {
    let mut summary = Summary::EMPTY;
    for (lane, vectors) in records.chunks_exact(record).enumerate() {
        [summary.highest[lane], summary.total[lane], ..] = vectors[record - 1];
    }
    summary
}
