//! Shares out a step's attention over pages among the threads.

use hf2q_graph::Attention;

use super::flash::{ITEM_QUERIES, Item, Sequence};
use super::log::Log;
use super::run_reader;
use super::split::Partials;
use crate::memory::Disjoint;
use crate::step::Step;

pub fn attend(
    step: Step,
    partials: &mut Partials,
    attention: Attention,
    cache: &PagedCache,
    queries: &[f32],
    output: &mut [f32],
) {
    let Step { machine, batch, scratch } = step;
    let (heads, threads, output) = (cache.shape.heads, machine.pool.threads(), &Disjoint::new(output));
    let sequences = batch.segments().iter().map(|segment| Sequence {
        attention,
        cache,
        segment,
        pages: batch.pages_in(segment, cache.shape),
        queries,
        output,
    });
    // A few long items would leave threads idle, so then the threads share out each head's pages.
    let whole_heads = heads * batch.segments().len();
    let is_uneven = whole_heads < 4 * threads && !whole_heads.is_multiple_of(threads);
    let is_split = |sequence: &Sequence| is_uneven && Partials::suit(sequence);
    for sequence in sequences.clone().filter(is_split) {
        partials.attend(machine, scratch, sequence);
    }

    let sequences = sequences.filter(|sequence| !is_split(sequence));
    // A group is cut up only where threads would otherwise be idle, since each part reads all the pages.
    let item_queries = (queries.len() / cache.shape.key_dim).div_ceil(threads).clamp(2, ITEM_QUERIES);
    let runs_of = |sequence: &Sequence| sequence.query_count().div_ceil(item_queries);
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
            let (head, pages) = (item / runs, sequence.pages_seen(own.clone()));
            let item = Item { sequence, head, own, pages, records: None, room: scratch.view_mut() };
            return run_reader(machine.dispatch, cache.kv_type, item);
        }
    });
}
