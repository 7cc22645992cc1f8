//! The settings, from either file. The defaults are those of transformers.

use hf2q_graph::Score;

use crate::Error;
use crate::blocks::{Gating, Mixture, Trunk, count_draft_blocks};
use crate::heads::Heads;
use crate::keys::{Keys, MAX_LAYERS, MAX_WIDTH};
use crate::rope::RopeSettings;

const MAX_SHARED_EXPERTS: usize = 16;

pub struct Glm4Moe {
    /// Its layers leave out the draft blocks.
    pub trunk: Trunk,
    pub draft_blocks: usize,
    pub heads: Heads,
    pub rope: RopeSettings,
    pub attention_bias: bool,
    /// Whether queries and keys are normalised.
    pub normed: bool,
    pub dense_layers: usize,
    pub ffn: usize,
    pub mixture: Mixture,
    pub shared_experts: usize,
    /// Whether the chosen experts' shares are made to add up to `routed_scale`, or only multiplied by it.
    pub normalise: bool,
    pub routed_scale: f32,
}

pub fn config(k: &mut Keys) -> Result<Glm4Moe, Error> {
    k.assume("rms_norm_eps", 1e-5);
    k.assume("first_k_dense_replace", 1);
    k.assume("norm_topk_prob", true);
    k.respell("num_nextn_predict_layers", "num_mtp_layers");
    Gating::SILU.require(k, "hidden_act")?;
    Mixture::require_score(k, Score::Sigmoid)?;
    for (config, gguf) in [("n_group", "expert_group_count"), ("topk_group", "expert_group_used_count")] {
        k.require(config, gguf, 1_usize)?;
        k.record(gguf, 1_usize);
    }
    let mut trunk = Trunk::read(k, 131_072)?;
    let layers = trunk.layers as u16;
    let block_of = |tensor: &str| {
        tensor.split_once("layers.")?.1.split_once('.')?.0.parse::<u16>().ok()?.checked_sub(layers)
    };
    let draft_blocks = count_draft_blocks(k, &mut trunk, "num_nextn_predict_layers", block_of)?;
    let heads = Heads::read(k, trunk.hidden, Some(8))?;
    let routed_scale = k.get_or("routed_scaling_factor", "expert_weights_scale", 1.0)?;
    Ok(Glm4Moe {
        trunk,
        draft_blocks,
        heads,
        rope: RopeSettings::partial(k, heads.dim, heads.dim / 2, trunk.context)?,
        attention_bias: k.is_on("attention_bias")?,
        normed: k.is_on("use_qk_norm")?
            || k.stored_names().iter().any(|name| name.ends_with("attn_q_norm.weight")),
        dense_layers: k.up_to("first_k_dense_replace", "leading_dense_block_count", MAX_LAYERS)?,
        ffn: k.count("intermediate_size", "feed_forward_length", None, MAX_WIDTH)?,
        mixture: Mixture::read(k, ["n_routed_experts", "num_experts_per_tok", "moe_intermediate_size"])?,
        shared_experts: k.count("n_shared_experts", "expert_shared_count", Some(1), MAX_SHARED_EXPERTS)?,
        normalise: k.get_or("norm_topk_prob", "expert_weights_norm", false)?,
        // A GGUF file has 0 for a factor that is not in use.
        routed_scale: if routed_scale == 0.0 { 1.0 } else { routed_scale },
    })
}
