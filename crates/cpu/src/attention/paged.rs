//! Shares out a step's attention over pages among the threads.

use hf2q_graph::Attention;

use super::blocks::StepBlocks;
use super::flash::{FlashItem, ITEM_QUERIES, SequenceAttention};
use super::kv_cache::PagedCache;
use super::run_kv_kernel;
use super::split::Partials;
use super::terms::DecodedTerms;
use crate::memory::Disjoint;
use crate::simd::LANES;
use crate::step::StepContext;

pub struct PagedJob<'a> {
    pub attention: Attention,
    pub terms: DecodedTerms<'a>,
    pub cache: &'a PagedCache,
    pub queries: &'a [f32],
    pub blocks: Option<StepBlocks<'a>>,
}

pub fn attend(step: StepContext, partials: &mut Partials, job: PagedJob, output: &mut [f32]) {
    let PagedJob { attention, terms, cache, queries, blocks } = job;
    let StepContext { machine, batch, scratch } = step;
    let heads = cache.shape.heads;
    let threads = machine.pool.threads();
    let output = &Disjoint::new(output);
    let sequences = batch.segments().iter().flat_map(|segment| {
        // Rows that see all their blocks share pages. Each later one is taken by itself.
        let first_sparse = blocks.map_or(usize::MAX, StepBlocks::first_sparse_index);
        let rows = segment.rows.len().min(first_sparse.saturating_sub(segment.first_index));
        let dense = SequenceAttention {
            attention,
            terms,
            cache,
            segment,
            first_row: segment.rows.start,
            rows,
            blocks: None,
            pages: batch.pages_in(segment, cache.shape),
            queries,
            output,
        };
        let sparse = segment.rows.clone().skip(rows).map(move |row| SequenceAttention {
            first_row: row,
            rows: 1,
            blocks: blocks.map(|blocks| blocks.of_row(row, segment.index_of(row))),
            ..dense
        });
        (rows > 0).then_some(dense).into_iter().chain(sparse)
    });
    // A few long items would leave threads idle, so then the threads share out each head's pages.
    let whole_heads = heads * sequences.clone().count();
    let is_uneven = whole_heads < 4 * threads && !whole_heads.is_multiple_of(threads);
    let is_split = |sequence: &SequenceAttention| is_uneven && Partials::suit(sequence);
    for sequence in sequences.clone().filter(is_split) {
        partials.attend(machine, scratch, sequence);
    }

    let sequences = sequences.filter(|sequence| !is_split(sequence));
    // A group is cut up only where threads would otherwise be idle, since each part reads all the pages.
    let mut item_queries = (queries.len() / cache.shape.key_dim).div_ceil(threads).clamp(2, ITEM_QUERIES);
    if cache.shape.is_latent() {
        // Each of its queries takes a lane.
        item_queries = item_queries.next_multiple_of(LANES);
    }
    let runs_of = |sequence: &SequenceAttention| sequence.query_count().div_ceil(item_queries);
    let items = sequences.clone().map(|sequence| runs_of(&sequence) * heads).sum();
    machine.pool.for_each(items, scratch, |scratch, mut item| {
        for sequence in sequences.clone() {
            let runs = runs_of(&sequence);
            if item >= runs * heads {
                item -= runs * heads;
                continue;
            }
            // A head at a time, so that its pages stay in cache, and its longest rows first.
            let first = (runs - 1 - item % runs) * item_queries;
            let own = first..sequence.query_count().min(first + item_queries);
            let head = item / runs;
            let pages = sequence.pages_seen(own.clone());
            let item = FlashItem { sequence, head, own, pages, records: None, scratch: scratch.view_mut() };
            return run_kv_kernel(machine.dispatch, cache.kv_type, item);
        }
    });
}
