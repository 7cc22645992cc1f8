//! Operations on each row by itself, or with its neighbours in the step.

use std::ops::{Add, AddAssign, Mul, Range};

use hf2q_quant::BlockType;

use super::{Value, assert_vector};
use crate::{Activation, ClampedSwiglu, Function, Op, Rows, Weight};

impl Value<'_> {
    /// Normalises each head, or the whole row if it has not been cut into heads. `gain` has one row, or one for each.
    pub fn rms_norm(self, gain: &Weight, eps: f32) -> Self {
        assert!(gain.columns() == self.head_dim() && [1, self.heads].contains(&gain.rows()), "{gain:?}");
        self.same_shape(Op::RmsNorm { x: self.id, gain: gain.clone(), eps })
    }

    /// [`Value::rms_norm`] with no gain.
    pub fn rms(self, eps: f32) -> Self {
        let length = self.head_dim();
        self.rms_norm(&Weight::encode("ones", BlockType::F32, [1, length], &vec![1.0; length]), eps)
    }

    pub fn layer_norm(self, gain: &Weight, bias: Option<&Weight>, eps: f32) -> Self {
        assert_vector(gain, self.width);
        self.same_shape(Op::LayerNorm { x: self.id, gain: gain.clone(), eps }).bias(bias)
    }

    pub fn matmul(self, weight: &Weight) -> Self {
        assert_eq!(weight.columns(), self.width, "{weight:?}");
        self.then(Op::Matmul { x: self.input_of(weight).id, weight: weight.clone() }, weight.rows())
            * weight.factor()
    }

    /// Adds the bias, if there is one.
    pub fn bias(self, bias: Option<&Weight>) -> Self {
        let Some(bias) = bias else { return self };
        assert_vector(bias, self.width);
        self.same_shape(Op::Bias { x: self.id, bias: bias.clone() })
    }

    /// `activation(self) * up`.
    pub fn gate(self, activation: Activation, up: Self) -> Self {
        up.assert_shape(self.width, self.rows);
        self.same_shape(Op::Gated { gate: self.id, up: up.id, activation })
    }

    /// With `self` as the gate.
    pub fn clamped_swiglu(self, swiglu: ClampedSwiglu, up: Self) -> Self {
        up.assert_shape(self.width, self.rows);
        self.same_shape(Op::ClampedSwiglu { gate: self.id, up: up.id, swiglu })
    }

    pub fn activate(self, activation: Activation) -> Self {
        self.map(Function::Activate(activation))
    }

    pub fn soft_cap(self, cap: f32) -> Self {
        self.map(Function::SoftCap(cap))
    }

    pub fn clamp(self, low: f32, high: f32) -> Self {
        self.map(Function::Clamp(low.max(f32::MIN), high.min(f32::MAX)))
    }

    /// See [`Function::SignedRoot`].
    pub fn signed_root(self, floor: f32) -> Self {
        self.map(Function::SignedRoot { floor })
    }

    /// These channels of each head.
    pub fn slice(self, channels: Range<usize>) -> Self {
        let run = self.head_dim();
        assert!(!channels.is_empty() && channels.end <= run, "channels {channels:?} of {run}");
        let width = self.heads * channels.len();
        self.then(Op::Slice { x: self.id, run, channels }, width).heads(self.heads)
    }

    pub fn concat(self, other: Self) -> Self {
        self.heads(1).concat_heads(other.heads(1))
    }

    /// Each head, followed by the other's head of the same number.
    pub fn concat_heads(self, other: Self) -> Self {
        other.assert_shape(self.heads * other.head_dim(), self.rows);
        let op = Op::Concat { a: self.id, b: other.id, runs: self.heads };
        self.then(op, self.width + other.width).heads(self.heads)
    }

    /// The row, `times` over.
    pub fn repeat(self, times: usize) -> Self {
        (1..times).fold(self, |so_far, _| so_far.concat(self))
    }

    /// Cuts the row into as many runs as `shares` has channels, and sums them by those shares.
    pub fn mix(self, shares: Self) -> Self {
        self.mix_by(shares, 0..shares.width)
    }

    pub(super) fn mix_by(self, shares: Self, channels: Range<usize>) -> Self {
        shares.assert_shape(shares.width, self.rows);
        let width = self.heads(channels.len()).head_dim();
        self.then(Op::Mix { x: self.id, shares: shares.id, first_share: channels.start }, width)
    }

    /// See [`Op::StepConv`]. `taps` has a row for each, the present row's first.
    pub fn step_conv(self, taps: &Weight, changes: Self) -> Self {
        self.assert_shape(taps.columns(), Rows::All);
        changes.assert_shape(changes.width, Rows::All);
        let groups = changes.heads(taps.rows()).head_dim();
        assert!(self.width.is_multiple_of(groups), "{groups} groups in {}", self.width);
        self.same_shape(Op::StepConv { x: self.id, changes: changes.id, taps: taps.clone() })
    }

    fn map(self, function: Function) -> Self {
        self.same_shape(Op::Map { x: self.id, function })
    }
}

impl Add for Value<'_> {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        other.assert_shape(self.width, self.rows);
        self.same_shape(Op::Add { a: self.id, b: other.id })
    }
}

impl AddAssign for Value<'_> {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl Mul<f32> for Value<'_> {
    type Output = Self;

    fn mul(self, factor: f32) -> Self {
        if factor == 1.0 { self } else { self.map(Function::Scale(factor)) }
    }
}
