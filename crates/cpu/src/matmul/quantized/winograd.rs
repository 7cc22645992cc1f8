//! Matmuls of many rows with whole bytes, on AVX2 without VNNI, by Winograd's inner product.
//!
//! `w₀·x₀ + w₁·x₁ = (w₀ + x₁)·(w₁ + x₀) − w₀·w₁ − x₀·x₁`, and each of the last two terms is of one side alone. In
//! 16 bits, that takes as many operations as two passes over nibbles, but half as many are multiplies, for which the
//! first two generations of Zen have one unit. Sums may wrap on the way to the same total.

use std::hint::black_box;
use std::marker::PhantomData;

use bytemuck::{Pod, Zeroable};

use super::block::{add_scaled, multiplier};
use super::{Prefetch, TILE_PANELS as PANELS, TiledInputs, UNPACKED_VECTORS, UnpackFn};
use crate::matmul::inputs::TILE_ROWS;
use crate::matmul::shapes::{BlockShape, IntVectors, MIN_SCALE, unpacked_vectors};
use crate::matmul::sorting::BUNDLE_ROWS;
use crate::matmul::{PanelMatmul, PanelSums};
use crate::simd::shorts::Shorts;
use crate::simd::{Kernel, LANES, Simd, unrolled};

/// With fewer, widening the weights takes as long as it saves.
pub const LEAST_ROWS: usize = 12;
/// The columns that are widened at once: a whole number of any type's blocks.
const COLUMNS: usize = 256;
/// For those columns of every row.
pub const WORK_VECTORS: usize = (BUNDLE_ROWS * size_of::<WidenedRow>()).div_ceil(4 * LANES);

const ROWS: usize = 2;
const RUN_QUADS: usize = 8;
const RUNS: usize = COLUMNS / 4 / RUN_QUADS;

/// Where a block keeps the term of its weights alone. Bytes have no minimums, so that place is free.
const OWN_TERM: usize = MIN_SCALE;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct WidenedRow {
    /// For each eight quads, the even and the odd inputs, as pairs of i16.
    runs: [[[u32; RUN_QUADS]; 2]; RUNS],
    /// For each block, negated.
    own_terms: [u32; RUNS],
}

pub(super) type WinogradFn = fn(Shorts, UnpackFn, PanelMatmul, TiledInputs, &mut IntVectors);

/// `scratch` has [`UNPACKED_VECTORS`] for each of two panels, and then [`WORK_VECTORS`].
pub(super) fn multiply<H: BlockShape>(
    s: Shorts,
    unpack: UnpackFn,
    matmul: PanelMatmul,
    inputs: TiledInputs,
    scratch: &mut IntVectors,
) {
    s.run(Winograd::<H> { s, unpack, matmul, inputs, scratch, shape: PhantomData });
}

struct Winograd<'a, 'b, H> {
    s: Shorts,
    unpack: UnpackFn,
    matmul: PanelMatmul<'b>,
    inputs: TiledInputs<'a>,
    scratch: &'a mut IntVectors,
    shape: PhantomData<H>,
}

impl<H: BlockShape> Kernel for Winograd<'_, '_, H> {
    #[inline(always)]
    fn run<S: Simd>(self, _: S) {
        let Self { s, unpack, matmul: PanelMatmul { weights, panels, rows, sums }, inputs, scratch, .. } =
            self;
        let (unpacked, room) = scratch.split_at_mut(PANELS * UNPACKED_VECTORS);
        let room = &mut room.as_flattened_mut()[..rows.next_multiple_of(ROWS) * size_of::<WidenedRow>() / 4];
        let widened: &mut [WidenedRow] = bytemuck::cast_slice_mut(room);
        let vectors = const { unpacked_vectors::<Shorts, H>() };
        let stride = sums.len() / panels.len();
        for first in (0..weights.columns).step_by(COLUMNS) {
            let columns = first..weights.columns.min(first + COLUMNS);
            let before = first / H::COLUMNS;
            let blocks = columns.len() / H::COLUMNS;
            let input = |row: usize, index: usize| {
                &inputs.of::<H>(row)[(before + index) * TILE_ROWS * H::INPUT_WORDS..]
            };
            for (row, WidenedRow { runs, own_terms }) in widened.iter_mut().enumerate() {
                for (index, runs) in runs.chunks_exact_mut(H::RUNS).take(blocks).enumerate() {
                    own_terms[index] = s.split_inputs(input(row, index).as_chunks().0, runs).wrapping_neg();
                }
            }
            for (panel, sums) in panels.clone().step_by(PANELS).zip(sums.chunks_mut(PANELS * stride)) {
                // A last panel that is alone stands in for its neighbour too.
                let last = sums.len() / stride - 1;
                let len = blocks * vectors;
                let next = if panel + PANELS < panels.end {
                    [panel + PANELS, first]
                } else {
                    [panels.start, columns.end]
                };
                for (nth, target) in unpacked.chunks_exact_mut(len).take(last + 1).enumerate() {
                    let packed = weights.slab(panel + nth, columns.clone());
                    let prefetch = Prefetch {
                        start: weights.address(next[0] + nth, next[1]),
                        lines: packed.len().div_ceil(LANES),
                    };
                    unpack(s.dispatch(), packed, target, prefetch);
                    for block in target.chunks_exact_mut(vectors) {
                        widen_weights::<H>(s, block);
                    }
                }
                for (row, tile) in (0..).step_by(ROWS).zip(widened.as_chunks().0) {
                    for index in 0..blocks {
                        let pair = [0, last].map(|nth| &unpacked[nth * len + index * vectors..][..vectors]);
                        let totals = totals::<H>(s, pair, tile, index);
                        let inputs = [input(row, index), input(row + 1, index)];
                        finish::<H>(s, totals[0], pair[0], inputs, &mut sums[row..]);
                        if last > 0 {
                            finish::<H>(s, totals[1], pair[1], inputs, &mut sums[stride + row..]);
                        }
                    }
                }
            }
        }
    }
}

/// Replaces each quad's two vectors of nibbles by its even and its odd weights, times their multiplier.
#[inline(always)]
fn widen_weights<H: BlockShape>(s: Shorts, block: &mut IntVectors) {
    let (factors, codes) = block.split_at_mut(H::FACTORS);
    let mut own_term = s.int_splat(0);
    for (group, codes) in codes.chunks_exact_mut(2 * H::QUADS).enumerate() {
        let multiplier = multiplier::<_, H>(s, factors, group, 0);
        let (lows, highs) = codes.split_at_mut(H::QUADS);
        for (low, high) in lows.iter_mut().zip(highs) {
            let bytes = s.or(s.int_load(low), s.shift_left(s.int_load(high), 4));
            let [mut even, mut odd] = s.split_offset_bytes(bytes);
            if const { H::GROUPS > 1 } {
                even = s.short_mul(even, multiplier);
                odd = s.short_mul(odd, multiplier);
            }
            own_term = s.dot2(own_term, even, odd);
            *low = s.int_store(even);
            *high = s.int_store(odd);
        }
    }
    factors[OWN_TERM] = s.int_store(own_term);
}

type Int = <Shorts as Simd>::Int;

#[inline(always)]
fn totals<H: BlockShape>(
    s: Shorts,
    blocks: [&IntVectors; PANELS],
    rows: &[WidenedRow; ROWS],
    index: usize,
) -> [[Int; ROWS]; PANELS] {
    let mut totals = [[s.int_splat(0); ROWS]; PANELS];
    unrolled!(panel in PANELS, 2 => {
        unrolled!(row in ROWS, 2 => {
            totals[panel][row] = s.int_sub(s.int_splat(rows[row].own_terms[index]), s.int_load(&blocks[panel][OWN_TERM]));
        });
    });
    let runs = blocks.map(|block| &block[H::FACTORS..].as_chunks::<{ 2 * RUN_QUADS }>().0[..H::RUNS]);
    // Each row loads the weights as part of its additions. Loads of their own would take turns from the arithmetic.
    let runs = [runs, black_box(runs).map(|runs| &runs[..H::RUNS])];
    #[expect(clippy::needless_range_loop, reason = "it counts through each row's and each panel's runs")]
    for run in 0..H::RUNS {
        unrolled!(quad in RUN_QUADS => {
            let at = const { quad / H::QUADS * 2 * H::QUADS + quad % H::QUADS };
            unrolled!(row in ROWS, 2 => {
                let [even, odd] = &rows[row].runs[index * H::RUNS + run];
                unrolled!(panel in PANELS, 2 => {
                    let codes = &runs[row][panel][run];
                    let weights = [s.int_load(&codes[at]), s.int_load(&codes[at + H::QUADS])];
                    totals[panel][row] = s.add_crossed(totals[panel][row], weights, [even[quad], odd[quad]]);
                });
            });
        });
    }
    totals
}

#[inline(always)]
fn finish<H: BlockShape>(
    s: Shorts,
    totals: [Int; ROWS],
    block: &IntVectors,
    inputs: [&[u32]; ROWS],
    sums: &mut PanelSums,
) {
    unrolled!(row in ROWS, 2 => {
        sums[row] = s.store(add_scaled::<_, H>(s, totals[row], block, inputs[row], s.load(&sums[row])));
    });
}
