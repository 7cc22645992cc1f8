//! The settings, from either file. The defaults are those of transformers.

use hf2q_graph::Pairs;

use crate::Error;
use crate::blocks::{FeedForwardSettings, Trunk};
use crate::embedding::verdict::Verdict;
use crate::heads::Heads;
use crate::keys::Keys;
use crate::outline::Pooling;
use crate::rope::RopeSettings;

const MAX_FEATURES: usize = 64;

#[derive(Debug)]
pub struct Qwen3 {
    pub trunk: Trunk,
    pub heads: Heads,
    pub rope: RopeSettings,
    pub ffn: FeedForwardSettings,
    /// Whether queries and keys are normalised, as they are since Qwen3.
    pub normed: bool,
    pub attention_bias: bool,
    /// How many of the first layers are followed by a feature of the image tower.
    pub features: usize,
    pub verdict: Option<Verdict>,
}

pub fn config(k: &mut Keys) -> Result<Qwen3, Error> {
    let normed = k.architecture().starts_with("qwen3");
    let has_experts = k.architecture().ends_with("moe");
    let sees = k.architecture().starts_with("qwen3vl");
    if sees {
        k.assume("rope_parameters.rope_theta", 5e5);
    }
    if normed && !has_experts {
        k.assume("head_dim", 128);
    }
    let verdict = if k.architecture() == "qwen3" { Verdict::read(k)? } else { None };
    let trunk = Trunk::read_as(k, 32_768, verdict.map(|_| Pooling::Verdict))?;
    refuse_window(k, trunk.layers, has_experts)?;
    let heads = Heads::read(k, trunk.hidden, None)?;
    let rope = RopeSettings::read(k, Pairs::Halves, heads.dim, trunk.context)?;
    Ok(Qwen3 {
        trunk,
        heads,
        rope: if sees { rope.on_three_axes(k, [24, 20, 20])? } else { rope },
        ffn: if has_experts { mixture(k, normed)? } else { FeedForwardSettings::dense(k)? },
        normed,
        verdict,
        attention_bias: k.is_on("attention_bias")?,
        features: if sees { features(k, trunk.layers)? } else { 0 },
    })
}

fn features(k: &mut Keys, layers: usize) -> Result<usize, Error> {
    const COUNT: &str = "n_deepstack_layers";
    let listed: Vec<usize> = k.config_only("vision_config.deepstack_visual_indexes")?.unwrap_or_default();
    k.assume(COUNT, listed.len());
    k.up_to(COUNT, COUNT, layers.min(MAX_FEATURES))
}

/// Qwen2 has a shared expert. Unless a GGUF file says otherwise, only Qwen3 normalises the experts' shares.
fn mixture(k: &mut Keys, is_qwen3: bool) -> Result<FeedForwardSettings, Error> {
    const NORMALISE: &str = "expert_weights_norm";
    let always = k.architecture() == "qwen3vlmoe";
    // The second is Ollama's name for it.
    let given = k.peek("norm_topk_prob", NORMALISE)?.or(k.gguf_only("norm_top_k_prob")?);
    let normalise = given.unwrap_or(is_qwen3 && k.is_gguf()) || always;
    if normalise != is_qwen3 {
        k.record(NORMALISE, normalise);
    }
    FeedForwardSettings::mixture(k, normalise, !is_qwen3)
}

/// No published model turns its window on, and a GGUF file cannot say which layers have it.
fn refuse_window(k: &Keys, layers: usize, has_experts: bool) -> Result<(), Error> {
    let is_null = k.states("sliding_window") && k.raw("sliding_window").is_null();
    let is_on = k.is_on("use_sliding_window")? && !is_null;
    if is_on && (has_experts || k.config_only("max_window_layers")?.unwrap_or(28) < layers) {
        return Err(Error::unsupported("a sliding window (`use_sliding_window`)"));
    }
    Ok(())
}
