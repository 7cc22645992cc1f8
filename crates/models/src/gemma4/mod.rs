//! Gemma 4: sliding and full attention in turn. 26B-A4B adds experts, and the E series adds an embedding
//! for each layer and shares keys and values between layers.

mod assistant;
mod config;
mod forward;
mod mlx;
mod tensors;

pub use assistant::Assistant;
pub use config::Gemma4;
use hf2q_graph::{Builder, Value, Weight};

use crate::Error;
use crate::class::Class;
use crate::family::Family;
use crate::keys::Keys;
use crate::mlx::MlxLayout;
use crate::outline::Outline;
use crate::tensors::Tensors;

impl Family for Gemma4 {
    #[rustfmt::skip]
    const CLASSES: &'static [Class] = &[
        Class { name: "Gemma4ForConditionalGeneration", model_type: "gemma4", architecture: "gemma4" },
        Class { name: "Gemma4ForCausalLM", model_type: "gemma4_text", architecture: "gemma4" },
        Class { name: "Gemma4UnifiedForConditionalGeneration", model_type: "gemma4_unified", architecture: "gemma4" },
        Class { name: "Gemma4UnifiedForCausalLM", model_type: "gemma4_unified_text", architecture: "gemma4" },
    ];
    const MLX: Option<MlxLayout> = Some(mlx::LAYOUT);
    type Weights<W> = tensors::Weights<W>;

    fn config(keys: &mut Keys) -> Result<Gemma4, Error> {
        config::config(keys)
    }

    fn outline(&self) -> Outline {
        self.trunk.outline()
    }

    fn weights<W>(&self, tensors: &mut Tensors<W>) -> Result<Self::Weights<W>, Error> {
        tensors::weights(tensors, self)
    }

    fn forward<'g>(&self, g: &'g Builder, weights: &Self::Weights<Weight>) -> Value<'g> {
        forward::forward(g, self, weights)
    }
}
