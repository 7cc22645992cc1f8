//! The text model of Gemma 3: five layers with a window to each without, and a norm on both sides of every part.

mod config;

pub use config::Gemma3;
use hf2q_graph::{Builder, Mask, Value, Weight};

use crate::Error;
use crate::blocks::{Decoder, FeedForward, Gating, Layer, LayerNorms, Mlp, SelfAttention, Variation};
use crate::class::Class;
use crate::family::Family;
use crate::keys::Keys;
use crate::mlx::MlxLayout;
use crate::origin::Map::PlusOne;
use crate::outline::Outline;
use crate::tensors::Tensors;

const TOWER: &[&str] = &["vision_tower.", "multi_modal_projector."];
const LAYOUT: MlxLayout = MlxLayout {
    wrapped: &[("gemma3", "gemma3")],
    dropped: TOWER,
    uncomputed: &[
        (&["gemma3.final_logit_softcapping"], "`final_logit_softcapping` in Gemma 3"),
        (&["gemma3.attention.sliding_window_pattern"], "`layer_types` other than Gemma 3's own"),
    ],
    ..MlxLayout::PLAIN
};

impl Family for Gemma3 {
    #[rustfmt::skip]
    const CLASSES: &'static [Class] = &[
        Class { name: "Gemma3ForConditionalGeneration", model_type: "gemma3", architecture: "gemma3" },
        Class { name: "Gemma3ForCausalLM", model_type: "gemma3_text", architecture: "gemma3" },
    ];
    const MLX: Option<MlxLayout> = Some(LAYOUT);
    type Weights<W> = Decoder<W>;

    fn config(k: &mut Keys) -> Result<Self, Error> {
        config::config(k)
    }

    fn outline(&self) -> Outline {
        self.trunk.outline()
    }

    fn weights<W>(&self, t: &mut Tensors<W>) -> Result<Self::Weights<W>, Error> {
        let Gemma3 { trunk, heads, .. } = *self;
        for module in TOWER {
            t.skip(*module);
        }
        let full_rope = self.full_rope.resolve(t)?;
        let head = trunk.head_with_gain(t, PlusOne)?;
        let mut decoder = Decoder::describe(t, trunk, head, |t| {
            let mask = self.masks[t.layer()];
            let rope = if mask == Mask::Causal { &full_rope } else { &self.sliding_rope };
            let mut attention = SelfAttention::describe(t, trunk.hidden, heads, Variation::PLAIN, rope)?
                .with_head_norms(t, PlusOne, trunk.eps)?;
            attention.mask = mask;
            attention.scale = Some(self.attention_scale);
            let ffn = FeedForward::Dense(Mlp::dense(t, trunk.hidden, self.ffn, false)?, Gating::GELU);
            Layer::describe(t, trunk, LayerNorms::GEMMA, attention, ffn)
        })?;
        decoder.embedding_scale = (trunk.hidden as f32).sqrt();
        decoder.soft_cap = self.soft_cap;
        Ok(decoder)
    }

    fn forward<'g>(&self, g: &'g Builder, weights: &Self::Weights<Weight>) -> Value<'g> {
        weights.forward(g, SelfAttention::apply)
    }
}
