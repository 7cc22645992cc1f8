//! A row that attends to chosen blocks. Its entries are copied together into pages of their own, so that flash
//! attention takes them as it takes a short sequence.

use std::iter::zip;

use hf2q_graph::{KvCacheShape, PAGE_ROWS};

use super::kv_cache::{KvElement, PagedCache, head_vectors, key_vectors};
use crate::simd::{LANES, Vector};

/// Every row's blocks in a step.
#[derive(Clone, Copy)]
pub struct StepBlocks<'a> {
    pub numbers: &'a [f32],
    /// The numbers of each row.
    pub most: usize,
    pub stride: usize,
}

impl<'a> StepBlocks<'a> {
    /// Rows before this index have so few blocks that they see all of them.
    pub fn first_sparse_index(self) -> usize {
        (self.most + 1) * self.stride - 1
    }

    pub fn of_row(self, row: usize, index: usize) -> RowBlocks<'a> {
        RowBlocks { numbers: &self.numbers[row * self.most..][..self.most], stride: self.stride, index }
    }
}

#[derive(Clone, Copy)]
pub struct RowBlocks<'a> {
    numbers: &'a [f32],
    stride: usize,
    index: usize,
}

/// One head's part of a page, laid out as in the cache.
pub struct GatheredPage<'a, E> {
    pub keys: &'a mut [[E; LANES]],
    pub values: &'a mut [[E; LANES]],
    pub scales: [[f32; PAGE_ROWS]; 2],
}

impl<'a, E: KvElement> GatheredPage<'a, E> {
    pub fn new(shape: KvCacheShape, scratch: &'a mut [Vector]) -> Self {
        let vectors = &mut bytemuck::cast_slice_mut(scratch)[..head_vectors(shape)];
        let (keys, values) = vectors.split_at_mut(key_vectors(shape));
        Self { keys, values, scales: [[0.0; PAGE_ROWS]; 2] }
    }
}

impl RowBlocks<'_> {
    /// The entries that the row sees.
    pub fn count(self) -> usize {
        self.numbers.len() * self.stride + (self.index + 1) % self.stride
    }

    /// The `nth` of them. The block that has not ended comes last.
    fn entry(self, nth: usize) -> usize {
        let ended = (self.index + 1) / self.stride;
        let block =
            self.numbers.get(nth / self.stride).map_or(ended, |&block| (block as usize).min(ended - 1));
        block * self.stride + nth % self.stride
    }

    /// Fills `page` with the `nth` page's worth of the entries, from a sequence that has these `pages`.
    #[inline(always)]
    pub fn gather<E: KvElement>(
        self,
        cache: &PagedCache,
        pages: &[u32],
        head: usize,
        nth: usize,
        page: &mut GatheredPage<E>,
    ) {
        if self.stride.is_multiple_of(4) {
            self.gather_runs::<E, 4>(cache, pages, head, nth, page)
        } else {
            self.gather_runs::<E, 1>(cache, pages, head, nth, page)
        }
    }

    /// A run of `RUN` entries lies in one block, and in one vector of keys.
    #[inline(always)]
    fn gather_runs<E: KvElement, const RUN: usize>(
        self,
        cache: &PagedCache,
        pages: &[u32],
        head: usize,
        nth: usize,
        page: &mut GatheredPage<E>,
    ) {
        let dim = cache.shape.key_dim;
        for to in (0..PAGE_ROWS.min(self.count() - nth * PAGE_ROWS)).step_by(RUN) {
            let entry = self.entry(nth * PAGE_ROWS + to);
            let from = entry % PAGE_ROWS;
            let (keys, values) = cache.page::<E>(pages[entry / PAGE_ROWS], head);
            let channels = zip(&mut page.keys[to / LANES * dim..][..dim], &keys[from / LANES * dim..]);
            for (target, source) in channels {
                target.as_chunks_mut::<RUN>().0[to % LANES / RUN] = source.as_chunks().0[from % LANES / RUN];
            }
            for (target, source) in
                zip(page.values.chunks_exact_mut(PAGE_ROWS), values.chunks_exact(PAGE_ROWS))
            {
                target[to..to + RUN].copy_from_slice(&source[from..from + RUN]);
            }
            if let Some(scales) = cache.page_scales::<E>(pages[entry / PAGE_ROWS], head) {
                for (target, source) in zip(&mut page.scales, scales) {
                    target[to..to + RUN].copy_from_slice(&source[from..from + RUN]);
                }
            }
        }
    }
}
