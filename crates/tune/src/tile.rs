//! The one matmul that Hessians, their Cholesky factors and error feedback are made of.

#![cfg_attr(
    target_arch = "x86_64",
    expect(unsafe_code, reason = "intrinsics, and code that is compiled for them")
)]

use hf2q_quant::Isa;

pub const LANES: usize = 16;
pub type Vector = [f32; LANES];
pub type Square = [Vector; LANES];
pub const ZERO: Square = [[0.0; LANES]; LANES];

/// This many terms of both sides stay in the first-level cache.
const RUN: usize = 128;

/// Work whose loops the compiler vectorises. `run` must be inlined, to get its caller's instructions.
pub trait Kernel {
    fn run(self);
}

/// The vectors that may be used.
#[derive(Clone, Copy)]
pub struct VectorUnit {
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
    has_avx2: bool,
}

impl VectorUnit {
    pub fn within(cap: Option<Isa>) -> Self {
        Self { has_avx2: Isa::best(cap) != Isa::Portable }
    }

    pub fn run(self, kernel: impl Kernel) {
        #[cfg(target_arch = "x86_64")]
        if self.has_avx2 {
            // SAFETY: every level but the portable one has AVX2 and FMA.
            return unsafe { avx2::run(kernel) };
        }
        kernel.run();
    }

    /// `sums[i][j] += Σ a[term][i] · b[term][j]`.
    pub fn add_matmul(self, a: &[Vector], b: &[Vector], sums: &mut Square) {
        for (a, b) in a.chunks(RUN).zip(b.chunks(RUN)) {
            #[cfg(target_arch = "x86_64")]
            if self.has_avx2 {
                // SAFETY: as above.
                unsafe { avx2::add_matmul(a, b, sums) };
                continue;
            }
            portable(a, b, sums);
        }
    }

    pub fn matmul(self, a: &[Vector], b: &[Vector]) -> Square {
        let mut sums = ZERO;
        self.add_matmul(a, b, &mut sums);
        sums
    }
}

fn portable(a: &[Vector], b: &[Vector], sums: &mut Square) {
    const FUSES: bool = cfg!(target_arch = "aarch64");
    const ROWS: usize = if FUSES { 4 } else { 2 };
    for (strip, rows) in sums.as_chunks_mut::<ROWS>().0.iter_mut().enumerate() {
        let mut held = *rows;
        for (a, b) in a.iter().zip(b) {
            for row in 0..ROWS {
                let scalar = a[strip * ROWS + row];
                let add = |sum: f32, b: f32| if FUSES { scalar.mul_add(b, sum) } else { scalar * b + sum };
                held[row] = lanes(|lane| add(held[row][lane], b[lane]));
            }
        }
        *rows = held;
    }
}

#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::{__m256, _mm256_fmadd_ps, _mm256_set1_ps};

    use bytemuck::cast;

    use super::{Kernel, Square, Vector};

    #[target_feature(enable = "avx2,fma")]
    pub fn run(kernel: impl Kernel) {
        kernel.run();
    }

    #[target_feature(enable = "avx2,fma")]
    pub fn add_matmul(a: &[Vector], b: &[Vector], sums: &mut Square) {
        strip::<0, 6>(a, b, sums);
        strip::<6, 5>(a, b, sums);
        strip::<11, 5>(a, b, sums);
    }

    #[inline]
    #[target_feature(enable = "avx2,fma")]
    fn strip<const FIRST: usize, const ROWS: usize>(a: &[Vector], b: &[Vector], sums: &mut Square) {
        let mut held: [[__m256; 2]; ROWS] = std::array::from_fn(|row| cast(sums[FIRST + row]));
        for (a, b) in a.iter().zip(b) {
            let [low, high]: [__m256; 2] = cast(*b);
            for (row, held) in held.iter_mut().enumerate() {
                let scalar = _mm256_set1_ps(a[FIRST + row]);
                *held = [_mm256_fmadd_ps(scalar, low, held[0]), _mm256_fmadd_ps(scalar, high, held[1])];
            }
        }
        for (row, held) in held.into_iter().enumerate() {
            sums[FIRST + row] = cast(held);
        }
    }
}

#[inline(always)]
pub fn lanes(mut each: impl FnMut(usize) -> f32) -> Vector {
    let mut values = [0.0; LANES];
    for (lane, value) in values.iter_mut().enumerate() {
        *value = each(lane);
    }
    values
}

/// Up to 16 rows, with a row in each lane. Missing rows are zeros.
pub fn columns_of(rows: &[f32], width: usize) -> Vec<Vector> {
    let mut columns = vec![[0.0; LANES]; width];
    for (lane, row) in rows.chunks_exact(width).enumerate() {
        for (column, value) in columns.iter_mut().zip(row) {
            column[lane] = *value;
        }
    }
    columns
}
