//! The tokens that a checkpoint's `generation_config.json` forbids.

use hf2q_formats::gguf::Metadata;
use hf2q_formats::json::whole;
use serde_json::Value as Json;

use super::checkpoint::TokenizerFolder;
use super::keys;
use crate::{Error, Result};

/// These ban or favour tokens only in some places, which GGUF cannot express.
const CONDITIONAL: [&str; 2] = ["begin_suppress_tokens", "sequence_bias"];

pub(super) fn write(checkpoint: &TokenizerFolder, rows: usize, metadata: &mut Metadata) -> Result<()> {
    // Older checkpoints keep these settings with the model's.
    let has_own_file = checkpoint.model_file("generation_config.json").exists();
    let name = if has_own_file { "generation_config.json" } else { "config.json" };
    let settings = checkpoint.model_json(name)?;
    let refusal = |key: &str| Error::Setting { path: checkpoint.model_file(name), setting: key.to_owned() };
    let list = |key: &str| match &settings[key] {
        Json::Null => Ok(&[][..]),
        Json::Array(items) => Ok(&items[..]),
        _ => Err(refusal(key)),
    };
    for key in CONDITIONAL {
        if !list(key)?.is_empty() {
            return Err(refusal(key));
        }
    }
    let mut ids = Vec::new();
    for id in list("suppress_tokens")? {
        ids.push(whole(id).ok_or_else(|| refusal("suppress_tokens"))?);
    }
    // transformers does not let a bad word take away the model's end.
    let eos = &settings["eos_token_id"];
    let ends = eos.as_array().map_or(std::slice::from_ref(eos), Vec::as_slice);
    for word in list("bad_words_ids")? {
        match word.as_array().map(Vec::as_slice) {
            Some([id]) if ends.contains(id) => {}
            Some([id]) => ids.push(whole(id).ok_or_else(|| refusal("bad_words_ids"))?),
            _ => return Err(refusal("bad_words_ids")),
        }
    }
    ids.retain(|&id| id < rows as u64);
    if !ids.is_empty() {
        keys::set_ids(metadata, keys::SUPPRESSED, ids.into_iter().map(|id| id as u32));
    }
    Ok(())
}
