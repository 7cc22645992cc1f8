//! The Gated DeltaNet: its tensors in Qwen3.5's layout and in Qwen3-Next's, and its arithmetic.

use hf2q_graph::{Activation, DeltaRule, Value, Weight};

use super::config::{DeltaNetConfig, Qwen35};
use crate::Error;
use crate::blocks::RmsNorm;
use crate::origin::Map::{self, NegatedExp};
use crate::origin::Transform::{self, Deal, Keep};
use crate::spec::TensorRole::{AttnV, Bias, Decay, Matrix, Precise};
use crate::tensors::Tensors;

pub struct DeltaNet<W> {
    sizes: DeltaNetConfig,
    inputs: InputMatrices<W>,
    conv: W,
    decay_rate: W,
    decay_bias: W,
    norm: RmsNorm<W>,
    gate: Activation,
    out: W,
}

/// In Qwen3-Next's two forms, the value heads of one key head are neighbours.
enum InputMatrices<W> {
    /// Queries with keys and values, the gate, alpha, and beta.
    Apart([W; 4]),
    /// `beta_alpha` has each key head's betas, then its alphas.
    Next { qkv: W, gate: W, beta_alpha: W },
    /// In llama.cpp's first files, `all` has each key head's query, key, values and gates.
    EarlyNext { all: W, beta_alpha: W },
}

impl DeltaNetConfig {
    /// The value heads of one key head.
    fn members(self) -> usize {
        self.value_heads / self.key_heads
    }

    /// Where a key head's query, key, values and gates start among its rows in Qwen3-Next, and where they end.
    fn bounds(self) -> [usize; 5] {
        let values = self.members() * self.value_dim;
        [0, self.key_dim, 2 * self.key_dim, 2 * self.key_dim + values, 2 * (self.key_dim + values)]
    }
}

impl<W> DeltaNet<W> {
    #[rustfmt::skip]
    pub fn describe(t: &mut Tensors<W>, c: &Qwen35) -> Result<Self, Error> {
        let DeltaNetConfig { key_heads, value_heads: n, key_dim, value_dim, taps } = c.delta;
        let d = c.trunk.hidden;
        let qk = 2 * key_heads * key_dim;
        let v = n * value_dim;
        // The checkpoint groups the value heads by their key head, and Qwen3.5's GGUF file cycles through the key heads.
        let keeps_order = c.is_next || n == key_heads;
        let dealt = |size| if keeps_order { Keep } else { Deal { groups: key_heads, members: n / key_heads, size } };
        let heads = dealt(value_dim);
        let gates = dealt(1);

        let conv = t.spec("linear_attn.conv1d",   "ssm_conv1d", [qk + v, taps], Precise).reordered(qk, heads);
        let out  = t.spec("linear_attn.out_proj", "ssm_out",    [d, v],         Matrix).with_columns(heads);
        let rate = t.exact_spec("linear_attn.A_log",   "ssm_a",       &[n], Decay).reordered(0, gates);
        let bias = t.exact_spec("linear_attn.dt_bias", "ssm_dt.bias", &[n], Bias).reordered(0, gates);
        Ok(DeltaNet {
            sizes:      c.delta,
            inputs:     if c.is_next { next_inputs(t, c)? } else { inputs(t, c, heads, gates)? },
            conv:       t.claim(conv.reshaped_from(&[qk + v, 1, taps]))?,
            decay_rate: t.claim(rate.mapped(NegatedExp))?,
            decay_bias: t.claim(bias)?,
            norm:       RmsNorm::claim(t, ["linear_attn.norm", "ssm_norm"], value_dim, Map::Keep, c.trunk.eps)?,
            gate:       c.gate,
            out:        t.claim(out)?,
        })
    }
}

#[rustfmt::skip]
fn inputs<W>(t: &mut Tensors<W>, c: &Qwen35, heads: Transform, gates: Transform) -> Result<InputMatrices<W>, Error> {
    let DeltaNetConfig { key_heads, value_heads: n, key_dim, value_dim, .. } = c.delta;
    let d = c.trunk.hidden;
    let qk = 2 * key_heads * key_dim;
    let v = n * value_dim;
    let qkv   = t.spec("linear_attn.in_proj_qkv", "attn_qkv",  [qk + v, d], AttnV).reordered(qk, heads);
    let gate  = t.spec("linear_attn.in_proj_z",   "attn_gate", [v, d],      Matrix).reordered(0, heads);
    let beta  = t.spec("linear_attn.in_proj_b",   "ssm_beta",  [n, d],      Matrix).reordered(0, gates);
    let alpha = t.spec("linear_attn.in_proj_a",   "ssm_alpha", [n, d],      Matrix).reordered(0, gates);
    let [qkv, gate] = t.claim_joined([qkv, gate], "attn_qkv_gate", c.fuse)?;
    let [beta, alpha] = t.claim_joined([beta, alpha], "ssm_beta_alpha", c.fuse)?;
    Ok(InputMatrices::Apart([qkv, gate, alpha, beta]))
}

fn next_inputs<W>(t: &mut Tensors<W>, c: &Qwen35) -> Result<InputMatrices<W>, Error> {
    const SOURCE: &str = "linear_attn.in_proj_qkvz";
    let DeltaNetConfig { key_heads, value_heads, .. } = c.delta;
    let d = c.trunk.hidden;
    let bounds @ [.., gates, each] = c.delta.bounds();
    let shape = [key_heads * each, d];
    let beta_alpha = t.weight("linear_attn.in_proj_ba", "ssm_ba", [2 * value_heads, d], Matrix)?;
    let all = t.spec(SOURCE, "ssm_in", shape, Matrix);
    if t.has_form(&all, false) {
        return Ok(InputMatrices::EarlyNext { all: t.claim(all)?, beta_alpha });
    }
    let runs = |part: usize| {
        (0..key_heads).map(move |head| head * each + bounds[part]..head * each + bounds[part + 1])
    };
    let qkv =
        t.spec(SOURCE, "attn_qkv", [key_heads * gates, d], AttnV).cut_from(&shape, (0..3).flat_map(runs));
    let gate = t.spec(SOURCE, "attn_gate", [key_heads * (each - gates), d], Matrix).cut_from(&shape, runs(3));
    Ok(InputMatrices::Next { qkv: t.claim(qkv)?, gate: t.claim(gate)?, beta_alpha })
}

impl DeltaNet<Weight> {
    pub fn apply<'g>(&self, h: Value<'g>) -> Value<'g> {
        let DeltaNetConfig { key_heads, value_heads, key_dim, value_dim, .. } = self.sizes;
        let grouped = !matches!(self.inputs, InputMatrices::Apart(_));
        let decay_rate = self.decay_rate.clone();
        let decay_bias = self.decay_bias.clone();
        let rule = DeltaRule { key_heads, value_heads, key_dim, value_dim, grouped, decay_rate, decay_bias };
        let [qkv, gate, alpha, beta] = self.project(h);
        let recalled = qkv.conv_silu(&self.conv).delta_rule(alpha, beta, rule);
        gate.gate(self.gate, self.norm.apply(recalled)).matmul(&self.out)
    }

    fn project<'g>(&self, h: Value<'g>) -> [Value<'g>; 4] {
        let by_key_head = |weight| h.matmul(weight).heads(self.sizes.key_heads);
        let (qkv, gate, beta_alpha) = match &self.inputs {
            InputMatrices::Apart(all) => return all.each_ref().map(|weight| h.matmul(weight)),
            InputMatrices::Next { qkv, gate, beta_alpha } => (h.matmul(qkv), h.matmul(gate), beta_alpha),
            InputMatrices::EarlyNext { all, beta_alpha } => {
                let all = by_key_head(all);
                let bounds = self.sizes.bounds();
                let [q, k, v, gate] = [0, 1, 2, 3].map(|part| all.slice(bounds[part]..bounds[part + 1]));
                (q.concat(k).concat(v), gate, beta_alpha)
            }
        };
        let members = self.sizes.members();
        let beta_alpha = by_key_head(beta_alpha);
        [qkv, gate, beta_alpha.slice(members..2 * members), beta_alpha.slice(0..members)]
    }
}
