//! The tiles for blocks of 256 whole bytes on AVX2 without VNNI, by Winograd's inner product.
//!
//! `w₀·x₀ + w₁·x₁ = (w₀ + x₁)·(w₁ + x₀) − w₀·w₁ − x₀·x₁`, and each of the last two terms is of one side alone. In
//! 16 bits, that takes as many operations as two passes over nibbles, but half as many are multiplies, for which the
//! first two generations of Zen have one unit. Sums may wrap on the way to the same total. In blocks of 32, the two
//! terms cost what the product saves.

use std::marker::PhantomData;

use super::block::{add_scaled, multiplier};
use super::shapes::{MIN_SCALE, Shape, Vectors, unpacked_vectors};
use super::tiles::{PREFETCH_COLUMNS, SMALL_TILE_ROWS as ROWS};
use super::{Ahead, Slab};
use crate::matmul::Sums;
use crate::matmul::inputs::TILE_ROWS;
use crate::simd::shorts::Shorts;
use crate::simd::{Kernel, LANES, Simd, unrolled};

/// With fewer, widening the weights takes as long as it saves.
pub const LEAST_ROWS: usize = 32;

/// Where a block keeps the term of its weights alone. Bytes have no minimums, so that place is free.
const OWN_TERM: usize = MIN_SCALE;

const RUN_QUADS: usize = 8;
const RUNS: usize = 8;

/// For each row of a tile, the even and the odd inputs of eight quads, as pairs of i16.
type Run = [[[u32; RUN_QUADS]; 2]; ROWS];

pub fn multiply<H: Shape>(s: Shorts, unpacked: &mut Vectors, slab: Slab, ahead: Ahead) {
    s.run(Crossed::<H> { s, unpacked, slab, ahead, shape: PhantomData });
}

struct Crossed<'a, H> {
    s: Shorts,
    unpacked: &'a mut Vectors,
    slab: Slab<'a>,
    ahead: Ahead,
    shape: PhantomData<H>,
}

impl<H: Shape> Kernel for Crossed<'_, H> {
    #[inline(always)]
    fn run<S: Simd>(self, _: S) {
        let Self { s, unpacked, slab, mut ahead, .. } = self;
        let vectors = const { unpacked_vectors::<Shorts, H>() };
        let unpacked = &mut unpacked[..slab.blocks * vectors];
        for block in unpacked.chunks_exact_mut(vectors) {
            widen_weights::<H>(s, block);
        }
        let (mut runs, lines) = ([[[[0; RUN_QUADS]; 2]; ROWS]; RUNS], H::COLUMNS / PREFETCH_COLUMNS);
        for row in (0..slab.rows).step_by(ROWS) {
            for (index, weights) in unpacked.chunks_exact(vectors).enumerate() {
                let inputs = &slab.inputs.of::<H>(row)[index * TILE_ROWS * H::INPUT_WORDS..];
                let own_terms = widen_inputs::<H>(s, inputs, &mut runs);
                let block = Block { weights, runs: &runs, own_terms, next: ahead.take(lines) };
                block.add::<H>(s, inputs, &mut slab.sums[row..]);
            }
        }
    }
}

/// The place of a quad's low nibbles among a run's vectors. Its high ones follow those of its group.
const fn place<H: Shape>(quad: usize) -> usize {
    quad / H::QUADS * 2 * H::QUADS + quad % H::QUADS
}

/// Replaces each quad's two vectors of nibbles by its even and its odd weights, times their multiplier.
#[inline(always)]
fn widen_weights<H: Shape>(s: Shorts, block: &mut Vectors) {
    let (factors, codes) = block.split_at_mut(H::FACTORS);
    let mut own_term = s.int_splat(0);
    for (group, codes) in codes.chunks_exact_mut(2 * H::QUADS).enumerate() {
        let (multiplier, (lows, highs)) =
            (multiplier::<_, H>(s, factors, group, 0), codes.split_at_mut(H::QUADS));
        for (low, high) in lows.iter_mut().zip(highs) {
            let bytes = s.or(s.int_load(low), s.shift_left(s.int_load(high), 4));
            let [even, odd] = s.split_offset_bytes(bytes);
            let (even, odd) = (s.short_mul(even, multiplier), s.short_mul(odd, multiplier));
            own_term = s.dot2(own_term, even, odd);
            (*low, *high) = (s.int_store(even), s.int_store(odd));
        }
    }
    factors[OWN_TERM] = s.int_store(own_term);
}

/// Fills the runs of a tile's block, and gives for each row the term of its inputs alone, negated.
#[inline(always)]
fn widen_inputs<H: Shape>(s: Shorts, inputs: &[u32], runs: &mut [Run; RUNS]) -> [u32; ROWS] {
    let inputs = &inputs[..ROWS * H::INPUT_WORDS];
    let mut terms = [s.no_terms(); ROWS];
    for (nth, run) in runs.iter_mut().enumerate() {
        unrolled!(row in ROWS, 4 => {
            let quads = &inputs[row * H::INPUT_WORDS..][..H::COLUMNS / 4].as_chunks().0[nth];
            terms[row] = s.split_inputs(quads, &mut run[row], terms[row]);
        });
    }
    s.negated_sums(terms)
}

struct Block<'a> {
    weights: &'a Vectors,
    runs: &'a [Run; RUNS],
    own_terms: [u32; ROWS],
    next: *const u32,
}

impl Block<'_> {
    #[inline(always)]
    fn add<H: Shape>(&self, s: Shorts, inputs: &[u32], sums: &mut Sums) {
        let (inputs, sums) = (&inputs[..ROWS * H::INPUT_WORDS], &mut sums[..ROWS]);
        let (factors, codes) = self.weights.split_at(H::FACTORS);
        let mut totals = [s.int_splat(0); ROWS];
        unrolled!(row in ROWS, 4 => {
            totals[row] = s.int_sub(s.int_splat(self.own_terms[row]), s.int_load(&factors[OWN_TERM]));
        });
        let lines = 4 * RUN_QUADS / PREFETCH_COLUMNS;
        for (nth, (codes, run)) in codes.chunks_exact(2 * RUN_QUADS).zip(self.runs).enumerate() {
            for line in 0..lines {
                s.prefetch(self.next.wrapping_add((nth * lines + line) * LANES));
            }
            unrolled!(quad in RUN_QUADS => {
                let at = const { place::<H>(quad) };
                let weights = [s.int_load(&codes[at]), s.int_load(&codes[at + H::QUADS])];
                unrolled!(row in ROWS, 4 => {
                    totals[row] = s.add_crossed(totals[row], weights, [run[row][0][quad], run[row][1][quad]]);
                });
            });
        }
        unrolled!(row in ROWS, 4 => {
            let input = &inputs[row * H::INPUT_WORDS..];
            sums[row] = s.store(add_scaled::<_, H>(s, totals[row], factors, input, s.load(&sums[row])));
        });
    }
}
