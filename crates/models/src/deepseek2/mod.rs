//! DeepSeek-V3, Kimi K2 and GLM-4.7-Flash: latent attention, and experts behind a sigmoid router.

mod config;
mod split;

pub use config::DeepSeek2;
use hf2q_graph::{Builder, Rope, Value, Weight};
pub use split::with_split_heads;

use crate::Error;
use crate::blocks::{Decoder, DraftBlock, DraftNames, HasDraftBlock, LatentAttention, Layer, LayerNorms};
use crate::class::Class;
use crate::family::Family;
use crate::keys::Keys;
use crate::mlx::{MlxExperts, MlxLayout};
use crate::outline::Outline;
use crate::tensors::Tensors;

const LAYOUT: MlxLayout = MlxLayout {
    experts: Some(MlxExperts::USUAL),
    unquantized: &["mlp.gate.weight"],
    precise: &["e_score_correction_bias"],
    ..MlxLayout::PLAIN
};

impl Family for DeepSeek2 {
    #[rustfmt::skip]
    const CLASSES: &'static [Class] = &[
        Class { name: "DeepseekV3ForCausalLM", model_type: "deepseek_v3", architecture: "deepseek2" },
        Class { name: "Glm4MoeLiteForCausalLM", model_type: "glm4_moe_lite", architecture: "deepseek2" },
    ];
    const MLX: Option<MlxLayout> = Some(LAYOUT);
    type Weights<W> = Decoder<W, LatentAttention<W>>;

    fn config(k: &mut Keys) -> Result<Self, Error> {
        config::config(k)
    }

    fn outline(&self) -> Outline {
        self.trunk.outline()
    }

    fn weights<W>(&self, t: &mut Tensors<W>) -> Result<Self::Weights<W>, Error> {
        let rope = self.attention.rope.resolve(t)?;
        let head = self.trunk.head(t)?;
        let decoder = Decoder::describe(t, self.trunk, head, |t| self.layer(t, &rope))?;
        for number in 0..self.draft_blocks {
            self.nth_draft_block(t, &rope, number)?;
        }
        if self.draft_blocks == 0 {
            t.skip(format!("layers.{}.", self.trunk.layers));
        }
        Ok(decoder)
    }

    fn forward<'g>(&self, g: &'g Builder, weights: &Self::Weights<Weight>) -> Value<'g> {
        weights.forward(g, LatentAttention::apply)
    }
}

impl HasDraftBlock for DeepSeek2 {
    fn draft_block<W>(&self, t: &mut Tensors<W>) -> Result<Option<DraftBlock<W>>, Error> {
        let rope = self.attention.rope.resolve(t)?;
        self.nth_draft_block(t, &rope, 0)
    }
}

impl DeepSeek2 {
    fn layer<W>(&self, t: &mut Tensors<W>, rope: &Rope) -> Result<Layer<W, LatentAttention<W>>, Error> {
        let attention = LatentAttention::describe(t, &self.attention, self.trunk.hidden, rope)?;
        let ffn = self.ffn.describe(t, self.trunk.hidden)?;
        Layer::describe(t, self.trunk, LayerNorms::LLAMA, attention, ffn)
    }

    fn nth_draft_block<W>(
        &self,
        t: &mut Tensors<W>,
        rope: &Rope,
        number: usize,
    ) -> Result<Option<DraftBlock<W>>, Error> {
        let names = DraftNames::of_layer(self.trunk.layers + number);
        DraftBlock::describe(t, self.trunk, number, &names, |t| self.layer(t, rope))
    }
}
