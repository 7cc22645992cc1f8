//! The text model of Muse Glimmer: gated attention, with a window and a rope in three layers of four, and neither in the
//! fourth.

use hf2q_graph::{Builder, Mask, Pairs, Value, Weight};

use crate::Error;
use crate::blocks::{
    Decoder, FeedForward, Gate, Gating, Layer, LayerNorms, Mlp, RmsNorm, SelfAttention, Trunk, Variation,
    windows,
};
use crate::class::Class;
use crate::family::Family;
use crate::heads::Heads;
use crate::keys::{Keys, MAX_WIDTH};
use crate::mlx::MlxLayout;
use crate::origin::Transform::PairHalves;
use crate::outline::Outline;
use crate::rope::RopeSettings;
use crate::spec::TensorRole::Matrix;
use crate::tensors::Tensors;

/// Each layer of this many has no window.
const PERIOD: usize = 4;
/// For the norms after the attention and the feed-forward part. A GGUF file has no key for it.
const POST_NORM_EPS: f32 = 1e-8;

pub struct MuseGlimmer {
    trunk: Trunk,
    heads: Heads,
    ffn: usize,
    rope: RopeSettings,
    masks: Vec<Mask>,
    /// A GGUF file holds it as the gain of the queries' norm.
    query_scale: f32,
    logit_scale: f32,
    soft_cap: Option<f32>,
}

fn masks(k: &mut Keys, layers: usize) -> Result<Vec<Mask>, Error> {
    const BASES: &str = "layer_rope_theta";
    // transformers counts from the last layer, and llama.cpp from the first.
    let from_last: Vec<bool> = (0..layers).rev().map(|behind| !behind.is_multiple_of(PERIOD)).collect();
    let usual = if k.is_gguf() { windows::all_but_every(PERIOD, layers) } else { from_last.clone() };
    let slides = windows::pattern(k, layers)?.unwrap_or(usual);
    let bases = k.by_layer::<f32>(BASES, "", layers)?;
    let turns = bases.map_or(from_last, |bases| bases.iter().map(|base| *base != 0.0).collect());
    if !k.is_gguf() && turns != slides {
        return Err(Error::unsupported(format!(
            "a rope in other layers than those with a window (`{BASES}`)"
        )));
    }
    let size = k.count(windows::SIZE.0, windows::SIZE.1, Some(2048), u32::MAX as usize)?;
    Ok(windows::masks(Some(size), &k.record(windows::PATTERN, slides)))
}

impl Family for MuseGlimmer {
    #[rustfmt::skip]
    const CLASSES: &'static [Class] = &[
        Class { name: "MuseGlimmerForConditionalGeneration", model_type: "muse_glimmer", architecture: "muse-glimmer" },
    ];
    const MLX: Option<MlxLayout> = Some(MlxLayout::PLAIN);
    type Weights<W> = Decoder<W>;

    fn config(k: &mut Keys) -> Result<Self, Error> {
        const SOFT_CAP: &str = "final_logit_softcapping";
        k.assume("head_dim", 128);
        k.assume("rms_norm_eps", 1e-5);
        k.assume("output_multiplier", 26_f64.sqrt().recip());
        k.assume(SOFT_CAP, 20.0);
        Gating::SILU.require(k, "hidden_activation")?;
        k.require("post_norm_eps", "", POST_NORM_EPS)?;
        let trunk = Trunk::read(k, 131_072)?;
        let heads = Heads::read(k, trunk.hidden, Some(2))?;
        Ok(MuseGlimmer {
            trunk,
            heads,
            ffn: k.count("intermediate_size", "feed_forward_length", None, MAX_WIDTH)?,
            rope: RopeSettings::read(k, Pairs::Adjacent, heads.dim, trunk.context)?,
            masks: masks(k, trunk.layers)?,
            query_scale: k.config_only("qk_scale_factor")?.unwrap_or(3.87),
            logit_scale: k.get("output_multiplier", "logit_scale")?,
            soft_cap: k.optional(SOFT_CAP, SOFT_CAP)?.filter(|cap| *cap > 0.0),
        })
    }

    fn outline(&self) -> Outline {
        self.trunk.outline()
    }

    fn weights<W>(&self, t: &mut Tensors<W>) -> Result<Self::Weights<W>, Error> {
        let MuseGlimmer { trunk, heads, .. } = *self;
        let d = trunk.hidden;
        let variation = Variation { order: PairHalves(heads.dim), ..Variation::PLAIN };
        t.skip("vision_");
        let rope = self.rope.resolve(t)?;
        let head = trunk.head(t)?;
        let mut decoder = Decoder::describe(t, trunk, head, |t| {
            let mut attention = SelfAttention::describe(t, d, heads, variation, &rope)?;
            attention.mask = self.masks[t.layer()];
            if attention.mask == Mask::Causal {
                attention.rope = None;
            }
            let gains = [
                t.filled("attn_q_norm", heads.dim, self.query_scale)?,
                t.filled("attn_k_norm", heads.dim, 1.0)?,
            ];
            attention.norms = Some(gains.map(|gain| RmsNorm { gain, eps: trunk.eps }));
            let gate = t.weight("self_attn.gate_proj", "attn_gate", [heads.q * heads.dim, d], Matrix)?;
            attention.gate = Some(Gate::Own(gate));
            let ffn = FeedForward::Dense(Mlp::dense(t, d, self.ffn, false)?, Gating::SILU);
            let mut layer = Layer::describe(t, trunk, LayerNorms::GEMMA, attention, ffn)?;
            for norm in layer.after.iter_mut().flatten() {
                norm.eps = POST_NORM_EPS;
            }
            Ok(layer)
        })?;
        decoder.norms_embedding = true;
        decoder.logit_scale = self.logit_scale;
        decoder.soft_cap = self.soft_cap;
        Ok(decoder)
    }

    fn forward<'g>(&self, g: &'g Builder, weights: &Self::Weights<Weight>) -> Value<'g> {
        weights.forward(g, SelfAttention::apply)
    }
}
