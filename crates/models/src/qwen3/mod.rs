//! Qwen3 and Qwen2, dense and with experts. Qwen3 normalises its queries and keys, where Qwen2 has biases.
//! The text model of Qwen3-VL is Qwen3 with a rope on three axes.

mod config;
mod experts;
mod mlx;

pub use config::Qwen3;
pub use experts::with_usual_experts;
use hf2q_graph::{Builder, Value, Weight};

use crate::Error;
use crate::blocks::{Decoder, Layer, LayerNorms, SelfAttention, Variation};
use crate::class::Class;
use crate::embedding::verdict::Verdict;
use crate::family::Family;
use crate::keys::Keys;
use crate::mlx::MlxLayout;
use crate::origin::Map::Keep;
use crate::outline::Outline;
use crate::tensors::Tensors;

pub struct Weights<W> {
    decoder: Decoder<W>,
    /// A reranker's head.
    answers: Option<W>,
}

impl Family for Qwen3 {
    #[rustfmt::skip]
    const CLASSES: &'static [Class] = &[
        Class { name: "Qwen3ForCausalLM", model_type: "qwen3", architecture: "qwen3" },
        Class { name: "Qwen3MoeForCausalLM", model_type: "qwen3_moe", architecture: "qwen3moe" },
        Class { name: "Qwen3VLForConditionalGeneration", model_type: "qwen3_vl", architecture: "qwen3vl" },
        Class { name: "Qwen3VLMoeForConditionalGeneration", model_type: "qwen3_vl_moe", architecture: "qwen3vlmoe" },
        Class { name: "Qwen2ForCausalLM", model_type: "qwen2", architecture: "qwen2" },
        Class { name: "Qwen2MoeForCausalLM", model_type: "qwen2_moe", architecture: "qwen2moe" },
    ];
    const MLX: Option<MlxLayout> = Some(mlx::LAYOUT);
    type Weights<W> = Weights<W>;

    fn config(keys: &mut Keys) -> Result<Qwen3, Error> {
        config::config(keys)
    }

    fn outline(&self) -> Outline {
        // `llama-quantize` takes Qwen2 with 80 layers for a 70B model.
        Outline { favours_values: !self.normed && self.trunk.layers == 80, ..self.trunk.outline() }
    }

    fn weights<W>(&self, t: &mut Tensors<W>) -> Result<Weights<W>, Error> {
        let Qwen3 { trunk, heads, normed, attention_bias, .. } = *self;
        let variation = Variation {
            biased: attention_bias || !normed,
            biased_output: attention_bias,
            ..Variation::PLAIN
        };
        t.skip("visual.");
        let rope = self.rope.resolve(t)?;
        let head = trunk.head(t)?;
        let mut decoder = Decoder::describe(t, trunk, head, |t| {
            let mut attention = SelfAttention::describe(t, trunk.hidden, heads, variation, &rope)?;
            if normed {
                attention = attention.with_head_norms(t, Keep, trunk.eps)?;
            }
            let ffn = self.ffn.describe(t, trunk.hidden, false)?;
            Layer::describe(t, trunk, LayerNorms::LLAMA, attention, ffn)
        })?;
        decoder.features = self.features;
        let answers =
            self.verdict.map(|verdict| verdict.describe(t, [trunk.vocab, trunk.hidden])).transpose()?;
        Ok(Weights { decoder, answers })
    }

    fn forward<'g>(&self, g: &'g Builder, weights: &Self::Weights<Weight>) -> Value<'g> {
        let output = weights.decoder.forward(g, SelfAttention::apply);
        weights.answers.as_ref().map_or(output, |answers| Verdict::score(output, answers))
    }
}
