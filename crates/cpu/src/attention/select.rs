//! Chooses each row's best entries of a latent cache. Rows are taken in waves: threads first score
//! stretches of the wave's entries, and then each ranks a row.

use std::iter::zip;

use arrayvec::ArrayVec;
use hf2q_graph::{Error, KvCacheShape, StateLayout};

use super::kv_cache::{KvElement, PagedCache};
use super::scorer::{BATCH_ENTRIES, Scorer};
use super::{KvKernel, run_kv_kernel};
use crate::memory::{Disjoint, Region};
use crate::simd::{IsaDispatch, LANES, Simd, Vector, load_part};
use crate::step::StepContext;

const ITEM_ENTRIES: usize = 32 * BATCH_ENTRIES;
const WAVE_ROWS: usize = 16;

/// For each row of a wave and each entry, a number that is lower for a better entry, and ends in its index.
pub struct Ranks(Region);

impl Ranks {
    pub fn new(layout: &StateLayout, kv_caches: impl Iterator<Item = KvCacheShape>) -> Result<Self, Error> {
        let entries = kv_caches.map(|cache| layout.pages_of(cache) * cache.page_entries()).max().unwrap_or(0);
        Region::new::<u64>(WAVE_ROWS * entries, "the scores of entries").map(Self)
    }
}

pub fn scratch_vectors(heads: usize, dim: usize) -> usize {
    Scorer::scratch_vectors(heads, dim) + BATCH_ENTRIES * heads.div_ceil(LANES)
}

pub fn select(
    step: StepContext,
    ranks: &mut Ranks,
    cache: &PagedCache,
    queries: &[f32],
    shares: &[f32],
    output: &mut [f32],
) {
    let StepContext { machine, batch, scratch } = step;
    let rows = batch.tokens().len();
    let most = output.len() / rows;
    let heads = shares.len() / rows;
    let dim = cache.shape.key_dim;
    let ended = |row: usize| cache.shape.entries_at(batch.segment_of(row).index_of(row));
    // A row with no more entries than it may choose takes them all, and needs no scores.
    let scored = |row: usize| if ended(row) > most { ended(row) } else { 0 };
    let ranks = &Disjoint::new(ranks.0.view_mut::<u64>());
    for (first_row, output) in zip((0..).step_by(WAVE_ROWS), output.chunks_mut(WAVE_ROWS * most)) {
        let wave = output.len() / most;
        let longest = (first_row..first_row + wave).map(scored).max().unwrap_or(0);
        machine.pool.for_each(wave * longest.div_ceil(ITEM_ENTRIES), scratch, |scratch, item| {
            let nth = item % wave;
            let first = item / wave * ITEM_ENTRIES;
            let row = first_row + nth;
            let count = scored(row).saturating_sub(first).min(ITEM_ENTRIES);
            if count > 0 {
                let stretch = ScoreEntries {
                    cache,
                    pages: batch.pages_in(batch.segment_of(row), cache.shape),
                    queries: &queries[row * heads * dim..][..heads * dim],
                    shares: &shares[row * heads..][..heads],
                    first,
                    // SAFETY: an item is the only one with these entries of this row.
                    ranks: unsafe { ranks.part(nth * longest + first, count) },
                    scratch: scratch.view_mut(),
                };
                run_kv_kernel(machine.dispatch, cache.kv_type, stretch);
            }
        });
        machine.pool.for_each_chunk(output, most, |nth, chosen| match scored(first_row + nth) {
            0 => {
                let count = ended(first_row + nth);
                for (chosen, entry) in zip(chosen, 0..) {
                    *chosen = if entry < count { entry as f32 } else { -1.0 };
                }
            }
            // SAFETY: an item is the only one with this row.
            count => choose(unsafe { ranks.part(nth * longest, count) }, chosen),
        });
    }
}

fn choose(ranks: &mut [u64], chosen: &mut [f32]) {
    let (best, ..) = ranks.select_nth_unstable(chosen.len());
    best.sort_unstable_by_key(|&rank| rank as u32);
    for (chosen, rank) in zip(chosen, best) {
        *chosen = *rank as u32 as f32;
    }
}

fn rank(score: f32, entry: usize) -> u64 {
    // Adding zero makes the two zeros equal. Negative numbers' bits already rise as they get worse.
    let bits = (score + 0.0).to_bits();
    u64::from(if bits >> 31 == 0 { bits ^ (u32::MAX >> 1) } else { bits }) << 32 | entry as u64
}

struct ScoreEntries<'a> {
    cache: &'a PagedCache,
    pages: &'a [u32],
    queries: &'a [f32],
    shares: &'a [f32],
    first: usize,
    ranks: &'a mut [u64],
    scratch: &'a mut [Vector],
}

impl KvKernel for ScoreEntries<'_> {
    #[inline(always)]
    fn run<S: Simd, E: KvElement>(self, s: S, dispatch: IsaDispatch) {
        let Self { cache, pages, queries, shares, first, ranks, mut scratch } = self;
        let mut scorer = Scorer::new(queries, cache.shape.key_dim, 1.0, &mut scratch);
        for (first, ranks) in zip((first..).step_by(BATCH_ENTRIES), ranks.chunks_mut(BATCH_ENTRIES)) {
            let entries: ArrayVec<_, BATCH_ENTRIES> =
                (first..first + ranks.len()).map(|entry| cache.entry::<E>(pages, entry)).collect();
            scorer.score(s, dispatch, &entries, scratch);
            for (nth, (target, scores)) in zip(ranks, scratch.chunks_exact(scorer.head_vectors())).enumerate()
            {
                let mut sums = s.splat(0.0);
                for (scores, shares) in zip(scores, shares.chunks(LANES)) {
                    sums = s.mul_add(s.max(s.load(scores), s.splat(0.0)), load_part(s, shares), sums);
                }
                *target = rank(s.sum_lanes(sums), first + nth);
            }
        }
    }
}
