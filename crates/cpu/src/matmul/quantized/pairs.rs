//! The tiles for Arm's matrix instructions, which multiply two weight rows with two input rows at once.

use std::marker::PhantomData;

use super::block::{add_scaled, multiplier, quads_around, start};
use super::{PREFETCH_COLUMNS, Prefetch, SLAB_COLUMNS, Slab};
use crate::matmul::PanelSums;
use crate::matmul::inputs::TILE_ROWS;
use crate::matmul::shapes::{BlockShape, IntVectors};
use crate::simd::neon::{Int, Matrices, MatrixKernel, Neon};
use crate::simd::{LANES, Simd, unrolled};

/// The most groups in a slab.
const SLAB_GROUPS: usize = SLAB_COLUMNS / 16;

pub fn multiply<H: BlockShape>(
    matrices: Matrices,
    unpacked: &mut IntVectors,
    slab: Slab,
    prefetch: Prefetch,
) {
    matrices.run(PairTiles::<H> { unpacked, slab, prefetch, shape: PhantomData });
}

struct PairTiles<'a, H> {
    unpacked: &'a mut IntVectors,
    slab: Slab<'a>,
    prefetch: Prefetch,
    shape: PhantomData<H>,
}

impl<H: BlockShape> MatrixKernel for PairTiles<'_, H> {
    #[inline(always)]
    fn run(self, s: Neon<true>, m: Matrices) {
        let Self { unpacked, slab, mut prefetch, .. } = self;
        let vectors = H::UNPACKED_VECTORS;
        let unpacked = &mut unpacked[..slab.blocks * vectors];
        let mut multipliers = [[s.int_splat(0); 2]; SLAB_GROUPS];
        for (block, multipliers) in
            unpacked.chunks_exact_mut(vectors).zip(multipliers.chunks_exact_mut(H::GROUPS))
        {
            let (factors, codes) = block.split_at_mut(H::FACTORS);
            for quads in codes.as_chunks_mut::<2>().0 {
                let [even, odd] = m.transpose(s.int_load(&quads[0]), s.int_load(&quads[1]));
                *quads = [s.int_store(even), s.int_store(odd)];
            }
            if const { H::GROUPS > 1 } {
                for (group, pair) in multipliers.iter_mut().enumerate() {
                    let multiplier = multiplier::<_, H>(s, factors, group);
                    *pair = m.transpose(multiplier, multiplier);
                }
            }
        }
        let lines = H::COLUMNS / PREFETCH_COLUMNS;
        for row in (0..slab.rows).step_by(4) {
            let next = prefetch.take(slab.blocks * lines);
            let sums = &mut slab.sums[row..];
            let blocks = unpacked.chunks_exact(vectors).zip(multipliers.chunks_exact(H::GROUPS));
            for (index, (vectors, multipliers)) in blocks.enumerate() {
                let block =
                    PairedBlock { vectors, multipliers, next: next.wrapping_add(index * lines * LANES) };
                let inputs = &slab.inputs.of::<H>(row)[index * TILE_ROWS * H::INPUT_WORDS..];
                match slab.rows - row {
                    3.. => block.add::<H, 2>(s, m, inputs, sums),
                    _ => block.add::<H, 1>(s, m, inputs, sums),
                }
            }
        }
    }
}

/// An unpacked block, whose quads have been made pairs two by two.
struct PairedBlock<'a> {
    vectors: &'a IntVectors,
    multipliers: &'a [[Int; 2]],
    next: *const u32,
}

impl PairedBlock<'_> {
    /// Adds its products with `PAIRS` pairs of rows.
    #[inline(always)]
    fn add<H: BlockShape, const PAIRS: usize>(
        &self,
        s: Neon<true>,
        m: Matrices,
        inputs: &[u32],
        sums: &mut PanelSums,
    ) {
        let inputs = &inputs[..2 * PAIRS * H::INPUT_WORDS];
        let sums = &mut sums[..2 * PAIRS];
        let mut totals = [[s.int_splat(0); 2]; PAIRS];
        for group in 0..H::GROUPS {
            let lines = 4 * H::QUADS / PREFETCH_COLUMNS;
            for line in 0..lines {
                s.prefetch(self.next.wrapping_add((group * lines + line) * LANES));
            }
            let mut partials = [[s.int_splat(0); 2]; PAIRS];
            unrolled!(pair in PAIRS, 2 => {
                let first = start::<H>(inputs, 2 * pair, group);
                let second = start::<H>(inputs, 2 * pair + 1, group);
                partials[pair] = [m.splat_two(first, second); 2];
            });
            unrolled!(quad in H::QUADS => {
                let codes = s.int_load(&self.vectors[H::FACTORS + group * H::QUADS + quad]);
                unrolled!(pair in PAIRS, 2 => {
                    let rows = [
                        quads_around::<H>(inputs, 2 * pair, group, quad),
                        quads_around::<H>(inputs, 2 * pair + 1, group, quad),
                    ];
                    partials[pair][quad % 2] = m.dot8(partials[pair][quad % 2], codes, rows, quad / 2 % 2);
                });
            });
            unrolled!(half in 2, 2 => {
                let multiplier = if H::GROUPS > 1 { self.multipliers[group][half] } else { s.int_splat(1) };
                unrolled!(pair in PAIRS, 2 => {
                    totals[pair][half] = s.add_partial(totals[pair][half], partials[pair][half], multiplier);
                });
            });
        }
        unrolled!(row in 2 * PAIRS => {
            let total = m.transpose(totals[row / 2][0], totals[row / 2][1])[row % 2];
            let input = &inputs[row * H::INPUT_WORDS..];
            sums[row] = s.store(add_scaled::<_, H>(s, total, self.vectors, input, s.load(&sums[row])));
        });
    }
}
