//! The small files of an MLX folder: its config, and its tokenizer's.
//!
//! Invariant: none of them names a path on the machine that saved the checkpoint, or code that is not there.

use std::path::{Path, PathBuf};

use hf2q_formats::gguf::Metadata;
use hf2q_formats::{Error as FileError, json};
use hf2q_quant::BlockType;
use hf2q_quant::mlx::Affine;
use serde_json::{Map, Value as Json, json};

use super::plan::MlxPlan;
use super::recipe::MlxRecipe;
use crate::Result;
use crate::source::folder::{
    Folder, GENERATION_CONFIG, MORE_TEMPLATES, TEKKEN, TOKENIZER_CONFIG, TOKENIZERS, VOCAB_AND_MERGES, list,
    text_settings,
};

/// The key of `config.json` that says where the folder came from.
pub const PROVENANCE: &str = "hf2q";
const TEMPLATE: &str = "chat_template.jinja";
const OTHER_TEXT_FILES: [&str; 5] =
    [TOKENIZER_CONFIG, "added_tokens.json", "special_tokens_map.json", TEMPLATE, "chat_template.json"];
const FLOATS: [(&str, BlockType); 3] =
    [("float32", BlockType::F32), ("float16", BlockType::F16), ("bfloat16", BlockType::BF16)];

#[rustfmt::skip]
const UNTRUE_KEYS: [&str; 13] = [
    "_name_or_path", "name_or_path", "tokenizer_file", "special_tokens_map_file", "vocab_file", "merges_file",
    "auto_map", "model_file", "quantization", "quantization_config", "compression_config", "vision_config",
    "audio_config",
];

/// The float type that mlx-lm reads from a config.
pub fn declared_float(config: &Json) -> Option<BlockType> {
    let name = config["torch_dtype"].as_str().or(config["text_config"]["dtype"].as_str())?;
    FLOATS.iter().find(|(known, _)| *known == name).map(|(_, ty)| *ty)
}

/// Whether a file of this name is one that [`text_files`] can give.
pub fn is_text_file(name: &str) -> bool {
    let known = [&[GENERATION_CONFIG, TEKKEN][..], &TOKENIZERS, &VOCAB_AND_MERGES, &OTHER_TEXT_FILES];
    known.iter().any(|names| names.contains(&name))
}

pub fn pretty(value: &Json) -> Vec<u8> {
    format!("{value:#}\n").into_bytes()
}

/// The tokenizer's files and the sampling defaults, with their contents.
pub fn text_files(folder: &Folder) -> Result<Vec<(String, Vec<u8>)>> {
    let mut files = Vec::new();
    if let Some(tokenizer) = folder.tokenizer() {
        let templates = named_templates(tokenizer)?;
        let is_whole = tokenizer.join(TOKENIZERS[0]).exists();
        let parts = if is_whole { Vec::new() } else { [&VOCAB_AND_MERGES[..], &[TEKKEN]].concat() };
        for name in [&TOKENIZERS[..], &parts, &OTHER_TEXT_FILES].concat() {
            let path = tokenizer.join(name);
            // transformers would take that file's template, and pass over the list.
            if !path.is_file() || name == TEMPLATE && !templates.is_empty() {
                continue;
            }
            let bytes =
                if name == TOKENIZER_CONFIG { tokenizer_config(&path, &templates)? } else { plain(&path)? };
            files.push((name.to_owned(), bytes));
        }
    }
    if let Some(path) = folder.file(GENERATION_CONFIG).filter(|path| path.is_file()) {
        files.push((GENERATION_CONFIG.to_owned(), plain(&path)?));
    }
    Ok(files)
}

/// Python's readers stumble over a byte-order mark.
fn plain(path: &Path) -> Result<Vec<u8>> {
    let bytes = std::fs::read(path).map_err(FileError::reading(path))?;
    Ok(hf2q_formats::text::decode(&bytes).map(|text| text.as_bytes().to_vec()).unwrap_or(bytes))
}

fn tokenizer_config(path: &Path, templates: &[Json]) -> Result<Vec<u8>> {
    let mut settings: Map<_, _> = json::read(path)?;
    settings.retain(|key, _| !UNTRUE_KEYS.contains(&key.as_str()));
    if !templates.is_empty() {
        settings.insert("chat_template".into(), templates.into());
    }
    Ok(pretty(&settings.into()))
}

/// Every template with its name, if some are in a folder of their own. An MLX folder has them as a list.
fn named_templates(tokenizer: &Path) -> Result<Vec<Json>> {
    let mut files = Vec::new();
    for file in list(&tokenizer.join(MORE_TEMPLATES)) {
        if let Some(name) = file.strip_suffix(".jinja") {
            files.push((name.to_owned(), tokenizer.join(MORE_TEMPLATES).join(&file)));
        }
    }
    if !files.is_empty() && tokenizer.join(TEMPLATE).is_file() {
        files.insert(0, ("default".to_owned(), tokenizer.join(TEMPLATE)));
    }
    let named = |(name, path): (String, PathBuf)| {
        Ok(json!({ "name": name, "template": String::from_utf8_lossy(&plain(&path)?) }))
    };
    files.into_iter().map(named).collect()
}

/// The source's config, as mlx-lm needs it. `keys` are those that a GGUF file of the model would have.
pub fn config(source: &Json, model_type: &str, recipe: MlxRecipe, plan: &MlxPlan, keys: &Metadata) -> Json {
    let mut config = source.clone();
    let is_tied = !plan.tensors.iter().any(|tensor| tensor.module().ends_with("lm_head"));
    let amend = |settings: &mut Map<String, Json>| {
        settings.retain(|key, _| !UNTRUE_KEYS.contains(&key.as_str()));
        // mlx-lm's default is not that of transformers.
        settings.insert("tie_word_embeddings".into(), is_tied.into());
        if let Some((name, _)) = FLOATS.iter().find(|(_, ty)| recipe == MlxRecipe::Float(*ty)) {
            settings.extend(["dtype", "torch_dtype"].map(|key| (key.to_owned(), json!(name))));
        }
    };
    if let Some(text) = text_settings(&mut config) {
        amend(text);
        add_older_spellings(text);
    }
    // mlx-lm's wrapper of Gemma looks for this outside the text's settings.
    if let Some(size) = config["text_config"].get("vocab_size").cloned() {
        config["vocab_size"] = size;
    }
    if let Some(settings) = config.as_object_mut() {
        amend(settings);
    }
    config["model_type"] = model_type.into();

    if let MlxRecipe::Quantized(usual) = recipe {
        let describe = |ty: Affine| json!({ "group_size": ty.group(), "bits": ty.bits(), "mode": "affine" });
        let mut quantization = describe(usual);
        for tensor in &plan.tensors {
            if let Some(own) = tensor.affine.filter(|ty| *ty != usual) {
                quantization[tensor.module()] = describe(own);
            }
        }
        config["quantization"] = quantization.clone();
        config["quantization_config"] = quantization;
    }
    let own =
        keys.iter().filter_map(|(key, value)| Some((key.strip_prefix("hf2q.")?.to_owned(), json!(value))));
    config[PROVENANCE] = own.chain([("recipe".to_owned(), recipe.to_string().into())]).collect();
    config
}

/// transformers 5 saves some settings under names that mlx-lm would pass over, and use its defaults.
fn add_older_spellings(settings: &mut Map<String, Json>) {
    let rope = settings.get("rope_parameters").cloned().unwrap_or_default();
    // Gemma 3 has a rope for each kind of layer, and once named only that of the layers without a window.
    let is_gemma3 = settings.get("model_type").is_some_and(|name| name == "gemma3_text");
    let local_base = rope["sliding_attention"].get("rope_theta").filter(|_| is_gemma3).cloned();
    let rope = if is_gemma3 { rope["full_attention"].clone() } else { rope };
    let scaling =
        Some(rope.clone()).filter(|rope| rope["rope_type"].as_str().is_some_and(|kind| kind != "default"));
    let full_layer = settings.get("per_layer_config").and_then(|layers| layers.as_object()?.values().next());
    let spellings = [
        ("global_head_dim", full_layer.and_then(|sizes| sizes.get("head_dim").cloned())),
        (
            "num_global_key_value_heads",
            full_layer.and_then(|sizes| sizes.get("num_key_value_heads").cloned()),
        ),
        ("rope_theta", rope.get("rope_theta").cloned()),
        ("rope_local_base_freq", local_base),
        ("rope_scaling", scaling),
        (
            "original_max_position_embeddings",
            rope.get("long_factor").and(rope.get("original_max_position_embeddings")).cloned(),
        ),
        ("partial_rotary_factor", rope.get("partial_rotary_factor").cloned()),
        ("num_experts", settings.get("num_local_experts").cloned()),
    ];
    for (key, value) in spellings {
        if let Some(value) = value
            && settings.get(key).is_none_or(Json::is_null)
        {
            settings.insert(key.into(), value);
        }
    }
}
