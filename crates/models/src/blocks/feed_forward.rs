//! Qwen's feed-forward part: one network, or a softmax mixture that may have a shared expert behind a gate.

use hf2q_graph::{Activation, Routing, Value, Weight};

use super::{ExpertLayout, Experts, Gating, Mixture, Mlp};
use crate::Error;
use crate::keys::{Keys, MAX_WIDTH};
use crate::spec::TensorRole::Router;
use crate::tensors::Tensors;

const WIDTH: (&str, &str) = ("intermediate_size", "feed_forward_length");

#[derive(Clone, Copy, Debug)]
pub enum FeedForwardSettings {
    Dense { width: usize },
    Mixture { mixture: Mixture, normalise: bool, shared_width: Option<usize> },
}

impl FeedForwardSettings {
    pub fn dense(k: &mut Keys) -> Result<Self, Error> {
        Gating::SILU.require(k, "hidden_act")?;
        Ok(Self::Dense { width: k.count(WIDTH.0, WIDTH.1, None, MAX_WIDTH)? })
    }

    /// `normalise` is whether the chosen experts' shares are made to add up to 1.
    pub fn mixture(k: &mut Keys, normalise: bool, shared: bool) -> Result<Self, Error> {
        Gating::SILU.require(k, "hidden_act")?;
        k.require("mlp_only_layers", "", Vec::<usize>::new())?;
        k.require("decoder_sparse_step", "", 1_usize)?;
        let dense_width = k.optional(WIDTH.0, WIDTH.1)?;
        let mixture = Mixture::read(k, ["num_experts", "num_experts_per_tok", "moe_intermediate_size"])?;
        let names = ("shared_expert_intermediate_size", "expert_shared_feed_forward_length");
        let shared_width = shared.then(|| k.count(names.0, names.1, dense_width, MAX_WIDTH)).transpose()?;
        Ok(Self::Mixture { mixture, normalise, shared_width })
    }

    /// `packed` is whether the publisher keeps all of a layer's experts in two tensors.
    pub fn describe<W>(self, t: &mut Tensors<W>, d: usize, packed: bool) -> Result<FeedForward<W>, Error> {
        let (mixture, normalise, shared_width) = match self {
            Self::Dense { width } => return Ok(FeedForward::Dense(Mlp::dense(t, d, width, false)?)),
            Self::Mixture { mixture, normalise, shared_width } => (mixture, normalise, shared_width),
        };
        let layout =
            ExpertLayout { source: "mlp.experts", matrices: ExpertLayout::MATRICES, packed, fused: false };
        let mut shared = |width| {
            let sources = ExpertLayout::MATRICES.map(|matrix| format!("mlp.shared_expert.{matrix}"));
            let expert = Mlp::shared(t, sources.each_ref().map(String::as_str), d, width)?;
            Ok::<_, Error>((
                expert,
                t.weight("mlp.shared_expert_gate", "ffn_gate_inp_shexp", [1, d], Router)?,
            ))
        };
        Ok(FeedForward::Mixture {
            shared: shared_width.map(&mut shared).transpose()?,
            router: t.weight("mlp.gate", "ffn_gate_inp", [mixture.experts, d], Router)?,
            routing: Routing { normalise, ..Routing::top(mixture.chosen) },
            experts: Experts::describe(t, &layout, mixture, d)?,
        })
    }
}

pub enum FeedForward<W> {
    Dense(Mlp<W>),
    Mixture { router: W, routing: Routing, experts: Experts<W>, shared: Option<(Mlp<W>, W)> },
}

impl FeedForward<Weight> {
    pub fn apply<'g>(&self, h: Value<'g>) -> Value<'g> {
        match self {
            Self::Dense(mlp) => mlp.apply(h, Gating::SILU),
            Self::Mixture { router, routing, experts, shared } => {
                let routed = experts.apply(h, h.matmul(router).route(routing.clone()), Gating::SILU);
                let Some((expert, gate)) = shared else { return routed };
                routed + expert.apply(h, Gating::SILU).mix(h.matmul(gate).activate(Activation::Sigmoid))
            }
        }
    }
}
