//! Qwen3-Next, and Qwen3.5, 3.6 and 3.8: Gated DeltaNet layers, with gated attention in every fourth.

mod config;
mod delta_net;
mod mlx;
mod tensors;

use hf2q_graph::{Activation, Builder, Value, Weight};

pub use self::config::Qwen35;
pub use self::tensors::Mixer;
use crate::Error;
use crate::blocks::{Decoder, DraftBlock, Gating, HasDraftBlock};
use crate::class::Class;
use crate::family::Family;
use crate::keys::Keys;
use crate::mlx::MlxLayout;
use crate::outline::Outline;
use crate::tensors::Tensors;

impl Family for Qwen35 {
    #[rustfmt::skip]
    const CLASSES: &'static [Class] = &[
        Class { name: "Qwen3_5ForConditionalGeneration", model_type: "qwen3_5", architecture: "qwen35" },
        Class { name: "Qwen3_5ForCausalLM", model_type: "qwen3_5_text", architecture: "qwen35" },
        Class { name: "Qwen3_5MoeForConditionalGeneration", model_type: "qwen3_5_moe", architecture: "qwen35moe" },
        Class { name: "Qwen3_5MoeForCausalLM", model_type: "qwen3_5_moe_text", architecture: "qwen35moe" },
        Class { name: "Qwen3NextForCausalLM", model_type: "qwen3_next", architecture: "qwen3next" },
    ];
    const MLX: Option<MlxLayout> = Some(mlx::LAYOUT);
    type Weights<W> = Decoder<W, Mixer<W>>;

    fn config(keys: &mut Keys) -> Result<Qwen35, Error> {
        Gating::SILU.require(keys, "output_gate_type")?;
        let has_experts = keys.architecture() != "qwen35";
        let config = Qwen35::read(keys, has_experts, Activation::Silu)?;
        Ok(Qwen35 { fuse: config.fuse && !has_experts, ..config })
    }

    fn outline(&self) -> Outline {
        self.trunk.outline()
    }

    fn weights<W>(&self, tensors: &mut Tensors<W>) -> Result<Self::Weights<W>, Error> {
        tensors::weights(tensors, self)
    }

    fn forward<'g>(&self, g: &'g Builder, weights: &Self::Weights<Weight>) -> Value<'g> {
        weights.forward(g, |mixer, h| match mixer {
            Mixer::Attention(attention) => attention.apply(h),
            Mixer::DeltaNet(net) => net.apply(h),
        })
    }
}

impl HasDraftBlock for Qwen35 {
    fn draft_block<W>(&self, t: &mut Tensors<W>) -> Result<Option<DraftBlock<W>>, Error> {
        let rope = self.rope.resolve(t)?;
        tensors::draft_block(t, self, &rope, 0)
    }
}
