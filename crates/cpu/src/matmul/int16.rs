//! Matmuls with f16 or bf16 weights in 16-bit integers, which x86 multiplies faster than f32.
//! Weights and inputs are [rounded in the same way](round_to_int16), a block at a time.
//! Invariant: a block's sum is exact, and blocks are added in order.

use std::iter::zip;

use half::slice::HalfFloatSliceExt;

use super::PanelMatmul;
use super::inputs::{INT16_COLUMNS, INT16_WORDS, TILE_ROWS, round_to_int16};
use crate::simd::{IsaDispatch, Kernel, LANES, Simd, Vector, unrolled};

const PAIRS: usize = INT16_COLUMNS / 2;
/// So much of a panel stays in the first-level cache while the rows pass over it.
const SLAB_BLOCKS: usize = 3;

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
        let is_streamed = rows <= 2;
        let slab_blocks = if is_streamed { blocks } else { SLAB_BLOCKS };
        let prefetch_step = size_of::<Vector>().div_ceil(rows.div_ceil(6));
        for first_block in (0..blocks).step_by(slab_blocks) {
            let columns = first_block * INT16_COLUMNS..blocks.min(first_block + slab_blocks) * INT16_COLUMNS;
            for (panel, sums) in zip(panels.clone(), sums.chunks_exact_mut(stride)) {
                // A lone tile looks a block ahead. Several share out the fetching of the next panel's slab.
                let next = if is_streamed {
                    weights.address(panel, INT16_COLUMNS)
                } else {
                    weights.address(panel + 1, columns.start)
                };
                let mut slab = Slab {
                    weights: weights.slab(panel, columns.clone()).as_chunks().0.as_chunks().0,
                    inputs: &self.inputs[first_block..],
                    row_blocks: blocks,
                    sums,
                    next,
                    prefetch_step,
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

/// Some blocks of one panel, and the inputs from the same column on.
struct Slab<'a> {
    weights: &'a [WeightBlock],
    inputs: &'a [[InputBlock; TILE_ROWS]],
    row_blocks: usize,
    sums: &'a mut [Vector],
    /// What to prefetch. It moves on by `prefetch_step` bytes for each vector of weights.
    next: *const u32,
    prefetch_step: usize,
}

impl Slab<'_> {
    /// Returns `ROWS`.
    #[inline(always)]
    fn tile<S: Simd, const ROWS: usize>(&mut self, s: S, first_row: usize) -> usize {
        let sums = &mut self.sums[first_row..][..ROWS];
        let mut next = self.next;
        for (nth, block) in self.weights.iter().enumerate() {
            let inputs: [&InputBlock; ROWS] = std::array::from_fn(|row| {
                let row = first_row + row;
                &self.inputs[row / TILE_ROWS * self.row_blocks + nth][row % TILE_ROWS]
            });
            let mut dots = [s.int_splat(0); ROWS];
            for first in (0..PAIRS / 2).map(|two| 2 * two) {
                for pair in first..first + 2 {
                    s.prefetch(next);
                    next = next.wrapping_byte_add(self.prefetch_step);
                    let weights = s.load_pairs(&block[pair]);
                    unrolled!(row in ROWS => {
                        dots[row] = s.dot_pair(dots[row], weights, inputs[row][pair]);
                    });
                }
            }
            next = next.wrapping_byte_add(self.prefetch_step);
            let scales = s.as_f32(s.int_load(&block[PAIRS]));
            unrolled!(row in ROWS => {
                let scale = s.mul(scales, s.splat(f32::from_bits(inputs[row][PAIRS])));
                sums[row] = s.store(s.mul_add(s.to_f32(dots[row]), scale, s.load(&sums[row])));
            });
        }
        self.next = next;
        ROWS
    }
}
