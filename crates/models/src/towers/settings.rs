//! The settings that every tower has, from a checkpoint's files or from a projector's keys.

use std::path::Path;

use hf2q_formats::json;
use hf2q_vision::Interpolation;
use serde_json::Value as Json;

use crate::Error;
use crate::heads::{MAX_HEAD_DIM, MAX_HEADS};
use crate::keys::{Keys, MAX_LAYERS, MAX_WIDTH};

/// The files with the settings of a checkpoint's image processor. The first that has any wins.
pub const PROCESSOR_FILES: [&str; 2] = ["processor_config.json", "preprocessor_config.json"];
/// The name under which those settings are put beside the config's.
pub const PROCESSOR: &str = "image_processor";
pub const PATCH_MATRIX: &str = "v.patch_embd.weight";
pub const POSITIONS: &str = "v.position_embd.weight";
pub const LEAST_PIXELS: &str = "vision.image_min_pixels";
pub const MOST_PIXELS: &str = "vision.image_max_pixels";
pub const MAX_AREA: usize = 1 << 28;
pub const MAX_MERGE: usize = 8;
pub const MAX_PATCH: usize = 64;
const USUAL_ROPE_BASE: f32 = 1e4;

pub fn processor(folder: Option<&Path>) -> Result<Option<Json>, Error> {
    let read = |name| {
        folder
            .map(|folder| folder.join(name))
            .filter(|path| path.exists())
            .map(|path| json::read::<Json>(&path))
    };
    let nested = read(PROCESSOR_FILES[0]).transpose()?.and_then(|all| all.get(PROCESSOR).cloned());
    Ok(nested.map(Ok).or_else(|| read(PROCESSOR_FILES[1])).transpose()?.filter(Json::is_object))
}

#[derive(Clone, Copy)]
pub struct TowerShape {
    pub layers: usize,
    pub width: usize,
    pub ffn: usize,
    pub heads: usize,
    pub patch: usize,
    /// The width of the text model.
    pub output: usize,
    pub eps: f32,
}

impl TowerShape {
    /// `names` are those of the layers and the heads in `vision_config`. `usual` are transformers' defaults for
    /// the layers, the width, the network's width and the heads.
    pub fn read(k: &mut Keys, names: [&str; 2], usual: [usize; 4]) -> Result<Self, Error> {
        let mut count = |config: &str, gguf: &str, usual: usize, limit| {
            let usual = (!k.is_gguf()).then_some(usual);
            k.count(&format!("vision_config.{config}"), &format!("vision.{gguf}"), usual, limit)
        };
        let shape = Self {
            layers: count(names[0], "block_count", usual[0], MAX_LAYERS)?,
            width: count("hidden_size", "embedding_length", usual[1], MAX_WIDTH)?,
            ffn: count("intermediate_size", "feed_forward_length", usual[2], MAX_WIDTH)?,
            heads: count(names[1], "attention.head_count", usual[3], MAX_HEADS)?,
            patch: count("patch_size", "patch_size", 16, MAX_PATCH)?,
            output: k.count("hidden_size", "vision.projection_dim", None, MAX_WIDTH)?,
            eps: k.get_or("vision_config.rms_norm_eps", "vision.attention.layer_norm_epsilon", 1e-6)?,
        };
        // Each of the rope's two axes turns half of a head's pairs.
        if !shape.width.is_multiple_of(4 * shape.heads) || shape.head_dim() > MAX_HEAD_DIM {
            let heads = format!("an image tower with {} heads in {} channels", shape.heads, shape.width);
            return Err(Error::unsupported(heads));
        }
        k.require("vision_config.head_dim", "vision.attention.head_dim", shape.head_dim())?;
        k.require("vision_config.num_key_value_heads", "", shape.heads)?;
        k.require("image_processor.patch_size", "", shape.patch)?;
        refuse_variants(k)?;
        Ok(shape)
    }

    pub fn head_dim(self) -> usize {
        self.width / self.heads
    }
}

pub fn refuse_variants(k: &Keys) -> Result<(), Error> {
    const ROPE: &str = "vision_config.rope_parameters.rope_type";
    const RESCALE: &str = "image_processor.rescale_factor";
    // transformers takes the first name for the second.
    if let Some(kind) = k.config_only::<String>(ROPE)?.filter(|kind| kind != "default" && kind != "axial") {
        return Err(k.uncomputed(ROPE, "", kind));
    }
    // Configs round this number at different digits.
    if let Some(factor) = k.config_only::<f32>(RESCALE)?.filter(|factor| (factor * 255.0 - 1.0).abs() > 1e-4)
    {
        return Err(k.uncomputed(RESCALE, "", factor));
    }
    k.require("image_processor.do_rescale", "", true)?;
    k.require("vision_config.in_channels", "", 3_usize)?;
    k.require("vision_config.num_channels", "", 3_usize)?;
    k.require("vision_config.temporal_patch_size", "", 2_usize)?;
    k.require("image_processor.temporal_patch_size", "", 2_usize)
}

/// Refuses a processor that resamples in another way than its kind's. A projector has no key for that.
pub fn interpolation(k: &Keys, usual: Interpolation) -> Result<Interpolation, Error> {
    // Pillow's numbers.
    let (number, name) = if usual == Interpolation::Bicubic { (3, "bicubic") } else { (2, "bilinear") };
    if k.config_only::<usize>("image_processor.resample")?.is_some_and(|given| given != number) {
        return Err(Error::unsupported(format!("an image processor whose resampling is not {name}")));
    }
    Ok(usual)
}

pub fn rope_base(k: &mut Keys) -> Result<f32, Error> {
    const KEYS: (&str, &str) = ("vision_config.rope_parameters.rope_theta", "vision.rope.freq_base");
    let base = k.get_or(KEYS.0, KEYS.1, USUAL_ROPE_BASE)?;
    if base < 1.0 {
        return Err(k.invalid(KEYS.0, KEYS.1, base, "at least 1"));
    }
    Ok(base)
}

/// Refuses a tower whose `setting` names another activation than the tanh form of GELU.
pub fn require_gelu(k: &mut Keys, setting: &str) -> Result<(), Error> {
    k.record("use_gelu", true);
    match k.config_only::<String>(&format!("vision_config.{setting}"))? {
        Some(name) if name != "gelu_pytorch_tanh" => {
            Err(Error::unsupported(format!("an image tower with the activation {name:?}")))
        }
        _ => Ok(()),
    }
}

/// The mean and the deviation of each channel, as the processor applies them.
pub fn normalisation(k: &mut Keys, usual: [[f32; 3]; 2], by_default: bool) -> Result<[[f32; 3]; 2], Error> {
    let applies = k.config_only("image_processor.do_normalize")?.unwrap_or(by_default || k.is_gguf());
    let mut read = |name: &str, usual: [f32; 3], neutral: f32| {
        let config = format!("{PROCESSOR}.{name}");
        let gguf = format!("vision.{name}");
        let given =
            if applies { k.peek(&config, &gguf)?.unwrap_or(usual.to_vec()) } else { vec![neutral; 3] };
        let channels = <[f32; 3]>::try_from(k.record(&gguf, given)).ok();
        let channels = channels.filter(|channels| neutral == 0.0 || !channels.contains(&0.0));
        channels.ok_or_else(|| {
            k.invalid(&config, &gguf, "another list", "a usable number for each of 3 channels")
        })
    };
    Ok([read("image_mean", usual[0], 0.0)?, read("image_std", usual[1], 1.0)?])
}
