//! A checkpoint's tokenizer files, and their settings as transformers puts them together.

use std::path::{Path, PathBuf};

use serde_json::{Map, Value as Json};

use super::files;
use super::json::TokenizerFile;
use crate::{Error, Result};

pub(super) const TOKENIZER: &str = "tokenizer.json";
pub(super) const TOKENIZER_CONFIG: &str = "tokenizer_config.json";

/// The tokenizer's class for a model type, and whether transformers prefers it to one that the files name.
const REGISTERED_CLASSES: [(&str, &str, bool); 12] = [
    ("qwen2", "Qwen2Tokenizer", true),
    ("qwen2_moe", "Qwen2Tokenizer", false),
    ("qwen3", "Qwen2Tokenizer", false),
    ("qwen3_moe", "Qwen2Tokenizer", false),
    ("qwen3_next", "Qwen2Tokenizer", false),
    ("qwen3_vl", "Qwen2Tokenizer", false),
    ("qwen3_vl_moe", "Qwen2Tokenizer", false),
    ("qwen3_5", "Qwen3_5Tokenizer", true),
    ("qwen3_5_text", "Qwen3_5Tokenizer", false),
    ("qwen3_5_moe", "Qwen3_5Tokenizer", true),
    ("qwen3_5_moe_text", "Qwen3_5Tokenizer", true),
    ("xlm-roberta", "XLMRobertaTokenizer", false),
];

pub(super) struct TokenizerFolder<'a> {
    pub folder: &'a Path,
    /// The model that `folder` is an adapter of.
    base: Option<&'a Path>,
    pub tokenizer: Option<TokenizerFile>,
    /// `tokenizer_config.json`, with what other files add to it.
    pub settings: Json,
    pub config: Json,
    /// `sentence_bert_config.json`, if sentence-transformers would load this model.
    pub sentence_settings: Json,
}

/// A token in a config file: a string, or an object with `content`.
pub(super) fn spelling(token: &Json) -> Option<&str> {
    token.as_str().or(token["content"].as_str())
}

fn entries(object: &Json) -> impl Iterator<Item = (String, Json)> {
    object.as_object().into_iter().flatten().map(|(key, value)| (key.clone(), value.clone()))
}

impl<'a> TokenizerFolder<'a> {
    pub fn open(folder: &'a Path, base: Option<&'a Path>) -> Result<Self> {
        let mut checkpoint = Self {
            folder,
            base,
            tokenizer: files::json(&folder.join(TOKENIZER))?,
            settings: Json::Null,
            config: Json::Null,
            sentence_settings: Json::Null,
        };
        checkpoint.config = checkpoint.model_json("config.json")?;
        if checkpoint.has_modules() {
            checkpoint.sentence_settings = checkpoint.model_json("sentence_bert_config.json")?;
        }
        checkpoint.settings = checkpoint.merged_settings()?.into();
        Ok(checkpoint)
    }

    fn merged_settings(&self) -> Result<Map<String, Json>> {
        let own = self.own_json(TOKENIZER_CONFIG)?;
        let old_map = self.own_json("special_tokens_map.json")?;
        // The older file counts in transformers until the newer one lists the added tokens.
        let is_outdated = own.get("added_tokens_decoder").is_some();
        let layers = if is_outdated { [&old_map, &own] } else { [&own, &old_map] };
        let mut settings = Map::new();
        for (key, value) in layers.into_iter().chain([self.sentence_overrides()]).flat_map(entries) {
            if !value.is_null() || !settings.contains_key(&key) {
                settings.insert(key, value);
            }
        }
        Ok(settings)
    }

    /// What sentence-transformers passes to the tokenizer, which outranks the tokenizer's files.
    pub fn sentence_overrides(&self) -> &Json {
        let settings = &self.sentence_settings;
        settings.get("processor_kwargs").unwrap_or(&settings["tokenizer_args"])
    }

    /// One of the tokenizer's files, or null.
    pub fn own_json(&self, name: &str) -> Result<Json> {
        Ok(files::json(&self.folder.join(name))?.unwrap_or_default())
    }

    /// A file about the model, which an adapter may leave to its base.
    pub fn model_file(&self, name: &str) -> PathBuf {
        let own = self.folder.join(name);
        match self.base {
            Some(base) if !own.exists() => base.join(name),
            _ => own,
        }
    }

    pub fn model_json(&self, name: &str) -> Result<Json> {
        Ok(files::json(&self.model_file(name))?.unwrap_or_default())
    }

    /// Whether it was saved by sentence-transformers.
    pub fn has_modules(&self) -> bool {
        self.model_file("modules.json").exists()
    }

    pub fn flag(&self, name: &str) -> Option<bool> {
        self.settings[name].as_bool()
    }

    pub fn model_type(&self) -> &str {
        self.config["model_type"].as_str().unwrap_or_default()
    }

    /// The class that transformers builds the tokenizer with, where the files say.
    pub fn class(&self) -> Option<&str> {
        let named = self.settings["tokenizer_class"].as_str().or(self.config["tokenizer_class"].as_str());
        let named = named.map(|name| name.strip_suffix("Fast").unwrap_or(name));
        let code = &self.settings["auto_map"];
        let has_own_code = code.is_array() || !code["AutoTokenizer"].is_null();
        match REGISTERED_CLASSES.iter().find(|(model_type, ..)| *model_type == self.model_type()) {
            Some(&(_, registered, true)) if !has_own_code => Some(registered),
            Some(&(_, registered, _)) => named.or(Some(registered)),
            None => named,
        }
    }

    /// The spelling that the settings give to a special token, such as `bos`.
    pub fn named_token(&self, name: &str) -> Option<&str> {
        spelling(&self.settings[format!("{name}_token")])
    }

    /// The error for a setting of `tokenizer_config.json` that cannot be obeyed.
    pub fn refusal(&self, setting: &str) -> Error {
        Error::Setting { path: self.folder.join(TOKENIZER_CONFIG), setting: setting.to_owned() }
    }
}
