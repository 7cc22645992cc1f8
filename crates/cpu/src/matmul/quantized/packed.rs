//! The two kernels that read a panel as it is stored, and so are compiled for each type: one unpacks a
//! slab for the tiles, and one multiplies it with a few rows directly.

use std::marker::PhantomData;

use super::block::{BlockCodes, add_block};
use super::{Prefetch, Slab};
use crate::matmul::PanelSums;
use crate::matmul::formats::{PanelBlock, PanelFormat};
use crate::matmul::inputs::{SMALL_TILE_ROWS, TILE_ROWS};
use crate::matmul::shapes::{
    BlockShape, IntVectors, MAX_FACTORS, MIN_SCALE, MULTIPLIERS, SCALE, passes, unpacked_vectors,
};
use crate::simd::{IsaDispatch, Kernel, LANES, SIGNED_CODES, Simd, unrolled};

/// How far ahead of the block being read a streamed panel is prefetched.
const PREFETCH_WORDS: usize = 512;

/// Asks for all of `prefetch` on the way.
pub fn unpack<F: PanelFormat>(
    dispatch: IsaDispatch,
    packed: &[u32],
    unpacked: &mut IntVectors,
    prefetch: Prefetch,
) {
    dispatch.run(UnpackSlab::<F> { packed, unpacked, prefetch, format: PhantomData });
}

pub fn stream<F: PanelFormat>(dispatch: IsaDispatch, packed: &[u32], slab: Slab) {
    dispatch.run(StreamPanel::<F> { packed, slab, format: PhantomData });
}

struct UnpackSlab<'a, F> {
    packed: &'a [u32],
    unpacked: &'a mut IntVectors,
    prefetch: Prefetch,
    format: PhantomData<F>,
}

impl<F: PanelFormat<Shape = H>, H: BlockShape> Kernel for UnpackSlab<'_, F> {
    const USES_DOT: bool = true;

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Self { packed, unpacked, mut prefetch, .. } = self;
        let parts = F::COLUMNS / H::COLUMNS;
        let run_lines = prefetch.lines.div_ceil(packed.len() / F::BLOCK_WORDS * parts * H::RUNS);
        let targets = unpacked.chunks_exact_mut(parts * const { unpacked_vectors::<S, H>() });
        for (block, targets) in packed.chunks_exact(F::BLOCK_WORDS).zip(targets) {
            let block = PanelBlock::new::<F>(block);
            for (part, target) in targets.chunks_exact_mut(const { unpacked_vectors::<S, H>() }).enumerate() {
                let (factors, codes) = target.split_at_mut(H::FACTORS);
                write_factors::<S, F, H>(s, block, part, factors);
                for (run, target) in codes.chunks_exact_mut(codes.len() / H::RUNS).enumerate() {
                    let next = prefetch.take(run_lines);
                    for line in 0..run_lines {
                        s.prefetch(next.wrapping_add(line * LANES));
                    }
                    unpack_run::<S, F, H>(s, block, part * H::RUNS + run, target);
                }
            }
        }
    }
}

#[inline(always)]
fn unpack_run<S: Simd, F: PanelFormat, H: BlockShape>(
    s: S,
    block: PanelBlock,
    run: usize,
    target: &mut IntVectors,
) {
    unrolled!(pair in H::RUN_GROUPS * H::QUADS / 2 => {
        // Two quads before any store, so that they can share a look-up in a codebook.
        let codes = [F::codes(s, block, run, 2 * pair), F::codes(s, block, run, 2 * pair + 1)];
        unrolled!(pass in passes::<S, H>() => {
            let at = (2 * pair / H::QUADS * const { passes::<S, H>() } + pass) * H::QUADS + 2 * pair % H::QUADS;
            target[at] = s.int_store(operand::<S, F>(s, codes[0], pass));
            target[at + 1] = s.int_store(operand::<S, F>(s, codes[1], pass));
        });
    });
}

struct StreamPanel<'a, F> {
    packed: &'a [u32],
    slab: Slab<'a>,
    format: PhantomData<F>,
}

impl<F: PanelFormat<Shape = H>, H: BlockShape> Kernel for StreamPanel<'_, F> {
    const USES_DOT: bool = true;

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Self { packed, slab, .. } = self;
        let mut row = 0;
        while row < slab.rows {
            let inputs = slab.inputs.of::<H>(row);
            let sums = &mut slab.sums[row..];
            row += match slab.rows - row {
                _ if const { S::IS_CRAMPED } => unreachable!("it always unpacks"),
                2 if const { F::STREAMED_ROWS > 1 } => stream_tile::<S, F, H, 2>(s, packed, inputs, sums),
                3 if const { F::STREAMED_ROWS > 1 && S::ACCUMULATORS < 2 * TILE_ROWS } => {
                    stream_tile::<S, F, H, 3>(s, packed, inputs, sums)
                }
                5.. if const { F::STREAMED_ROWS > 1 && S::ACCUMULATORS >= 2 * TILE_ROWS } => {
                    stream_tile::<S, F, H, TILE_ROWS>(s, packed, inputs, sums)
                }
                3.. if const { F::STREAMED_ROWS > 1 } => {
                    stream_tile::<S, F, H, SMALL_TILE_ROWS>(s, packed, inputs, sums)
                }
                _ => stream_tile::<S, F, H, 1>(s, packed, inputs, sums),
            };
        }
    }
}

/// Returns `ROWS`.
#[inline(always)]
fn stream_tile<S: Simd, F: PanelFormat<Shape = H>, H: BlockShape, const ROWS: usize>(
    s: S,
    packed: &[u32],
    inputs: &[u32],
    sums: &mut PanelSums,
) -> usize {
    let mut factors = [[0; LANES]; MAX_FACTORS];
    for (index, words) in packed.chunks_exact(F::BLOCK_WORDS).enumerate() {
        write_factors::<S, F, H>(s, PanelBlock::new::<F>(words), 0, &mut factors);
        let inputs = &inputs[index * TILE_ROWS * H::INPUT_WORDS..];
        add_block::<S, H, _, ROWS, 1>(
            s,
            &[Packed::<F> { words, factors: &factors, format: PhantomData }],
            inputs,
            sums,
            0,
        );
    }
    ROWS
}

struct Packed<'a, F> {
    words: &'a [u32],
    factors: &'a IntVectors,
    format: PhantomData<F>,
}

impl<F: PanelFormat<Shape = H>, H: BlockShape> BlockCodes for Packed<'_, F> {
    const TURN_GROUPS: usize = H::RUN_GROUPS;

    #[inline(always)]
    fn factors(&self) -> &IntVectors {
        self.factors
    }

    /// Each run asks for its share of a later block, so that requests reach memory evenly.
    #[inline(always)]
    fn begin_turn<S: Simd>(&self, s: S, run: usize) {
        let share = F::BLOCK_WORDS / H::RUNS;
        for line in 0..share.div_ceil(LANES) {
            s.prefetch(self.words.as_ptr().wrapping_add(PREFETCH_WORDS + run * share + line * LANES));
        }
    }

    #[inline(always)]
    fn quad<S: Simd>(&self, s: S, run: usize, nth: usize, pass: usize, quad: usize) -> S::Int {
        operand::<S, F>(s, F::codes(s, PanelBlock::new::<F>(self.words), run, nth * H::QUADS + quad), pass)
    }
}

#[inline(always)]
fn write_factors<S: Simd, F: PanelFormat, H: BlockShape>(
    s: S,
    block: PanelBlock,
    part: usize,
    factors: &mut IntVectors,
) {
    factors[SCALE] = bytemuck::cast(s.store(F::scale(s, block, part)));
    if const { H::HAS_MINS } {
        // Types with one group add their minimums, and the others subtract them.
        let sign = s.splat(if H::GROUPS > 1 { -1.0 } else { 1.0 });
        factors[MIN_SCALE] = bytemuck::cast(s.store(s.mul(block.half(s, 1), sign)));
    }
    unrolled!(four in H::GROUPS / 4 => {
        let multipliers = F::multipliers(s, block, four);
        unrolled!(byte in 4 => {
            factors[MULTIPLIERS + 4 * four + byte] = s.int_store(s.multiplier(multipliers, byte));
        });
        if const { H::HAS_MINS && SIGNED_CODES } {
            factors[H::MINS + four] = s.int_store(F::mins(s, block, four));
        } else if const { H::HAS_MINS } {
            let mins = F::mins(s, block, four);
            let mask = s.int_splat(0x00ff_00ff);
            factors[H::MINS + 2 * four] = s.int_store(s.and(mins, mask));
            factors[H::MINS + 2 * four + 1] = s.int_store(s.and(s.shift_right(mins, 8), mask));
        }
    });
}

/// What a dot product takes for these codes in one pass.
#[inline(always)]
fn operand<S: Simd, F: PanelFormat>(s: S, codes: S::Int, pass: usize) -> S::Int {
    if const { F::VALUES.is_some() } {
        s.lookup(&const { &operand_tables::<S, F>() }[pass], codes)
    } else if const { passes::<S, F::Shape>() == 2 } {
        s.and(s.shift_right(codes, 4 * pass), s.int_splat(0x0f0f_0f0f))
    } else {
        codes
    }
}

const fn operand_tables<S: Simd, F: PanelFormat>() -> [[u8; 16]; 2] {
    let mut tables = [[0; 16]; 2];
    let mut code = 0;
    while let (Some(values), 0..16) = (F::VALUES, code) {
        let byte = F::OFFSET.wrapping_add_signed(values[code]);
        tables[0][code] = if passes::<S, F::Shape>() == 2 { byte & 0xf } else { byte };
        tables[1][code] = byte >> 4;
        code += 1;
    }
    tables
}
