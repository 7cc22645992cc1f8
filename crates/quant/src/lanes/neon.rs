//! Lanes in four NEON registers, which every AArch64 processor has.
#![allow(unsafe_code)]

use std::arch::aarch64::*;
use std::mem::transmute;

use super::{Kernel, LANES, LaneMask, Lanes, MANTISSA_BIAS, mantissas};

#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Neon([float32x4_t; 4]);

#[inline(never)]
pub fn run<K: Kernel>(kernel: K) -> K::Output {
    kernel.run::<Neon>()
}

/// Runs intrinsics that touch only registers.
macro_rules! simd {
    ($value:expr) => {
        // SAFETY: the target guarantees NEON, and each `transmute` is between plain numbers of one size.
        unsafe { $value }
    };
}

/// Evaluates an expression for each register.
macro_rules! quarters {
    ($quarter:ident => $value:expr) => { quarters!($quarter, $value, 0 1 2 3) };
    ($quarter:ident, $value:expr, $($nth:literal)+) => {
        [$({
            let $quarter = $nth;
            simd!($value)
        }),+]
    };
}

impl Neon {
    #[inline(always)]
    fn bits(self) -> [uint32x4_t; 4] {
        quarters!(q => vreinterpretq_u32_f32(self.0[q]))
    }

    #[inline(always)]
    fn from_bits(bits: [uint32x4_t; 4]) -> Self {
        Neon(quarters!(q => vreinterpretq_f32_u32(bits[q])))
    }
}

operators!(inline(always), Neon, |a, b| {
    Add add => Neon(quarters!(q => vaddq_f32(a.0[q], b.0[q])));
    Sub sub => Neon(quarters!(q => vsubq_f32(a.0[q], b.0[q])));
    Mul mul => Neon(quarters!(q => vmulq_f32(a.0[q], b.0[q])));
    Div div => Neon(quarters!(q => vdivq_f32(a.0[q], b.0[q])));
    BitAnd bitand => Neon::from_bits(quarters!(q => vandq_u32(a.bits()[q], b.bits()[q])));
    BitOr bitor => Neon::from_bits(quarters!(q => vorrq_u32(a.bits()[q], b.bits()[q])));
    BitXor bitxor => Neon::from_bits(quarters!(q => veorq_u32(a.bits()[q], b.bits()[q])));
});

/// Four columns of the first four rows, from column `first`.
#[inline(always)]
fn four_columns(rows: &[&[f32; 8]], first: usize) -> [float32x4_t; 4] {
    let [a, b, c, d] = quarters!(q => transmute::<[f32; 4], float32x4_t>(rows[q].as_chunks().0[first / 4]));
    simd!({
        let ac_low = vzip1q_f32(a, c);
        let ac_high = vzip2q_f32(a, c);
        let bd_low = vzip1q_f32(b, d);
        let bd_high = vzip2q_f32(b, d);
        [
            vzip1q_f32(ac_low, bd_low),
            vzip2q_f32(ac_low, bd_low),
            vzip1q_f32(ac_high, bd_high),
            vzip2q_f32(ac_high, bd_high),
        ]
    })
}

impl Lanes for Neon {
    #[inline(always)]
    fn splat(value: f32) -> Self {
        Neon([simd!(vdupq_n_f32(value)); 4])
    }

    #[inline(always)]
    fn load(values: &[f32; LANES]) -> Self {
        simd!(transmute::<[f32; LANES], Self>(*values))
    }

    #[inline(always)]
    fn deal(rows: &[&[f32; 8]; LANES]) -> [Self; 8] {
        let mut dealt = [Self::zero(); 8];
        for (quarter, rows) in rows.chunks_exact(4).enumerate() {
            for first in [0, 4] {
                for (column, lanes) in four_columns(rows, first).into_iter().enumerate() {
                    dealt[first + column].0[quarter] = lanes;
                }
            }
        }
        dealt
    }

    #[inline(always)]
    fn as_array(&self) -> &[f32; LANES] {
        // SAFETY: both are sixteen floats, and the registers are the more strictly aligned.
        unsafe { &*(&raw const self.0).cast() }
    }

    #[inline(always)]
    fn as_mut_array(&mut self) -> &mut [f32; LANES] {
        // SAFETY: both are sixteen floats, and the registers are the more strictly aligned.
        unsafe { &mut *(&raw mut self.0).cast() }
    }

    #[inline(always)]
    fn to_codes(self, middle: i32, top: u8) -> [u8; LANES] {
        let biased = mantissas(self).bits();
        let bias = simd!(vdupq_n_s32(MANTISSA_BIAS - middle));
        let [a, b, c, d] = quarters!(q => vsubq_s32(vreinterpretq_s32_u32(biased[q]), bias));
        simd!({
            let low = vqmovn_high_s32(vqmovn_s32(a), b);
            let high = vqmovn_high_s32(vqmovn_s32(c), d);
            let bytes = vminq_u8(vqmovun_high_s16(vqmovun_s16(low), high), vdupq_n_u8(top));
            transmute::<uint8x16_t, [u8; LANES]>(bytes)
        })
    }

    #[inline(always)]
    fn sqrt(self) -> Self {
        Neon(quarters!(q => vsqrtq_f32(self.0[q])))
    }

    #[inline(always)]
    fn estimate_mul_add(self, factor: Self, term: Self) -> Self {
        Neon(quarters!(q => vfmaq_f32(term.0[q], self.0[q], factor.0[q])))
    }

    #[inline(always)]
    fn rounded(self) -> Self {
        Neon(quarters!(q => vrndnq_f32(self.0[q])))
    }

    #[inline(always)]
    fn raised(self, low: f32) -> Self {
        Neon(quarters!(q => vmaxnmq_f32(self.0[q], vdupq_n_f32(low))))
    }

    #[inline(always)]
    fn lowered(self, high: f32) -> Self {
        Neon(quarters!(q => vminnmq_f32(self.0[q], vdupq_n_f32(high))))
    }

    #[inline(always)]
    fn field(self, first: u32, count: u32) -> Self {
        Neon(quarters!(q => {
            let shifted = vshlq_u32(self.bits()[q], vdupq_n_s32(-first.cast_signed()));
            vcvtq_f32_u32(vandq_u32(shifted, vdupq_n_u32((1 << count) - 1)))
        }))
    }

    #[inline(always)]
    fn above(self, other: Self) -> LaneMask<Self> {
        LaneMask(Self::from_bits(quarters!(q => vcgtq_f32(self.0[q], other.0[q]))))
    }

    #[inline(always)]
    fn equals(self, other: Self) -> LaneMask<Self> {
        LaneMask(Self::from_bits(quarters!(q => vceqq_f32(self.0[q], other.0[q]))))
    }

    #[inline(always)]
    fn select(LaneMask(mask): LaneMask<Self>, yes: Self, no: Self) -> Self {
        Neon(quarters!(q => vbslq_f32(mask.bits()[q], yes.0[q], no.0[q])))
    }

    /// Narrows the lanes to their top halves, and adds up the bit of each that is negative.
    #[inline(always)]
    fn sign_bits(self) -> u32 {
        let [a, b, c, d] = quarters!(q => vreinterpretq_s16_f32(self.0[q]));
        simd!({
            let places = transmute::<[u16; 8], uint16x8_t>([1, 2, 4, 8, 16, 32, 64, 128]);
            let low = vandq_u16(vcltzq_s16(vuzp2q_s16(a, b)), places);
            let high = vandq_u16(vcltzq_s16(vuzp2q_s16(c, d)), vshlq_n_u16::<8>(places));
            u32::from(vaddvq_u16(vorrq_u16(low, high)))
        })
    }

    #[inline(always)]
    fn least(self) -> f32 {
        let [a, b, c, d] = self.0;
        simd!(vminnmvq_f32(vminnmq_f32(vminnmq_f32(a, b), vminnmq_f32(c, d))))
    }

    #[inline(always)]
    fn abs(self) -> Self {
        Neon(quarters!(q => vabsq_f32(self.0[q])))
    }
}
