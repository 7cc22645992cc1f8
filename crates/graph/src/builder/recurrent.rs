//! Operations that carry a recurrent state from step to step.

use hf2q_quant::BlockType;

use super::{Builder, Value, assert_vector};
use crate::{Compression, DeltaRule, Op, RecurrentId, Rows, SelectiveScan, Weight};

impl Builder {
    fn recurrent_state(&self, values: usize) -> RecurrentId {
        let mut recurrent_states = self.recurrent_states.borrow_mut();
        recurrent_states.push(values);
        RecurrentId(recurrent_states.len() - 1)
    }
}

impl Value<'_> {
    /// A causal convolution of each channel with its row of `taps`, and then SiLU.
    pub fn conv_silu(self, taps: &Weight) -> Self {
        self.convolve(taps, None, true)
    }

    /// [`Value::conv_silu`], with any bias added before the SiLU.
    pub fn biased_conv_silu(self, taps: &Weight, bias: Option<&Weight>) -> Self {
        self.convolve(taps, bias, true)
    }

    /// A causal convolution of each channel with its row of `taps`.
    pub fn conv(self, taps: &Weight) -> Self {
        self.convolve(taps, None, false)
    }

    /// Each row's predecessor in its sequence, and zeros for the first.
    pub fn previous(self) -> Self {
        let taps = [1.0, 0.0].repeat(self.width);
        self.convolve(&Weight::encode("previous", BlockType::F32, [self.width, 2], &taps), None, false)
    }

    fn convolve(self, taps: &Weight, bias: Option<&Weight>, silu: bool) -> Self {
        if let Some(bias) = bias {
            assert_vector(bias, self.width);
        }
        self.assert_shape(taps.rows(), Rows::All);
        assert!(taps.columns() > 1, "{taps:?}");
        let state = self.builder.recurrent_state((taps.columns() - 1) * self.width);
        self.same_shape(Op::Conv { x: self.id, taps: taps.clone(), bias: bias.cloned(), silu, state })
    }

    /// `alpha` and `beta` come straight from their projections. The result has the value heads.
    pub fn delta_rule(self, alpha: Self, beta: Self, rule: DeltaRule) -> Self {
        let DeltaRule { key_heads, value_heads, key_dim, value_dim, .. } = rule;
        assert!(value_heads.is_multiple_of(key_heads), "value heads divide among key heads");
        self.assert_shape(2 * key_heads * key_dim + value_heads * value_dim, Rows::All);
        alpha.assert_shape(value_heads, Rows::All);
        beta.assert_shape(value_heads, Rows::All);
        assert_vector(&rule.decay_rate, value_heads);
        assert_vector(&rule.decay_bias, value_heads);
        let state = self.builder.recurrent_state(value_heads * key_dim * value_dim);
        let op = Op::Delta { qkv: self.id, alpha: alpha.id, beta: beta.id, rule, state };
        self.then(op, value_heads * value_dim).heads(value_heads)
    }

    /// `time` comes straight from its projection. The result has the heads.
    pub fn scan(self, time: Self, scan: SelectiveScan) -> Self {
        let SelectiveScan { heads, head_dim, groups, state_dim, .. } = scan;
        assert!(heads.is_multiple_of(groups), "heads divide among groups");
        self.assert_shape(scan.input_width(), Rows::All);
        time.assert_shape(heads, Rows::All);
        for weight in [&scan.decay_rate, &scan.time_bias, &scan.skip] {
            assert_eq!(weight.rows() * weight.columns(), heads, "{weight:?}");
        }
        let state = self.builder.recurrent_state(heads * state_dim * head_dim);
        self.then(Op::Scan { inputs: self.id, time: time.id, scan, state }, heads * head_dim).heads(heads)
    }

    /// See [`Compression`].
    pub fn compress(self, scores: Self, stride: usize, overlap: bool) -> Self {
        assert!(stride > 1, "a block has several rows");
        self.assert_shape(self.width, Rows::All);
        scores.assert_shape(self.width, Rows::All);
        let blocks = 1 + usize::from(overlap);
        let state = self.builder.recurrent_state((blocks * stride - 1) * 2 * self.width);
        let compression = Compression { stride, overlap, state };
        self.then(
            Op::Compress { values: self.id, scores: scores.id, compression },
            self.heads(blocks).head_dim(),
        )
    }
}
