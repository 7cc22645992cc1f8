//! The settings, from either file. The defaults are those of transformers.

use hf2q_graph::Score;

use crate::Error;
use crate::blocks::{Gating, Mixture, Trunk};
use crate::heads::Heads;
use crate::keys::Keys;
use crate::rope::RopeSettings;

#[derive(Debug)]
pub struct MiniMax {
    pub trunk: Trunk,
    pub heads: Heads,
    pub rope: RopeSettings,
    pub mixture: Mixture,
}

pub fn config(k: &mut Keys) -> Result<MiniMax, Error> {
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
