//! The register tile for products in f32, which float weights and attention share.
//! Invariant: each sum takes its terms in order, whatever the tile's shape.

use std::ops::Range;

use bytemuck::Pod;
use half::{bf16, f16};

use crate::simd::{LANES, Simd};

/// A type that is stored, and widened to f32 when it is read.
pub trait Element: Pod + Send + Sync {
    fn load<S: Simd>(s: S, lanes: &[Self; LANES]) -> S::F32;
}

impl Element for f32 {
    #[inline(always)]
    fn load<S: Simd>(s: S, lanes: &[Self; LANES]) -> S::F32 {
        s.load(lanes)
    }
}

impl Element for f16 {
    #[inline(always)]
    fn load<S: Simd>(s: S, lanes: &[Self; LANES]) -> S::F32 {
        s.load_f16(bytemuck::cast_ref(lanes))
    }
}

impl Element for bf16 {
    #[inline(always)]
    fn load<S: Simd>(s: S, lanes: &[Self; LANES]) -> S::F32 {
        s.load_bf16(bytemuck::cast_ref(lanes))
    }
}

/// The operands of `result[row][column] = Σ scalars[row][term] · vectors[column][term]`.
pub struct Operands<'a, E> {
    pub scalars: &'a [f32],
    pub row_stride: usize,
    pub vectors: &'a [[E; LANES]],
    pub column_stride: usize,
    pub terms: Range<usize>,
}

impl<E: Element> Operands<'_, E> {
    #[inline(always)]
    fn tile<S: Simd, const ROWS: usize, const COLUMNS: usize>(
        &self,
        s: S,
        first_row: usize,
        first_column: usize,
    ) -> [[S::F32; COLUMNS]; ROWS] {
        let count = self.terms.len();
        let mut scalars = [&[][..]; ROWS];
        for (row, scalars) in scalars.iter_mut().enumerate() {
            *scalars = &self.scalars[(first_row + row) * self.row_stride + self.terms.start..][..count];
        }
        let mut vectors = [&[][..]; COLUMNS];
        for (column, vectors) in vectors.iter_mut().enumerate() {
            *vectors =
                &self.vectors[(first_column + column) * self.column_stride + self.terms.start..][..count];
        }
        let mut sums = [[s.splat(0.0); COLUMNS]; ROWS];
        for term in 0..count {
            let mut loaded = [s.splat(0.0); COLUMNS];
            for (column, loaded) in loaded.iter_mut().enumerate() {
                *loaded = E::load(s, &vectors[column][term]);
            }
            for (row, sums) in sums.iter_mut().enumerate() {
                let scalar = s.splat(scalars[row][term]);
                for (column, sum) in sums.iter_mut().enumerate() {
                    *sum = s.mul_add(scalar, loaded[column], *sum);
                }
            }
        }
        sums
    }

    /// Computes every result with the largest tiles that fit the registers, and hands each to `sink`.
    #[inline(always)]
    pub fn for_each<S: Simd>(&self, s: S, rows: usize, columns: Range<usize>, sink: &mut impl Sink) {
        let is_roomy = S::ACCUMULATORS >= 16;
        let mut row = 0;
        while row < rows {
            row += match rows - row {
                1 => self.strip::<S, 1, 4>(s, row, columns.clone(), sink),
                2 => self.strip::<S, 2, 2>(s, row, columns.clone(), sink),
                3 => self.strip::<S, 3, 2>(s, row, columns.clone(), sink),
                _ if is_roomy => self.strip::<S, 4, 4>(s, row, columns.clone(), sink),
                4 | 5 => self.strip::<S, 4, 1>(s, row, columns.clone(), sink),
                _ => self.strip::<S, 6, 1>(s, row, columns.clone(), sink),
            };
        }
    }

    /// Returns `ROWS`.
    #[inline(always)]
    fn strip<S: Simd, const ROWS: usize, const COLUMNS: usize>(
        &self,
        s: S,
        row: usize,
        mut columns: Range<usize>,
        sink: &mut impl Sink,
    ) -> usize {
        while COLUMNS > 1 && columns.len() >= COLUMNS {
            drain(s, self.tile::<S, ROWS, COLUMNS>(s, row, columns.start), row, columns.start, sink);
            columns.start += COLUMNS;
        }
        for column in columns {
            drain(s, self.tile::<S, ROWS, 1>(s, row, column), row, column, sink);
        }
        ROWS
    }
}

/// Takes results. It is not a closure, which would be compiled without the target features.
pub trait Sink {
    /// Must be `#[inline(always)]`.
    fn take<S: Simd>(&mut self, s: S, row: usize, column: usize, result: S::F32);
}

#[inline(always)]
fn drain<S: Simd, const ROWS: usize, const COLUMNS: usize>(
    s: S,
    tile: [[S::F32; COLUMNS]; ROWS],
    first_row: usize,
    first_column: usize,
    sink: &mut impl Sink,
) {
    for (row, results) in tile.iter().enumerate() {
        for (column, result) in results.iter().enumerate() {
            sink.take(s, first_row + row, first_column + column, *result);
        }
    }
}
