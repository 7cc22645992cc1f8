//! Mamba-2's mixer: a convolution, the selective scan, and a gated norm of each group.

use hf2q_graph::{Activation, SelectiveScan, Value, Weight};

use crate::Error;
use crate::heads::{MAX_HEAD_DIM, MAX_HEADS};
use crate::keys::Keys;
use crate::origin::Map::NegatedExp;
use crate::spec::TensorRole::{Bias, Decay, Matrix, Norm, Precise};
use crate::tensors::Tensors;

const MAX_TAPS: usize = 64;

/// A family's names for the settings in `config.json`.
pub struct MambaNames {
    pub heads: &'static str,
    pub head_dim: &'static str,
    pub groups: &'static str,
    pub state_dim: &'static str,
    pub taps: &'static str,
    pub conv_bias: &'static str,
}

#[derive(Clone, Copy, Debug)]
pub struct MambaSettings {
    heads: usize,
    head_dim: usize,
    groups: usize,
    state_dim: usize,
    taps: usize,
    /// It decides when there is only a config.
    conv_bias: bool,
}

impl MambaSettings {
    pub fn read(k: &mut Keys, names: &MambaNames) -> Result<Self, Error> {
        const GROUPS: &str = "ssm.group_count";
        const TAPS: &str = "ssm.conv_kernel";
        const INNER: &str = "ssm.inner_size";
        require_unlimited_time(k)?;
        k.require("mamba_proj_bias", "", false)?;
        let heads = k.count(names.heads, "ssm.time_step_rank", None, MAX_HEADS)?;
        let groups = k.count(names.groups, GROUPS, None, heads)?;
        if !heads.is_multiple_of(groups) {
            return Err(k.invalid(names.groups, GROUPS, groups, format!("a divisor of the {heads} heads")));
        }
        // A GGUF file gives the width of all the heads together.
        let counted = if k.is_gguf() { heads } else { 1 };
        let given = k.count(names.head_dim, INNER, None, counted * MAX_HEAD_DIM)?;
        if !given.is_multiple_of(counted) {
            return Err(k.invalid(names.head_dim, INNER, given, format!("a multiple of the {heads} heads")));
        }
        let head_dim = given / counted;
        k.record(INNER, heads * head_dim);
        let taps = k.count(names.taps, TAPS, Some(4), MAX_TAPS)?;
        if taps == 1 {
            return Err(k.invalid(names.taps, TAPS, 1, "at least 2"));
        }
        let state_dim = k.count(names.state_dim, "ssm.state_size", None, MAX_HEAD_DIM)?;
        let conv_bias = k.config_only(names.conv_bias)?.unwrap_or(true);
        Ok(Self { heads, head_dim, groups, state_dim, taps, conv_bias })
    }
}

/// JSON has no infinity, and writers spell it in several ways.
fn require_unlimited_time(k: &Keys) -> Result<(), Error> {
    const LIMIT: &str = "time_step_limit";
    let limits = k.raw(LIMIT);
    let is_infinite = |limit: f64| limit >= f64::from(f32::MAX);
    if limits[0].as_f64().is_none_or(|low| low <= 0.0) && limits[1].as_f64().is_none_or(is_infinite) {
        return Ok(());
    }
    Err(k.uncomputed(LIMIT, "", limits))
}

pub struct Mamba<W> {
    sizes: MambaSettings,
    /// For the gate, for `x` with `B` and `C`, and for the time step.
    inputs: [W; 3],
    conv: W,
    conv_bias: Option<W>,
    decay_rate: W,
    time_bias: W,
    skip: W,
    gains: W,
    eps: f32,
    out: W,
}

impl<W> Mamba<W> {
    /// A checkpoint has its tensors in `module`.
    #[rustfmt::skip]
    pub fn describe(t: &mut Tensors<W>, module: &str, sizes: MambaSettings, d: usize, eps: f32) -> Result<Self, Error> {
        let MambaSettings { heads, head_dim, groups, state_dim, taps, .. } = sizes;
        let inner = heads * head_dim;
        let mixed = inner + 2 * groups * state_dim;
        let own = |name: &str| format!("{module}.{name}");
        let inputs = t.spec(&own("in_proj"), "ssm_in",     [inner + mixed + heads, d], Matrix);
        let conv   = t.spec(&own("conv1d"),  "ssm_conv1d", [mixed, taps],              Precise);
        let rate   = t.exact_spec(&own("A_log"), "ssm_a", &[heads, 1], Decay);
        let skip   = t.exact_spec(&own("D"),     "ssm_d", &[heads, 1], Norm);
        // One group's gain is a plain vector, which tuning can rescale.
        let by_group = if groups == 1 { vec![inner] } else { vec![groups, inner / groups] };
        let gains = t.exact_spec(&own("norm.weight"), "ssm_norm.weight", &by_group, Norm);
        Ok(Mamba {
            sizes,
            eps,
            inputs:     t.claim_split(inputs, [inner, mixed, heads])?,
            conv_bias:  t.claim_if_there(conv.bias(), sizes.conv_bias)?,
            conv:       t.claim(conv.reshaped_from(&[mixed, 1, taps]))?,
            decay_rate: t.claim(rate.reshaped_from(&[heads]).mapped(NegatedExp))?,
            time_bias:  t.exact(&own("dt_bias"), "ssm_dt.bias", [heads], Bias)?,
            skip:       t.claim(skip.reshaped_from(&[heads]))?,
            gains:      t.claim(gains.reshaped_from(&[inner]))?,
            out:        t.weight(&own("out_proj"), "ssm_out", [d, inner], Matrix)?,
        })
    }
}

impl Mamba<Weight> {
    pub fn apply<'g>(&self, h: Value<'g>) -> Value<'g> {
        let MambaSettings { heads, head_dim, groups, state_dim, .. } = self.sizes;
        let [decay_rate, time_bias, skip] =
            [&self.decay_rate, &self.time_bias, &self.skip].map(Weight::clone);
        let scan = SelectiveScan { heads, head_dim, groups, state_dim, decay_rate, time_bias, skip };
        let [gate, mixed, time] = self.inputs.each_ref().map(|weight| h.matmul(weight));
        let scanned = mixed.biased_conv_silu(&self.conv, self.conv_bias.as_ref()).scan(time, scan);
        gate.gate(Activation::Silu, scanned).heads(groups).rms_norm(&self.gains, self.eps).matmul(&self.out)
    }
}
