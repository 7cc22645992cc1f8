//! Llama and Mistral: the plain pre-norm decoder.

mod config;
mod forward;
mod tensors;

pub use config::Llama;
use hf2q_graph::{Builder, Value, Weight};

use crate::Error;
use crate::class::Class;
use crate::family::Family;
use crate::keys::Keys;
use crate::mlx::MlxLayout;
use crate::outline::Outline;
use crate::tensors::Tensors;

impl Family for Llama {
    #[rustfmt::skip]
    const CLASSES: &'static [Class] = &[
        Class { name: "LlamaForCausalLM", model_type: "llama", architecture: "llama" },
        Class { name: "LLaMAForCausalLM", model_type: "llama", architecture: "llama" },
        Class { name: "MistralForCausalLM", model_type: "mistral", architecture: "llama" },
    ];
    const MLX: Option<MlxLayout> = Some(MlxLayout {
        uncomputed: &[("llama.attention.sliding_window", "Mistral's `sliding_window`")],
        ..MlxLayout::PLAIN
    });
    type Weights<W> = tensors::Weights<W>;

    fn config(keys: &mut Keys) -> Result<Llama, Error> {
        config::config(keys)
    }

    fn outline(&self) -> Outline {
        // This is how `llama-quantize` recognises a 70B model.
        let favours_values = self.trunk.layers == 80 && self.heads.kv < self.heads.q;
        Outline { favours_values, ..self.trunk.outline() }
    }

    fn weights<W>(&self, tensors: &mut Tensors<W>) -> Result<Self::Weights<W>, Error> {
        tensors::weights(tensors, self)
    }

    fn forward<'g>(&self, g: &'g Builder, weights: &Self::Weights<Weight>) -> Value<'g> {
        forward::forward(g, self, weights)
    }
}
