//! GLM-4.5 to 4.7: a few dense layers, then experts behind a sigmoid router beside a shared one, and an MTP block.

mod config;

pub use config::Glm4Moe;
use hf2q_graph::{Builder, Rope, Value, Weight};

use crate::Error;
use crate::blocks::{
    Decoder, DraftBlock, DraftNames, HasDraftBlock, Layer, LayerNorms, SelfAttention, Variation,
};
use crate::class::Class;
use crate::family::Family;
use crate::keys::Keys;
use crate::mlx::{MlxExperts, MlxLayout};
use crate::origin::Map::Keep;
use crate::outline::Outline;
use crate::tensors::Tensors;

const LAYOUT: MlxLayout = MlxLayout {
    experts: Some(MlxExperts::USUAL),
    unquantized: &["mlp.gate.weight"],
    precise: &["e_score_correction_bias"],
    uncomputed: &[(&["glm4moe.rope.scaling.type"], "`rope_scaling` in GLM")],
    ..MlxLayout::PLAIN
};

impl Family for Glm4Moe {
    #[rustfmt::skip]
    const CLASSES: &'static [Class] = &[
        Class { name: "Glm4MoeForCausalLM", model_type: "glm4_moe", architecture: "glm4moe" },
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
        let rope = self.rope.resolve(t)?;
        let head = self.trunk.head(t)?;
        let decoder = Decoder::describe(t, self.trunk, head, |t| self.layer(t, &rope))?;
        for number in 0..self.draft_blocks {
            self.nth_draft_block(t, &rope, number)?;
        }
        Ok(decoder)
    }

    fn forward<'g>(&self, g: &'g Builder, weights: &Self::Weights<Weight>) -> Value<'g> {
        weights.forward(g, SelfAttention::apply)
    }
}

impl HasDraftBlock for Glm4Moe {
    fn draft_block<W>(&self, t: &mut Tensors<W>) -> Result<Option<DraftBlock<W>>, Error> {
        let rope = self.rope.resolve(t)?;
        self.nth_draft_block(t, &rope, 0)
    }
}

impl Glm4Moe {
    fn layer<W>(&self, t: &mut Tensors<W>, rope: &Rope) -> Result<Layer<W>, Error> {
        let d = self.trunk.hidden;
        let variation = Variation { biased: self.attention_bias, ..Variation::PLAIN };
        let mut attention = SelfAttention::describe(t, d, self.heads, variation, rope)?;
        if self.normed {
            attention = attention.with_head_norms(t, Keep, self.trunk.eps)?;
        }
        let ffn = self.ffn.describe(t, d)?;
        Layer::describe(t, self.trunk, LayerNorms::GLM, attention, ffn)
    }

    /// The checkpoint has it as a further layer.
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
