//! The settings, from either file. The defaults are those of transformers.

use crate::Error;
use crate::blocks::{DeepSeekFfn, LatentSettings, Trunk, count_further_layers};
use crate::keys::Keys;

/// Settings for training or for serving on several machines, which the publishers' own code reads.
const IDLE: [&str; 4] = ["aux_loss_alpha", "seq_aux", "ep_size", "num_mtp_layers"];

pub struct DeepSeek2 {
    /// Its layers leave out the draft blocks.
    pub trunk: Trunk,
    pub draft_blocks: usize,
    pub attention: LatentSettings,
    pub ffn: DeepSeekFfn,
}

pub fn config(k: &mut Keys) -> Result<DeepSeek2, Error> {
    let is_deepseek = k.is_config_of("deepseek_v3");
    if is_deepseek {
        for (name, usual) in [("first_k_dense_replace", 3), ("n_group", 8), ("topk_group", 4)] {
            k.assume(name, usual);
        }
        k.assume("routed_scaling_factor", 2.5);
    } else {
        k.assume("first_k_dense_replace", 1);
        k.assume("routed_scaling_factor", 1.8);
        k.assume("rms_norm_eps", 1e-5);
    }
    // A null stands for queries that are projected at once.
    if !k.states("q_lora_rank") {
        k.assume("q_lora_rank", if is_deepseek { 1536 } else { 768 });
    }
    for name in IDLE {
        k.pass_over(name, "");
    }
    k.require("topk_method", "", "noaux_tc".to_owned())?;
    k.require("moe_layer_freq", "", 1_usize)?;
    let mut trunk = Trunk::read(k, if is_deepseek { 4096 } else { 202_752 })?;
    count_dense_layers(k, trunk.layers)?;
    // As in llama.cpp's converter, only GLM's MTP block is kept.
    let draft_blocks = if is_deepseek { 0 } else { count_further_layers(k, &mut trunk)? };
    let attention = LatentSettings::read(k, trunk.context)?;
    Ok(DeepSeek2 { trunk, draft_blocks, attention, ffn: DeepSeekFfn::read(k)? })
}

/// transformers saves GLM's config with each layer's kind, which then decides.
fn count_dense_layers(k: &mut Keys, layers: usize) -> Result<(), Error> {
    let Some(kinds) = k.by_layer::<String>("mlp_layer_types", "", layers)? else { return Ok(()) };
    let dense = kinds.iter().take_while(|kind| *kind == "dense").count();
    if kinds[dense..].iter().any(|kind| kind != "sparse") {
        return Err(Error::unsupported("`mlp_layer_types` other than dense layers and then sparse ones"));
    }
    k.replace("first_k_dense_replace", dense);
    Ok(())
}
