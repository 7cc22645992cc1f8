//! Multiplies an unpacked slab with many rows. It is compiled for each shape, not for each type.

use std::marker::PhantomData;

use super::block::{Codes, add_block};
use super::shapes::{Shape, Vectors, passes, unpacked_vectors};
use super::{Ahead, Slab};
use crate::matmul::Sums;
use crate::matmul::inputs::TILE_ROWS;
use crate::simd::{Dispatch, Kernel, LANES, Simd, unrolled};

/// A tile may have one row more than is left, so sums have room for a multiple of this.
pub const SMALL_TILE_ROWS: usize = 4;

/// A tile asks for one cache line of the next slab for each this many columns.
pub const PREFETCH_COLUMNS: usize = 16;

pub fn multiply<H: Shape>(dispatch: Dispatch, unpacked: &Vectors, slab: Slab, ahead: Ahead) {
    dispatch.run(Tiles::<H> { unpacked, slab, ahead, shape: PhantomData });
}

struct Tiles<'a, H> {
    unpacked: &'a Vectors,
    slab: Slab<'a>,
    ahead: Ahead,
    shape: PhantomData<H>,
}

impl<H: Shape> Kernel for Tiles<'_, H> {
    const USES_VNNI: bool = true;

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Self { unpacked, slab, mut ahead, .. } = self;
        let unpacked = &unpacked[..slab.blocks * const { unpacked_vectors::<S, H>() }];
        let mut row = 0;
        while row < slab.rows {
            let (inputs, left) = (slab.inputs.of::<H>(row), slab.rows - row);
            let sums = &mut slab.sums[row..];
            row += if const { S::ACCUMULATORS >= 2 * TILE_ROWS } && left >= TILE_ROWS - 1 {
                tile::<S, H, TILE_ROWS>(s, unpacked, inputs, sums, &mut ahead)
            } else if const { !S::IS_CRAMPED } && left >= SMALL_TILE_ROWS - 1 {
                tile::<S, H, SMALL_TILE_ROWS>(s, unpacked, inputs, sums, &mut ahead)
            } else {
                tile::<S, H, 1>(s, unpacked, inputs, sums, &mut ahead)
            };
        }
    }
}

/// Returns `ROWS`.
#[inline(always)]
fn tile<S: Simd, H: Shape, const ROWS: usize>(
    s: S,
    unpacked: &Vectors,
    inputs: &[u32],
    sums: &mut Sums,
    ahead: &mut Ahead,
) -> usize {
    let blocks = unpacked.chunks_exact(const { unpacked_vectors::<S, H>() });
    let mut next = ahead.take(blocks.len() * H::COLUMNS / PREFETCH_COLUMNS);
    for (index, block) in blocks.enumerate() {
        let (factors, codes) = block.split_at(H::FACTORS);
        let codes = Unpacked::<H> { codes, next, shape: PhantomData };
        add_block::<S, H, _, ROWS>(s, codes, factors, &inputs[index * TILE_ROWS * H::INPUT_WORDS..], sums);
        next = next.wrapping_add(H::COLUMNS / PREFETCH_COLUMNS * LANES);
    }
    ROWS
}

struct Unpacked<'a, H> {
    codes: &'a Vectors,
    next: *const u32,
    shape: PhantomData<H>,
}

impl<H: Shape> Codes for Unpacked<'_, H> {
    const TURN_GROUPS: usize = 1;

    #[inline(always)]
    fn begin_turn<S: Simd>(&mut self, s: S, group: usize) {
        let lines = 4 * H::QUADS / PREFETCH_COLUMNS;
        unrolled!(line in 4 * H::QUADS / PREFETCH_COLUMNS => {
            s.prefetch(self.next.wrapping_add((group * lines + line) * LANES));
        });
    }

    #[inline(always)]
    fn quad<S: Simd>(&self, s: S, group: usize, _nth: usize, pass: usize, quad: usize) -> S::Int {
        s.int_load(&self.codes[(group * const { passes::<S, H>() } + pass) * H::QUADS + quad])
    }
}
