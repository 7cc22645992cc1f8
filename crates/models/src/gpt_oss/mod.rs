//! gpt-oss: attention with sinks and a window in every other layer, then experts with biases and a clamped SwiGLU.

mod experts;

pub use experts::with_usual_experts;
use hf2q_graph::{Builder, ClampedSwiglu, Mask, Pairs, Value, Weight};

use crate::Error;
use crate::blocks::{
    Decoder, FeedForward, Gating, Layer, LayerNorms, Mixture, SelfAttention, SparseFfn, Trunk, Variation,
    windows,
};
use crate::class::Class;
use crate::family::Family;
use crate::heads::Heads;
use crate::keys::Keys;
use crate::outline::Outline;
use crate::rope::RopeSettings;
use crate::spec::TensorRole::Bias;
use crate::tensors::Tensors;

const MODEL_TYPE: &str = "gpt_oss";
/// A GGUF file has no keys for these.
const SWIGLU: ClampedSwiglu = ClampedSwiglu { alpha: 1.702, limit: 7.0 };

pub struct GptOss {
    trunk: Trunk,
    heads: Heads,
    rope: RopeSettings,
    masks: Vec<Mask>,
    attention_bias: bool,
    mixture: Mixture,
}

fn rope(k: &mut Keys, heads: Heads, context: usize) -> Result<RopeSettings, Error> {
    const KIND: &str = "rope_parameters.rope_type";
    // Without it, transformers may take the published models' YaRN or none.
    if !k.is_gguf() && k.raw(KIND).is_null() {
        return Err(k.missing(KIND, ""));
    }
    k.assume("rope_parameters.rope_theta", 150_000);
    RopeSettings::read(k, Pairs::Halves, heads.dim, context)
}

fn masks(k: &mut Keys, layers: usize) -> Result<Vec<Mask>, Error> {
    let slides = windows::pattern(k, layers)?.unwrap_or(windows::all_but_every(2, layers));
    let size = k.count(windows::SIZE.0, windows::SIZE.1, Some(128), u32::MAX as usize)?;
    Ok(windows::masks(Some(size), &k.record(windows::PATTERN, slides)))
}

impl Family for GptOss {
    const CLASSES: &'static [Class] =
        &[Class { name: "GptOssForCausalLM", model_type: MODEL_TYPE, architecture: "gpt-oss" }];
    type Weights<W> = Decoder<W>;

    fn config(k: &mut Keys) -> Result<Self, Error> {
        k.assume("head_dim", 64);
        k.assume("rms_norm_eps", 1e-5);
        k.respell("num_local_experts", "num_experts");
        k.assume("num_experts_per_tok", 4);
        Gating::SILU.require(k, "hidden_act")?;
        k.require("swiglu_alpha", "", SWIGLU.alpha)?;
        k.require("swiglu_limit", "", SWIGLU.limit)?;
        let trunk = Trunk::read(k, 131_072)?;
        let heads = Heads::read(k, trunk.hidden, Some(8))?;
        let mixture = Mixture::read(k, ["num_local_experts", "num_experts_per_tok", "intermediate_size"])?;
        k.record("feed_forward_length", mixture.width);
        Ok(GptOss {
            trunk,
            heads,
            rope: rope(k, heads, trunk.context)?,
            masks: masks(k, trunk.layers)?,
            attention_bias: k.config_only("attention_bias")?.unwrap_or(true),
            mixture,
        })
    }

    fn outline(&self) -> Outline {
        self.trunk.outline()
    }

    fn weights<W>(&self, t: &mut Tensors<W>) -> Result<Self::Weights<W>, Error> {
        let GptOss { trunk, heads, mixture, attention_bias: biased, .. } = *self;
        let d = trunk.hidden;
        let variation = Variation { biased, biased_output: biased, ..Variation::PLAIN };
        let rope = self.rope.resolve(t)?;
        let head = trunk.head(t)?;
        Decoder::describe(t, trunk, head, |t| {
            let mut attention = SelfAttention::describe(t, d, heads, variation, &rope)?;
            attention.mask = self.masks[t.layer()];
            attention.sinks = Some(t.exact("self_attn.sinks", "attn_sinks.weight", [heads.q], Bias)?);
            let experts = experts::describe(t, mixture, d)?;
            let mut ffn = SparseFfn::with_experts(t, "mlp.router", experts, mixture, d)?;
            ffn.router_bias = Some(t.claim(t.bias_spec("mlp.router", "ffn_gate_inp", mixture.experts))?);
            ffn.gating = Gating::Clamped(SWIGLU);
            Layer::describe(t, trunk, LayerNorms::GLM, attention, FeedForward::Sparse(ffn))
        })
    }

    fn forward<'g>(&self, g: &'g Builder, weights: &Self::Weights<Weight>) -> Value<'g> {
        weights.forward(g, SelfAttention::apply)
    }
}
