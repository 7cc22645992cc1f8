//! The settings, from either file. The defaults are those of transformers.

use hf2q_graph::{Pairs, Score};

use crate::Error;
use crate::blocks::{Mixture, Trunk};
use crate::heads::Heads;
use crate::keys::{Keys, MAX_LAYERS, MAX_WIDTH};
use crate::rope::RopeSettings;

const MAX_TAPS: usize = 64;
const WIDTH: (&str, &str) = ("intermediate_size", "feed_forward_length");

pub struct Lfm2 {
    pub trunk: Trunk,
    /// For each layer, whether it is attention and not a convolution.
    pub attends: Vec<bool>,
    pub heads: Heads,
    pub rope: RopeSettings,
    pub taps: usize,
    pub ffn: usize,
    pub mixture: Option<Mixture>,
    /// The first layers have no experts.
    pub dense_layers: usize,
}

pub fn config(k: &mut Keys) -> Result<Lfm2, Error> {
    const TAPS: (&str, &str) = ("conv_L_cache", "shortconv.l_cache");
    let eps = k.config_only::<f32>("norm_eps")?.unwrap_or(1e-5);
    k.replace("rms_norm_eps", eps);
    if let Some(tied) = k.config_only::<bool>("tie_embedding")? {
        k.replace("tie_word_embeddings", tied);
    }
    k.assume("tie_word_embeddings", true);
    k.assume("rope_parameters.rope_theta", 1e6);
    k.require("conv_bias", "", false)?;
    let trunk = Trunk::read(k, 128_000)?;
    let (attends, heads) = attention(k, trunk)?;
    let rope = RopeSettings::read(k, Pairs::Halves, heads.dim, trunk.context)?;
    let taps = k.count(TAPS.0, TAPS.1, Some(3), MAX_TAPS)?;
    if taps == 1 {
        return Err(k.invalid(TAPS.0, TAPS.1, 1, "at least 2"));
    }
    if k.architecture() == "lfm2" {
        let ffn = adjusted_width(k)?;
        return Ok(Lfm2 {
            trunk,
            attends,
            heads,
            rope,
            taps,
            ffn,
            mixture: None,
            dense_layers: trunk.layers,
        });
    }
    Mixture::require_score(k, Score::Sigmoid)?;
    k.require("use_expert_bias", "", true)?;
    k.require("norm_topk_prob", "", true)?;
    k.require("routed_scaling_factor", "", 1.0)?;
    k.assume("num_dense_layers", 2);
    let ffn = k.count(WIDTH.0, WIDTH.1, None, MAX_WIDTH)?;
    let mixture = Some(Mixture::read(k, ["num_experts", "num_experts_per_tok", "moe_intermediate_size"])?);
    let dense_layers = k.up_to("num_dense_layers", "leading_dense_block_count", MAX_LAYERS)?;
    Ok(Lfm2 { trunk, attends, heads, rope, taps, ffn, mixture, dense_layers })
}

/// Which layers attend, and their heads.
fn attention(k: &mut Keys, trunk: Trunk) -> Result<(Vec<bool>, Heads), Error> {
    let numbers: Option<Vec<usize>> = k.config_only("full_attn_idxs")?;
    let is_numbered = |layer| numbers.as_ref().is_none_or(|numbers| numbers.contains(&layer));
    let listed = match Trunk::kinds(k, "conv", "", trunk.layers)? {
        Some(convolves) => convolves.iter().map(|convolves| !convolves).collect(),
        None => (0..trunk.layers).map(is_numbered).collect(),
    };
    Heads::in_some_layers(k, trunk.hidden, listed, Some(8))
}

/// A dense model's config gives the width before it is cut to two thirds, scaled and rounded up.
fn adjusted_width(k: &mut Keys) -> Result<usize, Error> {
    const FACTOR: &str = "block_ffn_dim_multiplier";
    let given = k.peek::<usize>(WIDTH.0, WIDTH.1)?;
    let mut width = k.config_only("block_ff_dim")?.or(given).ok_or_else(|| k.missing(WIDTH.0, WIDTH.1))?;
    let factor = if k.states(FACTOR) { k.config_only::<f32>(FACTOR)? } else { Some(1.0) };
    let multiple = k.config_only::<usize>("block_multiple_of")?.unwrap_or(256);
    if k.config_only("block_auto_adjust_ff_dim")?.unwrap_or(!k.is_gguf()) {
        width = 2 * width / 3;
        if let Some(factor) = factor {
            width = ((factor * width as f32) as usize).checked_next_multiple_of(multiple).unwrap_or(0);
        }
    }
    if !(1..=MAX_WIDTH).contains(&width) {
        return Err(k.invalid(WIDTH.0, WIDTH.1, width, format!("from 1 to {MAX_WIDTH}")));
    }
    Ok(k.record(WIDTH.1, width))
}
