//! The searches for scales that the encoders share. Each takes many groups of values, runs sixteen
//! at a time in lanes, and returns a result for each group.

pub mod centred;
pub mod deal;
pub mod descent;
mod groups;
pub mod lattice;
pub mod line;
pub mod rounding;
pub mod sums;
pub mod table;

pub use groups::{EncoderInput, ErrorWeights, GroupBatch, MAX_GROUP, WeightedGroups};

use crate::lanes::{LaneMask, Lanes};

/// Below this magnitude, a group counts as all zero.
pub const NEGLIGIBLE: f32 = 1e-15;

/// The value of the greatest magnitude, with its sign. The first wins a tie.
pub fn peak_of(values: impl IntoIterator<Item = f32>) -> f32 {
    values.into_iter().fold(0.0, |peak: f32, x| if x.abs() > peak.abs() { x } else { peak })
}

/// The greatest value, or zero if none is positive.
pub fn greatest_of(values: impl IntoIterator<Item = f32>) -> f32 {
    values.into_iter().fold(0.0, |most, x| if x > most { x } else { most })
}

#[inline(always)]
pub fn greatest_magnitude(values: &[f32]) -> f32 {
    // Magnitudes order as their bits do, and an integer maximum may be taken in any order.
    let mut bits = 0;
    for x in values {
        bits = (x.abs().to_bits() as i32).max(bits);
    }
    f32::from_bits(bits as u32)
}

#[inline(always)]
pub fn reciprocal(scale: f32) -> f32 {
    if scale == 0.0 { 0.0 } else { 1.0 / scale }
}

/// The sums `Σ w·x·code` and `Σ w·code²`, whose ratio is the least-squares scale of some codes.
#[derive(Clone, Copy)]
pub struct ScaleSums<V> {
    pub cross: V,
    pub square: V,
}

impl<V: Lanes> ScaleSums<V> {
    #[inline(always)]
    pub fn zero() -> Self {
        ScaleSums { cross: V::zero(), square: V::zero() }
    }

    /// Adds the term `(w·x)·code`.
    #[inline(always)]
    pub fn add(&mut self, weight: V, weighted_x: V, code: V) {
        self.cross = self.cross + weighted_x * code;
        self.square = self.square + weight * code * code;
    }

    /// Adds the term `(w·code)·x`, which rounds differently.
    #[inline(always)]
    pub fn add_code_first(&mut self, weight: V, x: V, code: V) {
        self.cross = self.cross + weight * code * x;
        self.square = self.square + weight * code * code;
    }

    #[inline(always)]
    pub fn scale_or(self, otherwise: V) -> V {
        self.square.is_positive().pick(self.cross / self.square, otherwise)
    }
}

/// The scale of the best codes so far, and how much of `Σ w·x²` they explain.
#[derive(Clone, Copy)]
pub struct Best<V> {
    pub scale: V,
    pub explained: V,
}

impl<V: Lanes> Best<V> {
    #[inline(always)]
    pub fn new(first: ScaleSums<V>) -> Self {
        let scale = first.scale_or(V::zero());
        Best { scale, explained: scale * first.cross }
    }

    /// Takes the codes with these sums in the lanes where they explain more, and says which.
    #[inline(always)]
    pub fn offer(&mut self, ScaleSums { cross, square }: ScaleSums<V>) -> LaneMask<V> {
        let better = square.is_positive() & (cross * cross).above(self.explained * square);
        let scale = cross / square;
        self.scale = better.pick(scale, self.scale);
        self.explained = better.pick(scale * cross, self.explained);
        better
    }
}
