//! Lanes as an array, which the compiler vectorises with what the target guarantees.
//!
//! Nothing here needs target features, so nothing is forced inline, which would slow the build.

use super::{Kernel, LANES, LaneMask, Lanes, ROUNDER, nearest};

#[derive(Clone, Copy)]
#[repr(align(64))]
struct Portable([f32; LANES]);

#[inline(never)]
pub fn run<K: Kernel>(kernel: K) -> K::Output {
    kernel.run::<Portable>()
}

macro_rules! each {
    ($lane:ident => $value:expr) => {{
        let mut out = [0.0; LANES];
        let mut $lane = 0;
        while $lane < LANES {
            out[$lane] = $value;
            $lane += 1;
        }
        Portable(out)
    }};
}

operators!(inline, Portable, |a, b| {
    Add add => each!(i => a.0[i] + b.0[i]);
    Sub sub => each!(i => a.0[i] - b.0[i]);
    Mul mul => each!(i => a.0[i] * b.0[i]);
    Div div => each!(i => a.0[i] / b.0[i]);
    BitAnd bitand => each!(i => f32::from_bits(a.0[i].to_bits() & b.0[i].to_bits()));
    BitOr bitor => each!(i => f32::from_bits(a.0[i].to_bits() | b.0[i].to_bits()));
    BitXor bitxor => each!(i => f32::from_bits(a.0[i].to_bits() ^ b.0[i].to_bits()));
});

#[inline(always)]
fn ones_if(held: bool) -> f32 {
    f32::from_bits(if held { u32::MAX } else { 0 })
}

impl Lanes for Portable {
    #[inline]
    fn splat(value: f32) -> Self {
        Portable([value; LANES])
    }

    #[inline]
    fn load(values: &[f32; LANES]) -> Self {
        Portable(*values)
    }

    fn deal(rows: &[&[f32; 8]; LANES]) -> [Self; 8] {
        std::array::from_fn(|column| each!(i => rows[i][column]))
    }

    #[inline]
    fn as_array(&self) -> &[f32; LANES] {
        &self.0
    }

    #[inline]
    fn as_mut_array(&mut self) -> &mut [f32; LANES] {
        &mut self.0
    }

    #[inline]
    fn to_codes(self, middle: i32, top: u8) -> [u8; LANES] {
        self.0.map(|value| (nearest(value) + middle).clamp(0, i32::from(top)) as u8)
    }

    #[inline]
    fn estimate_mul_add(self, factor: Self, term: Self) -> Self {
        self * factor + term
    }

    #[inline]
    fn least(self) -> f32 {
        self.0.into_iter().fold(f32::INFINITY, f32::min)
    }

    #[inline]
    fn sqrt(self) -> Self {
        each!(i => self.0[i].sqrt())
    }

    #[inline]
    fn rounded(self) -> Self {
        each!(i => self.0[i] + ROUNDER - ROUNDER)
    }

    #[inline]
    fn raised(self, low: f32) -> Self {
        each!(i => if self.0[i] > low { self.0[i] } else { low })
    }

    #[inline]
    fn lowered(self, high: f32) -> Self {
        each!(i => if self.0[i] < high { self.0[i] } else { high })
    }

    #[inline]
    fn field(self, first: u32, count: u32) -> Self {
        let mask = (1 << count) - 1;
        each!(i => (self.0[i].to_bits() >> first & mask) as i32 as f32)
    }

    #[inline]
    fn above(self, other: Self) -> LaneMask<Self> {
        LaneMask(each!(i => ones_if(self.0[i] > other.0[i])))
    }

    #[inline]
    fn equals(self, other: Self) -> LaneMask<Self> {
        LaneMask(each!(i => ones_if(self.0[i] == other.0[i])))
    }

    #[inline]
    fn select(LaneMask(mask): LaneMask<Self>, yes: Self, no: Self) -> Self {
        (yes ^ no) & mask ^ no
    }

    #[inline]
    fn sign_bits(self) -> u32 {
        self.0.iter().enumerate().fold(0, |bits, (lane, value)| bits | value.to_bits() >> 31 << lane)
    }
}
