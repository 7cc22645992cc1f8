//! Scores a latent cache's entries against one row's heads. A lane is a head, so entries can come in any order.

use std::iter::zip;

use super::kv_cache::{KvElement, LatentEntry};
use crate::float_tile::{CONSECUTIVE_ROWS, FloatMatmul, FloatOutput};
use crate::memory::carve;
use crate::simd::{IsaDispatch, LANES, Simd, Vector};

/// The entries that are widened to f32 at once: whole tiles, which stay in the first-level cache.
pub const BATCH_ENTRIES: usize = 12;

pub struct Scorer<'a> {
    dim: usize,
    /// `[16 heads][channel]`.
    queries: &'a [Vector],
    entries: &'a mut [Vector],
}

impl<'a> Scorer<'a> {
    pub fn scratch_vectors(heads: usize, dim: usize) -> usize {
        heads.div_ceil(LANES) * dim + BATCH_ENTRIES * dim.div_ceil(LANES)
    }

    #[inline(always)]
    pub fn new(heads: &[f32], dim: usize, scale: f32, scratch: &mut &'a mut [Vector]) -> Self {
        let queries = carve(scratch, heads.len().div_ceil(LANES * dim) * dim);
        for (heads, vectors) in zip(heads.chunks(LANES * dim), queries.chunks_exact_mut(dim)) {
            if heads.len() < LANES * dim {
                vectors.fill([0.0; LANES]);
            }
            for (lane, head) in zip(0..LANES, heads.chunks_exact(dim)) {
                for (vector, value) in zip(&mut *vectors, head) {
                    vector[lane] = value * scale;
                }
            }
        }
        Self { dim, queries, entries: carve(scratch, BATCH_ENTRIES * dim.div_ceil(LANES)) }
    }

    pub fn head_vectors(&self) -> usize {
        self.queries.len() / self.dim
    }

    /// Writes `[entry][16 heads]`.
    #[inline(always)]
    pub fn score<S: Simd, E: KvElement>(
        &mut self,
        s: S,
        dispatch: IsaDispatch,
        entries: &[LatentEntry<E>],
        scores: &mut [Vector],
    ) {
        let runs = self.dim.div_ceil(LANES);
        let head_vectors = self.head_vectors();
        for (entries, scores) in
            zip(entries.chunks(BATCH_ENTRIES), scores.chunks_mut(BATCH_ENTRIES * head_vectors))
        {
            for (entry, widened) in zip(entries, self.entries.chunks_exact_mut(runs)) {
                for (stored, widened) in zip(entry.vectors, widened) {
                    let lanes = E::load(s, stored);
                    *widened = s.store(if E::IS_CODE { s.mul(lanes, s.splat(entry.scale)) } else { lanes });
                }
            }
            dispatch.run(FloatMatmul {
                scalars: self.entries.as_flattened(),
                rows: &CONSECUTIVE_ROWS[..entries.len()],
                row_stride: runs * LANES,
                vectors: self.queries,
                next: self.queries.as_ptr(),
                columns: 0..head_vectors,
                column_stride: self.dim,
                terms: 0..self.dim,
                results: FloatOutput { vectors: scores, strides: [head_vectors, 1], merge: None },
            });
        }
    }
}
