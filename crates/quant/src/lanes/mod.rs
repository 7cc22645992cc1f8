//! Sixteen independent groups of weights side by side, one group a lane.
//!
//! Invariant: nothing here adds two lanes together. A sum over a group therefore runs in index
//! order whatever the width of the registers, and every instruction set gives the same bits.

use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Not, Sub};

use crate::Isa;

pub const LANES: usize = 16;

/// Adding 1.5·2²³ leaves the nearest integer, ties to even, in the low bits of the mantissa.
const ROUNDER: f32 = 12_582_912.0;
/// From this magnitude on, [`nearest`] wraps.
pub const WRAP: f32 = 4_194_304.0;

/// The nearest integer, ties to even. Beyond ±2²² it wraps, exactly as GGML's rounding does.
#[inline(always)]
pub fn nearest(value: f32) -> i32 {
    ((value + ROUNDER).to_bits() & 0x7f_ffff) as i32 - 0x40_0000
}

/// What [`mantissas`] adds to each integer.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
const MANTISSA_BIAS: i32 = 0x40_0000;

/// The nearest integers plus [`MANTISSA_BIAS`], in the lanes' bits.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
#[inline(always)]
fn mantissas<V: Lanes>(lanes: V) -> V {
    (lanes + V::splat(ROUNDER)) & V::splat(f32::from_bits(0x7f_ffff))
}

/// Implements operators for a type of lanes, each from an expression in its two operands.
macro_rules! operators {
    ($inline:meta, $lanes:ident, |$a:ident, $b:ident| { $($name:ident $method:ident => $value:expr;)+ }) => {$(
        impl std::ops::$name for $lanes {
            type Output = $lanes;

            #[$inline]
            fn $method(self, $b: $lanes) -> $lanes {
                let $a = self;
                $value
            }
        }
    )+};
}

#[cfg(target_arch = "aarch64")]
mod neon;
#[cfg(not(target_arch = "aarch64"))]
mod portable;
#[cfg(target_arch = "x86_64")]
mod x86;

/// Work that is written once and compiled for each instruction set.
pub trait Kernel {
    type Output;

    /// This, and all that it does with lanes, must be `#[inline(always)]` and outside closures:
    /// out of line, it would be compiled without the caller's target features.
    fn run<V: Lanes>(self) -> Self::Output;
}

/// Runs `kernel` with the widest vectors that the processor has, up to `cap`'s.
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
pub fn run<K: Kernel>(cap: Isa, kernel: K) -> K::Output {
    #[cfg(target_arch = "x86_64")]
    return x86::run(cap, kernel);
    #[cfg(target_arch = "aarch64")]
    return neon::run(kernel);
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    return portable::run(kernel);
}

/// One number for each group.
pub trait Lanes:
    Copy
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
    + BitAnd<Output = Self>
    + BitOr<Output = Self>
    + BitXor<Output = Self>
{
    fn splat(value: f32) -> Self;
    fn load(values: &[f32; LANES]) -> Self;
    /// Element `i` of the result has `rows[lane][i]` in each lane.
    fn deal(rows: &[&[f32; 8]; LANES]) -> [Self; 8];
    fn as_array(&self) -> &[f32; LANES];
    fn as_mut_array(&mut self) -> &mut [f32; LANES];
    /// [`nearest`] plus `middle`, kept between zero and `top`.
    fn to_codes(self, middle: i32, top: u8) -> [u8; LANES];
    fn sqrt(self) -> Self;
    /// `self·factor + term`, fused or not. Only for a result that is exact, or whose last bit cannot matter.
    fn estimate_mul_add(self, factor: Self, term: Self) -> Self;
    /// The nearest integer, ties to even, for magnitudes below [`WRAP`].
    fn rounded(self) -> Self;
    /// At least `low`, which is negative or -0. The NaN of an invalid operation becomes `low`.
    fn raised(self, low: f32) -> Self;
    /// At most `high`, which is positive.
    fn lowered(self, high: f32) -> Self;

    /// The whole number in `count` bits of each lane, from bit `first`.
    fn field(self, first: u32, count: u32) -> Self;
    fn above(self, other: Self) -> LaneMask<Self>;
    fn equals(self, other: Self) -> LaneMask<Self>;
    fn select(mask: LaneMask<Self>, yes: Self, no: Self) -> Self;
    /// Bit `lane` is set if the lane is negative or -0.
    fn sign_bits(self) -> u32;
    /// The least of all lanes, if none is NaN.
    fn least(self) -> f32;

    /// One lane's number, in every lane.
    #[inline(always)]
    fn broadcast(&self, lane: usize) -> Self {
        Self::splat(self.as_array()[lane % LANES])
    }

    /// The first lane that holds `value`, or lane 0.
    #[inline(always)]
    fn first_lane_of(self, value: f32) -> usize {
        self.equals(Self::splat(value)).bits().trailing_zeros() as usize % LANES
    }

    #[inline(always)]
    fn zero() -> Self {
        Self::splat(0.0)
    }

    /// The nearest integer from `low` to `high`.
    #[inline(always)]
    fn level(self, low: f32, high: f32) -> Self {
        self.raised(low).lowered(high).rounded()
    }

    #[inline(always)]
    fn abs(self) -> Self {
        self & Self::splat(f32::from_bits(u32::MAX >> 1))
    }

    #[inline(always)]
    fn negated(self) -> Self {
        self ^ Self::splat(-0.0)
    }

    #[inline(always)]
    fn is_positive(self) -> LaneMask<Self> {
        self.above(Self::zero())
    }

    #[inline(always)]
    fn below(self, limit: f32) -> LaneMask<Self> {
        Self::splat(limit).above(self)
    }

    /// The lesser of the two. A tie or a NaN leaves `self`.
    #[inline(always)]
    fn at_most(self, limit: Self) -> Self {
        self.above(limit).pick(limit, self)
    }

    /// The greater of the two. A tie or a NaN leaves `self`.
    #[inline(always)]
    fn at_least(self, limit: Self) -> Self {
        limit.above(self).pick(limit, self)
    }

    /// [`nearest`], which wraps.
    #[inline(always)]
    fn nearest(self) -> Self {
        (self + Self::splat(ROUNDER)).field(0, 23) - Self::splat(WRAP)
    }

    /// [`nearest`], modulo 256.
    #[inline(always)]
    fn nearest_byte(self) -> Self {
        (self + Self::splat(ROUNDER)).field(0, 8)
    }
}

/// All ones in the lanes where a comparison held, and zeros in the rest.
#[derive(Clone, Copy)]
pub struct LaneMask<V>(V);

impl<V: Lanes> LaneMask<V> {
    #[inline(always)]
    pub fn none() -> Self {
        LaneMask(V::zero())
    }

    /// `yes` where the comparison held, and `no` elsewhere.
    #[inline(always)]
    pub fn pick(self, yes: V, no: V) -> V {
        V::select(self, yes, no)
    }

    /// `yes` where the comparison held, and zero elsewhere.
    #[inline(always)]
    pub fn keep(self, yes: V) -> V {
        self.0 & yes
    }

    /// The lanes where the comparison held.
    #[inline(always)]
    pub fn lanes(self) -> impl Iterator<Item = usize> {
        let mut bits = self.bits();
        std::iter::from_fn(move || {
            let lane = (bits != 0).then_some(bits.trailing_zeros() as usize % LANES);
            bits &= bits.wrapping_sub(1);
            lane
        })
    }

    /// Bit `lane` is set if the comparison held there.
    #[inline(always)]
    pub fn bits(self) -> u32 {
        self.0.sign_bits()
    }

    #[inline(always)]
    pub fn any(self) -> bool {
        self.bits() != 0
    }
}

macro_rules! mask_operators {
    ($($name:ident $method:ident),+) => {$(
        impl<V: Lanes> $name for LaneMask<V> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                LaneMask(self.0.$method(other.0))
            }
        }
    )+};
}

mask_operators!(BitAnd bitand, BitOr bitor, BitXor bitxor);

impl<V: Lanes> Not for LaneMask<V> {
    type Output = Self;

    #[inline(always)]
    fn not(self) -> Self {
        LaneMask(self.0 ^ V::splat(f32::from_bits(u32::MAX)))
    }
}
