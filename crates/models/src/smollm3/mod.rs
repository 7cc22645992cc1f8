//! SmolLM3: Llama, where every fourth layer has no rope.

use std::iter::zip;

use hf2q_graph::{Builder, Value, Weight};

use crate::Error;
use crate::blocks::{Decoder, SelfAttention, windows};
use crate::class::Class;
use crate::family::Family;
use crate::keys::Keys;
use crate::llama::Llama;
use crate::mlx::MlxLayout;
use crate::outline::Outline;
use crate::tensors::Tensors;

pub struct SmolLm3 {
    llama: Llama,
    /// For each layer, whether it has the rope.
    turns: Vec<bool>,
}

impl Family for SmolLm3 {
    #[rustfmt::skip]
    const CLASSES: &'static [Class] = &[
        Class { name: "SmolLM3ForCausalLM", model_type: "smollm3", architecture: "smollm3" },
    ];
    const MLX: Option<MlxLayout> = Some(MlxLayout::PLAIN);
    type Weights<W> = Decoder<W>;

    fn config(k: &mut Keys) -> Result<Self, Error> {
        const PATTERN: &str = "attention.rope_pattern";
        k.assume("rope_parameters.rope_theta", 2e6);
        k.assume("tie_word_embeddings", true);
        k.require("use_sliding_window", "", false)?;
        let llama = Llama::read(k, 32_768, Some(4))?;
        let layers = llama.trunk.layers;
        let interval = k.config_only("no_rope_layer_interval")?.unwrap_or(4);
        let listed = if k.is_gguf() {
            k.by_layer("", PATTERN, layers)?
        } else {
            // Despite its name, this list has a 1 for each layer with the rope.
            let numbers = k.by_layer::<usize>("no_rope_layers", "", layers)?;
            numbers.map(|numbers| numbers.iter().map(|number| *number != 0).collect())
        };
        let turns = k.record(PATTERN, listed.unwrap_or_else(|| windows::all_but_every(interval, layers)));
        Ok(SmolLm3 { llama, turns })
    }

    fn outline(&self) -> Outline {
        self.llama.trunk.outline()
    }

    fn weights<W>(&self, t: &mut Tensors<W>) -> Result<Self::Weights<W>, Error> {
        let mut decoder = self.llama.weights(t)?;
        for (layer, turns) in zip(&mut decoder.layers, &self.turns) {
            if !turns {
                layer.mixer.rope = None;
            }
        }
        Ok(decoder)
    }

    fn forward<'g>(&self, g: &'g Builder, weights: &Self::Weights<Weight>) -> Value<'g> {
        weights.forward(g, SelfAttention::apply)
    }
}
