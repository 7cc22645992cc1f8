//! EmbeddingGemma: Gemma 3's text model with attention both ways, in a window on both sides where Gemma 3 has one.

use hf2q_graph::{Builder, Mask, Value, Weight};
use serde_json::Value as Json;

use crate::Error;
use crate::blocks::Decoder;
use crate::class::Class;
use crate::family::Family;
use crate::gemma3::Gemma3;
use crate::keys::Keys;
use crate::outline::{Outline, Pooling};
use crate::tensors::Tensors;

const BIDIRECTIONAL: &str = "use_bidirectional_attention";
/// No checkpoint has this name. Its class is Gemma 3's, and only a setting tells them apart.
const CLASS: Class =
    Class { name: "EmbeddingGemma", model_type: "gemma3_text", architecture: "gemma-embedding" };

pub struct EmbeddingGemma(Gemma3);

/// The name of this family's class, if the config is of it.
pub fn class_name(config: &Json) -> Option<&'static str> {
    let is_headless = config["architectures"][0].as_str().is_none_or(|class| class == "Gemma3TextModel");
    let is_gemma3 = config["model_type"] == CLASS.model_type;
    (is_gemma3 && is_headless && config[BIDIRECTIONAL] == true).then_some(CLASS.name)
}

impl Family for EmbeddingGemma {
    const CLASSES: &'static [Class] = &[CLASS];
    type Weights<W> = Decoder<W>;

    fn config(k: &mut Keys) -> Result<Self, Error> {
        k.pass_over(BIDIRECTIONAL, "");
        k.require("is_causal", "attention.causal", false)?;
        k.record("attention.causal", false);
        let mut gemma = Gemma3::config(k)?;
        // Without a pooling module, sentence-transformers takes the mean.
        gemma.trunk.pooling = Some(gemma.trunk.pooling.unwrap_or(Pooling::Mean).record(k));
        Ok(Self(gemma))
    }

    fn outline(&self) -> Outline {
        self.0.outline()
    }

    fn weights<W>(&self, t: &mut Tensors<W>) -> Result<Decoder<W>, Error> {
        let mut decoder = self.0.weights(t)?;
        for layer in &mut decoder.layers {
            layer.mixer.mask = match layer.mixer.mask {
                Mask::Window(size) => Mask::Around(size / 2),
                _ => Mask::Whole,
            };
        }
        Ok(decoder)
    }

    fn forward<'g>(&self, g: &'g Builder, weights: &Decoder<Weight>) -> Value<'g> {
        self.0.forward(g, weights)
    }
}
