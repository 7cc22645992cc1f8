//! Nemotron-H and Nemotron 3. A layer has one part: Mamba-2, attention with no rope, or a network with no gate.

mod config;

pub use config::NemotronH;
use hf2q_graph::{Builder, Tap, Value, Weight};

use self::config::{ExpertSettings, LayerKind, WITH_EXPERTS};
use crate::Error;
use crate::blocks::{
    Experts, FeedForward, Gating, LmHead, Mamba, Mlp, Projections, RmsNorm, SelfAttention, SparseFfn,
    Variation,
};
use crate::class::Class;
use crate::family::Family;
use crate::keys::Keys;
use crate::mlx::{MlxExperts, MlxLayout};
use crate::origin::{Map, Transform};
use crate::outline::Outline;
use crate::spec::TensorRole::{FfnDown, FfnUp, Matrix, SharedDown, SharedUp};
use crate::tensors::Tensors;

const LAYOUT: MlxLayout = MlxLayout {
    experts: Some(MlxExperts {
        source: "mixer.experts",
        stack: "mixer.switch_mlp",
        stacks: ["gate_proj", "fc1", "fc2"],
        ..MlxExperts::USUAL
    }),
    convolutions: &["conv1d.weight"],
    unquantized: &["mixer.gate.weight"],
    precise: &["e_score_correction_bias", "A_log"],
    ..MlxLayout::PLAIN
};

pub enum Part<W> {
    Mamba(Mamba<W>),
    Attention(SelfAttention<W>),
    FeedForward(FeedForward<W>),
}

impl Family for NemotronH {
    #[rustfmt::skip]
    const CLASSES: &'static [Class] = &[
        Class { name: "NemotronHForCausalLM", model_type: "nemotron_h", architecture: "nemotron_h" },
        Class { name: "NemotronHForCausalLM", model_type: "nemotron_h", architecture: WITH_EXPERTS },
    ];
    const MLX: Option<MlxLayout> = Some(LAYOUT);
    type Weights<W> = (LmHead<W>, Vec<(RmsNorm<W>, Part<W>)>);

    fn config(k: &mut Keys) -> Result<Self, Error> {
        config::config(k)
    }

    fn outline(&self) -> Outline {
        self.trunk.outline()
    }

    fn weights<W>(&self, t: &mut Tensors<W>) -> Result<Self::Weights<W>, Error> {
        let trunk = self.trunk;
        t.alias("backbone.", "model.");
        t.alias("backbone.", "");
        t.skip("mtp.");
        t.skip(format!("blk.{}.", trunk.layers));
        let tables = ["backbone.embeddings", "lm_head"];
        let head = trunk.head_from(t, tables, ["backbone.norm_f", "output_norm"], Map::Keep)?;
        let layers = t.repeat(trunk.layers, "backbone.layers", "blk", |t| {
            Ok((RmsNorm::claim(t, ["norm", "attn_norm"], trunk.hidden, Map::Keep, trunk.eps)?, self.part(t)?))
        })?;
        Ok((head, layers))
    }

    fn forward<'g>(&self, g: &'g Builder, (head, layers): &Self::Weights<Weight>) -> Value<'g> {
        let mut x = g.embed(&head.embed).tapped(Tap::Embedding);
        for (i, (norm, part)) in layers.iter().enumerate() {
            let h = norm.apply(x);
            x += match part {
                Part::Mamba(mamba) => mamba.apply(h),
                Part::Attention(attention) => attention.apply(h),
                Part::FeedForward(ffn) => ffn.apply(h),
            };
            g.tap(Tap::Block(i), x);
        }
        head.logits(x.output_rows())
    }
}

impl NemotronH {
    fn part<W>(&self, t: &mut Tensors<W>) -> Result<Part<W>, Error> {
        let d = self.trunk.hidden;
        Ok(match self.kinds[t.layer()] {
            LayerKind::Mamba => Part::Mamba(Mamba::describe(t, "mixer", self.mamba, d, self.trunk.eps)?),
            LayerKind::Attention => {
                let variation = Variation {
                    // llama.cpp's converter orders them for a rope, which changes no score.
                    order: Transform::PairHalves(self.heads.dim),
                    inputs: ["mixer.q_proj", "mixer.k_proj", "mixer.v_proj"],
                    output: "mixer.o_proj",
                    ..Variation::PLAIN
                };
                let projections = Projections::describe(t, d, self.heads, variation)?;
                Part::Attention(SelfAttention::without_rope(projections, self.heads))
            }
            LayerKind::Dense(width) => {
                let up =
                    t.linear("mixer.up_proj", "ffn_up", [width, d], FfnUp, Transform::Keep, self.ffn_bias)?;
                let down = t.linear(
                    "mixer.down_proj",
                    "ffn_down",
                    [d, width],
                    FfnDown,
                    Transform::Keep,
                    self.ffn_bias,
                )?;
                Part::FeedForward(FeedForward::Dense(Mlp::of(None, up, down), Gating::SILU))
            }
            LayerKind::Experts => {
                let settings = self.experts.expect("a layer of experts has their settings");
                Part::FeedForward(FeedForward::Sparse(experts(t, settings, d)?))
            }
        })
    }
}

#[rustfmt::skip]
fn experts<W>(t: &mut Tensors<W>, settings: ExpertSettings, d: usize) -> Result<SparseFfn<W>, Error> {
    let ExpertSettings { router, shared_width: f, latent } = settings;
    let routed = Experts::ungated(t, "mixer.experts", router.mixture, latent.unwrap_or(d))?;
    let ffn = SparseFfn::with_experts(t, "mixer.gate", routed, router.mixture, d)?;
    let mut ffn = router.steer(t, "mixer.gate", ffn)?;
    let up   = t.linear("mixer.shared_experts.up_proj",   "ffn_up_shexp",   [f, d], SharedUp,   Transform::Keep, false)?;
    let down = t.linear("mixer.shared_experts.down_proj", "ffn_down_shexp", [d, f], SharedDown, Transform::Keep, false)?;
    ffn.shared = Some(Mlp::of(None, up, down));
    if let Some(width) = latent {
        ffn.latent = Some([
            t.weight("mixer.fc1_latent_proj", "ffn_latent_down", [width, d], Matrix)?,
            t.weight("mixer.fc2_latent_proj", "ffn_latent_up",   [d, width], Matrix)?,
        ]);
    }
    Ok(ffn)
}
