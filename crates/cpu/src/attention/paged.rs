//! Shares out a step's attention over pages among the threads.

use hf2q_graph::Attention;

use super::flash::{FlashItem, ITEM_QUERIES, SequenceAttention};
use super::kv_cache::PagedCache;
use super::run_kv_kernel;
use super::split::Partials;
use super::terms::DecodedTerms;
use crate::memory::Disjoint;
use crate::step::StepContext;

pub fn attend(
    step: StepContext,
    partials: &mut Partials,
    attention: Attention,
    terms: DecodedTerms,
    cache: &PagedCache,
    queries: &[f32],
    output: &mut [f32],
) {
    let StepContext { machine, batch, scratch } = step;
    let heads = cache.shape.heads;
    let threads = machine.pool.threads();
    let output = &Disjoint::new(output);
    let sequences = batch.segments().iter().map(|segment| SequenceAttention {
        attention,
        terms,
        cache,
        segment,
        pages: batch.pages_in(segment, cache.shape),
        queries,
        output,
    });
    // A few long items would leave threads idle, so then the threads share out each head's pages.
    let whole_heads = heads * batch.segments().len();
    let is_uneven = whole_heads < 4 * threads && !whole_heads.is_multiple_of(threads);
    let is_split = |sequence: &SequenceAttention| is_uneven && Partials::suit(sequence);
    for sequence in sequences.clone().filter(is_split) {
        partials.attend(machine, scratch, sequence);
    }

    let sequences = sequences.filter(|sequence| !is_split(sequence));
    // A group is cut up only where threads would otherwise be idle, since each part reads all the pages.
    let item_queries = (queries.len() / cache.shape.key_dim).div_ceil(threads).clamp(2, ITEM_QUERIES);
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
