//! The settings, from either file. The defaults are those of transformers.

use hf2q_graph::{Mask, Pairs, Rope};

use super::classifier::{Classifier, activation_named};
use crate::bert::EncoderTrunk;
use crate::blocks::{Trunk, windows};
use crate::keys::Keys;
use crate::outline::Pooling;
use crate::{Error, rope};

/// The first layer of every this many has no window.
const PERIOD: usize = 3;

pub struct ModernBert {
    pub trunk: EncoderTrunk,
    pub pooling: Pooling,
    pub classifier: Option<Classifier>,
    pub masks: Vec<Mask>,
    pub full_rope: Rope,
    pub sliding_rope: Rope,
}

pub fn config(k: &mut Keys) -> Result<ModernBert, Error> {
    // The published configs also have a `layer_norm_eps`, which transformers does not read.
    let eps = k.config_only::<f32>("norm_eps")?.unwrap_or(1e-5);
    k.replace("layer_norm_eps", eps);
    for bias in ["norm_bias", "attention_bias", "mlp_bias"] {
        k.require(bias, "", false)?;
    }
    k.require("rope_parameters.rope_type", "", "default".to_owned())?;
    k.record("rope.scaling.type", "none".to_owned());
    let activation =
        activation_named(&k.get_or("hidden_activation", "hidden_activation", "gelu".to_owned())?)?;
    let trunk = EncoderTrunk::read(k, 8192, activation)?;
    // llama.cpp's files have this too.
    k.record("attention.layer_norm_rms_epsilon", trunk.eps);
    let classifier = Classifier::read(k, trunk.hidden)?;
    let dim = trunk.hidden / trunk.heads;
    k.require("", "rope.dimension_count", dim)?;
    Ok(ModernBert {
        pooling: match &classifier {
            Some(classifier) => classifier.pooling,
            None => Pooling::read(k)?.unwrap_or(Pooling::Mean),
        },
        classifier,
        masks: masks(k, trunk.layers)?,
        full_rope: layer_rope(k, "full_attention", ["global_rope_theta", "rope.freq_base"], 160_000.0, dim)?,
        sliding_rope: layer_rope(
            k,
            "sliding_attention",
            ["local_rope_theta", "rope.freq_base_swa"],
            10_000.0,
            dim,
        )?,
        trunk,
    })
}

fn masks(k: &mut Keys, layers: usize) -> Result<Vec<Mask>, Error> {
    const EVERY: &str = "global_attn_every_n_layers";
    let by_period =
        |period: usize| (0..layers).map(|layer| !layer.is_multiple_of(period)).collect::<Vec<_>>();
    // A GGUF file has either the period or a list under the one key.
    let period = match k.gguf_only(windows::PATTERN) {
        Ok(Some(period)) => Some(period),
        _ => k.config_only(EVERY)?,
    };
    if period == Some(0) {
        return Err(k.invalid(EVERY, windows::PATTERN, 0, "at least 1"));
    }
    let listed = match period {
        Some(_) if k.is_gguf() => None,
        _ => Trunk::kinds(k, "sliding_attention", windows::PATTERN, layers)?,
    };
    let period = period.unwrap_or(PERIOD);
    let slides = listed.unwrap_or(by_period(period));
    if slides == by_period(period) {
        k.record(windows::PATTERN, period);
    } else {
        k.record(windows::PATTERN, slides.clone());
    }
    k.assume("local_attention", 128);
    let width = k.count("local_attention", windows::SIZE.1, None, u32::MAX as usize)?;
    Ok(slides.iter().map(|&slides| if slides { Mask::Around(width / 2) } else { Mask::Whole }).collect())
}

/// The rope of one `kind` of layer. `names` are those of its base in an older config and in a GGUF file.
fn layer_rope(k: &mut Keys, kind: &str, names: [&str; 2], default: f32, dim: usize) -> Result<Rope, Error> {
    k.require(&format!("rope_parameters.{kind}.rope_type"), "", "default".to_owned())?;
    let older = k.config_only(names[0])?.unwrap_or(default);
    let base = k.get_or(&format!("rope_parameters.{kind}.rope_theta"), names[1], older)?;
    rope::finite(Rope::new(Pairs::Halves, dim, base))
}
