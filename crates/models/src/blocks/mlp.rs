//! The gated feed-forward network: `down·(activation(gate·h) ⊙ up·h)`. One with no gate is `down·relu(up·h)²`.

use hf2q_graph::{Activation, ClampedSwiglu, Value, Weight};

use crate::Error;
use crate::keys::Keys;
use crate::origin::Transform::Keep;
use crate::spec::TensorRole::{FfnDown, FfnGate, FfnUp, SharedDown, SharedGate, SharedUp};
use crate::tensors::{Linear, Tensors};

#[derive(Clone, Copy, Debug)]
pub enum Gating {
    Plain(Activation),
    /// SiLU, with a ceiling on the gate and on the size of the up projection.
    Limited(f32),
    Clamped(ClampedSwiglu),
}

impl Gating {
    pub const SILU: Gating = Gating::Plain(Activation::Silu);
    pub const GELU: Gating = Gating::Plain(Activation::GeluTanh);

    /// Refuses a model whose setting `config` names another activation than this one.
    pub fn require(self, k: &Keys, config: &str) -> Result<(), Error> {
        let names = match self {
            Self::Plain(Activation::Silu) | Self::Limited(_) | Self::Clamped(_) => {
                ["silu", "swish", "swiglu"]
            }
            Self::Plain(_) => ["gelu_pytorch_tanh", "gelu_new", "geglu"],
        };
        match k.peek::<String>(config, "hidden_activation")? {
            Some(name) if !names.contains(&name.to_lowercase().as_str()) => {
                Err(Error::unsupported(format!("the activation {name:?}")))
            }
            _ => Ok(()),
        }
    }

    pub fn apply<'g>(self, gate: Value<'g>, up: Value<'g>) -> Value<'g> {
        match self {
            Self::Plain(activation) => gate.gate(activation, up),
            Self::Limited(limit) => {
                gate.clamp(f32::NEG_INFINITY, limit).gate(Activation::Silu, up.clamp(-limit, limit))
            }
            Self::Clamped(swiglu) => gate.clamped_swiglu(swiglu, up),
        }
    }
}

pub struct Mlp<W> {
    gate: Option<Linear<W>>,
    up: Linear<W>,
    down: Linear<W>,
}

impl<W> Mlp<W> {
    /// A layer's own network, of width `f`. `biased` decides when there is only a config.
    pub fn dense(t: &mut Tensors<W>, d: usize, f: usize, biased: bool) -> Result<Self, Error> {
        Self::named(t, ["mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"], d, f, biased)
    }

    /// [`Mlp::dense`], where `sources` name its gate, up and down matrices.
    #[rustfmt::skip]
    pub fn named(t: &mut Tensors<W>, sources: [&str; 3], d: usize, f: usize, biased: bool) -> Result<Self, Error> {
        Ok(Mlp {
            gate: t.linear(sources[0], "ffn_gate", [f, d], FfnGate, Keep, biased)?.into(),
            up:   t.linear(sources[1], "ffn_up",   [f, d], FfnUp,   Keep, biased)?,
            down: t.linear(sources[2], "ffn_down", [d, f], FfnDown, Keep, biased)?,
        })
    }

    /// [`Mlp::dense`], where both kinds of file hold the gate's rows above those of the up projection.
    pub fn fused(t: &mut Tensors<W>, d: usize, f: usize) -> Result<Self, Error> {
        let both = t.spec("mlp.gate_up_proj", "ffn_up", [2 * f, d], FfnUp);
        let [gate, up] = t.claim_split(both, [f, f])?.map(Linear::unbiased);
        Ok(Mlp {
            gate: Some(gate),
            up,
            down: t.linear("mlp.down_proj", "ffn_down", [d, f], FfnDown, Keep, false)?,
        })
    }

    /// The expert that every token uses. `sources` name its gate, up and down matrices.
    #[rustfmt::skip]
    pub fn shared(t: &mut Tensors<W>, sources: [&str; 3], d: usize, f: usize) -> Result<Self, Error> {
        Ok(Mlp {
            gate: t.linear(sources[0], "ffn_gate_shexp", [f, d], SharedGate, Keep, false)?.into(),
            up:   t.linear(sources[1], "ffn_up_shexp",   [f, d], SharedUp,   Keep, false)?,
            down: t.linear(sources[2], "ffn_down_shexp", [d, f], SharedDown, Keep, false)?,
        })
    }

    /// From matrices that a family has claimed itself.
    pub fn of(gate: Option<Linear<W>>, up: Linear<W>, down: Linear<W>) -> Self {
        Mlp { gate, up, down }
    }
}

impl Mlp<Weight> {
    pub fn apply<'g>(&self, h: Value<'g>, gating: Gating) -> Value<'g> {
        self.down.apply(match &self.gate {
            Some(gate) => gating.apply(gate.apply(h), self.up.apply(h)),
            None => self.up.apply(h).activate(Activation::SquaredRelu),
        })
    }
}
