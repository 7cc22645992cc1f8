//! The text models of Mistral Small 3, Ministral 3 and Devstral 2: Mistral, whose queries may grow with their position.

use hf2q_graph::{Builder, Key, Value, Weight};
use hf2q_quant::BlockType;

use crate::Error;
use crate::blocks::Decoder;
use crate::class::Class;
use crate::family::Family;
use crate::keys::Keys;
use crate::llama::{Llama, mistral_masks};
use crate::mlx::MlxLayout;
use crate::outline::Outline;
use crate::rope::{ORIGINAL, YARN_DAMPING};
use crate::tensors::Tensors;

const TOWER: &[&str] = &["vision_tower.", "multi_modal_projector."];
const LAYOUT: MlxLayout = MlxLayout {
    wrapped: &[("mistral3", "mistral3")],
    dropped: TOWER,
    uncomputed: &[(&["mistral3.attention.sliding_window"], "Mistral's `sliding_window`")],
    ..MlxLayout::PLAIN
};
const MAX_CONTEXT: usize = 1 << 21;

pub struct Mistral3 {
    llama: Llama,
    temperature: Option<Temperature>,
}

/// A query is multiplied by `1 + beta · ln(1 + floor(position / period))`.
struct Temperature {
    beta: f32,
    period: usize,
}

impl Temperature {
    fn read(k: &mut Keys, context: usize, is_required: bool) -> Result<Option<Temperature>, Error> {
        const BETA: (&str, &str) = ("rope_parameters.llama_4_scaling_beta", "attention.temperature_scale");
        let beta = if is_required { k.get(BETA.0, BETA.1)? } else { k.optional("", BETA.1)?.unwrap_or(0.0) };
        if beta == 0.0 {
            return Ok(None);
        }
        if context > MAX_CONTEXT {
            return Err(k.invalid(
                "max_position_embeddings",
                "context_length",
                context,
                format!("at most {MAX_CONTEXT}"),
            ));
        }
        let period = k.count(ORIGINAL.0, ORIGINAL.1, Some(context), u32::MAX as usize)?;
        Ok(Some(Temperature { beta, period }))
    }

    /// A factor for each position, well past the `context` that the model was trained on.
    fn table(&self, context: usize) -> Weight {
        let factor = |position: usize| 1.0 + self.beta * ((position / self.period) as f32).ln_1p();
        let factors: Vec<f32> = (0..4 * context).map(factor).collect();
        Weight::encode("temperature", BlockType::F32, [factors.len(), 1], &factors)
    }
}

impl Family for Mistral3 {
    #[rustfmt::skip]
    const CLASSES: &'static [Class] = &[
        Class { name: "Mistral3ForConditionalGeneration", model_type: "mistral3", architecture: "mistral3" },
        Class { name: "Ministral3ForCausalLM", model_type: "ministral3", architecture: "mistral3" },
    ];
    const MLX: Option<MlxLayout> = Some(LAYOUT);
    type Weights<W> = Decoder<W>;

    fn config(k: &mut Keys) -> Result<Self, Error> {
        let is_ministral = match k.config_only::<String>("model_type")?.as_deref() {
            Some("ministral3") => true,
            Some("mistral" | "mistral3") => false,
            Some(other) => return Err(Error::unsupported(format!("a text model of the type {other:?}"))),
            None => k.is_config_of("ministral3"),
        };
        if is_ministral {
            k.assume("head_dim", 128);
            k.assume("rms_norm_eps", 1e-5);
        }
        k.pass_over("rope_parameters.max_position_embeddings", "");
        k.optional::<f32>(YARN_DAMPING.0, YARN_DAMPING.1)?;
        let mut llama = Llama::read(k, if is_ministral { 262_144 } else { 131_072 }, Some(8))?;
        llama.masks = mistral_masks(k, llama.trunk.layers, (!is_ministral).then_some(4096))?;
        Ok(Mistral3 { temperature: Temperature::read(k, llama.trunk.context, is_ministral)?, llama })
    }

    fn outline(&self) -> Outline {
        self.llama.trunk.outline()
    }

    fn weights<W>(&self, t: &mut Tensors<W>) -> Result<Self::Weights<W>, Error> {
        for module in TOWER {
            t.skip(*module);
        }
        self.llama.weights(t)
    }

    fn forward<'g>(&self, g: &'g Builder, weights: &Self::Weights<Weight>) -> Value<'g> {
        let table = self.temperature.as_ref().map(|temperature| temperature.table(self.llama.trunk.context));
        let factors = table.map(|table| g.look_up(&table, Key::Phase));
        weights.forward(g, |attention, h| attention.apply_with(h, factors, |k, v| g.kv_cache(k, v)))
    }
}
