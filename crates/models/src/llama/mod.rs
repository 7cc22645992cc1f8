//! Llama and Mistral: the plain pre-norm decoder.

mod config;
mod forward;
mod tensors;

pub use config::Llama;
use hf2q_graph::{Builder, Value, Weight};

use crate::Error;
use crate::family::{Class, Family};
use crate::keys::Keys;
use crate::outline::Outline;
use crate::tensors::Tensors;

impl Family for Llama {
    const ARCHITECTURE: &'static str = "llama";
    const CLASSES: &'static [Class] = &[
        Class { name: "LlamaForCausalLM", model_type: "llama" },
        Class { name: "LLaMAForCausalLM", model_type: "llama" },
        Class { name: "MistralForCausalLM", model_type: "mistral" },
    ];
    type Weights<W> = tensors::Weights<W>;

    fn config(keys: &mut Keys) -> Result<Llama, Error> {
        config::config(keys)
    }

    fn outline(&self) -> Outline {
        // This is how `llama-quantize` recognises a 70B model.
        let favours_values = self.layers == 80 && self.heads.kv < self.heads.q;
        Outline {
            trained_context: self.context,
            vocab_size: self.vocab,
            favours_values,
            ..Outline::default()
        }
    }

    fn weights<W>(&self, tensors: &mut Tensors<W>) -> Result<Self::Weights<W>, Error> {
        tensors::weights(tensors, self)
    }

    fn forward<'g>(&self, g: &'g Builder, weights: &Self::Weights<Weight>) -> Value<'g> {
        forward::forward(g, self, weights)
    }
}
