//! The settings, from either file. The defaults are those of transformers.

use hf2q_graph::{Mask, Pairs};

use crate::Error;
use crate::blocks::{Gating, Trunk};
use crate::heads::Heads;
use crate::keys::{Keys, MAX_WIDTH};
use crate::rope::RopeSettings;

#[derive(Debug)]
pub struct Llama {
    pub trunk: Trunk,
    pub ffn: usize,
    pub heads: Heads,
    pub rope: RopeSettings,
    pub mask: Mask,
    pub attention_bias: bool,
    pub ffn_bias: bool,
}

pub fn config(k: &mut Keys) -> Result<Llama, Error> {
    refuse_variants(k)?;
    let is_mistral = k.is_config_of("mistral");
    let default_context = if is_mistral { 131_072 } else { 2048 };
    let default_kv = (is_mistral && !k.states("num_key_value_heads")).then_some(8);

    let trunk = Trunk::read(k, default_context)?;
    let heads = Heads::read(k, trunk.hidden, default_kv)?;
    Ok(Llama {
        trunk,
        ffn: k.count("intermediate_size", "feed_forward_length", None, MAX_WIDTH)?,
        heads,
        rope: RopeSettings::read(k, Pairs::Adjacent, heads.dim, trunk.context)?,
        mask: mask(k, trunk.layers)?,
        attention_bias: k.is_on("attention_bias")?,
        ffn_bias: k.is_on("mlp_bias")?,
    })
}

/// Other models borrow this architecture's name.
fn refuse_variants(k: &Keys) -> Result<(), Error> {
    if let Some(experts @ 1..) = k.peek::<usize>("num_local_experts", "expert_count")? {
        return Err(Error::unsupported(format!("a mixture of {experts} experts")));
    }
    Gating::SILU.require(k, "hidden_act")
}

/// Only Mistral has a window. It is 4096 if the key is absent, and there is none if the key is null.
fn mask(k: &mut Keys, layers: usize) -> Result<Mask, Error> {
    const WINDOW: (&str, &str) = ("sliding_window", "attention.sliding_window");
    if k.is_config_of("mistral") {
        let slides = Trunk::kinds(k, "sliding_attention", "", layers)?.unwrap_or(vec![true]);
        if !slides.contains(&true) {
            return Ok(Mask::Causal);
        }
        if slides.contains(&false) {
            return Err(Error::unsupported("a window on only some of its layers (`layer_types`)"));
        }
        if !k.states(WINDOW.0) {
            k.assume(WINDOW.0, 4096);
        }
    } else if !k.is_gguf() {
        return Ok(Mask::Causal);
    }
    let window = k.optional(WINDOW.0, WINDOW.1)?;
    Ok(window.filter(|window| *window > 0).map_or(Mask::Causal, Mask::Window))
}
