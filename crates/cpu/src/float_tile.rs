//! The register tile for products in f32, which float weights and attention share.
//! Invariant: each sum takes its terms in order, whatever the tile's shape.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use half::{bf16, f16};

use crate::simd::{Kernel, LANES, Simd};

/// A type that is stored, and widened to f32 when it is read.
pub trait Element: Pod + Send + Sync {
    fn load<S: Simd>(s: S, lanes: &[Self; LANES]) -> S::F32;
}

/// E4M3.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct F8(u8);

macro_rules! elements {
    ($($ty:ty: $load:ident),+) => {$(
        impl Element for $ty {
            #[inline(always)]
            fn load<S: Simd>(s: S, lanes: &[Self; LANES]) -> S::F32 {
                s.$load(bytemuck::cast_ref(lanes))
            }
        }
    )+};
}

elements!(f32: load, f16: load_f16, bf16: load_bf16, F8: load_f8, i8: load_i8);

/// Rows that follow each other, for [`FloatProduct::rows`].
pub static IN_TURN: [u32; 64] = {
    let mut rows = [0; 64];
    let mut row = 0;
    while row < rows.len() {
        rows[row] = row as u32;
        row += 1;
    }
    rows
};

/// `result[nth][column] = Σ scalars[rows[nth]][term] · vectors[column][term]`.
pub struct FloatProduct<'a, E> {
    pub scalars: &'a [f32],
    pub rows: &'a [u32],
    pub row_stride: usize,
    pub vectors: &'a [[E; LANES]],
    pub columns: Range<usize>,
    pub column_stride: usize,
    pub terms: Range<usize>,
    pub results: Results<'a>,
}

pub struct Results<'a> {
    pub vectors: &'a mut [[f32; LANES]],
    /// Of a row and of a column.
    pub strides: [usize; 2],
    /// For each row, the weights of what is there and of the result. Without them the result replaces it.
    pub merge: Option<&'a [[f32; 2]]>,
}

impl<E: Element> Kernel for FloatProduct<'_, E> {
    /// Takes the largest tiles that fit the registers.
    #[inline(always)]
    fn run<S: Simd>(mut self, s: S) {
        let mut row = 0;
        while row < self.rows.len() {
            row += match self.rows.len() - row {
                1..4 if const { S::IS_CRAMPED } => self.strip::<S, 1, 1>(s, row),
                _ if const { S::IS_CRAMPED } => self.strip::<S, 4, 1>(s, row),
                1 => self.strip::<S, 1, 4>(s, row),
                2 => self.strip::<S, 2, 2>(s, row),
                3 => self.strip::<S, 3, 2>(s, row),
                _ if const { S::ACCUMULATORS >= 16 } => self.strip::<S, 4, 4>(s, row),
                4 | 5 | 8 => self.strip::<S, 4, 1>(s, row),
                _ => self.strip::<S, 6, 1>(s, row),
            };
        }
    }
}

impl<E: Element> FloatProduct<'_, E> {
    /// Returns `ROWS`.
    #[inline(always)]
    fn strip<S: Simd, const ROWS: usize, const COLUMNS: usize>(&mut self, s: S, row: usize) -> usize {
        let mut columns = self.columns.clone();
        while const { COLUMNS > 1 } && columns.len() >= COLUMNS {
            self.tile::<S, ROWS, COLUMNS>(s, row, columns.start);
            columns.start += COLUMNS;
        }
        for column in columns {
            self.tile::<S, ROWS, 1>(s, row, column);
        }
        ROWS
    }

    #[inline(always)]
    fn tile<S: Simd, const ROWS: usize, const COLUMNS: usize>(
        &mut self,
        s: S,
        first_row: usize,
        first_column: usize,
    ) {
        let count = self.terms.len();
        let mut scalars = [&[][..]; ROWS];
        for (scalars, &row) in scalars.iter_mut().zip(&self.rows[first_row..][..ROWS]) {
            *scalars = &self.scalars[row as usize * self.row_stride + self.terms.start..][..count];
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
        for (row, sums) in sums.into_iter().enumerate() {
            for (column, sum) in sums.into_iter().enumerate() {
                self.results.take(s, first_row + row, first_column + column, sum);
            }
        }
    }
}

impl Results<'_> {
    #[inline(always)]
    fn take<S: Simd>(&mut self, s: S, row: usize, column: usize, result: S::F32) {
        let target = &mut self.vectors[row * self.strides[0] + column * self.strides[1]];
        *target = s.store(match self.merge {
            Some(weights) => {
                let [earlier, own] = weights[row];
                s.mul_add(result, s.splat(own), s.mul(s.load(target), s.splat(earlier)))
            }
            None => result,
        });
    }
}
