//! Matmuls with f16 or bf16 weights in 16-bit integers, which x86 multiplies faster than f32.
//! Weights and inputs are [rounded in the same way](round_to_int16), a block at a time.
//! Invariant: a block's sum is exact, and blocks are added in order.

use std::array::from_fn;
use std::iter::zip;

use half::slice::HalfFloatSliceExt;

use super::PanelMatmul;
use super::inputs::{INT16_COLUMNS, INT16_WORDS, TILE_ROWS, round_to_int16};
use super::quantized::STREAMS;
use crate::simd::{IsaDispatch, Kernel, LANES, Simd, Vector, unrolled};

const PAIRS: usize = INT16_COLUMNS / 2;
/// So much of a panel stays in the first-level cache while the rows pass over it.
const SLAB_BLOCKS: usize = 3;
/// How far ahead a streamed panel is prefetched.
const PREFETCH_WORDS: usize = 128;

/// A vector for each pair of columns, and then the scales.
type WeightBlock = [[u32; LANES]; INT16_WORDS];
type InputBlock = [u32; INT16_WORDS];

pub fn place_row<E: bytemuck::Pod>(row: &[u8], _block_bytes: usize, lane: usize, panel: &mut [u32])
where
    [E]: HalfFloatSliceExt,
{
    let blocks: &mut [WeightBlock] = panel.as_chunks_mut().0.as_chunks_mut().0;
    for (bytes, block) in zip(row.chunks_exact(2 * INT16_COLUMNS), blocks) {
        let stored: [E; INT16_COLUMNS] = bytemuck::pod_read_unaligned(bytes);
        let mut values = [0.0; INT16_COLUMNS];
        stored.convert_to_f32_slice(&mut values);
        let mut words = [0; INT16_WORDS];
        round_to_int16(&values, &mut words);
        for (vector, word) in zip(block, words) {
            vector[lane] = word;
        }
    }
}

/// `inputs` are the rounded tiles, from the matmul's first row on.
pub fn multiply(dispatch: IsaDispatch, matmul: PanelMatmul, inputs: &[u32]) {
    dispatch.run(Int16Matmul { matmul, inputs: inputs.as_chunks().0.as_chunks().0 });
}

struct Int16Matmul<'a> {
    matmul: PanelMatmul<'a>,
    inputs: &'a [[InputBlock; TILE_ROWS]],
}

impl Kernel for Int16Matmul<'_> {
    const USES_DOT: bool = true;

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let PanelMatmul { weights, panels, rows, sums, .. } = self.matmul;
        let blocks = weights.columns / INT16_COLUMNS;
        let stride = sums.len() / panels.len();
        let slab_of = |panel, columns| weights.slab(panel, columns).as_chunks().0.as_chunks().0;
        // A few rows wait for memory, and read several panels at once. More rows share out the next slab's fetching.
        let streamed = if rows <= 4 && !S::IS_CRAMPED { panels.len() / STREAMS * STREAMS } else { 0 };
        let (streamed_sums, sums) = sums.split_at_mut(streamed * stride);
        for (panel, sums) in
            zip(panels.clone().step_by(STREAMS), streamed_sums.chunks_exact_mut(STREAMS * stride))
        {
            for row in (0..rows).step_by(2) {
                let mut slab = Slab::<STREAMS> {
                    weights: from_fn(|nth| slab_of(panel + nth, 0..weights.columns)),
                    inputs: self.inputs,
                    row_blocks: blocks,
                    sums,
                    next: from_fn(|nth| weights.address(panel + nth, 0).wrapping_add(PREFETCH_WORDS)),
                    prefetch_step: size_of::<Vector>(),
                };
                match rows - row {
                    _ if const { S::IS_CRAMPED } => unreachable!("it never streams"),
                    1 => slab.tile::<S, 1>(s, row),
                    _ => slab.tile::<S, 2>(s, row),
                };
            }
        }
        for first_block in (0..blocks).step_by(SLAB_BLOCKS) {
            let columns = first_block * INT16_COLUMNS..blocks.min(first_block + SLAB_BLOCKS) * INT16_COLUMNS;
            for (panel, sums) in zip(panels.start + streamed.., sums.chunks_exact_mut(stride)) {
                let mut slab = Slab {
                    weights: [slab_of(panel, columns.clone())],
                    inputs: &self.inputs[first_block..],
                    row_blocks: blocks,
                    sums,
                    next: [weights.address(panel + 1, columns.start)],
                    prefetch_step: size_of::<Vector>().div_ceil(rows.div_ceil(6)),
                };
                let mut row = 0;
                while row < rows {
                    row += match rows - row {
                        8.. if const { S::ACCUMULATORS >= 16 } => slab.tile::<S, 8>(s, row),
                        6.. if const { S::ACCUMULATORS < 16 && !S::IS_CRAMPED } => slab.tile::<S, 6>(s, row),
                        4.. => slab.tile::<S, 4>(s, row),
                        2.. => slab.tile::<S, 2>(s, row),
                        _ => slab.tile::<S, 1>(s, row),
                    };
                }
            }
        }
    }
}

/// Some blocks of a few panels, and the inputs from the same column on.
struct Slab<'a, const PANELS: usize> {
    weights: [&'a [WeightBlock]; PANELS],
    inputs: &'a [[InputBlock; TILE_ROWS]],
    row_blocks: usize,
    /// Each panel has an equal share.
    sums: &'a mut [Vector],
    /// What to prefetch. It moves on by `prefetch_step` bytes for each vector of weights.
    next: [*const u32; PANELS],
    prefetch_step: usize,
}

impl<const PANELS: usize> Slab<'_, PANELS> {
    /// Returns `ROWS`.
    #[inline(always)]
    fn tile<S: Simd, const ROWS: usize>(&mut self, s: S, first_row: usize) -> usize {
        let stride = self.sums.len() / PANELS;
        let mut next = self.next;
        for nth in 0..self.weights[0].len() {
            let blocks: [&WeightBlock; PANELS] = from_fn(|panel| &self.weights[panel][nth]);
            let inputs: [&InputBlock; ROWS] = from_fn(|row| {
                let row = first_row + row;
                &self.inputs[row / TILE_ROWS * self.row_blocks + nth][row % TILE_ROWS]
            });
            let mut dots = [[s.int_splat(0); ROWS]; PANELS];
            for first in (0..PAIRS / 2).map(|two| 2 * two) {
                for pair in first..first + 2 {
                    unrolled!(panel in PANELS, 4 => {
                        s.prefetch(next[panel]);
                        next[panel] = next[panel].wrapping_byte_add(self.prefetch_step);
                        let weights = s.load_pairs(&blocks[panel][pair]);
                        unrolled!(row in ROWS => {
                            dots[panel][row] = s.dot_pair(dots[panel][row], weights, inputs[row][pair]);
                        });
                    });
                }
            }
            unrolled!(panel in PANELS, 4 => {
                next[panel] = next[panel].wrapping_byte_add(self.prefetch_step);
                let scales = s.as_f32(s.int_load(&blocks[panel][PAIRS]));
                let sums = &mut self.sums[panel * stride + first_row..][..ROWS];
                unrolled!(row in ROWS => {
                    let scale = s.mul(scales, s.splat(f32::from_bits(inputs[row][PAIRS])));
                    sums[row] = s.store(s.mul_add(s.to_f32(dots[panel][row]), scale, s.load(&sums[row])));
                });
            });
        }
        self.next = next;
        ROWS
    }
}
