//! MiniMax-M2: full attention, and experts behind a sigmoid router, in every layer.

use hf2q_graph::{Builder, Score, Value, Weight};

use crate::Error;
use crate::blocks::{
    Decoder, ExpertLayout, FeedForward, Gating, Layer, LayerNorms, Mixture, QK_NORMS, SelfAttention,
    SparseFfn, Trunk, Variation,
};
use crate::class::Class;
use crate::family::Family;
use crate::heads::Heads;
use crate::keys::Keys;
use crate::mlx::{MlxExperts, MlxLayout};
use crate::origin::Map::Keep;
use crate::outline::Outline;
use crate::rope::RopeSettings;
use crate::tensors::Tensors;

const LAYOUT: MlxLayout = MlxLayout {
    experts: Some(MlxExperts::MIXTRAL),
    routers: &["block_sparse_moe.gate.weight"],
    precise: &["e_score_correction_bias"],
    uncomputed: &[(&["minimax-m2.rope.scaling.type"], "`rope_scaling` in MiniMax")],
    ..MlxLayout::PLAIN
};

pub struct MiniMax {
    trunk: Trunk,
    heads: Heads,
    rope: RopeSettings,
    mixture: Mixture,
}

impl Family for MiniMax {
    #[rustfmt::skip]
    const CLASSES: &'static [Class] = &[
        Class { name: "MiniMaxM2ForCausalLM", model_type: "minimax_m2", architecture: "minimax-m2" },
    ];
    const MLX: Option<MlxLayout> = Some(LAYOUT);
    type Weights<W> = Decoder<W>;

    fn config(k: &mut Keys) -> Result<Self, Error> {
        k.assume("head_dim", 128);
        k.assume("rope_parameters.rope_theta", 5e6);
        Gating::SILU.require(k, "hidden_act")?;
        Mixture::require_score(k, Score::Sigmoid)?;
        k.follow_publishers_code();
        k.require("use_qk_norm", "", true)?;
        k.require("qk_norm_type", "", "per_layer".to_owned())?;
        k.require("use_routing_bias", "", true)?;

        let trunk = Trunk::read(k, 196_608)?;
        let heads = Heads::read(k, trunk.hidden, Some(8))?;
        let turned = k.config_only("rotary_dim")?.unwrap_or(heads.dim);
        let rope = RopeSettings::partial(k, heads.dim, turned, trunk.context)?;
        let mixture = Mixture::read(k, ["num_local_experts", "num_experts_per_tok", "intermediate_size"])?;
        k.record("feed_forward_length", mixture.width);
        Ok(MiniMax { trunk, heads, rope, mixture })
    }

    fn outline(&self) -> Outline {
        self.trunk.outline()
    }

    fn weights<W>(&self, t: &mut Tensors<W>) -> Result<Self::Weights<W>, Error> {
        let MiniMax { trunk, heads, mixture, .. } = *self;
        let d = trunk.hidden;
        let rope = self.rope.resolve(t)?;
        let head = trunk.head(t)?;
        Decoder::describe(t, trunk, head, |t| {
            // Its norms span all the heads.
            let widths = [heads.q * heads.dim, heads.kv * heads.dim];
            let attention = SelfAttention::describe(t, d, heads, Variation::PLAIN, &rope)?
                .with_norms(t, QK_NORMS, widths, Keep, trunk.eps)?;
            let ffn = SparseFfn::describe(t, "block_sparse_moe.gate", &ExpertLayout::MIXTRAL, mixture, d)?
                .with_sigmoid(t, "block_sparse_moe.e_score_correction_bias", mixture)?;
            Layer::describe(t, trunk, LayerNorms::LLAMA, attention, FeedForward::Sparse(ffn))
        })
    }

    fn forward<'g>(&self, g: &'g Builder, weights: &Self::Weights<Weight>) -> Value<'g> {
        weights.forward(g, SelfAttention::apply)
    }
}
