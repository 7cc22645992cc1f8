//! The settings, from either file. The defaults are those of transformers.

use hf2q_graph::Pairs;

use crate::Error;
use crate::blocks::{Gating, MambaNames, MambaSettings, Mixture, Trunk};
use crate::heads::Heads;
use crate::keys::{Keys, MAX_WIDTH};
use crate::rope::RopeSettings;

pub const HYBRID: &str = "granitemoehybrid";
const SHARED: (&str, &str) = ("shared_intermediate_size", "expert_shared_feed_forward_length");
const EXPERTS: [&str; 2] = ["num_local_experts", "num_experts_per_tok"];
#[rustfmt::skip]
const MAMBA: MambaNames = MambaNames {
    heads: "mamba_n_heads", head_dim: "mamba_d_head", groups: "mamba_n_groups", state_dim: "mamba_d_state",
    taps: "mamba_d_conv", conv_bias: "mamba_conv_bias",
};

pub struct Granite {
    pub trunk: Trunk,
    /// For each layer, its Mamba-2 mixer, if it has one in place of attention.
    pub mambas: Vec<Option<MambaSettings>>,
    pub heads: Heads,
    pub rope: RopeSettings,
    pub has_rope: bool,
    pub ffn: usize,
    /// With the width of the shared expert, which is 0 if there is none.
    pub mixture: Option<(Mixture, usize)>,
    pub attention_bias: bool,
    pub ffn_bias: bool,
    pub embedding_scale: f32,
    pub attention_scale: Option<f32>,
    pub residual_scale: f32,
    pub logit_divisor: f32,
}

pub fn config(k: &mut Keys) -> Result<Granite, Error> {
    let listed = if k.is_config_of(HYBRID) { settle_hybrid(k)? } else { Vec::new() };
    let is_fourth = k.is_config_of(HYBRID) || k.gguf_only::<usize>("ssm.conv_kernel")?.is_some();
    Gating::SILU.require(k, "hidden_act")?;
    let trunk = Trunk::read(k, 2048)?;
    let ffn = k.count("intermediate_size", "feed_forward_length", None, MAX_WIDTH)?;
    let mut mambas = vec![None; trunk.layers];
    let mut mixture = None;
    let heads = if is_fourth {
        let attends = (0..trunk.layers).map(|layer| listed.get(layer) == Some(&true)).collect();
        let (attends, heads) = Heads::in_some_layers(k, trunk.hidden, attends, None)?;
        let mamba = MambaSettings::read(k, &MAMBA)?;
        mambas = attends.iter().map(|&attends| (!attends).then_some(mamba)).collect();
        mixture = experts(k, ffn)?;
        heads
    } else {
        Heads::read(k, trunk.hidden, None)?
    };
    // For these architectures, llama.cpp takes this key as the switch of the rope.
    const SWITCH: &str = "rope.scaling.finetuned";
    let has_rope = if k.is_config_of(HYBRID) {
        k.record(SWITCH, k.raw("position_embedding_type") == "rope")
    } else {
        k.optional("", SWITCH)?.unwrap_or(true)
    };
    Ok(Granite {
        trunk,
        mambas,
        heads,
        rope: RopeSettings::read(k, Pairs::Adjacent, heads.dim, trunk.context)?,
        has_rope,
        ffn,
        mixture,
        attention_bias: k.is_on("attention_bias")?,
        ffn_bias: k.is_on("mlp_bias")?,
        embedding_scale: factor(k, "embedding_multiplier", "embedding_scale")?.unwrap_or(1.0),
        attention_scale: factor(k, "attention_multiplier", "attention.scale")?,
        residual_scale: factor(k, "residual_multiplier", "residual_scale")?.unwrap_or(1.0),
        logit_divisor: factor(k, "logits_scaling", "logit_scale")?.unwrap_or(1.0),
    })
}

/// Fills in what follows from Granite 4's config, and gives for each layer whether it attends.
fn settle_hybrid(k: &mut Keys) -> Result<Vec<bool>, Error> {
    let usual =
        [(MAMBA.heads, 128), (MAMBA.groups, 1), (MAMBA.state_dim, 256), (SHARED.0, 1024), (EXPERTS[0], 8)];
    for (name, value) in usual {
        k.assume(name, value);
    }
    let size = |name| Ok::<_, Error>(k.config_only::<usize>(name)?.unwrap_or(0));
    let inner = k.config_only::<usize>("mamba_expand")?.unwrap_or(2) * size("hidden_size")?;
    let head_dim = inner.checked_div(size(MAMBA.heads)?);
    let is_dense = size(EXPERTS[0])? == 0;
    let attends = |kind: &String| match kind.as_str() {
        "attention" | "full_attention" => Ok(true),
        "mamba" | "linear_attention" => Ok(false),
        other => Err(Error::unsupported(format!("a layer of the kind {other:?}"))),
    };
    let kinds: Vec<String> = k.config_only("layer_types")?.unwrap_or_default();
    let attends = kinds.iter().map(attends).collect::<Result<Vec<_>, _>>()?;
    k.replace(MAMBA.head_dim, head_dim);
    if is_dense {
        k.replace("intermediate_size", k.raw(SHARED.0).clone());
        // As in llama.cpp's converter.
        if !attends.contains(&false) {
            k.set_architecture("granite");
        }
    }
    Ok(attends)
}

fn experts(k: &mut Keys, width: usize) -> Result<Option<(Mixture, usize)>, Error> {
    let shared_width = k.up_to(SHARED.0, SHARED.1, MAX_WIDTH)?;
    if k.get_or(EXPERTS[0], "expert_count", 0_usize)? == 0 {
        k.optional::<usize>(EXPERTS[1], "expert_used_count")?;
        return Ok(None);
    }
    let [experts, chosen] = Mixture::counts(k, EXPERTS)?;
    Ok(Some((Mixture { experts, chosen, width }, shared_width)))
}

/// A GGUF file has 0, or nothing, for a factor that is not in use.
fn factor(k: &mut Keys, config: &str, gguf: &str) -> Result<Option<f32>, Error> {
    k.assume(config, 1.0);
    match k.optional(config, gguf)? {
        Some(0.0) if !k.is_gguf() => Err(k.invalid(config, gguf, 0, "above 0")),
        given => Ok(given.filter(|factor| *factor != 0.0)),
    }
}
