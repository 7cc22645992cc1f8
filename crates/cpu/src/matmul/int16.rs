//! Matmuls with f16 or bf16 weights in 16-bit integers, of which x86 multiplies twice as many at once as of f32.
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
        if const { S::ACCUMULATORS >= 16 } { self.sweep::<S, 8>(s) } else { self.sweep::<S, 4>(s) }
    }
}

impl Int16Matmul<'_> {
    /// The last tile may run past the rows, into padding whose sums nobody reads.
    #[inline(always)]
    fn sweep<S: Simd, const ROWS: usize>(self, s: S) {
        let PanelMatmul { weights, panels, rows, sums, .. } = self.matmul;
        let blocks = weights.columns / INT16_COLUMNS;
        let stride = sums.len() / panels.len();
        for first_block in (0..blocks).step_by(SLAB_BLOCKS) {
            let columns = first_block * INT16_COLUMNS..blocks.min(first_block + SLAB_BLOCKS) * INT16_COLUMNS;
            for (panel, sums) in zip(panels.clone(), sums.chunks_exact_mut(stride)) {
                let slab: &[WeightBlock] = weights.slab(panel, columns.clone()).as_chunks().0.as_chunks().0;
                let mut next = weights.address(panel + 1, columns.start).cast::<[u32; LANES]>();
                for first_row in (0..rows).step_by(ROWS) {
                    let sums = sums[first_row..].first_chunk_mut().expect("sums have room for whole tiles");
                    let inputs = &self.inputs[first_row / TILE_ROWS * blocks + first_block..];
                    for (block, inputs) in zip(slab, inputs) {
                        let inputs =
                            inputs[first_row % TILE_ROWS..].first_chunk().expect("tiles divide evenly");
                        s.prefetch(next);
                        next = next.wrapping_add(1);
                        add_block::<S, ROWS>(s, block, inputs, sums);
                    }
                }
            }
        }
    }
}

#[inline(always)]
fn add_block<S: Simd, const ROWS: usize>(
    s: S,
    block: &WeightBlock,
    inputs: &[InputBlock; ROWS],
    sums: &mut [Vector; ROWS],
) {
    let mut dots = [s.int_splat(0); ROWS];
    for first in (0..PAIRS).step_by(4) {
        for pair in first..first + 4 {
            let weights = s.load_pairs(&block[pair]);
            unrolled!(row in ROWS => {
                dots[row] = s.dot_pair(dots[row], weights, inputs[row][pair]);
            });
        }
    }
    let scales = s.as_f32(s.int_load(&block[PAIRS]));
    unrolled!(row in ROWS => {
        let scale = s.mul(scales, s.splat(f32::from_bits(inputs[row][PAIRS])));
        sums[row] = s.store(s.mul_add(s.to_f32(dots[row]), scale, s.load(&sums[row])));
    });
}
