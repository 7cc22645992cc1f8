//! DeepSeek-V4: several residual streams, and attention over a short window beside a compressed past.

mod config;
mod forward;
mod head;
mod saved;
mod template;
mod tensors;

pub use config::DeepSeek4;
pub use head::{CLASS as HEAD, DraftHead, marks_head};
use hf2q_graph::{Builder, Value, Weight};

use crate::Error;
use crate::class::Class;
use crate::family::Family;
use crate::keys::Keys;
use crate::outline::Outline;
use crate::tensors::Tensors;

impl Family for DeepSeek4 {
    #[rustfmt::skip]
    const CLASSES: &'static [Class] = &[
        Class { name: "DeepseekV4ForCausalLM", model_type: "deepseek_v4", architecture: "deepseek4" },
    ];
    type Weights<W> = tensors::Weights<W>;

    fn config(keys: &mut Keys) -> Result<DeepSeek4, Error> {
        config::config(keys, 0)
    }

    fn outline(&self) -> Outline {
        Outline { keeps_stored_types: true, ..self.trunk.outline() }
    }

    fn weights<W>(&self, tensors: &mut Tensors<W>) -> Result<Self::Weights<W>, Error> {
        tensors::weights(tensors, self)
    }

    fn forward<'g>(&self, g: &'g Builder, weights: &Self::Weights<Weight>) -> Value<'g> {
        forward::forward(g, self, weights)
    }
}
