//! DeepSeek-V3's feed-forward part, which GLM has too, and its router, which Nemotron has too.

use hf2q_graph::{ExpertGroups, Score};

use super::experts::{ExpertLayout, Mixture};
use super::feed_forward::{FeedForward, SparseFfn};
use super::mlp::{Gating, Mlp};
use crate::Error;
use crate::keys::{Keys, MAX_LAYERS, MAX_WIDTH};
use crate::tensors::Tensors;

const MAX_SHARED_EXPERTS: usize = 16;

/// It scores by a sigmoid and chooses with a bias, perhaps only among the best groups of experts.
#[derive(Clone, Copy, Debug)]
pub struct SigmoidRouter {
    pub mixture: Mixture,
    groups: Option<ExpertGroups>,
    /// Whether the chosen experts' shares are made to add up to `scale`, or only multiplied by it.
    normalise: bool,
    scale: f32,
}

impl SigmoidRouter {
    pub fn read(k: &mut Keys) -> Result<Self, Error> {
        Mixture::require_score(k, Score::Sigmoid)?;
        k.assume("norm_topk_prob", true);
        let mixture = Mixture::read(k, ["n_routed_experts", "num_experts_per_tok", "moe_intermediate_size"])?;
        let scale = k.get_or("routed_scaling_factor", "expert_weights_scale", 1.0)?;
        Ok(Self {
            mixture,
            groups: groups(k, mixture)?,
            normalise: k.get_or("norm_topk_prob", "expert_weights_norm", false)?,
            // A GGUF file has 0 for a factor that is not in use.
            scale: if scale == 0.0 { 1.0 } else { scale },
        })
    }

    /// Makes it the router of `ffn`. A checkpoint has its bias in the module `gate`.
    pub fn steer<W>(self, t: &mut Tensors<W>, gate: &str, ffn: SparseFfn<W>) -> Result<SparseFfn<W>, Error> {
        let mut ffn = ffn.with_sigmoid(t, &format!("{gate}.e_score_correction_bias"), self.mixture)?;
        ffn.routing.groups = self.groups;
        ffn.routing.normalise = self.normalise;
        ffn.routing.scale = self.scale;
        Ok(ffn)
    }
}

fn groups(k: &mut Keys, mixture: Mixture) -> Result<Option<ExpertGroups>, Error> {
    const COUNT: (&str, &str) = ("n_group", "expert_group_count");
    let count = k.get_or(COUNT.0, COUNT.1, 1)?;
    let kept = k.get_or("topk_group", "expert_group_used_count", 1)?;
    if count <= 1 || kept == count {
        return Ok(None);
    }
    let groups = ExpertGroups { count, kept };
    let Mixture { experts, chosen, .. } = mixture;
    if !groups.suit(experts, chosen) {
        let expected = format!(
            "a count of equal groups of at least 2 of the {experts} experts, of which the best {kept} hold the \
             {chosen} chosen"
        );
        return Err(k.invalid(COUNT.0, COUNT.1, count, expected));
    }
    Ok(Some(groups))
}

/// A few dense layers, and then routed experts beside shared ones.
#[derive(Clone, Copy, Debug)]
pub struct DeepSeekFfn {
    dense_layers: usize,
    dense_width: usize,
    router: SigmoidRouter,
    shared_experts: usize,
}

impl DeepSeekFfn {
    pub fn read(k: &mut Keys) -> Result<Self, Error> {
        Gating::SILU.require(k, "hidden_act")?;
        Ok(Self {
            dense_layers: k.up_to("first_k_dense_replace", "leading_dense_block_count", MAX_LAYERS)?,
            dense_width: k.count("intermediate_size", "feed_forward_length", None, MAX_WIDTH)?,
            router: SigmoidRouter::read(k)?,
            shared_experts: k.count(
                "n_shared_experts",
                "expert_shared_count",
                Some(1),
                MAX_SHARED_EXPERTS,
            )?,
        })
    }

    pub fn describe<W>(self, t: &mut Tensors<W>, d: usize) -> Result<FeedForward<W>, Error> {
        if t.layer() < self.dense_layers {
            return Ok(FeedForward::Dense(Mlp::dense(t, d, self.dense_width, false)?, Gating::SILU));
        }
        let mixture = self.router.mixture;
        let ffn = SparseFfn::describe(t, "mlp.gate", &ExpertLayout::USUAL, mixture, d)?;
        let ffn = self.router.steer(t, "mlp.gate", ffn)?;
        Ok(FeedForward::Sparse(ffn.with_shared(
            t,
            "mlp.shared_experts",
            d,
            self.shared_experts * mixture.width,
        )?))
    }
}
