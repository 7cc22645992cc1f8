//! Dense Granite: Llama with factors on its embedding, its scores, its layers' results and its logits.

use hf2q_graph::{Builder, Value, Weight};

use crate::Error;
use crate::blocks::{Decoder, SelfAttention};
use crate::class::Class;
use crate::family::Family;
use crate::keys::Keys;
use crate::llama::Llama;
use crate::mlx::MlxLayout;
use crate::outline::Outline;
use crate::tensors::Tensors;

const LAYOUT: MlxLayout =
    MlxLayout { routers: &["o_proj.weight", "down_proj.weight", "lm_head.weight"], ..MlxLayout::PLAIN };

pub struct Granite {
    llama: Llama,
    has_rope: bool,
    embedding_scale: f32,
    attention_scale: Option<f32>,
    residual_scale: f32,
    logit_divisor: f32,
}

/// A GGUF file has 0, or nothing, for a factor that is not in use.
fn factor(k: &mut Keys, config: &str, gguf: &str) -> Result<Option<f32>, Error> {
    k.assume(config, 1.0);
    match k.optional(config, gguf)? {
        Some(0.0) if !k.is_gguf() => Err(k.invalid(config, gguf, 0, "above 0")),
        given => Ok(given.filter(|factor| *factor != 0.0)),
    }
}

impl Family for Granite {
    #[rustfmt::skip]
    const CLASSES: &'static [Class] = &[
        Class { name: "GraniteForCausalLM", model_type: "granite", architecture: "granite" },
    ];
    const MLX: Option<MlxLayout> = Some(LAYOUT);
    type Weights<W> = Decoder<W>;

    fn config(k: &mut Keys) -> Result<Self, Error> {
        Ok(Granite {
            llama: Llama::read(k, 2048, None)?,
            // For this architecture, llama.cpp takes this key as the switch of the rope.
            has_rope: k.optional("", "rope.scaling.finetuned")?.unwrap_or(true),
            embedding_scale: factor(k, "embedding_multiplier", "embedding_scale")?.unwrap_or(1.0),
            attention_scale: factor(k, "attention_multiplier", "attention.scale")?,
            residual_scale: factor(k, "residual_multiplier", "residual_scale")?.unwrap_or(1.0),
            logit_divisor: factor(k, "logits_scaling", "logit_scale")?.unwrap_or(1.0),
        })
    }

    fn outline(&self) -> Outline {
        self.llama.trunk.outline()
    }

    fn weights<W>(&self, t: &mut Tensors<W>) -> Result<Self::Weights<W>, Error> {
        let mut decoder = self.llama.weights(t)?;
        decoder.embedding_scale = self.embedding_scale;
        decoder.residual_scale = self.residual_scale;
        decoder.logit_scale = self.logit_divisor.recip();
        for layer in &mut decoder.layers {
            layer.mixer.scale = self.attention_scale;
            if !self.has_rope {
                layer.mixer.rope = None;
            }
        }
        Ok(decoder)
    }

    fn forward<'g>(&self, g: &'g Builder, weights: &Self::Weights<Weight>) -> Value<'g> {
        weights.forward(g, SelfAttention::apply)
    }
}
