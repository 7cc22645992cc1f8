//! Products with f32, f16 and bf16 weights, computed in f32.
//! Invariant: each fixed run of columns is summed in order, and runs are added in order.

use std::marker::PhantomData;

use super::{Product, Sums};
use crate::float_tile::{Element, Operands, Sink};
use crate::simd::{Kernel, Simd};

/// Short enough that a run of several panels stays in the first-level cache.
const RUN_COLUMNS: usize = 128;

pub struct Float<'a, E>(Product<'a, f32>, PhantomData<E>);

impl<'a, E> Float<'a, E> {
    pub fn new(product: Product<'a, f32>) -> Self {
        Self(product, PhantomData)
    }
}

impl<E: Element> Kernel for Float<'_, E> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Product { weights, panels, inputs, rows, sums } = self.0;
        let columns = weights.columns;
        let vectors: &[[E; _]] = bytemuck::cast_slice(weights.panels(panels.clone()));
        let mut sink = AddTo { sums, rows };
        for first in (0..columns).step_by(RUN_COLUMNS) {
            let terms = first..columns.min(first + RUN_COLUMNS);
            let operands =
                Operands { scalars: inputs, row_stride: columns, vectors, column_stride: columns, terms };
            operands.for_each(s, rows, 0..panels.len(), &mut sink);
        }
    }
}

struct AddTo<'a> {
    sums: &'a mut Sums,
    rows: usize,
}

impl Sink for AddTo<'_> {
    #[inline(always)]
    fn take<S: Simd>(&mut self, s: S, row: usize, panel: usize, result: S::F32) {
        let sum = &mut self.sums[panel * self.rows + row];
        *sum = s.store(s.add(s.load(sum), result));
    }
}
