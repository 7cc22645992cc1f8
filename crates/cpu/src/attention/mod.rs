//! Flash attention over pages. The queries of a key head's group, from several rows, share each page.
//!
//! Invariant: each page gives a query its own maximum, total and output, and pages merge in order.
//! A masked entry adds exactly nothing, so a query's result does not depend on those beside it.

mod log;

use std::marker::PhantomData;
use std::ops::Range;

use half::f16;
use hf2q_graph::{Attention, Batch, Error, KvType, LogShape, PAGE_ROWS, Segment};

pub use self::log::Logs;
use self::log::{Log, Stored};
use crate::Machine;
use crate::float_tile::{Operands, Sink};
use crate::memory::{Disjoint, Region};
use crate::simd::{Kernel, LANES, Simd, lanes, lanes_mut, math, store_part};

/// The queries in an item, unless one row has more in a group.
const ITEM_QUERIES: usize = 48;

/// The memory that attention works in, for each thread.
pub struct Workspace(Vec<Scratch>);

struct Scratch {
    floats: Region,
    running: Vec<Running>,
}

/// A query's softmax over the pages so far, and how the current page merges into it.
#[derive(Clone, Copy)]
struct Running {
    highest: f32,
    total: f32,
    earlier_weight: f32,
    page_weight: f32,
}

impl Workspace {
    /// Room for any of these attentions.
    pub fn new(threads: usize, attentions: &[(Attention, LogShape)]) -> Result<Self, Error> {
        let queries = attentions
            .iter()
            .map(|(attention, shape)| attention.heads / shape.heads)
            .fold(ITEM_QUERIES, usize::max);
        let floats =
            |(_, shape): &(_, LogShape)| PAGE_ROWS + shape.value_dim.next_multiple_of(LANES) + shape.key_dim;
        let floats = queries * attentions.iter().map(floats).max().unwrap_or(0);
        let scratch = |_| {
            Ok(Scratch {
                floats: Region::new::<f32>(floats, "attention")?,
                running: Vec::with_capacity(queries),
            })
        };
        Ok(Self((0..threads).map(scratch).collect::<Result<_, Error>>()?))
    }

    pub fn attend(
        &mut self,
        machine: &Machine,
        attention: Attention,
        log: &Log,
        batch: &Batch,
        queries: &[f32],
        output: &mut [f32],
    ) {
        let heads = log.shape.heads;
        let item_rows = (ITEM_QUERIES / (attention.heads / heads)).max(1);
        let items_of = |segment: &Segment| segment.rows.len().div_ceil(item_rows) * heads;
        let output = &Disjoint::new(output);
        machine.pool.for_each(
            batch.segments().iter().map(items_of).sum(),
            &mut self.0,
            |scratch, mut item| {
                for segment in batch.segments() {
                    if item >= items_of(segment) {
                        item -= items_of(segment);
                        continue;
                    }
                    // A head at a time, so that its pages stay in cache, and its longest rows first.
                    let runs = items_of(segment) / heads;
                    let first = segment.rows.start + (runs - 1 - item % runs) * item_rows;
                    let rows = first..segment.rows.end.min(first + item_rows);
                    let (first_index, pages) = (segment.index_of(first), batch.pages_of(segment));
                    let item = Item {
                        attention,
                        log,
                        head: item / runs,
                        rows,
                        first_index,
                        pages,
                        queries,
                        output,
                        scratch,
                    };
                    return match log.kv_type {
                        KvType::F32 => machine.dispatch.run(Typed::<f32>(item, PhantomData)),
                        KvType::F16 => machine.dispatch.run(Typed::<f16>(item, PhantomData)),
                    };
                }
            },
        );
    }
}

/// Some rows of one sequence, against one head of the log.
struct Item<'a> {
    attention: Attention,
    log: &'a Log,
    head: usize,
    rows: Range<usize>,
    first_index: usize,
    pages: &'a [u32],
    queries: &'a [f32],
    output: &'a Disjoint<'a, f32>,
    scratch: &'a mut Scratch,
}

struct Typed<'a, E>(Item<'a>, PhantomData<E>);

impl<E: Stored> Kernel for Typed<'_, E> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Item { attention, log, head, rows, first_index, pages, queries, output, scratch } = self.0;
        let LogShape { heads, key_dim, value_dim, .. } = log.shape;
        let group = attention.heads / heads;
        let (count, value_runs) = (rows.len() * group, value_dim.div_ceil(LANES));
        // Where a query is among the heads of all rows.
        let place =
            |query: usize| (rows.start + query / group) * attention.heads + head * group + query % group;

        let (scores, rest) = scratch.floats.view_mut::<f32>().split_at_mut(count * PAGE_ROWS);
        let (outputs, scaled) = rest.split_at_mut(count * value_runs * LANES);
        for (query, scaled) in scaled.chunks_exact_mut(key_dim).take(count).enumerate() {
            let values = &queries[place(query) * key_dim..][..key_dim];
            scaled.iter_mut().zip(values).for_each(|(scaled, value)| *scaled = value * attention.scale);
        }
        outputs.fill(0.0);
        let running = &mut scratch.running;
        running.clear();
        running.resize(
            count,
            Running { highest: f32::NEG_INFINITY, total: 0.0, earlier_weight: 1.0, page_weight: 0.0 },
        );

        let seen_by_any = attention.mask.first_seen(first_index)..first_index + rows.len();
        let pages = pages[..seen_by_any.end.div_ceil(PAGE_ROWS)].iter().enumerate();
        for (nth_page, &page) in pages.skip(seen_by_any.start / PAGE_ROWS) {
            let in_page = |index: usize| index.saturating_sub(nth_page * PAGE_ROWS).min(PAGE_ROWS);
            let entries = in_page(seen_by_any.start)..in_page(seen_by_any.end);
            let (keys, values) = log.page::<E>(page, head);

            let operands = Operands {
                scalars: scaled,
                row_stride: key_dim,
                vectors: keys,
                column_stride: key_dim,
                terms: 0..key_dim,
            };
            operands.for_each(
                s,
                count,
                entries.start / LANES..entries.end.div_ceil(LANES),
                &mut Scores(scores),
            );
            for (query, scores) in scores.as_chunks_mut().0.iter_mut().enumerate() {
                let index = first_index + query / group;
                running[query].add_page(
                    s,
                    scores,
                    in_page(attention.mask.first_seen(index))..in_page(index + 1),
                );
            }
            let operands = Operands {
                scalars: scores,
                row_stride: PAGE_ROWS,
                vectors: values,
                column_stride: PAGE_ROWS,
                terms: entries,
            };
            operands.for_each(s, count, 0..value_runs, &mut Merge { outputs, value_runs, running });
        }

        for (query, sums) in outputs.chunks_exact(value_runs * LANES).enumerate() {
            // SAFETY: an item is the only one with these rows and this group of heads.
            let target = unsafe { output.part(place(query) * value_dim, value_dim) };
            for (run, target) in target.chunks_mut(LANES).enumerate() {
                store_part(s, s.div(s.load(lanes(sums, run * LANES)), s.splat(running[query].total)), target);
            }
        }
    }
}

impl Running {
    /// Turns a page's scores into unnormalised probabilities, which are 0 outside `seen`.
    #[inline(always)]
    fn add_page<S: Simd>(&mut self, s: S, scores: &mut [f32; PAGE_ROWS], seen: Range<usize>) {
        if seen.is_empty() {
            scores.fill(0.0);
            (self.earlier_weight, self.page_weight) = (1.0, 0.0);
            return;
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
        (self.earlier_weight, self.page_weight) =
            if highest > self.highest { (lesser, 1.0) } else { (1.0, lesser) };
        self.total = self.total * self.earlier_weight + math::sum_lanes(s, total) * self.page_weight;
        self.highest = self.highest.max(highest);
    }
}

struct Scores<'a>(&'a mut [f32]);

impl Sink for Scores<'_> {
    #[inline(always)]
    fn take<S: Simd>(&mut self, s: S, query: usize, run: usize, scores: S::F32) {
        *lanes_mut(self.0, query * PAGE_ROWS + run * LANES) = s.store(scores);
    }
}

struct Merge<'a> {
    outputs: &'a mut [f32],
    value_runs: usize,
    running: &'a [Running],
}

impl Sink for Merge<'_> {
    #[inline(always)]
    fn take<S: Simd>(&mut self, s: S, query: usize, run: usize, page_output: S::F32) {
        let Running { earlier_weight, page_weight, .. } = self.running[query];
        let output = lanes_mut(self.outputs, (query * self.value_runs + run) * LANES);
        *output = s.store(s.mul_add(
            page_output,
            s.splat(page_weight),
            s.mul(s.load(output), s.splat(earlier_weight)),
        ));
    }
}
