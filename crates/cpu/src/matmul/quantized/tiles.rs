//! Multiplies an unpacked slab with many rows. It is compiled for each shape, not for each type.

use std::array::from_fn;
use std::marker::PhantomData;

use super::block::{BlockCodes, add_block};
use super::{PREFETCH_COLUMNS, Prefetch, Slab, TILE_PANELS, UNPACKED_VECTORS};
use crate::matmul::inputs::{SMALL_TILE_ROWS, TILE_ROWS};
use crate::matmul::shapes::{BlockShape, IntVectors};
use crate::simd::{IsaDispatch, Kernel, LANES, Simd, unrolled};

/// `unpacked` has [`UNPACKED_VECTORS`] for each of the slab's panels, and `prefetch` what each will be followed by.
pub fn multiply<H: BlockShape>(
    dispatch: IsaDispatch,
    unpacked: &mut IntVectors,
    slab: Slab,
    prefetch: [Prefetch; TILE_PANELS],
) {
    #[cfg(target_arch = "aarch64")]
    if slab.rows > 2
        && let Some(matrices) = crate::simd::neon::Matrices::of(dispatch)
    {
        return super::pairs::multiply::<H>(matrices, unpacked, slab, prefetch[0]);
    }
    #[cfg_attr(not(target_arch = "x86_64"), expect(unused_mut))]
    let mut tiles = SlabTiles::<H> { unpacked, slab, prefetch, done: 0, shape: PhantomData };
    #[cfg(target_arch = "x86_64")]
    {
        tiles.done =
            super::planes::multiply::<H>(dispatch, tiles.unpacked, &mut tiles.slab, &mut tiles.prefetch);
    }
    dispatch.run(tiles);
}

struct SlabTiles<'a, H> {
    unpacked: &'a mut IntVectors,
    slab: Slab<'a>,
    prefetch: [Prefetch; TILE_PANELS],
    /// The rows that a matrix unit has taken.
    done: usize,
    shape: PhantomData<H>,
}

impl<H: BlockShape> Kernel for SlabTiles<'_, H> {
    const USES_DOT: bool = true;

    #[inline(always)]
    fn run<S: Simd>(mut self, s: S) {
        let mut whole_rows = self.done;
        if const { S::WIDE_DOT && S::ACCUMULATORS >= TILE_PANELS * TILE_ROWS }
            && self.slab.panels == TILE_PANELS
        {
            while self.slab.rows - whole_rows >= TILE_ROWS {
                whole_rows += self.tile::<S, TILE_ROWS, TILE_PANELS>(s, 0, whole_rows);
            }
        }
        for panel in 0..self.slab.panels {
            let mut row = whole_rows;
            while row < self.slab.rows {
                row += match self.slab.rows - row {
                    7.. if const { S::ACCUMULATORS >= 2 * TILE_ROWS } => {
                        self.tile::<S, TILE_ROWS, 1>(s, panel, row)
                    }
                    3.. if const { !S::IS_CRAMPED } => self.tile::<S, SMALL_TILE_ROWS, 1>(s, panel, row),
                    _ => self.tile::<S, 1, 1>(s, panel, row),
                };
            }
        }
    }
}

impl<H: BlockShape> SlabTiles<'_, H> {
    /// Returns `ROWS`.
    #[inline(always)]
    fn tile<S: Simd, const ROWS: usize, const PANELS: usize>(
        &mut self,
        s: S,
        first_panel: usize,
        row: usize,
    ) -> usize {
        let Self { unpacked, slab, prefetch, .. } = self;
        let inputs = slab.inputs.of::<H>(row);
        let stride = slab.sums.len() / slab.panels;
        let sums = &mut slab.sums[first_panel * stride + row..];
        let lines = H::COLUMNS / PREFETCH_COLUMNS;
        let vectors = H::UNPACKED_VECTORS;
        let next: [_; PANELS] = from_fn(|panel| prefetch[first_panel + panel].take(slab.blocks * lines));
        for index in 0..slab.blocks {
            let blocks = from_fn(|panel| Unpacked::<H> {
                block: &unpacked[(first_panel + panel) * UNPACKED_VECTORS + index * vectors..][..vectors],
                next: next[panel].wrapping_add(index * lines * LANES),
                shape: PhantomData,
            });
            add_block::<S, H, _, ROWS, PANELS>(
                s,
                &blocks,
                &inputs[index * TILE_ROWS * H::INPUT_WORDS..],
                sums,
                stride,
            );
        }
        ROWS
    }
}

struct Unpacked<'a, H> {
    block: &'a IntVectors,
    next: *const u32,
    shape: PhantomData<H>,
}

impl<H: BlockShape> BlockCodes for Unpacked<'_, H> {
    const TURN_GROUPS: usize = 1;

    #[inline(always)]
    fn factors(&self) -> &IntVectors {
        &self.block[..H::FACTORS]
    }

    #[inline(always)]
    fn begin_turn<S: Simd>(&self, s: S, group: usize) {
        let lines = 4 * H::QUADS / PREFETCH_COLUMNS;
        unrolled!(line in 4 * H::QUADS / PREFETCH_COLUMNS => {
            s.prefetch(self.next.wrapping_add((group * lines + line) * LANES));
        });
    }

    #[inline(always)]
    fn quad<S: Simd>(&self, s: S, group: usize, _nth: usize, quad: usize) -> S::Int {
        // With its length a constant, one check of bounds serves the whole block.
        let codes = &self.block[H::FACTORS..H::UNPACKED_VECTORS];
        s.int_load(&codes[group * H::QUADS + quad])
    }
}
