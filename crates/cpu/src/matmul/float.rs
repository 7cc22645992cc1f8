//! Products with float weights, computed in f32.
//! Invariant: each fixed run of columns is summed in order, and runs are added in order.

use super::Product;
use super::sorting::BUNDLE_ROWS;
use crate::float_tile::{Element, FloatProduct, Results};
use crate::simd::{Dispatch, LANES};

/// Short enough that a run of several panels stays in the first-level cache.
const RUN_COLUMNS: usize = 128;

const PREFETCH_COLUMNS: usize = 32;

/// `rows` says which rows of `x` the product is of.
pub fn multiply<E: Element>(dispatch: Dispatch, product: Product, x: &[f32], rows: &[u32]) {
    let Product { weights, panels, sums, .. } = product;
    let (columns, strides) = (weights.columns, [1, sums.len() / panels.len()]);
    let vectors: &[[E; LANES]] = bytemuck::cast_slice(weights.panels(panels.clone()));
    for first in (0..columns).step_by(RUN_COLUMNS) {
        FloatProduct::<E> {
            scalars: x,
            rows,
            row_stride: columns,
            vectors,
            next: vectors.as_ptr().wrapping_add(PREFETCH_COLUMNS),
            columns: 0..panels.len(),
            column_stride: columns,
            terms: first..columns.min(first + RUN_COLUMNS),
            results: Results { vectors: sums, strides, merge: Some(&[[1.0; 2]; BUNDLE_ROWS]) },
        }
        .compute(dispatch);
    }
}
