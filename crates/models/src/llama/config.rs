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
    let mistral = k.config_of("mistral");
    let default_context = if mistral.is_some() { 131_072 } else { 2048 };
    let default_kv = mistral.is_some_and(|json| json.get("num_key_value_heads").is_none()).then_some(8);

    let trunk = Trunk::read(k, default_context)?;
    let heads = Heads::read(k, trunk.hidden, default_kv)?;
    Ok(Llama {
        trunk,
        ffn: k.count("intermediate_size", "feed_forward_length", None, MAX_WIDTH)?,
        heads,
        rope: RopeSettings::read(k, Pairs::Adjacent, heads.dim, trunk.context)?,
        mask: mask(k)?,
        attention_bias: k.config_only("attention_bias")?.unwrap_or(false),
        ffn_bias: k.config_only("mlp_bias")?.unwrap_or(false),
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
fn mask(k: &mut Keys) -> Result<Mask, Error> {
    const WINDOW: &str = "attention.sliding_window";
    let window = match k.config_of("mistral") {
        None => k.gguf_only(WINDOW)?,
        Some(json)
            if json["layer_types"].as_array().is_some_and(|types| types.iter().any(|ty| *ty != types[0])) =>
        {
            return Err(Error::unsupported("a window on only some of its layers"));
        }
        Some(json) if json["layer_types"][0] == "full_attention" => None,
        Some(json) if json.get("sliding_window").is_none() => Some(k.record(WINDOW, 4096)),
        Some(_) => k.optional("sliding_window", WINDOW)?,
    };
    Ok(window.filter(|window| *window > 0).map_or(Mask::Causal, Mask::Window))
}
