//! The int8 kernel, written once for every quantized type and instruction set.
//!
//! Invariant: a lane is a weight row, sums within a block are integers, and blocks are added in order.
//! So a result does not depend on the tile that it was in, or on whether its weights were unpacked first.

use std::marker::PhantomData;

use super::formats::{Factors, Format, MAX_FACTORS, MIN_SCALE, MINS, MULTIPLIERS, SCALE};
use super::inputs::{Rounding, TILE_ROWS, by_32, by_256};
use super::{Product, SLAB_COLUMNS, Sums};
use crate::simd::{Kernel, LANES, Simd};

/// Vectors in an unpacked slab. The most is for Q8_0 as nibbles: 16 of codes and 4 of factors for 32 columns.
pub const UNPACKED_VECTORS: usize = SLAB_COLUMNS / 32 * 20;

/// How far ahead of the block being read a panel is prefetched.
const PREFETCH_WORDS: usize = 512;

/// A loop over a group's quads, written out. The compiler would leave it rolled, and then each shift
/// in it would be computed.
macro_rules! for_each_quad {
    ($quad:ident, $body:block) => { for_each_quad!($quad, $body, 0 1 2 3 4 5 6 7) };
    ($quad:ident, $body:block, $($nth:literal)+) => {$(
        if const { $nth < F::QUADS } {
            let $quad: usize = $nth;
            $body
        }
    )+};
}

/// `Narrow` and `Wide` are the formats for the two kinds of dot product.
pub struct Quantized<'a, Narrow, Wide = Narrow> {
    product: Product<'a, u32>,
    unpacked: &'a mut [[u32; LANES]],
    formats: PhantomData<(Narrow, Wide)>,
}

impl<'a, Narrow, Wide> Quantized<'a, Narrow, Wide> {
    pub fn new(product: Product<'a, u32>, unpacked: &'a mut [[u32; LANES]]) -> Self {
        Self { product, unpacked, formats: PhantomData }
    }
}

impl<Narrow: Format, Wide: Format> Kernel for Quantized<'_, Narrow, Wide> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        if S::WIDE_DOT {
            multiply::<S, Wide>(s, self.product, self.unpacked);
        } else {
            multiply::<S, Narrow>(s, self.product, self.unpacked);
        }
    }
}

#[inline(always)]
fn multiply<S: Simd, F: Format>(s: S, product: Product<u32>, unpacked: &mut [[u32; LANES]]) {
    let Product { weights, panels, inputs, rows, sums } = product;
    let tile_rows = if S::ACCUMULATORS >= 2 * TILE_ROWS { TILE_ROWS } else { 4 };
    // Unpacking pays once it serves several tiles. The rows left over read the weights as they are.
    let unpacked_rows = if rows >= 2 * tile_rows { rows / tile_rows * tile_rows } else { 0 };
    let blocks = weights.columns / F::ROUNDING.columns();
    let slab_blocks = if rows <= 4 { blocks } else { SLAB_COLUMNS / F::ROUNDING.columns() };
    let tile_words = F::ROUNDING.tile_words(weights.columns);

    for first in (0..blocks).step_by(slab_blocks) {
        let count = slab_blocks.min(blocks - first);
        let input = |row: usize| {
            &inputs[row / TILE_ROWS * tile_words + (first * TILE_ROWS + row % TILE_ROWS) * F::INPUT_WORDS..]
        };
        for (panel, sums) in panels.clone().zip(sums.chunks_exact_mut(rows)) {
            let packed =
                &weights.panels(panel..panel + 1)[first * F::BLOCK_WORDS..][..count * F::BLOCK_WORDS];
            if unpacked_rows > 0 {
                let unpacked = &mut unpacked[..count * unpacked_vectors::<F>()];
                unpack::<S, F>(s, packed, unpacked);
                for row in (0..unpacked_rows).step_by(tile_rows) {
                    if tile_rows == TILE_ROWS {
                        unpacked_tile::<S, F, TILE_ROWS>(s, unpacked, input(row), &mut sums[row..]);
                    } else {
                        unpacked_tile::<S, F, 4>(s, unpacked, input(row), &mut sums[row..]);
                    }
                }
            }
            for row in (unpacked_rows..rows).step_by(4) {
                match rows - row {
                    1 => packed_tile::<S, F, 1>(s, packed, input(row), &mut sums[row..]),
                    2 => packed_tile::<S, F, 2>(s, packed, input(row), &mut sums[row..]),
                    3 => packed_tile::<S, F, 3>(s, packed, input(row), &mut sums[row..]),
                    _ => packed_tile::<S, F, 4>(s, packed, input(row), &mut sums[row..]),
                }
            }
        }
    }
}

/// An unpacked block is its factors, then a vector of codes for each quad.
const fn unpacked_vectors<F: Format>() -> usize {
    F::FACTORS + F::GROUPS * F::QUADS
}

#[inline(always)]
fn unpack<S: Simd, F: Format>(s: S, packed: &[u32], unpacked: &mut [[u32; LANES]]) {
    for (block, target) in
        packed.chunks_exact(F::BLOCK_WORDS).zip(unpacked.chunks_exact_mut(unpacked_vectors::<F>()))
    {
        F::factors(s, block, target);
        for group in 0..F::GROUPS {
            prefetch_ahead::<S, F>(s, block, group);
            for quad in 0..F::QUADS {
                target[F::FACTORS + group * F::QUADS + quad] = s.int_store(F::codes(s, block, group, quad));
            }
        }
    }
}

/// Each group asks for its share of a later block, so that requests reach memory evenly.
#[inline(always)]
fn prefetch_ahead<S: Simd, F: Format>(s: S, block: &[u32], group: usize) {
    let share = F::BLOCK_WORDS / F::GROUPS;
    for line in 0..share.div_ceil(LANES) {
        s.prefetch(block.as_ptr().wrapping_add(PREFETCH_WORDS + group * share + line * LANES));
    }
}

#[derive(Clone, Copy)]
enum Codes<'a> {
    Packed(&'a [u32]),
    Unpacked(&'a [[u32; LANES]]),
}

#[inline(always)]
fn packed_tile<S: Simd, F: Format, const ROWS: usize>(s: S, packed: &[u32], inputs: &[u32], sums: &mut Sums) {
    let mut factors = [[0; LANES]; MAX_FACTORS];
    let sums = &mut sums[..ROWS];
    for (index, block) in packed.chunks_exact(F::BLOCK_WORDS).enumerate() {
        F::factors(s, block, &mut factors);
        add_block::<S, F, ROWS>(
            s,
            Codes::Packed(block),
            &factors,
            block_inputs::<F, ROWS>(inputs, index),
            sums,
        );
    }
}

#[inline(always)]
fn unpacked_tile<S: Simd, F: Format, const ROWS: usize>(
    s: S,
    unpacked: &[[u32; LANES]],
    inputs: &[u32],
    sums: &mut Sums,
) {
    let sums = &mut sums[..ROWS];
    for (index, block) in unpacked.chunks_exact(unpacked_vectors::<F>()).enumerate() {
        let (factors, codes) = block.split_at(F::FACTORS);
        add_block::<S, F, ROWS>(
            s,
            Codes::Unpacked(codes),
            factors,
            block_inputs::<F, ROWS>(inputs, index),
            sums,
        );
    }
}

#[inline(always)]
fn block_inputs<F: Format, const ROWS: usize>(inputs: &[u32], block: usize) -> &[u32] {
    &inputs[block * TILE_ROWS * F::INPUT_WORDS..][..ROWS * F::INPUT_WORDS]
}

#[inline(always)]
fn add_block<S: Simd, F: Format, const ROWS: usize>(
    s: S,
    codes: Codes,
    factors: &Factors,
    inputs: &[u32],
    sums: &mut Sums,
) {
    let words = F::INPUT_WORDS;
    let mut totals = [s.int_splat(0); ROWS];
    for group in 0..F::GROUPS {
        if let Codes::Packed(block) = codes {
            prefetch_ahead::<S, F>(s, block, group);
        }
        let mut partials = [s.int_splat(0); ROWS];
        if let Some(start) = F::start(group) {
            for (row, partial) in partials.iter_mut().enumerate() {
                *partial = s.int_splat(inputs[row * words + start]);
            }
        }
        for_each_quad!(quad, {
            let codes = match codes {
                Codes::Packed(block) => F::codes(s, block, group, quad),
                Codes::Unpacked(vectors) => s.int_load(&vectors[group * F::QUADS + quad]),
            };
            add_quad(s, codes, &inputs[F::first_input(group) + quad..], words, &mut partials);
            if (quad + 1).is_multiple_of(if S::WIDE_DOT { F::QUADS } else { F::NARROW_QUADS }) {
                widen::<S, F, ROWS>(s, factors, group, &mut partials, &mut totals);
            }
        });
    }
    for (row, sum) in sums.iter_mut().enumerate() {
        *sum = s.store(add_scaled::<S, F>(
            s,
            totals[row],
            factors,
            &inputs[row * words..][..words],
            s.load(sum),
        ));
    }
}

/// `inputs` starts at the first row's quad, and each row's is `words` after the last.
#[inline(always)]
fn add_quad<S: Simd, const ROWS: usize>(
    s: S,
    codes: S::Int,
    inputs: &[u32],
    words: usize,
    partials: &mut [S::Int; ROWS],
) {
    for (row, partial) in partials.iter_mut().enumerate() {
        *partial = s.dot4(*partial, codes, s.int_splat(inputs[row * words]));
    }
}

/// Moves the partial sums into the totals, times their group's multiplier.
#[inline(always)]
fn widen<S: Simd, F: Format, const ROWS: usize>(
    s: S,
    factors: &Factors,
    group: usize,
    partials: &mut [S::Int; ROWS],
    totals: &mut [S::Int; ROWS],
) {
    let multiplier = if F::GROUPS > 1 {
        s.int_load(&factors[MULTIPLIERS + group])
    } else {
        s.multiplier(s.int_splat(1), 0)
    };
    for (row, total) in totals.iter_mut().enumerate() {
        *total = s.int_add(*total, s.scale_partial(partials[row], multiplier));
        partials[row] = s.int_splat(0);
    }
}

/// Takes a block's integer total to floats, with its minimums, and adds it to `sum`.
#[inline(always)]
fn add_scaled<S: Simd, F: Format>(
    s: S,
    total: S::Int,
    factors: &Factors,
    input: &[u32],
    sum: S::F32,
) -> S::F32 {
    let input_scale = s.splat(f32::from_bits(input[F::ROUNDING.scale_word()]));
    let product = s.mul(s.to_f32(total), s.as_f32(s.int_load(&factors[SCALE])));
    if !F::HAS_MINS {
        return s.mul_add(product, input_scale, sum);
    }
    let min_scale = s.as_f32(s.int_load(&factors[MIN_SCALE]));
    match F::ROUNDING {
        Rounding::By32 => {
            let with_min = s.mul_add(min_scale, s.splat(f32::from_bits(input[by_32::SUM])), sum);
            s.mul_add(product, input_scale, with_min)
        }
        Rounding::By256 => {
            let mut mins = s.int_splat(0);
            for pair in 0..4 {
                mins = s.int_add(
                    mins,
                    s.dot2(s.int_load(&factors[MINS + pair]), s.int_splat(input[by_256::SUMS + pair])),
                );
            }
            s.mul_add(s.mul_add(s.to_f32(mins), min_scale, product), input_scale, sum)
        }
    }
}
