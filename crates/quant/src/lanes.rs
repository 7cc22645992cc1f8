//! Sixteen independent groups of weights side by side, one group a lane.
//!
//! Invariant: nothing here combines two lanes. A sum over a group therefore runs in index order
//! whatever the width of the registers, and the compiler is still free to vectorise it.

use std::ops::{Add, AddAssign, Div, Mul, Sub};

pub const LANES: usize = 16;

/// One number for each group.
#[derive(Clone, Copy)]
#[repr(align(64))]
pub struct Lanes(pub [f32; LANES]);

/// All ones in the lanes where a comparison held.
#[derive(Clone, Copy)]
pub struct Mask([u32; LANES]);

/// Builds an array lane by lane. Unlike a closure, it is always inlined, with the caller's features.
macro_rules! each {
    ($lane:ident => $value:expr) => {{
        let mut out = [Default::default(); LANES];
        for ($lane, slot) in out.iter_mut().enumerate() {
            *slot = $value;
        }
        out
    }};
}

/// The nearest integer, ties to even. Beyond ±2²² it wraps, exactly as GGML's rounding does.
#[inline(always)]
pub fn nearest(value: f32) -> i32 {
    // Adding 1.5·2²³ leaves the rounded integer in the low bits of the mantissa.
    ((value + 12_582_912.0).to_bits() & 0x7f_ffff) as i32 - 0x40_0000
}

/// Deals up to sixteen consecutive groups of `N` values into lanes. Spare lanes hold zeros.
#[inline(always)]
pub fn deal<const N: usize>(values: &[f32]) -> [Lanes; N] {
    let mut dealt = [Lanes::ZERO; N];
    for (lane, group) in values.as_chunks::<N>().0.iter().take(LANES).enumerate() {
        for (slot, value) in dealt.iter_mut().zip(group) {
            slot.0[lane] = *value;
        }
    }
    dealt
}

/// The value of the greatest magnitude in each group, with its sign. The first wins a tie.
#[inline(always)]
pub fn peak(groups: &[Lanes]) -> Lanes {
    let mut peak = Lanes::ZERO;
    for &x in groups {
        peak = x.abs().above(peak.abs()).pick(x, peak);
    }
    peak
}

/// The least and the greatest value of each group. The first wins a tie between zeros.
#[inline(always)]
pub fn range(groups: &[Lanes]) -> (Lanes, Lanes) {
    let (mut low, mut high) = (groups[0], groups[0]);
    for &x in groups {
        low = low.above(x).pick(x, low);
        high = x.above(high).pick(x, high);
    }
    (low, high)
}

impl Lanes {
    pub const ZERO: Lanes = Lanes::splat(0.0);

    #[inline(always)]
    pub const fn splat(value: f32) -> Lanes {
        Lanes([value; LANES])
    }

    #[inline(always)]
    pub fn abs(self) -> Lanes {
        Lanes(each!(i => self.0[i].abs()))
    }

    #[inline(always)]
    pub fn sqrt(self) -> Lanes {
        Lanes(each!(i => self.0[i].sqrt()))
    }

    /// The nearest integer from `low` to `high`.
    #[inline(always)]
    pub fn level(self, low: i32, high: i32) -> Lanes {
        Lanes(each!(i => nearest(self.0[i]).clamp(low, high) as f32))
    }

    #[inline(always)]
    pub fn above(self, other: Lanes) -> Mask {
        Mask(each!(i => if self.0[i] > other.0[i] { u32::MAX } else { 0 }))
    }
}

impl Mask {
    #[inline(always)]
    pub fn and(self, other: Mask) -> Mask {
        Mask(each!(i => self.0[i] & other.0[i]))
    }

    /// `yes` where the comparison held, and `no` elsewhere.
    #[inline(always)]
    pub fn pick(self, yes: Lanes, no: Lanes) -> Lanes {
        Lanes(each!(i => f32::from_bits(yes.0[i].to_bits() & self.0[i] | no.0[i].to_bits() & !self.0[i])))
    }
}

macro_rules! operator {
    ($name:ident, $method:ident) => {
        impl $name for Lanes {
            type Output = Lanes;

            #[inline(always)]
            fn $method(self, other: Lanes) -> Lanes {
                Lanes(each!(i => self.0[i].$method(other.0[i])))
            }
        }
    };
}

operator!(Add, add);
operator!(Sub, sub);
operator!(Mul, mul);
operator!(Div, div);

impl AddAssign for Lanes {
    #[inline(always)]
    fn add_assign(&mut self, other: Lanes) {
        *self = *self + other;
    }
}
