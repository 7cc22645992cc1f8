//! The small files of an MLX folder: its config, and its tokenizer's.
//!
//! Invariant: none of them names a path on the machine that saved the checkpoint, or code that is not there.

use hf2q_formats::gguf::Metadata;
use hf2q_formats::{Error as FileError, json};
use hf2q_quant::BlockType;
use hf2q_quant::mlx::Affine;
use serde_json::{Map, Value as Json, json};

use super::Recipe;
use super::plan::Plan;
use crate::Result;
use crate::folder::{Folder, GENERATION_CONFIG, TOKENIZER_CONFIG, TOKENIZERS, text_settings};

/// The key of `config.json` that says where the folder came from.
pub const PROVENANCE: &str = "hf2q";
const OTHER_TEXT_FILES: [&str; 5] = [
    TOKENIZER_CONFIG,
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
];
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
    name == GENERATION_CONFIG || TOKENIZERS.contains(&name) || OTHER_TEXT_FILES.contains(&name)
}

pub fn pretty(value: &Json) -> Vec<u8> {
    format!("{value:#}\n").into_bytes()
}

/// The tokenizer's files and the sampling defaults, with their contents.
pub fn text_files(folder: &Folder) -> Result<Vec<(String, Vec<u8>)>> {
    let own = TOKENIZERS
        .into_iter()
        .chain(OTHER_TEXT_FILES)
        .map(|name| (name, folder.tokenizer().map(|at| at.join(name))));
    let mut files = Vec::new();
    for (name, path) in own.chain([(GENERATION_CONFIG, folder.file(GENERATION_CONFIG))]) {
        let Some(path) = path.filter(|path| path.is_file()) else { continue };
        let bytes = if name == TOKENIZER_CONFIG {
            let mut settings: Map<_, _> = json::read(&path)?;
            settings.retain(|key, _| !UNTRUE_KEYS.contains(&key.as_str()));
            pretty(&settings.into())
        } else {
            // Python's readers stumble over a byte-order mark.
            let bytes = std::fs::read(&path).map_err(FileError::reading(&path))?;
            hf2q_formats::text::decode(&bytes).map(|text| text.as_bytes().to_vec()).unwrap_or(bytes)
        };
        files.push((name.to_owned(), bytes));
    }
    Ok(files)
}

/// The source's config, as mlx-lm needs it. `keys` are those that a GGUF file of the model would have.
pub fn config(source: &Json, model_type: &str, recipe: Recipe, plan: &Plan, keys: &Metadata) -> Json {
    let mut config = source.clone();
    let is_tied = !plan.tensors.iter().any(|tensor| tensor.module().ends_with("lm_head"));
    let amend = |settings: &mut Map<String, Json>| {
        settings.retain(|key, _| !UNTRUE_KEYS.contains(&key.as_str()));
        // mlx-lm's default is not that of transformers.
        settings.insert("tie_word_embeddings".into(), is_tied.into());
        if let Some((name, _)) = FLOATS.iter().find(|(_, ty)| recipe == Recipe::Float(*ty)) {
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
    config.as_object_mut().into_iter().for_each(amend);
    config["model_type"] = model_type.into();

    if let Recipe::Quantized(usual) = recipe {
        let describe = |ty: Affine| json!({ "group_size": ty.group(), "bits": ty.bits(), "mode": "affine" });
        let mut quantization = describe(usual);
        for tensor in &plan.tensors {
            if let Some(own) = tensor.affine.filter(|ty| *ty != usual) {
                quantization[tensor.module()] = describe(own);
            }
        }
        (config["quantization"], config["quantization_config"]) = (quantization.clone(), quantization);
    }
    let own =
        keys.iter().filter_map(|(key, value)| Some((key.strip_prefix("hf2q.")?.to_owned(), json!(value))));
    config[PROVENANCE] = own.chain([("recipe".to_owned(), recipe.to_string().into())]).collect();
    config
}

/// transformers 5 saves some settings under names that mlx-lm would pass over, and use its defaults.
fn add_older_spellings(settings: &mut Map<String, Json>) {
    let rope = settings.get("rope_parameters").cloned().unwrap_or_default();
    let scaling =
        Some(rope.clone()).filter(|rope| rope["rope_type"].as_str().is_some_and(|kind| kind != "default"));
    let spellings = [
        ("rope_theta", rope.get("rope_theta").cloned()),
        ("rope_scaling", scaling),
        ("num_experts", settings.get("num_local_experts").cloned()),
    ];
    for (key, value) in spellings {
        if let Some(value) = value.filter(|_| settings.get(key).is_none_or(Json::is_null)) {
            settings.insert(key.into(), value);
        }
    }
}
