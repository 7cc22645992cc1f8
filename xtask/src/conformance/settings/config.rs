//! The settings that transformers reads for our models, and the configs that are published.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::read_to_string;
use std::path::{Path, PathBuf};

use hf2q_models::{Error, describe_checkpoint, towers};
use serde_json::{Value as Json, json};

use super::{Fate, Harmless, SettingCounts, harmless, names_after};
use crate::Result;
use crate::conformance::CheckContext;
use crate::conformance::context::entries;
use crate::conformance::tiny::{Aspect, CHECKS, Variant, distinct, merged};

const VISION: &str = "vision_config.";

#[rustfmt::skip]
const HARMLESS: Harmless = &[
    ("only training uses it", &[
        "initializer_range", "attention_dropout", "hidden_dropout_prob", "attention_probs_dropout_prob",
        "classifier_dropout", "router_aux_loss_coef", "router_jitter_noise", "pretraining_tp",
        "vision_config.initializer_range", "vision_config.attention_dropout",
    ]),
    ("it says what a call returns", &["use_cache", "output_router_logits"]),
    ("the vocabulary has the token", &[
        "pad_token_id", "bos_token_id", "eos_token_id", "image_token_id", "vision_start_token_id",
        "vision_end_token_id", "boi_token_id", "eoi_token_id", "image_token_index", "boi_token_index", "eoi_token_index",
    ]),
    ("it is for video or sound", &[
        "video_token_id", "audio_token_id", "boa_token_id", "eoa_token_index", "audio_config", "output_proj_dims",
    ]),
    ("its members are checked", &["text_config", "rope_parameters", "vision_config.rope_parameters", "compress_rates"]),
    ("the tensors decide", &[
        "attention_bias", "mlp_bias", "qkv_bias", "vision_config.attention_bias",
        "vision_config.out_hidden_size", "num_nextn_predict_layers", "embedding_size",
    ]),
    ("the tower's rope does not use it", &["vision_config.max_position_embeddings"]),
];

pub fn check(context: &CheckContext) -> Result<()> {
    let models = transformers(context)?.join("models");
    let mut tally = SettingCounts::default();
    for (model, variants) in variants_by_folder() {
        let harmless = harmless(HARMLESS, &CHECKS[variants[0].family].harmless.config);
        let module = model.replace('-', "_");
        let mut settings = settings_in(&models.join(&module), &module)?;
        // A tower that hf2q does not run is left out whole.
        let may_see = |variant: &&Variant| {
            towers::is_declared(&merged(variant.config.clone(), json!({ "vision_config": {} })))
        };
        if !variants.iter().any(may_see) {
            settings.retain(|setting| !setting.starts_with("vision_config"));
        }
        for setting in settings {
            let fate = variants.iter().map(|variant| fate(&subject(variant), &setting)).min();
            tally.add(model, &setting, fate.unwrap_or(Fate::Ignored), &harmless);
        }
    }
    tally.verdict()
}

/// Each of transformers' folders, and the variants that use its settings between them.
fn variants_by_folder() -> BTreeMap<&'static str, Vec<&'static Variant>> {
    let mut folders = BTreeMap::<_, Vec<_>>::new();
    for variant in distinct() {
        if let Some(reason) = variant.exception(Aspect::Settings) {
            println!("  {} is exempt. {reason}", variant.name);
            continue;
        }
        let model_type = variant.config["model_type"].as_str().unwrap_or_default();
        folders.entry(model_type.trim_end_matches("_text")).or_default().push(variant);
    }
    folders
}

/// Qwen's window would otherwise start past the last layer.
fn subject(variant: &Variant) -> Json {
    merged(variant.config.clone(), json!({ "max_window_layers": 0 }))
}

fn transformers(context: &CheckContext) -> Result<PathBuf> {
    let python = context.peers.folder().join("venv/lib").read_dir()?.next().ok_or("there is no Python")??;
    Ok(python.path().join("site-packages/transformers"))
}

/// The fields of the config classes, their older names, and what the model looks for beside them.
fn settings_in(folder: &Path, model: &str) -> Result<BTreeSet<String>> {
    let classes = read_to_string(folder.join(format!("configuration_{model}.py")))?;
    let code = read_to_string(folder.join(format!("modeling_{model}.py")))?;
    let mut settings = BTreeSet::new();
    for class in classes.split("\nclass ").skip(1) {
        let name = class.split('(').next().unwrap_or_default();
        if name.contains("Audio") {
            continue;
        }
        let prefix = if name.contains("Vision") { VISION } else { "" };
        let field = |line: &str| {
            let (name, rest) = line.strip_prefix("    ")?.split_once(": ")?;
            let is_name = name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
            (is_name && rest.contains(" = ")).then(|| format!("{prefix}{name}"))
        };
        settings.extend(class.lines().filter_map(field));
        for marker in ["kwargs.pop(\"", "kwargs.get(\""] {
            settings.extend(names_after(class, marker).map(|name| format!("{prefix}{name}")));
        }
    }
    settings.extend(names_after(&code, "config, \"").map(str::to_owned));
    Ok(settings)
}

/// Everything that conversion would write, as text.
fn described(config: &Json) -> std::result::Result<String, Error> {
    let tower = towers::describe(config, None, None)?.map(|tower| tower.description);
    Ok(format!("{:?} {tower:?}", describe_checkpoint(config, None, None)?))
}

fn fate(config: &Json, setting: &str) -> Fate {
    let usual = described(config).ok();
    let fate_at = |value: Json| {
        let mut changed = config.clone();
        match setting.strip_prefix(VISION) {
            Some(name) if changed["vision_config"].is_object() => changed["vision_config"][name] = value,
            Some(_) => return Fate::Ignored,
            None => changed[setting] = value,
        }
        match described(&changed) {
            Ok(description) if Some(&description) == usual.as_ref() => Fate::Ignored,
            Ok(_) => Fate::Obeyed,
            Err(_) => Fate::Refused,
        }
    };
    let odd = [json!(14), json!(2.5), json!("odd"), json!([14]), json!({ "0": { "odd": 1 } })].map(fate_at);
    let switch = fate_at(json!(true)).min(fate_at(json!(false)));
    if odd.contains(&Fate::Obeyed) || switch == Fate::Obeyed {
        return Fate::Obeyed;
    }
    // A switch takes none of the odd values, so its own two decide.
    let is_switch = odd.iter().all(|fate| *fate == Fate::Refused);
    if is_switch { switch } else { odd.into_iter().min().unwrap_or(Fate::Ignored) }
}

/// A published config of one of our classes is never refused for a setting.
pub fn published(context: &CheckContext) -> Result<()> {
    let Some(folder) = context.outside_data("families/configs") else {
        return context.skip("../shared/families/configs is not there");
    };
    let mut accepted = 0;
    let mut unknown = 0;
    for path in entries(&folder)? {
        let config: Json = hf2q_formats::json::read(&path)?;
        match described(&config) {
            Ok(_) => accepted += 1,
            Err(Error::UnknownArchitecture { .. }) => unknown += 1,
            Err(error) => return Err(format!("{}: {error}", path.display()).into()),
        }
    }
    println!("  {accepted} published configs are accepted, and {unknown} are of other families");
    if accepted == 0 { Err("there are no configs of our classes".into()) } else { Ok(()) }
}
