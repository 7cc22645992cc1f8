//! The settings, from either file. The defaults are those of transformers.

use hf2q_graph::{Mask, Pairs};

use crate::Error;
use crate::blocks::{Gating, Mixture, Trunk, windows};
use crate::heads::Heads;
use crate::keys::{Keys, MAX_WIDTH};
use crate::rope::RopeSettings;

#[derive(Debug)]
pub struct Llama {
    pub trunk: Trunk,
    pub ffn: usize,
    pub heads: Heads,
    pub rope: RopeSettings,
    pub masks: Vec<Mask>,
    pub mixture: Option<Mixture>,
    pub attention_bias: bool,
    pub ffn_bias: bool,
}

impl Llama {
    /// With no experts and no window.
    pub fn read(k: &mut Keys, default_context: usize, default_kv: Option<usize>) -> Result<Llama, Error> {
        Gating::SILU.require(k, "hidden_act")?;
        let trunk = Trunk::read(k, default_context)?;
        // A null stands for one key head to each query head.
        let default_kv = if k.is_gguf() || k.states("num_key_value_heads") { None } else { default_kv };
        let heads = Heads::read(k, trunk.hidden, default_kv)?;
        Ok(Llama {
            trunk,
            ffn: k.count("intermediate_size", "feed_forward_length", None, MAX_WIDTH)?,
            heads,
            rope: RopeSettings::read(k, Pairs::Adjacent, heads.dim, trunk.context)?,
            masks: vec![Mask::Causal; trunk.layers],
            mixture: None,
            attention_bias: k.is_on("attention_bias")?,
            ffn_bias: k.is_on("mlp_bias")?,
        })
    }
}

pub fn config(k: &mut Keys) -> Result<Llama, Error> {
    let experts = k.peek::<usize>("num_local_experts", "expert_count")?.unwrap_or(0);
    if k.is_config_of("mixtral") || k.is_gguf() && experts > 0 {
        return mixtral(k);
    }
    // Other models borrow these classes' names.
    if experts > 0 {
        return Err(Error::unsupported(format!("a mixture of {experts} experts")));
    }
    let is_mistral = k.is_config_of("mistral");
    let mut llama = if is_mistral { Llama::read(k, 131_072, Some(8))? } else { Llama::read(k, 2048, None)? };
    if is_mistral || k.is_gguf() {
        llama.masks = mistral_masks(k, llama.trunk.layers, Some(4096))?;
    }
    Ok(llama)
}

fn mixtral(k: &mut Keys) -> Result<Llama, Error> {
    k.assume("rope_parameters.rope_theta", 1e6);
    k.assume("rms_norm_eps", 1e-5);
    let llama = Llama::read(k, 131_072, Some(8))?;
    let [experts, chosen] = Mixture::counts(k, ["num_local_experts", "num_experts_per_tok"])?;
    let masks = mistral_masks(k, llama.trunk.layers, None)?;
    Ok(Llama { masks, mixture: Some(Mixture { experts, chosen, width: llama.ffn }), ..llama })
}

/// Each layer has the window, unless the layers' kinds are listed. A config without its size has `default_size`.
/// One in which the size is null has no window.
pub fn mistral_masks(k: &mut Keys, layers: usize, default_size: Option<usize>) -> Result<Vec<Mask>, Error> {
    let slides = windows::pattern(k, layers)?.unwrap_or(vec![true; layers]);
    if !slides.contains(&true) {
        k.pass_over(windows::SIZE.0, windows::SIZE.1);
        return Ok(vec![Mask::Causal; layers]);
    }
    if !k.states(windows::SIZE.0) {
        k.assume(windows::SIZE.0, default_size);
    }
    let size = windows::size(k)?;
    if slides.contains(&false) {
        k.record(windows::PATTERN, slides.clone());
    }
    Ok(windows::masks(size, &slides))
}
