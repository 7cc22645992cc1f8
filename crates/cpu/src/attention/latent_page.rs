//! Lets flash attention read a latent cache, which holds each entry once, with its channels together.
//! That suits the values as it is. For the scores, the queries take the lanes in place of the entries.

use std::iter::zip;
use std::ops::Range;

use arrayvec::ArrayVec;
use hf2q_graph::{KvCacheShape, PAGE_ROWS};

use super::kv_cache::{KvElement, LatentEntry, PagedCache};
use super::scorer::Scorer;
use crate::memory::carve;
use crate::simd::{IsaDispatch, LANES, Simd, Vector};

pub struct LatentPage<'a, E> {
    scorer: Scorer<'a>,
    /// `[entry][16 queries]`.
    by_entry: &'a mut [Vector],
    /// `[16 channels][entry]`, as any other KV cache holds them.
    pub values: &'a mut [[E; LANES]],
}

pub fn scratch_vectors(queries: usize, shape: KvCacheShape) -> usize {
    let each_entry = queries.div_ceil(LANES) + shape.result_dim().div_ceil(LANES);
    Scorer::scratch_vectors(queries, shape.key_dim) + PAGE_ROWS * each_entry
}

impl<'a, E: KvElement> LatentPage<'a, E> {
    /// The queries are already scaled.
    #[inline(always)]
    pub fn new(queries: &[f32], shape: KvCacheShape, mut scratch: &'a mut [Vector]) -> Self {
        let scorer = Scorer::new(queries, shape.key_dim, 1.0, &mut scratch);
        let by_entry = carve(&mut scratch, PAGE_ROWS * scorer.head_vectors());
        let values = &mut bytemuck::cast_slice_mut(scratch)[..PAGE_ROWS * shape.result_dim().div_ceil(LANES)];
        Self { scorer, by_entry, values }
    }

    /// Gathers the values of some entries of a page, and writes each query's scores for them.
    #[inline(always)]
    pub fn read<S: Simd>(
        &mut self,
        s: S,
        dispatch: IsaDispatch,
        cache: &PagedCache,
        page: u32,
        wanted: Range<usize>,
        scores: &mut [[f32; PAGE_ROWS]],
    ) {
        let entries: ArrayVec<LatentEntry<E>, PAGE_ROWS> =
            wanted.clone().map(|nth| cache.entry(&[page], nth)).collect();
        for (nth, entry) in zip(wanted.clone(), &entries) {
            for (run, vector) in zip(self.values.as_chunks_mut::<PAGE_ROWS>().0, entry.vectors) {
                run[nth] = *vector;
            }
        }
        self.scorer.score(s, dispatch, &entries, self.by_entry);
        for (nth, of_entry) in zip(wanted, self.by_entry.chunks_exact(self.scorer.head_vectors())) {
            for (scores, &score) in zip(&mut *scores, of_entry.as_flattened()) {
                scores[nth] = score;
            }
        }
    }
}
