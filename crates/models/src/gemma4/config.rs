//! The settings, from either file. The defaults are those of transformers.

use hf2q_graph::{Mask, Pairs, Rope};

use crate::Error;
use crate::blocks::{Gating, Mixture, Trunk, windows};
use crate::class::Class;
use crate::heads::{Heads, KV_HEADS, MAX_HEAD_DIM};
use crate::keys::{Keys, MAX_WIDTH};
use crate::rope::{self, RopeSettings};

pub const ASSISTANT: Class = Class {
    name: "Gemma4AssistantForCausalLM",
    model_type: "gemma4_assistant",
    architecture: "gemma4-assistant",
};

#[derive(Debug)]
pub struct Gemma4 {
    pub trunk: Trunk,
    pub layers: Vec<LayerConfig>,
    pub sliding_rope: Rope,
    pub full_rope: RopeSettings,
    /// Whether a full layer may take its values from its key matrix.
    pub keys_as_values: bool,
    pub mixture: Option<Mixture>,
    /// The width of each layer's own embedding, or 0.
    pub per_layer: usize,
    pub soft_cap: Option<f32>,
}

#[derive(Clone, Copy, Debug)]
pub struct LayerConfig {
    pub mask: Mask,
    pub heads: Heads,
    pub ffn: usize,
    /// The earlier layer whose keys and values it reads, if it makes none.
    pub borrows_from: Option<usize>,
}

pub fn config(k: &mut Keys) -> Result<Gemma4, Error> {
    k.assume("tie_word_embeddings", true);
    // The 12B model's class differs only in these defaults.
    if k.is_config_of("gemma4_unified") || k.is_config_of("gemma4_unified_text") {
        k.assume("hidden_size_per_layer_input", 0);
        k.assume("sliding_window", 1024);
        k.assume("max_position_embeddings", 262_144);
    }
    k.assume("hidden_size_per_layer_input", 256);
    k.respell("moe_intermediate_size", "expert_intermediate_size");
    Gating::GELU.require(k, "hidden_activation")?;
    let trunk = Trunk::read(k, 131_072)?;
    let slides = slides(k, trunk.layers)?;
    lift_full_layers(k, &slides)?;
    let dims = [head_dim(k, "global_head_dim", "", 512)?, head_dim(k, "head_dim", "_swa", 256)?];
    let has_experts = k.is_on("enable_moe_block")? || k.gguf_only("expert_count")?.unwrap_or(0_usize) > 0;
    let experts = ["num_experts", "top_k_experts", "moe_intermediate_size"];
    for unused_if_dense in experts {
        k.pass_over(unused_if_dense, "");
    }
    Ok(Gemma4 {
        trunk,
        layers: layers(k, &slides, dims)?,
        sliding_rope: sliding_rope(k, dims[1])?,
        full_rope: full_rope(k, dims[0])?,
        keys_as_values: k.config_only("attention_k_eq_v")?.unwrap_or(k.is_gguf()),
        mixture: has_experts.then(|| Mixture::read(k, experts)).transpose()?,
        per_layer: k.up_to(
            "hidden_size_per_layer_input",
            "embedding_length_per_layer_input",
            MAX_HEAD_DIM,
        )?,
        soft_cap: Some(k.get_or("final_logit_softcapping", "final_logit_softcapping", 0.0)?)
            .filter(|cap| *cap > 0.0),
    })
}

fn slides(k: &mut Keys, layers: usize) -> Result<Vec<bool>, Error> {
    let usual = || (1..=layers).map(|number| !number.is_multiple_of(6) && number != layers).collect();
    let slides = Trunk::kinds(k, "sliding_attention", windows::PATTERN, layers)?.unwrap_or_else(usual);
    Ok(k.record(windows::PATTERN, slides))
}

/// A recent config lists each full layer's sizes, where the published ones have two `global` settings.
/// A full layer that the list leaves out is found by the shapes of its tensors.
fn lift_full_layers(k: &mut Keys, slides: &[bool]) -> Result<(), Error> {
    const LIST: &str = "per_layer_config";
    const SIZES: [&str; 2] = ["head_dim", "num_key_value_heads"];
    if let Some(listed) = k.raw(LIST).as_object().cloned() {
        let full = listed.values().next().cloned().unwrap_or_default();
        for (number, sizes) in &listed {
            let is_full = number.parse().ok().and_then(|layer: usize| slides.get(layer)) == Some(&false);
            let has_only_sizes = sizes
                .as_object()
                .is_some_and(|sizes| sizes.keys().all(|name| SIZES.contains(&name.as_str())));
            if !is_full || !has_only_sizes || *sizes != full {
                return Err(k.uncomputed(&format!("{LIST}.{number}"), "", sizes));
            }
        }
        k.assume("global_head_dim", full[SIZES[0]].clone());
        k.respell("global_head_dim", "head_dim");
        k.assume("full_key_value_heads", full[SIZES[1]].clone());
    }
    k.pass_over("num_global_key_value_heads", "");
    if k.is_on("attention_k_eq_v")? {
        k.respell("full_key_value_heads", "num_global_key_value_heads");
    }
    Ok(())
}

/// The size of keys and of values, all of whose channels the rope covers.
fn head_dim(k: &mut Keys, config: &str, suffix: &str, default: usize) -> Result<usize, Error> {
    let key = format!("attention.key_length{suffix}");
    let dim = k.count(config, &key, Some(default), MAX_HEAD_DIM)?;
    if !dim.is_multiple_of(2) {
        return Err(k.invalid(config, &key, dim, "even, since the rope turns pairs of channels"));
    }
    for same in ["attention.value_length", rope::CHANNELS].map(|name| format!("{name}{suffix}")) {
        let found = k.get_or(config, &same, dim)?;
        if found != dim {
            return Err(k.invalid(config, &same, found, format!("{dim}, the size of a key")));
        }
    }
    Ok(dim)
}

fn layers(k: &mut Keys, slides: &[bool], dims: [usize; 2]) -> Result<Vec<LayerConfig>, Error> {
    const SHARED: (&str, &str) = ("num_kv_shared_layers", "attention.shared_kv_layers");
    let window = k.count(windows::SIZE.0, windows::SIZE.1, Some(512), u32::MAX as usize)?;
    let q = Heads::queries(k)?;
    let shared = k.up_to(SHARED.0, SHARED.1, slides.len())?;
    let unshared = slides.len() - shared;
    let kv = key_heads(k, slides, q)?;
    let ffn = ffn_widths(k, slides.len(), unshared)?;
    let layer = |(index, &slide): (usize, &bool)| {
        // An assistant's layers all read another model's KV caches.
        let abroad = (k.architecture() == ASSISTANT.architecture).then_some(index);
        let lender = || abroad.or(slides[..unshared].iter().rposition(|other| *other == slide));
        let too_many =
            || k.invalid(SHARED.0, SHARED.1, shared, "few enough to leave a layer of each kind unshared");
        Ok(LayerConfig {
            mask: if slide { Mask::Window(window) } else { Mask::Causal },
            heads: Heads { q, kv: kv[index], dim: dims[usize::from(slide)] },
            ffn: ffn[index],
            borrows_from: (index >= unshared).then(|| lender().ok_or_else(too_many)).transpose()?,
        })
    };
    slides.iter().enumerate().map(layer).collect()
}

fn key_heads(k: &mut Keys, slides: &[bool], q: usize) -> Result<Vec<usize>, Error> {
    let mut heads: Vec<usize> =
        k.by_layer(KV_HEADS.0, KV_HEADS.1, slides.len())?.unwrap_or(vec![4; slides.len()]);
    let full = k.config_only("full_key_value_heads")?;
    for (heads, _) in heads.iter_mut().zip(slides).filter(|(_, slide)| !**slide) {
        *heads = full.unwrap_or(*heads);
    }
    match heads.iter().find(|heads| !q.is_multiple_of(**heads)) {
        Some(heads) => {
            Err(k.invalid(KV_HEADS.0, KV_HEADS.1, heads, format!("a divisor of the {q} query heads")))
        }
        None => Ok(k.record_by_layer(KV_HEADS.1, heads, full.is_some())),
    }
}

fn ffn_widths(k: &mut Keys, layers: usize, unshared: usize) -> Result<Vec<usize>, Error> {
    const KEYS: (&str, &str) = ("intermediate_size", "feed_forward_length");
    let mut widths: Vec<usize> =
        k.by_layer(KEYS.0, KEYS.1, layers)?.ok_or_else(|| k.missing(KEYS.0, KEYS.1))?;
    let doubles = k.is_on("use_double_wide_mlp")?;
    if doubles {
        for width in widths[unshared..].iter_mut() {
            *width *= 2;
        }
    }
    match widths.iter().find(|width| !(1..=MAX_WIDTH).contains(width)) {
        Some(width) => Err(k.invalid(KEYS.0, KEYS.1, width, format!("from 1 to {MAX_WIDTH}"))),
        None => Ok(k.record_by_layer(KEYS.1, widths, doubles)),
    }
}

/// The base of one kind of layer's rope, which must be of the type `ty` and not scaled.
fn rope_base(k: &mut Keys, kind: &str, ty: &str, gguf: &str, default: f32) -> Result<f32, Error> {
    let given: Option<String> = k.config_only(&format!("rope_parameters.{kind}.rope_type"))?;
    if given.is_some_and(|given| given != ty) {
        return Err(Error::unsupported(format!("a rope other than the {ty:?} one in {kind} layers")));
    }
    k.require(&format!("rope_parameters.{kind}.factor"), "", 1.0)?;
    k.get_or(&format!("rope_parameters.{kind}.rope_theta"), gguf, default)
}

fn sliding_rope(k: &mut Keys, dim: usize) -> Result<Rope, Error> {
    let base = rope_base(k, "sliding_attention", "default", "rope.freq_base_swa", 1e4)?;
    rope::finite(Rope::new(Pairs::Halves, dim, base))
}

/// Only the fastest pairs turn. A GGUF file stills the others by dividing their frequencies by a huge number.
fn full_rope(k: &mut Keys, dim: usize) -> Result<RopeSettings, Error> {
    let base = rope_base(k, "full_attention", "proportional", "rope.freq_base", 1e6)?;
    let usual_share = if k.states("rope_parameters.full_attention") { 1.0 } else { 0.25 };
    let share = k.config_only("rope_parameters.full_attention.partial_rotary_factor")?.unwrap_or(usual_share);
    let turning = (dim as f32 * share / 2.0) as usize;
    let divisors = (0..dim / 2).map(|pair| if pair < turning { 1.0 } else { 1e30 }).collect();
    let divisors = if k.is_gguf() { None } else { Some(divisors) };
    Ok(RopeSettings::fixed(Rope::new(Pairs::Halves, dim, base), divisors))
}
