//! Qwen3 and Qwen2, dense and with experts. Qwen3 normalises its queries and keys, where Qwen2 has biases.
//! The text model of Qwen3-VL is Qwen3 with a rope on three axes.

mod config;
mod experts;
mod forward;
mod mlx;
mod tensors;

pub use config::Qwen3;
pub use experts::with_usual_experts;
use hf2q_graph::{Builder, Value, Weight};

use crate::Error;
use crate::class::Class;
use crate::family::Family;
use crate::keys::Keys;
use crate::mlx::MlxLayout;
use crate::outline::Outline;
use crate::tensors::Tensors;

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
    type Weights<W> = tensors::Weights<W>;

    fn config(keys: &mut Keys) -> Result<Qwen3, Error> {
        config::config(keys)
    }

    fn outline(&self) -> Outline {
        // `llama-quantize` takes Qwen2 with 80 layers for a 70B model.
        Outline { favours_values: !self.normed && self.trunk.layers == 80, ..self.trunk.outline() }
    }

    fn weights<W>(&self, tensors: &mut Tensors<W>) -> Result<Self::Weights<W>, Error> {
        tensors::weights(tensors, self)
    }

    fn forward<'g>(&self, g: &'g Builder, weights: &Self::Weights<Weight>) -> Value<'g> {
        forward::forward(g, self, weights)
    }
}
