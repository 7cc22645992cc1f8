//! The settings, from either file. Published configs leave out all that equal the defaults of transformers.

use hf2q_graph::{Mask, Pairs, Rope};

use crate::Error;
use crate::blocks::{Gating, Trunk, windows};
use crate::heads::Heads;
use crate::keys::{Keys, MAX_WIDTH};
use crate::rope::{self, RopeSettings};

const DEFAULTS: [(&str, usize); 9] = [
    ("vocab_size", 262_208),
    ("hidden_size", 2304),
    ("intermediate_size", 9216),
    ("num_hidden_layers", 26),
    ("num_attention_heads", 8),
    ("num_key_value_heads", 4),
    ("head_dim", 256),
    ("query_pre_attn_scalar", 256),
    ("sliding_window", 4096),
];
/// Each layer of this many has no window.
const PERIOD: usize = 6;
/// A GGUF file of the 27B model is told by this alone.
const LAYERS_OF_27B: usize = 62;

pub struct Gemma3 {
    pub trunk: Trunk,
    pub heads: Heads,
    pub ffn: usize,
    pub masks: Vec<Mask>,
    pub full_rope: RopeSettings,
    pub sliding_rope: Rope,
    pub attention_scale: f32,
    pub soft_cap: Option<f32>,
}

pub fn config(k: &mut Keys) -> Result<Gemma3, Error> {
    for (name, default) in DEFAULTS {
        k.assume(name, default);
    }
    k.assume("tie_word_embeddings", true);
    Gating::GELU.require(k, "hidden_activation")?;
    let trunk = Trunk::read(k, 131_072)?;
    let heads = Heads::read(k, trunk.hidden, None)?;
    Ok(Gemma3 {
        trunk,
        heads,
        ffn: k.count("intermediate_size", "feed_forward_length", None, MAX_WIDTH)?,
        masks: masks(k, trunk.layers)?,
        full_rope: full_rope(k, heads.dim, trunk.context)?,
        sliding_rope: sliding_rope(k, heads.dim)?,
        attention_scale: attention_scale(k, trunk, heads)?,
        soft_cap: k.optional("final_logit_softcapping", "final_logit_softcapping")?.filter(|cap| *cap > 0.0),
    })
}

fn masks(k: &mut Keys, layers: usize) -> Result<Vec<Mask>, Error> {
    let period = k.config_only("sliding_window_pattern")?.unwrap_or(PERIOD);
    let slides = windows::pattern(k, layers)?.unwrap_or_else(|| windows::all_but_every(period, layers));
    if slides != windows::all_but_every(PERIOD, layers) {
        k.record(windows::PATTERN, slides.clone());
    }
    Ok(windows::masks(windows::size(k)?, &slides))
}

/// The published configs give these settings as those of the only rope.
fn full_rope(k: &mut Keys, dim: usize, context: usize) -> Result<RopeSettings, Error> {
    for name in ["rope_type", "rope_theta", "factor"] {
        let value = k.raw(&format!("rope_parameters.full_attention.{name}")).clone();
        if !value.is_null() {
            k.replace(&format!("rope_parameters.{name}"), value);
        }
    }
    k.assume("rope_parameters.rope_theta", 1e6);
    RopeSettings::read(k, Pairs::Halves, dim, context)
}

fn sliding_rope(k: &mut Keys, dim: usize) -> Result<Rope, Error> {
    k.require("rope_parameters.sliding_attention.rope_type", "", "default".to_owned())?;
    let older = k.config_only("rope_local_base_freq")?.unwrap_or(1e4);
    let base = k.get_or("rope_parameters.sliding_attention.rope_theta", "rope.freq_base_swa", older)?;
    rope::finite(Rope::new(Pairs::Halves, dim, base))
}

/// llama.cpp's files do not state it, so it is recorded only where their rule would give another.
fn attention_scale(k: &mut Keys, trunk: Trunk, heads: Heads) -> Result<f32, Error> {
    const KEYS: (&str, &str) = ("query_pre_attn_scalar", "attention.scale");
    let of = |size: f32| f64::from(size).powf(-0.5) as f32;
    let usual =
        of(if trunk.layers == LAYERS_OF_27B { trunk.hidden.div_ceil(heads.q) } else { heads.dim } as f32);
    let scale = match k.peek::<f32>(KEYS.0, KEYS.1)? {
        Some(0.0) if !k.is_gguf() => return Err(k.invalid(KEYS.0, KEYS.1, 0, "above 0")),
        None | Some(0.0) => usual,
        Some(scale) if k.is_gguf() => scale,
        Some(size) => of(size),
    };
    Ok(if scale == usual { scale } else { k.record(KEYS.1, scale) })
}
