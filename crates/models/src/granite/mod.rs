//! Granite: Llama with factors on its embedding, its scores, its layers' results and its logits. Granite 4 may have
//! Mamba-2 in most layers, and experts.

mod config;
mod fourth;

pub use config::Granite;
pub use fourth::{Granite4, with_split_mlp};
use hf2q_graph::{Builder, Rope, Value, Weight};

use crate::Error;
use crate::blocks::{
    Decoder, ExpertLayout, FeedForward, Gating, Layer, LayerNorms, Mamba, Mlp, SelfAttention, SparseFfn,
    Variation,
};
use crate::class::Class;
use crate::family::Family;
use crate::keys::Keys;
use crate::mlx::MlxLayout;
use crate::origin::Transform::PairHalves;
use crate::outline::Outline;
use crate::spec::TensorRole::{SharedDown, SharedGate, SharedUp};
use crate::tensors::{Linear, Tensors};

const LAYOUT: MlxLayout =
    MlxLayout { routers: &["o_proj.weight", "down_proj.weight", "lm_head.weight"], ..MlxLayout::PLAIN };
const EXPERTS: ExpertLayout = ExpertLayout {
    source: "block_sparse_moe",
    stacks: ["input_linear.weight", "output_linear.weight"],
    packed: true,
    ..ExpertLayout::USUAL
};

pub enum Mixer<W> {
    Attention(SelfAttention<W>),
    Mamba(Mamba<W>),
}

impl Family for Granite {
    #[rustfmt::skip]
    const CLASSES: &'static [Class] = &[
        Class { name: "GraniteForCausalLM", model_type: "granite", architecture: "granite" },
    ];
    const MLX: Option<MlxLayout> = Some(LAYOUT);
    type Weights<W> = Decoder<W, Mixer<W>>;

    fn config(k: &mut Keys) -> Result<Self, Error> {
        config::config(k)
    }

    fn outline(&self) -> Outline {
        self.trunk.outline()
    }

    fn weights<W>(&self, t: &mut Tensors<W>) -> Result<Self::Weights<W>, Error> {
        let rope = self.rope.resolve(t)?;
        let head = self.trunk.head(t)?;
        let mut decoder = Decoder::describe(t, self.trunk, head, |t| {
            let mixer = self.mixer(t, &rope)?;
            let ffn = self.feed_forward(t)?;
            Layer::describe(t, self.trunk, LayerNorms::LLAMA, mixer, ffn)
        })?;
        decoder.embedding_scale = self.embedding_scale;
        decoder.residual_scale = self.residual_scale;
        decoder.logit_scale = self.logit_divisor.recip();
        Ok(decoder)
    }

    fn forward<'g>(&self, g: &'g Builder, weights: &Self::Weights<Weight>) -> Value<'g> {
        weights.forward(g, |mixer, h| match mixer {
            Mixer::Attention(attention) => attention.apply(h),
            Mixer::Mamba(mamba) => mamba.apply(h),
        })
    }
}

impl Granite {
    fn mixer<W>(&self, t: &mut Tensors<W>, rope: &Rope) -> Result<Mixer<W>, Error> {
        let d = self.trunk.hidden;
        if let Some(sizes) = self.mambas[t.layer()] {
            return Ok(Mixer::Mamba(Mamba::describe(t, "mamba", sizes, d, self.trunk.eps)?));
        }
        let biased = self.attention_bias;
        let variation = Variation {
            order: PairHalves(self.heads.dim),
            biased,
            biased_output: biased,
            ..Variation::PLAIN
        };
        let mut attention = SelfAttention::describe(t, d, self.heads, variation, rope)?;
        attention.scale = self.attention_scale;
        if !self.has_rope {
            attention.rope = None;
        }
        Ok(Mixer::Attention(attention))
    }

    fn feed_forward<W>(&self, t: &mut Tensors<W>) -> Result<FeedForward<W>, Error> {
        let d = self.trunk.hidden;
        let Some((mixture, f)) = self.mixture else {
            return Ok(FeedForward::Dense(Mlp::dense(t, d, self.ffn, self.ffn_bias)?, Gating::SILU));
        };
        let mut ffn = SparseFfn::describe(t, "block_sparse_moe.router.layer", &EXPERTS, mixture, d)?;
        if f > 0 {
            let mut half = |name, role, rows| {
                let spec = t.spec("shared_mlp.input_linear", name, [f, d], role);
                t.claim(spec.cut_from(&[2 * f, d], [rows])).map(Linear::unbiased)
            };
            let gate = half("ffn_gate_shexp", SharedGate, 0..f)?;
            let up = half("ffn_up_shexp", SharedUp, f..2 * f)?;
            let down = t.weight("shared_mlp.output_linear", "ffn_down_shexp", [d, f], SharedDown)?;
            ffn.shared = Some(Mlp::of(Some(gate), up, Linear::unbiased(down)));
        }
        Ok(FeedForward::Sparse(ffn))
    }
}
