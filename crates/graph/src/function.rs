//! Functions of one number or two. Their `apply` methods define them.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Activation {
    Silu,
    /// The exact form, with the error function.
    Gelu,
    GeluTanh,
    Sigmoid,
    Tanh,
    /// `max(x, 0)²`.
    SquaredRelu,
    /// With this, a gate is a plain product.
    Identity,
}

impl Activation {
    pub const ALL: [Self; 7] = [
        Self::Silu,
        Self::Gelu,
        Self::GeluTanh,
        Self::Sigmoid,
        Self::Tanh,
        Self::SquaredRelu,
        Self::Identity,
    ];

    pub fn apply(self, x: f32) -> f32 {
        let x = f64::from(x);
        (match self {
            Self::Silu => x * sigmoid(x),
            Self::Gelu => 0.5 * x * (1.0 + libm::erf(x * FRAC_1_SQRT_2)),
            Self::GeluTanh => 0.5 * x * (1.0 + (FRAC_2_PI.sqrt() * (x + 0.044715 * x * x * x)).tanh()),
            Self::Sigmoid => sigmoid(x),
            Self::Tanh => x.tanh(),
            Self::SquaredRelu => x.clamp(0.0, f64::INFINITY).powi(2),
            Self::Identity => x,
        }) as f32
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Function {
    Activate(Activation),
    Scale(f32),
    /// `cap * tanh(x / cap)`.
    SoftCap(f32),
    /// Both ends are finite.
    Clamp(f32, f32),
    /// `sign(x) * sqrt(max(|x|, floor))`, which is 0 at 0.
    SignedRoot {
        floor: f32,
    },
}

impl Function {
    pub fn apply(self, x: f32) -> f32 {
        match self {
            Self::Activate(activation) => activation.apply(x),
            Self::Scale(factor) => x * factor,
            Self::SoftCap(cap) => cap * Activation::Tanh.apply(x / cap),
            Self::Clamp(low, high) => x.max(low).min(high),
            Self::SignedRoot { .. } if x == 0.0 => 0.0,
            Self::SignedRoot { floor } => x.abs().max(floor).sqrt().copysign(x),
        }
    }
}

/// gpt-oss's gate: `g·sigmoid(alpha·g)·(u + 1)`, where the gate `g` is at most `limit`, and `u` within it of zero.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ClampedSwiglu {
    pub alpha: f32,
    /// It is positive and finite.
    pub limit: f32,
}

impl ClampedSwiglu {
    pub fn apply(self, gate: f32, up: f32) -> f32 {
        let gate = f64::from(gate.min(self.limit));
        let up = f64::from(up.clamp(-self.limit, self.limit));
        (gate * sigmoid(f64::from(self.alpha) * gate) * (up + 1.0)) as f32
    }
}

pub(crate) fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

pub(crate) fn softplus(x: f64) -> f64 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}

/// The index of the first maximum. It is `u32::MAX` if there is nothing but NaN and minus infinity.
pub fn first_maximum(values: &[f32]) -> u32 {
    let highest = values.iter().fold(f32::NEG_INFINITY, |highest, &x| if x > highest { x } else { highest });
    let first = values.iter().position(|&x| x == highest && x > f32::NEG_INFINITY);
    first.map_or(u32::MAX, |index| index as u32)
}
