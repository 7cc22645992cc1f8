//! Flash attention over pages. The queries of a key head's group, from several rows, share each page.
//!
//! Invariant: each page gives a query its own maximum, total and output, and pages merge in order.
//! A masked entry adds exactly nothing, so a query's result does not depend on those beside it.

use std::ops::Range;

use hf2q_graph::{Attention, LogShape, PAGE_ROWS, Segment};

use super::log::{Log, Stored};
use super::{Reader, divide, run_reader};
use crate::float_tile::{FloatProduct, IN_TURN, Results};
use crate::memory::{Disjoint, carve};
use crate::program::Step;
use crate::simd::{Dispatch, LANES, Simd, Vector, math};

const ITEM_QUERIES: usize = 48;
const PAGE_VECTORS: usize = PAGE_ROWS / LANES;

/// A query's softmax over the pages so far.
#[derive(Clone, Copy)]
struct Running {
    highest: f32,
    total: f32,
}

pub fn scratch_vectors(shape: LogShape) -> usize {
    ITEM_QUERIES * (PAGE_VECTORS + shape.value_dim.div_ceil(LANES) + shape.key_dim.div_ceil(LANES))
}

pub fn attend(step: Step, attention: Attention, log: &Log, queries: &[f32], output: &mut [f32]) {
    let Step { machine, batch, scratch } = step;
    let (heads, output) = (log.shape.heads, &Disjoint::new(output));
    // A group is cut up only where threads would otherwise be idle, since each part reads all the pages.
    let item_queries =
        (queries.len() / log.shape.key_dim).div_ceil(machine.pool.threads()).clamp(2, ITEM_QUERIES);
    let queries_of = |segment: &Segment| segment.rows.len() * (attention.heads / heads);
    let items_of = |segment: &Segment| queries_of(segment).div_ceil(item_queries) * heads;
    machine.pool.for_each(batch.segments().iter().map(items_of).sum(), scratch, |scratch, mut item| {
        for segment in batch.segments() {
            if item >= items_of(segment) {
                item -= items_of(segment);
                continue;
            }
            // A head at a time, so that its pages stay in cache, and its longest rows first.
            let runs = items_of(segment) / heads;
            let first = (runs - 1 - item % runs) * item_queries;
            let item = Item {
                attention,
                log,
                head: item / runs,
                segment,
                own: first..queries_of(segment).min(first + item_queries),
                pages: batch.pages_in(segment, log.shape),
                queries,
                output,
                room: scratch.view_mut(),
            };
            return run_reader(machine.dispatch, log.kv_type, item);
        }
    });
}

/// Some queries of one sequence, against one head of the log.
struct Item<'a> {
    attention: Attention,
    log: &'a Log,
    head: usize,
    segment: &'a Segment,
    /// Counted through the head's group in each of the segment's rows.
    own: Range<usize>,
    pages: &'a [u32],
    queries: &'a [f32],
    output: &'a Disjoint<'a, f32>,
    room: &'a mut [Vector],
}

impl Reader for Item<'_> {
    #[inline(always)]
    fn run<S: Simd, E: Stored>(self, s: S, dispatch: Dispatch) {
        let Item { attention, log, head, segment, own, pages, queries, output, mut room } = self;
        let LogShape { heads, key_dim, value_dim, .. } = log.shape;
        let (group, count, value_runs) = (attention.heads / heads, own.len(), value_dim.div_ceil(LANES));
        let (mut places, mut seen) = ([0; ITEM_QUERIES], [const { 0..0 }; ITEM_QUERIES]);
        for (nth, query) in own.enumerate() {
            let row = segment.rows.start + query / group;
            places[nth] = row * attention.heads + head * group + query % group;
            seen[nth] = segment.seen(row, attention.mask);
        }

        let (scores, outputs) =
            (carve(&mut room, count * PAGE_VECTORS), carve(&mut room, count * value_runs));
        let scaled = &mut room.as_flattened_mut()[..count * key_dim];
        for (scaled, place) in scaled.chunks_exact_mut(key_dim).zip(places) {
            let values = &queries[place * key_dim..][..key_dim];
            scaled.iter_mut().zip(values).for_each(|(scaled, value)| *scaled = value * attention.scale);
        }
        outputs.fill([0.0; LANES]);
        let mut running = [Running { highest: f32::NEG_INFINITY, total: 0.0 }; ITEM_QUERIES];
        let mut weights = [[0.0; 2]; ITEM_QUERIES];

        let seen_by_any = seen[0].start..seen[count - 1].end;
        let pages = pages[..seen_by_any.end.div_ceil(PAGE_ROWS)].iter().enumerate();
        for (nth_page, &page) in pages.skip(seen_by_any.start / PAGE_ROWS) {
            let in_page = |index: usize| index.saturating_sub(nth_page * PAGE_ROWS).min(PAGE_ROWS);
            let entries = in_page(seen_by_any.start)..in_page(seen_by_any.end);
            let (keys, values) = log.page::<E>(page, head);
            dispatch.run(FloatProduct {
                scalars: scaled,
                rows: &IN_TURN[..count],
                row_stride: key_dim,
                vectors: keys,
                columns: entries.start / LANES..entries.end.div_ceil(LANES),
                column_stride: key_dim,
                terms: 0..key_dim,
                results: Results { vectors: scores, strides: [PAGE_VECTORS, 1], merge: None },
            });
            for (nth, scores) in scores.as_flattened_mut().as_chunks_mut().0.iter_mut().enumerate() {
                let steps = log.page_steps::<E>(page, head);
                if let Some([of_keys, _]) = steps {
                    multiply(scores, of_keys);
                }
                weights[nth] =
                    running[nth].add_page(s, scores, in_page(seen[nth].start)..in_page(seen[nth].end));
                if let Some([_, of_values]) = steps {
                    multiply(scores, of_values);
                }
            }
            dispatch.run(FloatProduct {
                scalars: scores.as_flattened(),
                rows: &IN_TURN[..count],
                row_stride: PAGE_ROWS,
                vectors: values,
                columns: 0..value_runs,
                column_stride: PAGE_ROWS,
                terms: entries,
                results: Results { vectors: outputs, strides: [value_runs, 1], merge: Some(&weights) },
            });
        }

        for (nth, sums) in outputs.chunks_exact(value_runs).enumerate() {
            // SAFETY: an item is the only one with these queries.
            divide(s, sums, running[nth].total, unsafe { output.part(places[nth] * value_dim, value_dim) });
        }
    }
}

#[inline(always)]
fn multiply(scores: &mut [f32; PAGE_ROWS], steps: &[f32; PAGE_ROWS]) {
    for (score, step) in scores.iter_mut().zip(steps) {
        *score *= step;
    }
}

impl Running {
    /// Turns a page's scores into unnormalised probabilities, which are 0 outside `seen`. Returns the
    /// weights of the earlier pages' output and of its own.
    #[inline(always)]
    fn add_page<S: Simd>(&mut self, s: S, scores: &mut [f32; PAGE_ROWS], seen: Range<usize>) -> [f32; 2] {
        if seen.is_empty() {
            scores.fill(0.0);
            return [1.0, 0.0];
        }
        if seen.len() < PAGE_ROWS {
            scores[..seen.start].fill(f32::NEG_INFINITY);
            scores[seen.end..].fill(f32::NEG_INFINITY);
        }
        let vectors = scores.as_chunks_mut::<LANES>().0;
        let mut highest = s.splat(f32::NEG_INFINITY);
        for vector in vectors.iter() {
            highest = s.max(highest, s.load(vector));
        }
        let highest = math::max_lanes(s, highest);
        let mut total = s.splat(0.0);
        for vector in vectors {
            let shares = math::exp(s, s.sub(s.load(vector), s.splat(highest)));
            total = s.add(total, shares);
            *vector = s.store(shares);
        }
        let lesser = s.store(math::exp(s, s.splat(-(highest - self.highest).abs())))[0];
        let [earlier, own] = if highest > self.highest { [lesser, 1.0] } else { [1.0, lesser] };
        self.total = self.total * earlier + math::sum_lanes(s, total) * own;
        self.highest = self.highest.max(highest);
        [earlier, own]
    }
}
