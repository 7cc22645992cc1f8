//! The one matmul that Hessians, their Cholesky factors and error feedback are made of.
//! Each sum takes its terms in order, so AVX2, AVX-512 and NEON give the same bits, on any number of threads.
//! faer is no faster on AVX-512 at widths of 2,048 and more, and would add a tenth to the build.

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

/// The vectors that may be used.
#[derive(Clone, Copy)]
pub struct VectorUnit {
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
    has_avx2: bool,
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
    has_avx512: bool,
}

impl VectorUnit {
    pub fn within(cap: Option<Isa>) -> Self {
        let isa = Isa::best(cap);
        Self {
            has_avx2: isa != Isa::Portable,
            has_avx512: matches!(isa, Isa::Avx512 | Isa::Avx512Vnni | Isa::Amx),
        }
    }

    /// Does work whose loops the compiler vectorises. It must be inlined, to get these instructions.
    pub fn run<T>(self, work: impl FnOnce() -> T) -> T {
        #[cfg(target_arch = "x86_64")]
        if self.has_avx512 {
            // SAFETY: each of those levels has AVX-512 F.
            return unsafe { avx512::run(work) };
        } else if self.has_avx2 {
            // SAFETY: every level but the portable one has AVX2 and FMA.
            return unsafe { avx2::run(work) };
        }
        work()
    }

    /// `sums[i][j] += Σ a[term][i] · b[term][j]`.
    pub fn add_matmul(self, a: &[Vector], b: &[Vector], sums: &mut Square) {
        #[cfg(target_arch = "x86_64")]
        if self.has_avx512 {
            // SAFETY: each of those levels has AVX-512 F.
            return unsafe { avx512::add_matmul(a, b, sums) };
        }
        for (a, b) in a.chunks(RUN).zip(b.chunks(RUN)) {
            #[cfg(target_arch = "x86_64")]
            if self.has_avx2 {
                // SAFETY: every level but the portable one has AVX2 and FMA.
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

    use super::{Square, Vector};

    #[target_feature(enable = "avx2,fma")]
    pub fn run<T>(work: impl FnOnce() -> T) -> T {
        work()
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

#[cfg(target_arch = "x86_64")]
mod avx512 {
    use std::arch::x86_64::{__m512, _mm512_fmadd_ps, _mm512_set1_ps};
    use std::mem::transmute;

    use super::{LANES, Square, Vector};

    #[target_feature(enable = "avx512f")]
    pub fn run<T>(work: impl FnOnce() -> T) -> T {
        work()
    }

    #[target_feature(enable = "avx512f")]
    pub fn add_matmul(a: &[Vector], b: &[Vector], sums: &mut Square) {
        // SAFETY: a register is 16 floats, of any bits.
        let mut held = unsafe { transmute::<Square, [__m512; LANES]>(*sums) };
        for (a, b) in a.iter().zip(b) {
            // SAFETY: as above.
            let b = unsafe { transmute::<Vector, __m512>(*b) };
            for row in 0..LANES {
                held[row] = _mm512_fmadd_ps(_mm512_set1_ps(a[row]), b, held[row]);
            }
        }
        // SAFETY: as above.
        *sums = unsafe { transmute::<[__m512; LANES], Square>(held) };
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

#[inline(always)]
pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    let ((a, rest_a), (b, rest_b)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
    let mut sums = [0.0; LANES];
    for (a, b) in a.iter().zip(b) {
        sums = lanes(|lane| sums[lane] + a[lane] * b[lane]);
    }
    for half in [8, 4, 2, 1] {
        for lane in 0..half {
            sums[lane] += sums[lane + half];
        }
    }
    rest_a.iter().zip(rest_b).fold(sums[0], |sum, (a, b)| sum + a * b)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_level_but_the_portable_one_gives_the_bits_of_fused_terms_in_order() {
        let terms = 2 * RUN + 5;
        let side = |seed: usize| -> Vec<Vector> {
            (0..terms).map(|term| lanes(|lane| ((seed + term * LANES + lane) as f32).sin())).collect()
        };
        let a = side(1);
        let b = side(7_000);
        let sum = |i: usize, j: usize| a.iter().zip(&b).fold(1.0, |sum, (a, b)| a[i].mul_add(b[j], sum));
        let wanted: Square = std::array::from_fn(|i| lanes(|j| sum(i, j)));
        for isa in Isa::ALL.into_iter().filter(|isa| isa.is_supported()) {
            let mut sums = [[1.0; LANES]; LANES];
            VectorUnit::within(Some(isa)).add_matmul(&a, &b, &mut sums);
            let tolerance = if isa == Isa::Portable { 1e-3 } else { 0.0 };
            for (found, wanted) in sums.as_flattened().iter().zip(wanted.as_flattened()) {
                assert!((found - wanted).abs() <= tolerance, "{isa:?}: {found} for {wanted}");
            }
        }
    }
}
