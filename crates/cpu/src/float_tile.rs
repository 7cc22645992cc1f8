//! The register tile for matmuls in f32, which float weights and attention share.
//! Invariant: each sum takes its terms in order, whatever the tile's shape.

use std::mem::MaybeUninit;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use half::{bf16, f16};

use crate::simd::{IsaDispatch, Kernel, LANES, Simd, Vector, unrolled};

/// With this many rows it pays to widen the vectors once, and not in every tile, where that competes with the multiplies.
const WIDENING_ROWS: usize = 24;
/// The most vectors that are widened at a time.
const WIDENED_VECTORS: usize = 512;
/// The widest tile's.
const TILE_COLUMNS: usize = 4;

/// A type that is stored, and widened to f32 when it is read.
pub trait TileElement: Pod + Send + Sync {
    fn load<S: Simd>(s: S, lanes: &[Self; LANES]) -> S::F32;
}

/// E4M3.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct F8(u8);

macro_rules! elements {
    ($($ty:ty: $load:ident),+) => {$(
        impl TileElement for $ty {
            #[inline(always)]
            fn load<S: Simd>(s: S, lanes: &[Self; LANES]) -> S::F32 {
                s.$load(bytemuck::cast_ref(lanes))
            }
        }
    )+};
}

elements!(f32: load, f16: load_f16, bf16: load_bf16, F8: load_f8, i8: load_i8);

/// Rows that follow each other, for [`FloatMatmul::rows`].
pub static CONSECUTIVE_ROWS: [u32; 64] = {
    let mut rows = [0; 64];
    let mut row = 0;
    while row < rows.len() {
        rows[row] = row as u32;
        row += 1;
    }
    rows
};

/// `result[nth][column] = Σ scalars[rows[nth]][term] · vectors[column][term]`.
pub struct FloatMatmul<'a, E> {
    pub scalars: &'a [f32],
    pub rows: &'a [u32],
    pub row_stride: usize,
    pub vectors: &'a [[E; LANES]],
    /// What will be read next. Each of `vectors` prefetches its counterpart there.
    pub next: *const [E; LANES],
    pub columns: Range<usize>,
    pub column_stride: usize,
    pub terms: Range<usize>,
    pub results: FloatOutput<'a>,
}

pub struct FloatOutput<'a> {
    pub vectors: &'a mut [[f32; LANES]],
    /// Of a row and of a column.
    pub strides: [usize; 2],
    /// For each row, the weights of what is there and of the result. Without them the result replaces it.
    pub merge: Option<&'a [[f32; 2]]>,
}

impl<E: TileElement> FloatMatmul<'_, E> {
    /// Runs it, through a copy of the vectors in f32 where that is faster. The bits are the same.
    #[inline(always)]
    pub fn compute(self, dispatch: IsaDispatch) {
        let is_narrow = size_of::<E>() < size_of::<f32>();
        if is_narrow && self.rows.len() >= WIDENING_ROWS && (1..=WIDENED_VECTORS).contains(&self.terms.len())
        {
            self.compute_widened(dispatch)
        } else {
            dispatch.run(self)
        }
    }

    #[inline(never)]
    fn compute_widened(self, dispatch: IsaDispatch) {
        #[repr(align(64))]
        struct Widened([MaybeUninit<Vector>; WIDENED_VECTORS]);

        let Self { scalars, rows, row_stride, vectors, next, columns, column_stride, terms, results } = self;
        let mut room = Widened([const { MaybeUninit::uninit() }; WIDENED_VECTORS]);
        let count = terms.len();
        let group = TILE_COLUMNS.min(WIDENED_VECTORS / count);
        for first in columns.clone().step_by(group) {
            let widened = &mut room.0[..group.min(columns.end - first) * count];
            for (column, to) in (first..).zip(widened.chunks_exact_mut(count)) {
                dispatch.run(Widen { from: &vectors[column * column_stride..][terms.clone()], to });
            }
            dispatch.run(FloatMatmul::<f32> {
                scalars: &scalars[terms.start..],
                rows,
                row_stride,
                // SAFETY: each of these was just written.
                vectors: unsafe { widened.assume_init_ref() },
                next: next.cast(),
                columns: 0..widened.len() / count,
                column_stride: count,
                terms: 0..count,
                results: FloatOutput {
                    vectors: &mut results.vectors[first * results.strides[1]..],
                    ..results
                },
            });
        }
    }
}

struct Widen<'a, E> {
    from: &'a [[E; LANES]],
    to: &'a mut [MaybeUninit<Vector>],
}

impl<E: TileElement> Kernel for Widen<'_, E> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        for (from, to) in self.from.iter().zip(self.to) {
            to.write(s.store(E::load(s, from)));
        }
    }
}

impl<E: TileElement> Kernel for FloatMatmul<'_, E> {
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
                4 | 5 | 8 if const { S::ACCUMULATORS >= 16 } => self.strip::<S, 4, 4>(s, row),
                _ if const { S::ACCUMULATORS >= 16 } => self.strip::<S, 6, 4>(s, row),
                4 | 5 | 8 => self.strip::<S, 4, 1>(s, row),
                _ => self.strip::<S, 6, 1>(s, row),
            };
        }
    }
}

impl<E: TileElement> FloatMatmul<'_, E> {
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
        let ahead = self.next.addr().wrapping_sub(self.vectors.as_ptr().addr());
        let mut sums = [[s.splat(0.0); COLUMNS]; ROWS];
        for term in 0..count {
            // SAFETY: each of these slices has `count` values.
            let scalar = |row: usize| unsafe { *scalars[row].get_unchecked(term) };
            // Whichever operands are fewer stay in registers, while the others pass through one.
            let mut splats = [s.splat(0.0); ROWS];
            let mut held = [s.splat(0.0); COLUMNS];
            unrolled!(row in if ROWS < 4 { ROWS } else { 0 } => {
                splats[row] = s.splat(scalar(row));
            });
            unrolled!(column in COLUMNS => {
                // SAFETY: as above.
                let vector = unsafe { vectors[column].get_unchecked(term) };
                s.prefetch(std::ptr::from_ref(vector).wrapping_byte_add(ahead));
                let loaded = E::load(s, vector);
                if const { ROWS < 4 } {
                    for row in 0..ROWS {
                        sums[row][column] = s.mul_add(splats[row], loaded, sums[row][column]);
                    }
                } else {
                    held[column] = loaded;
                }
            });
            unrolled!(row in if ROWS < 4 { 0 } else { ROWS } => {
                let scalar = s.splat(scalar(row));
                for column in 0..COLUMNS {
                    sums[row][column] = s.mul_add(scalar, held[column], sums[row][column]);
                }
            });
        }
        self.results.take(s, [first_row, first_column], sums);
    }
}

impl FloatOutput<'_> {
    #[inline(always)]
    fn take<S: Simd, const ROWS: usize, const COLUMNS: usize>(
        &mut self,
        s: S,
        [first_row, first_column]: [usize; 2],
        sums: [[S::F32; COLUMNS]; ROWS],
    ) {
        let [row_stride, column_stride] = self.strides;
        let targets = &mut self.vectors[first_row * row_stride + first_column * column_stride..];
        let targets = &mut targets[..=(ROWS - 1) * row_stride + (COLUMNS - 1) * column_stride];
        let weights = self.merge.map(|weights| &weights[first_row..][..ROWS]);
        unrolled!(row in ROWS => {
            for (column, &sum) in sums[row].iter().enumerate() {
                // SAFETY: `targets` ends with the place of the last row and column.
                let target = unsafe { targets.get_unchecked_mut(row * row_stride + column * column_stride) };
                *target = s.store(match weights {
                    Some(weights) => {
                        let [earlier, own] = weights[row];
                        s.mul_add(sum, s.splat(own), s.mul(s.load(target), s.splat(earlier)))
                    }
                    None => sum,
                });
            }
        });
    }
}
