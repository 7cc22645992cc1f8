//! Llama, Mistral and Mixtral: the plain pre-norm decoder, which several other families start from.

mod config;

pub use config::{Llama, mistral_masks};
use hf2q_graph::{Builder, Value, Weight};

use crate::Error;
use crate::blocks::{
    Decoder, ExpertLayout, FeedForward, Gating, Layer, LayerNorms, Mlp, SelfAttention, SparseFfn, Variation,
};
use crate::class::Class;
use crate::family::Family;
use crate::keys::Keys;
use crate::mlx::{MlxExperts, MlxLayout};
use crate::origin::Transform::PairHalves;
use crate::outline::Outline;
use crate::tensors::Tensors;

const LAYOUT: MlxLayout = MlxLayout {
    experts: Some(MlxExperts::MIXTRAL),
    uncomputed: &[
        (&["llama.expert_count", "llama.rope.scaling.type"], "`rope_scaling` in Mixtral"),
        (&["llama.attention.sliding_window"], "Mistral's `sliding_window`"),
    ],
    ..MlxLayout::PLAIN
};

impl Family for Llama {
    #[rustfmt::skip]
    const CLASSES: &'static [Class] = &[
        Class { name: "LlamaForCausalLM", model_type: "llama", architecture: "llama" },
        Class { name: "LLaMAForCausalLM", model_type: "llama", architecture: "llama" },
        Class { name: "MistralForCausalLM", model_type: "mistral", architecture: "llama" },
        Class { name: "MixtralForCausalLM", model_type: "mixtral", architecture: "llama" },
    ];
    const MLX: Option<MlxLayout> = Some(LAYOUT);
    type Weights<W> = Decoder<W>;

    fn config(k: &mut Keys) -> Result<Self, Error> {
        config::config(k)
    }

    fn outline(&self) -> Outline {
        // This is how `llama-quantize` recognises a 70B model.
        let favours_values = self.trunk.layers == 80 && self.heads.kv < self.heads.q;
        Outline { favours_values, ..self.trunk.outline() }
    }

    fn weights<W>(&self, t: &mut Tensors<W>) -> Result<Self::Weights<W>, Error> {
        let d = self.trunk.hidden;
        let biased = self.attention_bias;
        let variation = Variation {
            order: PairHalves(self.heads.dim),
            biased,
            biased_output: biased,
            ..Variation::PLAIN
        };
        let rope = self.rope.resolve(t)?;
        let head = self.trunk.head(t)?;
        Decoder::describe(t, self.trunk, head, |t| {
            let mut attention = SelfAttention::describe(t, d, self.heads, variation, &rope)?;
            attention.mask = self.masks[t.layer()];
            let ffn = match self.mixture {
                Some(mixture) => FeedForward::Sparse(SparseFfn::describe(
                    t,
                    "block_sparse_moe.gate",
                    &ExpertLayout::MIXTRAL,
                    mixture,
                    d,
                )?),
                None => FeedForward::Dense(Mlp::dense(t, d, self.ffn, self.ffn_bias)?, Gating::SILU),
            };
            Layer::describe(t, self.trunk, LayerNorms::LLAMA, attention, ffn)
        })
    }

    fn forward<'g>(&self, g: &'g Builder, weights: &Self::Weights<Weight>) -> Value<'g> {
        weights.forward(g, SelfAttention::apply)
    }
}
