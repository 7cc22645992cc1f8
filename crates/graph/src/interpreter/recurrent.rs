//! The operations that carry a recurrent state, a row at a time.

use std::iter::zip;

use super::{InterpreterStep, Kept, dot, softmax, weighted_sum};
use crate::function::{sigmoid, softplus};
use crate::{Activation, Compression, DeltaRule, Error, RecurrentId, SelectiveScan, ValueId, Weight};

impl InterpreterStep<'_> {
    /// Calls `advance` with the recurrent state, the row and its index, for each row in order.
    fn scan(
        &self,
        state: RecurrentId,
        kept: &mut Kept,
        mut advance: impl FnMut(&mut Vec<f32>, usize, usize) -> Vec<f32>,
    ) -> Result<Vec<f32>, Error> {
        let mut result = Vec::new();
        for segment in self.batch.segments() {
            let mut values = match segment.first_index {
                0 => vec![0.0; self.graph.recurrent_states()[state.0]],
                _ => {
                    let found = kept.recurrent_states.get(&(state, segment.slots.from));
                    found
                        .ok_or(Error::BadBatch("a row continues a recurrent state that no step wrote"))?
                        .clone()
                }
            };
            for row in segment.rows.clone() {
                result.extend(advance(&mut values, row, segment.index_of(row)));
            }
            kept.recurrent_states.insert((state, segment.slots.to), values);
        }
        Ok(result)
    }

    pub(super) fn conv(
        &self,
        x: ValueId,
        taps: &Weight,
        bias: Option<&Weight>,
        silu: bool,
        state: RecurrentId,
        kept: &mut Kept,
    ) -> Result<Vec<f32>, Error> {
        let width = taps.rows();
        let weights = taps.decode();
        let biases = bias.map_or(vec![0.0; width], Weight::decode);
        self.scan(state, kept, |recent, row, _| {
            recent.extend_from_slice(self.row(x, row));
            let channel = |(channel, taps): (usize, &[f32])| {
                let inputs: Vec<f32> = recent[channel..].iter().step_by(width).copied().collect();
                let sum = (dot(taps, &inputs) + f64::from(biases[channel])) as f32;
                if silu { Activation::Silu.apply(sum) } else { sum }
            };
            let result = weights.chunks(taps.columns()).enumerate().map(channel).collect();
            recent.drain(..width);
            result
        })
    }

    pub(super) fn delta(
        &self,
        [qkv, alpha, beta]: [ValueId; 3],
        rule: &DeltaRule,
        state: RecurrentId,
        kept: &mut Kept,
    ) -> Result<Vec<f32>, Error> {
        let DeltaRule { key_heads, key_dim, value_dim, .. } = *rule;
        let rates = rule.decay_rate.decode();
        let biases = rule.decay_bias.decode();
        let unit = |x: &[f32]| {
            let length = (dot(x, x) + f64::from(DeltaRule::EPS)).sqrt();
            x.iter().map(|&x| f64::from(x) / length).collect::<Vec<f64>>()
        };
        self.scan(state, kept, |matrices, row, _| {
            let (queries, rest) = self.row(qkv, row).split_at(key_heads * key_dim);
            let (keys, values) = rest.split_at(key_heads * key_dim);
            let mut result = Vec::new();
            for (head, (matrix, v)) in
                zip(matrices.chunks_mut(key_dim * value_dim), values.chunks(value_dim)).enumerate()
            {
                let [q, k] =
                    [queries, keys].map(|heads| unit(&heads[rule.key_head(head) * key_dim..][..key_dim]));
                let time = softplus(f64::from(self.row(alpha, row)[head]) + f64::from(biases[head]));
                let decay = (f64::from(rates[head]) * time).exp();
                let strength = sigmoid(f64::from(self.row(beta, row)[head]));

                let recalled =
                    weighted_sum(zip(k.iter().map(|k| k * decay), matrix.chunks(value_dim)), value_dim);
                for (line, k) in zip(matrix.chunks_mut(value_dim), &k) {
                    for (s, (&v, &recalled)) in zip(line, zip(v, &recalled)) {
                        *s = (f64::from(*s) * decay + k * strength * (f64::from(v) - f64::from(recalled)))
                            as f32;
                    }
                }
                let q = q.iter().map(|q| q / (key_dim as f64).sqrt());
                result.extend(weighted_sum(zip(q, matrix.chunks(value_dim)), value_dim));
            }
            result
        })
    }

    pub(super) fn selective_scan(
        &self,
        [inputs, time]: [ValueId; 2],
        scan: &SelectiveScan,
        state: RecurrentId,
        kept: &mut Kept,
    ) -> Result<Vec<f32>, Error> {
        let [rates, biases, skips] = [&scan.decay_rate, &scan.time_bias, &scan.skip].map(Weight::decode);
        self.scan(state, kept, |matrices, row, _| {
            let mut result = Vec::new();
            for (head, matrix) in matrices.chunks_mut(scan.state_dim * scan.head_dim).enumerate() {
                let [x, b, c] = scan.channels_of(head).map(|channels| &self.row(inputs, row)[channels]);
                let step = softplus(f64::from(self.row(time, row)[head]) + f64::from(biases[head]));
                let decay = (f64::from(rates[head]) * step).exp();
                for (line, &b) in zip(matrix.chunks_mut(scan.head_dim), b) {
                    for (s, &x) in zip(line, x) {
                        *s = (f64::from(*s) * decay + f64::from(b) * step * f64::from(x)) as f32;
                    }
                }
                let recalled = zip(c.iter().map(|&c| f64::from(c)), matrix.chunks(scan.head_dim));
                result.extend(weighted_sum(recalled.chain([(f64::from(skips[head]), x)]), scan.head_dim));
            }
            result
        })
    }

    pub(super) fn compress(
        &self,
        [values, scores]: [ValueId; 2],
        compression: Compression,
        kept: &mut Kept,
    ) -> Result<Vec<f32>, Error> {
        let stride = compression.stride;
        let reach = compression.reach();
        let input_width = self.graph.node(values).width;
        let width = input_width * stride / reach;
        self.scan(compression.state, kept, |recent, row, index| {
            recent.extend([self.row(values, row), self.row(scores, row)].concat());
            let pool = |channel: usize| {
                let slots = reach.saturating_sub(index + 1)..reach;
                let places = slots.map(|slot| slot * 2 * input_width + slot / stride * width + channel);
                let shares = softmax(places.clone().map(|place| f64::from(recent[place + input_width])));
                zip(shares, places).map(|(share, place)| share * f64::from(recent[place])).sum::<f64>() as f32
            };
            let ends_block = (index + 1).is_multiple_of(stride);
            let result = if ends_block { (0..width).map(pool).collect() } else { vec![0.0; width] };
            recent.drain(..2 * input_width);
            result
        })
    }
}
