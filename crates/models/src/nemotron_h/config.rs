//! The settings, from either file. The defaults are those of transformers.

use std::iter::zip;

use crate::Error;
use crate::blocks::{MambaNames, MambaSettings, SigmoidRouter, Trunk, count_draft_blocks};
use crate::heads::Heads;
use crate::keys::{Keys, MAX_WIDTH};
use crate::rope::{CHANNELS, RopeSettings};

pub const WITH_EXPERTS: &str = "nemotron_h_moe";
const WIDTHS: &str = "feed_forward_length";
#[rustfmt::skip]
const MAMBA: MambaNames = MambaNames {
    heads: "mamba_num_heads", head_dim: "mamba_head_dim", groups: "n_groups", state_dim: "ssm_state_size",
    taps: "conv_kernel", conv_bias: "use_conv_bias",
};
/// transformers prefers the second name of each.
const OLDER_NAMES: [(&str, &str); 4] = [
    (MAMBA.groups, "mamba_n_groups"),
    (MAMBA.taps, "mamba_d_conv"),
    (MAMBA.conv_bias, "mamba_conv_bias"),
    ("time_step_limit", "mamba_dt_limit"),
];
/// Settings of the publisher's code that are for training or for its kernels, or that other sizes overrule.
const IDLE: &str = "chunk_size expand intermediate_size mamba_num_groups mamba_state_dim moe_shared_expert_overlap \
    mtp_hybrid_override_pattern mtp_layers_block_type norm_eps num_logits_to_keep num_query_groups \
    rescale_prenorm_residual residual_in_fp32 time_step_floor time_step_max time_step_min time_step_rank use_mamba_kernels";

#[derive(Clone, Copy, PartialEq)]
pub enum LayerKind {
    Mamba,
    Attention,
    /// One network, of this width.
    Dense(usize),
    Experts,
}

pub struct NemotronH {
    /// Its layers leave out a GGUF file's MTP block.
    pub trunk: Trunk,
    pub kinds: Vec<LayerKind>,
    pub heads: Heads,
    pub mamba: MambaSettings,
    pub experts: Option<ExpertSettings>,
    pub ffn_bias: bool,
}

#[derive(Clone, Copy)]
pub struct ExpertSettings {
    pub router: SigmoidRouter,
    pub shared_width: usize,
    /// The width of the routed experts' input and output, if it is not the model's.
    pub latent: Option<usize>,
}

pub fn config(k: &mut Keys) -> Result<NemotronH, Error> {
    let listed = listed_kinds(k)?;
    if listed.contains(&LayerKind::Experts) {
        k.set_architecture(WITH_EXPERTS);
    }
    for name in IDLE.split_whitespace() {
        k.pass_over(name, "");
    }
    for (usual, older) in OLDER_NAMES {
        if !k.raw(older).is_null() {
            k.replace(usual, k.raw(older).clone());
        }
    }
    k.require("mlp_hidden_act", "", "relu2".to_owned())?;
    k.require("mamba_hidden_act", "", "silu".to_owned())?;
    k.require("use_bias", "", false)?;
    k.replace("num_hidden_layers", listed.len());
    k.respell("head_dim", "attention_head_dim");
    k.assume("head_dim", 128);
    let mut trunk = Trunk::read(k, 4096)?;
    if k.is_gguf() {
        count_draft_blocks(k, &mut trunk, "", |_| None)?;
    }
    const RMS_EPS: &str = "attention.layer_norm_rms_epsilon";
    let eps = k.get_or("layer_norm_epsilon", "attention.layer_norm_epsilon", 1e-5)?;
    trunk.eps = k.get_or("", RMS_EPS, eps)?;

    let attends = (0..trunk.layers).map(|layer| listed.get(layer) == Some(&LayerKind::Attention)).collect();
    let (attends, heads) = Heads::in_some_layers(k, trunk.hidden, attends, Some(8))?;
    // There is no rope, but llama.cpp's files describe one.
    RopeSettings::base(k)?;
    k.get_or("", CHANNELS, trunk.hidden / heads.q)?;
    k.record("rope.scaling.finetuned", false);
    let experts = (k.architecture() == WITH_EXPERTS).then(|| experts(k)).transpose()?;
    let kinds = if k.is_gguf() { stored_kinds(k, &attends, experts.is_some())? } else { listed };
    let width = |kind: &LayerKind| match (kind, experts) {
        (LayerKind::Experts, Some(experts)) => Ok(experts.router.mixture.width),
        (&LayerKind::Dense(width @ 1..=MAX_WIDTH), None) => Ok(width),
        (LayerKind::Mamba | LayerKind::Attention, _) => Ok(0),
        _ => Err(Error::unsupported("a dense layer of no usable width, or beside layers with experts")),
    };
    k.record(WIDTHS, kinds.iter().map(width).collect::<Result<Vec<_>, _>>()?);
    let mamba = MambaSettings::read(k, &MAMBA)?;
    Ok(NemotronH { trunk, kinds, heads, mamba, experts, ffn_bias: k.is_on("mlp_bias")? })
}

/// The publisher gives a letter for each layer, and transformers saves a name.
fn listed_kinds(k: &Keys) -> Result<Vec<LayerKind>, Error> {
    const PATTERN: &str = "hybrid_override_pattern";
    let letters = k.config_only::<String>(PATTERN)?.map(|all| all.chars().map(String::from).collect());
    let names: Option<Vec<String>> = k.config_only("layers_block_type")?.or(k.config_only("layer_types")?);
    let Some(names) = names.or(letters) else {
        return if k.is_gguf() { Ok(Vec::new()) } else { Err(k.missing(PATTERN, "")) };
    };
    let kind = |name: &String| match name.as_str() {
        "M" | "mamba" | "linear_attention" => Ok(LayerKind::Mamba),
        "*" | "attention" | "full_attention" => Ok(LayerKind::Attention),
        "E" | "moe" => Ok(LayerKind::Experts),
        "-" | "mlp" => Ok(LayerKind::Dense(k.config_only("intermediate_size")?.unwrap_or(21_504))),
        other => Err(Error::unsupported(format!("a layer of the kind {other:?}"))),
    };
    names.iter().map(kind).collect()
}

/// A GGUF file gives a layer key heads, a feed-forward width, or neither.
fn stored_kinds(k: &Keys, attends: &[bool], has_experts: bool) -> Result<Vec<LayerKind>, Error> {
    let widths = k.by_layer("", WIDTHS, attends.len())?.ok_or_else(|| k.missing("", WIDTHS))?;
    let kind = |(width, &attends)| match width {
        0 if attends => LayerKind::Attention,
        0 => LayerKind::Mamba,
        _ if has_experts => LayerKind::Experts,
        _ => LayerKind::Dense(width),
    };
    Ok(zip(widths, attends).map(kind).collect())
}

fn experts(k: &mut Keys) -> Result<ExpertSettings, Error> {
    const SHARED: (&str, &str) = ("moe_shared_expert_intermediate_size", "expert_shared_feed_forward_length");
    const LATENT: &str = "moe_latent_size";
    k.get_or("n_shared_experts", "expert_shared_count", 1_usize)?;
    let is_latent = k.peek::<usize>(LATENT, LATENT)?.is_some_and(|width| width > 0);
    Ok(ExpertSettings {
        router: SigmoidRouter::read(k)?,
        shared_width: k.count(SHARED.0, SHARED.1, None, MAX_WIDTH)?,
        latent: is_latent.then(|| k.count(LATENT, LATENT, None, MAX_WIDTH)).transpose()?,
    })
}
