//! Phi-3 and Phi-4: Llama with fused matrices, and a rope that may turn part of a head.

mod rope;

use hf2q_graph::{Builder, Mask, Value, Weight};

use self::rope::LongRope;
use crate::Error;
use crate::blocks::{
    Decoder, FeedForward, Gating, Layer, LayerNorms, Mlp, Projections, SelfAttention, Trunk, windows,
};
use crate::class::Class;
use crate::family::Family;
use crate::heads::Heads;
use crate::keys::{Keys, MAX_WIDTH};
use crate::mlx::MlxLayout;
use crate::outline::Outline;
use crate::tensors::Tensors;

const LAYOUT: MlxLayout = MlxLayout {
    uncomputed: &[(&["phi3.attention.sliding_window"], "Phi-3's `sliding_window`")],
    ..MlxLayout::PLAIN
};

pub struct Phi3 {
    trunk: Trunk,
    heads: Heads,
    ffn: usize,
    rope: LongRope,
    mask: Mask,
}

impl Family for Phi3 {
    #[rustfmt::skip]
    const CLASSES: &'static [Class] = &[
        Class { name: "Phi3ForCausalLM", model_type: "phi3", architecture: "phi3" },
    ];
    const MLX: Option<MlxLayout> = Some(LAYOUT);
    type Weights<W> = Decoder<W>;

    fn config(k: &mut Keys) -> Result<Self, Error> {
        k.assume("rms_norm_eps", 1e-5);
        Gating::SILU.require(k, "hidden_act")?;
        // Phi-4-mini's config has these two, which its code does not read.
        k.require("full_attn_mod", "", 1_usize)?;
        k.require("interpolate_factor", "", 1_usize)?;
        let trunk = Trunk::read(k, 4096)?;
        let heads = Heads::read(k, trunk.hidden, None)?;
        let window = k.get_or(windows::SIZE.0, windows::SIZE.1, 0)?;
        Ok(Phi3 {
            trunk,
            heads,
            ffn: k.count("intermediate_size", "feed_forward_length", None, MAX_WIDTH)?,
            rope: LongRope::read(k, heads.dim, trunk.context)?,
            // The long models name a window that is longer than their context.
            mask: if (1..trunk.context).contains(&window) { Mask::Window(window) } else { Mask::Causal },
        })
    }

    fn outline(&self) -> Outline {
        self.trunk.outline()
    }

    fn weights<W>(&self, t: &mut Tensors<W>) -> Result<Self::Weights<W>, Error> {
        let d = self.trunk.hidden;
        let rope = self.rope.resolve(t)?;
        let head = self.trunk.head(t)?;
        Decoder::describe(t, self.trunk, head, |t| {
            let projections = Projections::describe_fused(t, "self_attn.qkv_proj", d, self.heads)?;
            let mut attention = SelfAttention::new(projections, self.heads, &rope);
            attention.mask = self.mask;
            let ffn = FeedForward::Dense(Mlp::fused(t, d, self.ffn)?, Gating::SILU);
            Layer::describe(t, self.trunk, LayerNorms::LLAMA, attention, ffn)
        })
    }

    fn forward<'g>(&self, g: &'g Builder, weights: &Self::Weights<Weight>) -> Value<'g> {
        weights.forward(g, SelfAttention::apply)
    }
}
