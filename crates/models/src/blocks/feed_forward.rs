//! A layer's feed-forward part: one network, or a router with its experts.

use hf2q_graph::{Activation, Routing, Score, Value, Weight};

use super::experts::{ExpertLayout, Experts, Mixture};
use super::mlp::{Gating, Mlp};
use crate::Error;
use crate::keys::{Keys, MAX_WIDTH};
use crate::spec::TensorRole::{Bias, Router};
use crate::tensors::Tensors;

const WIDTH: (&str, &str) = ("intermediate_size", "feed_forward_length");

/// Qwen's: one network, or a softmax mixture that may have a shared expert behind a gate.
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
            Self::Dense { width } => {
                return Ok(FeedForward::Dense(Mlp::dense(t, d, width, false)?, Gating::SILU));
            }
            Self::Mixture { mixture, normalise, shared_width } => (mixture, normalise, shared_width),
        };
        let mut sparse =
            SparseFfn::describe(t, "mlp.gate", &ExpertLayout { packed, ..ExpertLayout::USUAL }, mixture, d)?;
        sparse.routing.normalise = normalise;
        if let Some(width) = shared_width {
            sparse = sparse.with_shared(t, "mlp.shared_expert", d, width)?;
            sparse.shared_gate =
                Some(t.weight("mlp.shared_expert_gate", "ffn_gate_inp_shexp", [1, d], Router)?);
        }
        Ok(FeedForward::Sparse(sparse))
    }
}

pub enum FeedForward<W> {
    Dense(Mlp<W>, Gating),
    Sparse(SparseFfn<W>),
}

impl FeedForward<Weight> {
    pub fn apply<'g>(&self, h: Value<'g>) -> Value<'g> {
        match self {
            Self::Dense(mlp, gating) => mlp.apply(h, *gating),
            Self::Sparse(sparse) => sparse.apply(h),
        }
    }
}

/// It starts as [`Routing::top`] and SiLU, with no shared expert.
pub struct SparseFfn<W> {
    router: W,
    /// It is added to the router's logits, where `bias` is added to their scores.
    pub router_bias: Option<W>,
    pub routing: Routing,
    pub gating: Gating,
    bias: Option<W>,
    experts: Experts<W>,
    /// What leads into the experts' own width, if they have one, and what leads back.
    pub latent: Option<[W; 2]>,
    pub shared: Option<Mlp<W>>,
    shared_gate: Option<W>,
}

impl<W> SparseFfn<W> {
    pub fn describe(
        t: &mut Tensors<W>,
        router: &str,
        layout: &ExpertLayout,
        mixture: Mixture,
        d: usize,
    ) -> Result<Self, Error> {
        let experts = Experts::describe(t, layout, mixture, d)?;
        Self::with_experts(t, router, experts, mixture, d)
    }

    pub fn with_experts(
        t: &mut Tensors<W>,
        router: &str,
        experts: Experts<W>,
        mixture: Mixture,
        d: usize,
    ) -> Result<Self, Error> {
        Ok(SparseFfn {
            router: t.weight(router, "ffn_gate_inp", [mixture.experts, d], Router)?,
            router_bias: None,
            routing: Routing::top(mixture.chosen),
            gating: Gating::SILU,
            bias: None,
            experts,
            latent: None,
            shared: None,
            shared_gate: None,
        })
    }

    /// Scores by a sigmoid, and chooses with the tensor `bias` added.
    pub fn with_sigmoid(mut self, t: &mut Tensors<W>, bias: &str, mixture: Mixture) -> Result<Self, Error> {
        self.routing.score = Score::Sigmoid;
        self.bias = Some(t.exact(bias, "exp_probs_b.bias", [mixture.experts], Bias)?);
        Ok(self)
    }

    /// Adds the expert in `module`, which every token uses.
    pub fn with_shared(
        mut self,
        t: &mut Tensors<W>,
        module: &str,
        d: usize,
        width: usize,
    ) -> Result<Self, Error> {
        let sources = ExpertLayout::MATRICES.map(|matrix| format!("{module}.{matrix}"));
        self.shared = Some(Mlp::shared(t, sources.each_ref().map(String::as_str), d, width)?);
        Ok(self)
    }
}

impl SparseFfn<Weight> {
    fn apply<'g>(&self, h: Value<'g>) -> Value<'g> {
        let logits = h.matmul(&self.router).bias(self.router_bias.as_ref());
        let route = logits.route(Routing { bias: self.bias.clone(), ..self.routing.clone() });
        let routed = match &self.latent {
            Some([into, back]) => self.experts.apply(h.matmul(into), route, self.gating).matmul(back),
            None => self.experts.apply(h, route, self.gating),
        };
        let Some(expert) = &self.shared else { return routed };
        let shared = expert.apply(h, self.gating);
        match &self.shared_gate {
            Some(gate) => routed + shared.mix(h.matmul(gate).activate(Activation::Sigmoid)),
            None => routed + shared,
        }
    }
}
