//! LFM2 and LFM2.5, dense and with experts: most layers mix their tokens by a short gated convolution.

mod config;

pub use config::Lfm2;
use hf2q_graph::{Activation, Builder, Rope, Value, Weight};

use crate::Error;
use crate::blocks::{
    Decoder, ExpertLayout, FeedForward, Gating, Layer, LayerNorms, Mlp, SelfAttention, SparseFfn, Variation,
};
use crate::class::Class;
use crate::family::Family;
use crate::keys::Keys;
use crate::mlx::{MlxExperts, MlxLayout};
use crate::origin::Map::Keep;
use crate::outline::Outline;
use crate::spec::TensorRole::{Matrix, Precise};
use crate::tensors::Tensors;

const NORMS: LayerNorms =
    LayerNorms { before: [["operator_norm", "attn_norm"], ["ffn_norm", "ffn_norm"]], ..LayerNorms::LLAMA };
const MLP: [&str; 3] = ["feed_forward.w1", "feed_forward.w3", "feed_forward.w2"];
/// mlx-lm's names for those, in a model with experts.
const MLX_MLP: [&str; 3] = ["feed_forward.gate_proj", "feed_forward.up_proj", "feed_forward.down_proj"];
const EXPERTS: ExpertLayout = ExpertLayout { source: "feed_forward.experts", ..ExpertLayout::MIXTRAL };
const LAYOUT: MlxLayout = MlxLayout {
    experts: Some(MlxExperts {
        source: EXPERTS.source,
        stack: "feed_forward.switch_mlp",
        ..MlxExperts::MIXTRAL
    }),
    renamed: Some(("lfm2_moe", [&MLP, &MLX_MLP])),
    convolutions: &["conv.conv.weight"],
    routers: &["feed_forward.gate.weight"],
    precise: &["expert_bias"],
    uncomputed: &[
        (&["lfm2.rope.scaling.type"], "`rope_scaling` in LFM2"),
        (&["lfm2moe.rope.scaling.type"], "`rope_scaling` in LFM2"),
    ],
    ..MlxLayout::PLAIN
};

pub enum Mixer<W> {
    Attention(SelfAttention<W>),
    /// `out·(c ⊙ conv(b ⊙ x))`, where `b`, `c` and `x` come from `inputs`.
    Conv {
        inputs: [W; 3],
        taps: W,
        out: W,
    },
}

impl Family for Lfm2 {
    #[rustfmt::skip]
    const CLASSES: &'static [Class] = &[
        Class { name: "Lfm2ForCausalLM", model_type: "lfm2", architecture: "lfm2" },
        Class { name: "Lfm2MoeForCausalLM", model_type: "lfm2_moe", architecture: "lfm2moe" },
    ];
    const MLX: Option<MlxLayout> = Some(LAYOUT);
    type Weights<W> = Decoder<W, Mixer<W>>;

    fn config(k: &mut Keys) -> Result<Self, Error> {
        config::config(k)
    }

    fn outline(&self) -> Outline {
        self.trunk.outline()
    }

    fn weights<W>(&self, t: &mut Tensors<W>) -> Result<Self::Weights<W>, Error> {
        let rope = self.rope.resolve(t)?;
        let head = self.trunk.head_with_norm(t, ["model.embedding_norm", "token_embd_norm"], Keep)?;
        for (own, other) in MLP.into_iter().zip(MLX_MLP) {
            t.alias(own, other);
        }
        Decoder::describe(t, self.trunk, head, |t| {
            let mixer = if self.attends[t.layer()] { self.attention(t, &rope)? } else { self.conv(t)? };
            let ffn = self.feed_forward(t)?;
            Layer::describe(t, self.trunk, NORMS, mixer, ffn)
        })
    }

    fn forward<'g>(&self, g: &'g Builder, weights: &Self::Weights<Weight>) -> Value<'g> {
        weights.forward(g, |mixer, h| match mixer {
            Mixer::Attention(attention) => attention.apply(h),
            Mixer::Conv { inputs, taps, out } => {
                let [b, c, x] = inputs.each_ref().map(|weight| h.matmul(weight));
                c.gate(Activation::Identity, b.gate(Activation::Identity, x).conv(taps)).matmul(out)
            }
        })
    }
}

impl Lfm2 {
    fn attention<W>(&self, t: &mut Tensors<W>, rope: &Rope) -> Result<Mixer<W>, Error> {
        let Lfm2 { trunk, heads, .. } = *self;
        let variation = Variation { output: "self_attn.out_proj", ..Variation::PLAIN };
        let norms = ["self_attn.q_layernorm", "self_attn.k_layernorm"];
        let attention = SelfAttention::describe(t, trunk.hidden, heads, variation, rope)?.with_norms(
            t,
            norms,
            [heads.dim; 2],
            Keep,
            trunk.eps,
        )?;
        Ok(Mixer::Attention(attention))
    }

    fn conv<W>(&self, t: &mut Tensors<W>) -> Result<Mixer<W>, Error> {
        let d = self.trunk.hidden;
        let taps =
            t.spec("conv.conv", "shortconv.conv", [d, self.taps], Precise).reshaped_from(&[d, 1, self.taps]);
        Ok(Mixer::Conv {
            inputs: t.claim_split(t.spec("conv.in_proj", "shortconv.in_proj", [3 * d, d], Matrix), [d; 3])?,
            taps: t.claim(taps)?,
            out: t.weight("conv.out_proj", "shortconv.out_proj", [d, d], Matrix)?,
        })
    }

    fn feed_forward<W>(&self, t: &mut Tensors<W>) -> Result<FeedForward<W>, Error> {
        let d = self.trunk.hidden;
        match self.mixture {
            Some(mixture) if t.layer() >= self.dense_layers => {
                let ffn = SparseFfn::describe(t, "feed_forward.gate", &EXPERTS, mixture, d)?;
                Ok(FeedForward::Sparse(ffn.with_sigmoid(t, "feed_forward.expert_bias", mixture)?))
            }
            _ => Ok(FeedForward::Dense(Mlp::named(t, MLP, d, self.ffn, false)?, Gating::SILU)),
        }
    }
}
