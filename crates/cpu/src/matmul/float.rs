//! Matmuls with float weights, computed in f32.
//! Invariant: each fixed run of columns is summed in order, and runs are added in order.

use super::PanelMatmul;
use super::inputs::TILE_ROWS;
use super::quantized::STREAMS;
use super::sorting::BUNDLE_ROWS;
use crate::float_tile::{FloatMatmul, FloatOutput, TileElement};
use crate::simd::{IsaDispatch, LANES};

/// Short enough that a run of several panels stays in the first-level cache.
const RUN_COLUMNS: usize = 128;

const PREFETCH_COLUMNS: usize = 32;

/// `rows` says which rows of `x` are multiplied.
pub fn multiply<E: TileElement>(dispatch: IsaDispatch, matmul: PanelMatmul, x: &[f32], rows: &[u32]) {
    let PanelMatmul { weights, panels, sums, .. } = matmul;
    let columns = weights.columns;
    let stride = sums.len() / panels.len();
    // A few rows wait for memory, and read each panel to its end. Many keep a run of their own in cache.
    let together = if rows.len() <= TILE_ROWS { STREAMS } else { panels.len() };
    for (panel, sums) in panels.step_by(together).zip(sums.chunks_mut(together * stride)) {
        let count = sums.len() / stride;
        let vectors: &[[E; LANES]] = bytemuck::cast_slice(weights.panels(panel..panel + count));
        for first in (0..columns).step_by(RUN_COLUMNS) {
            FloatMatmul::<E> {
                scalars: x,
                rows,
                row_stride: columns,
                vectors,
                next: vectors.as_ptr().wrapping_add(PREFETCH_COLUMNS),
                columns: 0..count,
                column_stride: columns,
                terms: first..columns.min(first + RUN_COLUMNS),
                results: FloatOutput {
                    vectors: sums,
                    strides: [1, stride],
                    merge: Some(&[[1.0; 2]; BUNDLE_ROWS]),
                },
            }
            .compute(dispatch);
        }
    }
}
