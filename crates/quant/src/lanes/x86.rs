//! Lanes in two AVX2 registers, or in one of AVX-512.
//!
//! Invariant: the two types are private, and only [`run`] hands one to a kernel, after it has found
//! the type's instructions. So wherever one of their methods runs, those instructions exist.
#![allow(unsafe_code)]

use std::arch::x86_64::*;

use bytemuck::{cast, cast_mut, cast_ref};

use super::{Kernel, LANES, LaneMask, Lanes, MANTISSA_BIAS, mantissas, portable};
use crate::Isa;

#[derive(Clone, Copy)]
struct Avx2([__m256; 2]);

#[derive(Clone, Copy)]
struct Avx512(__m512);

pub fn run<K: Kernel>(cap: Isa, kernel: K) -> K::Output {
    #[target_feature(enable = "avx2,fma,f16c")]
    fn avx2<K: Kernel>(kernel: K) -> K::Output {
        kernel.run::<Avx2>()
    }
    #[target_feature(enable = "avx2,fma,f16c,avx512f,avx512bw,avx512vl")]
    fn avx512<K: Kernel>(kernel: K) -> K::Output {
        kernel.run::<Avx512>()
    }
    match Isa::best(Some(cap)) {
        // SAFETY: `Isa::best` returns only a supported level, and these two include the features.
        Isa::Avx2 | Isa::Avx2Vnni => unsafe { avx2(kernel) },
        // SAFETY: as above.
        Isa::Avx512 | Isa::Avx512Vnni | Isa::Amx => unsafe { avx512(kernel) },
        _ => portable::run(kernel),
    }
}

/// Runs intrinsics that touch only registers.
macro_rules! simd {
    ($value:expr) => {
        // SAFETY: the module's invariant.
        unsafe { $value }
    };
}

macro_rules! halves {
    ($half:ident => $value:expr) => {
        Avx2([
            {
                let $half = 0;
                simd!($value)
            },
            {
                let $half = 1;
                simd!($value)
            },
        ])
    };
}

const TO_EVEN: i32 = _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC;

operators!(inline(always), Avx2, |a, b| {
    Add add => halves!(h => _mm256_add_ps(a.0[h], b.0[h]));
    Sub sub => halves!(h => _mm256_sub_ps(a.0[h], b.0[h]));
    Mul mul => halves!(h => _mm256_mul_ps(a.0[h], b.0[h]));
    Div div => halves!(h => _mm256_div_ps(a.0[h], b.0[h]));
    BitAnd bitand => halves!(h => _mm256_and_ps(a.0[h], b.0[h]));
    BitOr bitor => halves!(h => _mm256_or_ps(a.0[h], b.0[h]));
    BitXor bitxor => halves!(h => _mm256_xor_ps(a.0[h], b.0[h]));
});

/// Four columns of eight rows, from column `first`.
#[inline(always)]
fn four_columns(rows: &[&[f32; 8]], first: usize) -> [__m256; 4] {
    let mut pairs = [simd!(_mm256_setzero_ps()); 4];
    for (row, pair) in pairs.iter_mut().enumerate() {
        let low = &rows[row][first..first + 4];
        let high = &rows[row + 4][first..first + 4];
        // SAFETY: the module's invariant, and each slice holds four values.
        *pair = unsafe { _mm256_loadu2_m128(high.as_ptr(), low.as_ptr()) };
    }
    let [a, b, c, d] = pairs;
    simd!({
        let ab_low = _mm256_unpacklo_ps(a, b);
        let ab_high = _mm256_unpackhi_ps(a, b);
        let cd_low = _mm256_unpacklo_ps(c, d);
        let cd_high = _mm256_unpackhi_ps(c, d);
        [
            _mm256_shuffle_ps::<0x44>(ab_low, cd_low),
            _mm256_shuffle_ps::<0xee>(ab_low, cd_low),
            _mm256_shuffle_ps::<0x44>(ab_high, cd_high),
            _mm256_shuffle_ps::<0xee>(ab_high, cd_high),
        ]
    })
}

impl Lanes for Avx2 {
    #[inline(always)]
    fn splat(value: f32) -> Self {
        Avx2([simd!(_mm256_set1_ps(value)); 2])
    }

    #[inline(always)]
    fn load(values: &[f32; LANES]) -> Self {
        Avx2(cast(*values))
    }

    #[inline(always)]
    fn deal(rows: &[&[f32; 8]; LANES]) -> [Self; 8] {
        let mut dealt = [Self::zero(); 8];
        for first in [0, 4] {
            let low = four_columns(&rows[..8], first);
            let high = four_columns(&rows[8..], first);
            for column in 0..4 {
                dealt[first + column] = Avx2([low[column], high[column]]);
            }
        }
        dealt
    }

    #[inline(always)]
    fn as_array(&self) -> &[f32; LANES] {
        cast_ref(&self.0)
    }

    #[inline(always)]
    fn as_mut_array(&mut self) -> &mut [f32; LANES] {
        cast_mut(&mut self.0)
    }

    #[inline(always)]
    fn to_codes(self, middle: i32, top: u8) -> [u8; LANES] {
        let [low, high] = mantissas(self).0;
        let bytes = simd!({
            let bias = _mm256_set1_epi32(MANTISSA_BIAS - middle);
            let low = _mm256_castps_si256(low);
            let high = _mm256_castps_si256(high);
            let words = _mm256_packs_epi32(_mm256_sub_epi32(low, bias), _mm256_sub_epi32(high, bias));
            let quads = _mm_packus_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256::<1>(words));
            _mm_min_epu8(_mm_shuffle_epi32::<0b11_01_10_00>(quads), _mm_set1_epi8(top.cast_signed()))
        });
        cast(bytes)
    }

    #[inline(always)]
    fn sqrt(self) -> Self {
        halves!(h => _mm256_sqrt_ps(self.0[h]))
    }

    #[inline(always)]
    fn rounded(self) -> Self {
        halves!(h => _mm256_round_ps::<TO_EVEN>(self.0[h]))
    }

    /// Floats of one sign order as their bits do, and integer minima leave the multipliers free.
    #[inline(always)]
    fn raised(self, low: f32) -> Self {
        let low = simd!(_mm256_set1_epi32(low.to_bits() as i32));
        halves!(h => _mm256_castsi256_ps(_mm256_min_epu32(_mm256_castps_si256(self.0[h]), low)))
    }

    #[inline(always)]
    fn lowered(self, high: f32) -> Self {
        let high = simd!(_mm256_set1_epi32(high.to_bits() as i32));
        halves!(h => _mm256_castsi256_ps(_mm256_min_epi32(_mm256_castps_si256(self.0[h]), high)))
    }

    #[inline(always)]
    fn at_most(self, limit: Self) -> Self {
        halves!(h => _mm256_min_ps(limit.0[h], self.0[h]))
    }

    #[inline(always)]
    fn at_least(self, limit: Self) -> Self {
        halves!(h => _mm256_max_ps(limit.0[h], self.0[h]))
    }

    #[inline(always)]
    fn estimate_mul_add(self, factor: Self, term: Self) -> Self {
        halves!(h => _mm256_fmadd_ps(self.0[h], factor.0[h], term.0[h]))
    }

    #[inline(always)]
    fn least(self) -> f32 {
        simd!({
            let eight = _mm256_min_ps(self.0[0], self.0[1]);
            let four = _mm_min_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps::<1>(eight));
            let two = _mm_min_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_min_ss(two, _mm_movehdup_ps(two)))
        })
    }

    #[inline(always)]
    fn field(self, first: u32, count: u32) -> Self {
        halves!(h => {
            let shifted = _mm256_srlv_epi32(_mm256_castps_si256(self.0[h]), _mm256_set1_epi32(first as i32));
            _mm256_cvtepi32_ps(_mm256_and_si256(shifted, _mm256_set1_epi32((1 << count) - 1)))
        })
    }

    #[inline(always)]
    fn above(self, other: Self) -> LaneMask<Self> {
        LaneMask(halves!(h => _mm256_cmp_ps::<_CMP_GT_OQ>(self.0[h], other.0[h])))
    }

    #[inline(always)]
    fn equals(self, other: Self) -> LaneMask<Self> {
        LaneMask(halves!(h => _mm256_cmp_ps::<_CMP_EQ_OQ>(self.0[h], other.0[h])))
    }

    #[inline(always)]
    fn select(LaneMask(mask): LaneMask<Self>, yes: Self, no: Self) -> Self {
        halves!(h => _mm256_blendv_ps(no.0[h], yes.0[h], mask.0[h]))
    }

    #[inline(always)]
    fn sign_bits(self) -> u32 {
        simd!(_mm256_movemask_ps(self.0[0]) | _mm256_movemask_ps(self.0[1]) << 8) as u32
    }
}

impl Avx512 {
    #[inline(always)]
    fn bits(self) -> __m512i {
        simd!(_mm512_castps_si512(self.0))
    }

    #[inline(always)]
    fn from_bits(bits: __m512i) -> Self {
        Avx512(simd!(_mm512_castsi512_ps(bits)))
    }

    /// The compiler cancels this against `sign_bits`, so masks stay in their own registers.
    #[inline(always)]
    fn mask(held: __mmask16) -> LaneMask<Self> {
        LaneMask(Self::from_bits(simd!(_mm512_maskz_set1_epi32(held, -1))))
    }
}

operators!(inline(always), Avx512, |a, b| {
    Add add => Avx512(simd!(_mm512_add_ps(a.0, b.0)));
    Sub sub => Avx512(simd!(_mm512_sub_ps(a.0, b.0)));
    Mul mul => Avx512(simd!(_mm512_mul_ps(a.0, b.0)));
    Div div => Avx512(simd!(_mm512_div_ps(a.0, b.0)));
    BitAnd bitand => Avx512::from_bits(simd!(_mm512_and_si512(a.bits(), b.bits())));
    BitOr bitor => Avx512::from_bits(simd!(_mm512_or_si512(a.bits(), b.bits())));
    BitXor bitxor => Avx512::from_bits(simd!(_mm512_xor_si512(a.bits(), b.bits())));
});

impl Lanes for Avx512 {
    #[inline(always)]
    fn splat(value: f32) -> Self {
        Avx512(simd!(_mm512_set1_ps(value)))
    }

    #[inline(always)]
    fn load(values: &[f32; LANES]) -> Self {
        // SAFETY: the module's invariant, and the array holds sixteen values.
        Avx512(unsafe { _mm512_loadu_ps(values.as_ptr()) })
    }

    #[inline(always)]
    fn deal(rows: &[&[f32; 8]; LANES]) -> [Self; 8] {
        let mut dealt = [Self::zero(); 8];
        for (column, Avx2([low, high])) in std::iter::zip(&mut dealt, Avx2::deal(rows)) {
            column.0 = simd!({
                let low = _mm512_castpd256_pd512(_mm256_castps_pd(low));
                _mm512_castpd_ps(_mm512_insertf64x4::<1>(low, _mm256_castps_pd(high)))
            });
        }
        dealt
    }

    #[inline(always)]
    fn as_array(&self) -> &[f32; LANES] {
        // SAFETY: both are sixteen floats, and the register is the more strictly aligned.
        unsafe { &*(&raw const self.0).cast() }
    }

    #[inline(always)]
    fn as_mut_array(&mut self) -> &mut [f32; LANES] {
        // SAFETY: both are sixteen floats, and the register is the more strictly aligned.
        unsafe { &mut *(&raw mut self.0).cast() }
    }

    #[inline(always)]
    fn to_codes(self, middle: i32, top: u8) -> [u8; LANES] {
        let bytes = simd!({
            let codes = _mm512_sub_epi32(mantissas(self).bits(), _mm512_set1_epi32(MANTISSA_BIAS - middle));
            let bytes = _mm512_cvtusepi32_epi8(_mm512_max_epi32(codes, _mm512_setzero_si512()));
            _mm_min_epu8(bytes, _mm_set1_epi8(top.cast_signed()))
        });
        cast(bytes)
    }

    #[inline(always)]
    fn sqrt(self) -> Self {
        Avx512(simd!(_mm512_sqrt_ps(self.0)))
    }

    #[inline(always)]
    fn rounded(self) -> Self {
        Avx512(simd!(_mm512_roundscale_ps::<TO_EVEN>(self.0)))
    }

    #[inline(always)]
    fn raised(self, low: f32) -> Self {
        Avx512(simd!(_mm512_max_ps(self.0, _mm512_set1_ps(low))))
    }

    #[inline(always)]
    fn lowered(self, high: f32) -> Self {
        Avx512(simd!(_mm512_min_ps(self.0, _mm512_set1_ps(high))))
    }

    #[inline(always)]
    fn estimate_mul_add(self, factor: Self, term: Self) -> Self {
        Avx512(simd!(_mm512_fmadd_ps(self.0, factor.0, term.0)))
    }

    #[inline(always)]
    fn least(self) -> f32 {
        simd!(_mm512_reduce_min_ps(self.0))
    }

    #[inline(always)]
    fn field(self, first: u32, count: u32) -> Self {
        Avx512(simd!({
            let shifted = _mm512_srlv_epi32(self.bits(), _mm512_set1_epi32(first as i32));
            _mm512_cvtepi32_ps(_mm512_and_si512(shifted, _mm512_set1_epi32((1 << count) - 1)))
        }))
    }

    #[inline(always)]
    fn above(self, other: Self) -> LaneMask<Self> {
        Self::mask(simd!(_mm512_cmp_ps_mask::<_CMP_GT_OQ>(self.0, other.0)))
    }

    #[inline(always)]
    fn equals(self, other: Self) -> LaneMask<Self> {
        Self::mask(simd!(_mm512_cmp_ps_mask::<_CMP_EQ_OQ>(self.0, other.0)))
    }

    #[inline(always)]
    fn select(LaneMask(mask): LaneMask<Self>, yes: Self, no: Self) -> Self {
        Avx512(simd!(_mm512_mask_blend_ps(mask.sign_bits() as __mmask16, no.0, yes.0)))
    }

    #[inline(always)]
    fn sign_bits(self) -> u32 {
        u32::from(simd!(_mm512_cmplt_epi32_mask(self.bits(), _mm512_setzero_si512())))
    }
}
