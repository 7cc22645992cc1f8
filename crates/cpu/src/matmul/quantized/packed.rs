//! Reads a panel's blocks as factors and operands, and unpacks a slab of them for the tiles. It is compiled for
//! each type.

use std::marker::PhantomData;

use super::Prefetch;
use crate::matmul::formats::{PanelBlock, PanelFormat};
use crate::matmul::shapes::{BlockShape, IntVectors, MIN_SCALE, MULTIPLIERS, SCALE, widens_each_quad};
use crate::simd::{IsaDispatch, Kernel, LANES, SIGNED_CODES, Simd, unrolled};

/// Asks for all of `prefetch` on the way.
pub fn unpack<F: PanelFormat>(
    dispatch: IsaDispatch,
    packed: &[u32],
    unpacked: &mut IntVectors,
    prefetch: Prefetch,
) {
    dispatch.run(UnpackSlab::<F> { packed, unpacked, prefetch, format: PhantomData });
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
        let targets = unpacked.chunks_exact_mut(parts * H::UNPACKED_VECTORS);
        for (block, targets) in packed.chunks_exact(F::BLOCK_WORDS).zip(targets) {
            let block = PanelBlock::new::<F>(block);
            for (part, target) in targets.chunks_exact_mut(H::UNPACKED_VECTORS).enumerate() {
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
        target[2 * pair] = s.int_store(operand::<S, F>(s, codes[0]));
        target[2 * pair + 1] = s.int_store(operand::<S, F>(s, codes[1]));
    });
}

#[inline(always)]
pub fn write_factors<S: Simd, F: PanelFormat, H: BlockShape>(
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

/// What a dot product takes for these codes.
#[inline(always)]
pub fn operand<S: Simd, F: PanelFormat>(s: S, codes: S::Int) -> S::Int {
    if const { F::VALUES.is_some() } {
        s.lookup(const { &operand_table::<S, F>() }, codes)
    } else if const { widens_each_quad::<S, F::Shape>() } {
        s.xor(codes, s.int_splat(u32::from_le_bytes([F::OFFSET; 4])))
    } else {
        codes
    }
}

const fn operand_table<S: Simd, F: PanelFormat>() -> [u8; 16] {
    let offset = if widens_each_quad::<S, F::Shape>() { 0 } else { F::OFFSET };
    let mut table = [0; 16];
    let mut code = 0;
    while let (Some(values), 0..16) = (F::VALUES, code) {
        table[code] = offset.wrapping_add_signed(values[code]);
        code += 1;
    }
    table
}
