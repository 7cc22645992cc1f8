//! A checkpoint on disk: its name, its config, and the files that conversion reads.

use std::path::{Path, PathBuf};

use hf2q_formats::checkpoint::{HADAMARD_MANIFEST, LocalFolder, Needed};
use hf2q_formats::folders::{folder_of, names};
use hf2q_formats::{json, safetensors};
use hf2q_models::towers::PROCESSOR_FILES;
use serde_json::{Map, Value as Json};

use super::identity::Identity;
use crate::{Error, Result};

pub const CONFIG: &str = "config.json";
pub const GENERATION_CONFIG: &str = "generation_config.json";
pub const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
pub const CARD: &str = "README.md";
/// A checkpoint has a tokenizer if it has any of these.
pub const TOKENIZERS: [&str; 4] = ["tokenizer.json", "tokenizer.model", "tiktoken.model", "vocab.txt"];
/// The older form of a BPE tokenizer. It counts only where there is no `tokenizer.json`.
pub const VOCAB_AND_MERGES: [&str; 2] = ["vocab.json", "merges.txt"];
/// Mistral's form, which also counts only there. It needs no other file.
pub const TEKKEN: &str = "tekken.json";
pub const MORE_TEMPLATES: &str = "additional_chat_templates";
const MODULES: &str = "modules.json";
const SENTENCE_MODEL: &str = "config_sentence_transformers.json";
/// It tells DeepSeek-V4's releases apart.
const PROMPT_ENCODER: &str = "encoding/encoding_dsv4.py";

/// Whether conversion reads the file of this name, and it is not one of the weights' files.
pub fn is_small_input(name: &str) -> bool {
    let text = ["added_tokens.json", "special_tokens_map.json", "chat_template.jinja", "chat_template.json"];
    let others = [CONFIG, GENERATION_CONFIG, TOKENIZER_CONFIG, CARD, MODULES, "sentence_bert_config.json"];
    if [SENTENCE_MODEL, PROMPT_ENCODER, HADAMARD_MANIFEST].contains(&name) {
        return true;
    }
    match name.split_once('/') {
        Some((MORE_TEMPLATES, file)) => file.ends_with(".jinja"),
        // The modules of sentence-transformers, such as `1_Pooling`.
        Some((module, file)) => file == CONFIG && module.starts_with(|c: char| c.is_ascii_digit()),
        None => {
            TOKENIZERS.contains(&name)
                || text.contains(&name)
                || others.contains(&name)
                || PROCESSOR_FILES.contains(&name)
        }
    }
}

/// Whether a tokenizer's file counts only where there is no `tokenizer.json`.
pub fn is_fallback(name: &str) -> bool {
    name == TEKKEN || VOCAB_AND_MERGES.contains(&name)
}

/// The files in `folder` and in the folders just inside it, as a repository would list them.
pub fn list(folder: &Path) -> Vec<String> {
    let mut files = Vec::new();
    for name in names(folder) {
        files.extend(names(&folder.join(&name)).into_iter().map(|inner| format!("{name}/{inner}")));
        files.push(name);
    }
    files.retain(|name| folder.join(name).is_file());
    files.sort();
    files
}

/// The part of a config that describes the language model.
pub fn text_settings(config: &mut Json) -> Option<&mut Map<String, Json>> {
    if config["text_config"].is_object() {
        config["text_config"].as_object_mut()
    } else {
        config.as_object_mut()
    }
}

pub struct Folder {
    /// What the model is called.
    pub name: String,
    pub identity: Identity,
    pub config: Json,
    config_path: PathBuf,
    /// Where the other files are. A config under another name stands alone.
    pub path: Option<PathBuf>,
    /// The folder around it, where sentence-transformers has given the model a folder of its own.
    outer: Option<PathBuf>,
    /// The folder of an adapter to merge, whose small files win over the checkpoint's.
    pub adapter: Option<PathBuf>,
}

impl Folder {
    pub fn open(path: &Path) -> Result<Folder> {
        if let Some(inner) = transformer_folder(path) {
            let folder = Folder::new(Identity::of_folder(path), inner.join(CONFIG), Some(inner))?;
            return Ok(Folder { outer: Some(path.to_owned()), ..folder });
        }
        if !path.join(CONFIG).exists() {
            let remedy =
                "it has no config.json. Name the folder that holds that file, or else a GGUF file itself";
            return Err(Error::NotACheckpoint { path: path.to_owned(), remedy });
        }
        Folder::new(Identity::of_folder(path), path.join(CONFIG), Some(path.to_owned()))
    }

    pub fn of_config(file: &Path) -> Result<Folder> {
        if file.ends_with(CONFIG) {
            return Folder::open(folder_of(file));
        }
        let name = file.file_stem().unwrap_or_default().to_string_lossy().into();
        Folder::new(Identity { name, revision: None }, file.to_owned(), None)
    }

    fn new(identity: Identity, config_path: PathBuf, path: Option<PathBuf>) -> Result<Folder> {
        let name = identity.short();
        let config = json::read(&config_path)?;
        Ok(Folder { name, identity, config, config_path, path, outer: None, adapter: None })
    }

    /// One of the checkpoint's small files, if it is there.
    pub fn file(&self, name: &str) -> Option<PathBuf> {
        let adapters = self.adapter.as_ref().map(|path| path.join(name)).filter(|file| file.exists());
        adapters.or_else(|| self.base_file(name))
    }

    /// The same, passing over an adapter's.
    pub fn base_file(&self, name: &str) -> Option<PathBuf> {
        self.path.iter().chain(&self.outer).map(|path| path.join(name)).find(|file| file.exists())
    }

    /// The folder in which a family finds the settings that `config.json` lacks, such as its pooling.
    pub fn settings(&self) -> Option<&Path> {
        let adapter = self.adapter.as_deref().filter(|adapter| adapter.join(MODULES).exists());
        adapter.or(self.outer.as_deref()).or(self.path.as_deref())
    }

    /// The folder with the tokenizer, if there is one.
    pub fn tokenizer(&self) -> Option<&Path> {
        let has_one = |folder: &&PathBuf| {
            TOKENIZERS.iter().chain(&[VOCAB_AND_MERGES[0], TEKKEN]).any(|name| folder.join(name).exists())
        };
        self.adapter.iter().chain(&self.path).find(has_one).map(PathBuf::as_path)
    }

    /// The folder with the weights.
    pub fn weights(&self) -> Result<&Path> {
        let remedy = "it is only a config. Name a checkpoint's folder, or add `--random-weights`";
        self.path.as_deref().ok_or_else(|| Error::NotACheckpoint { path: self.config_path.clone(), remedy })
    }

    /// Whether the config declares an image tower. Its tensors may still be missing.
    pub fn declares_tower(&self) -> bool {
        hf2q_models::towers::is_declared(&self.config)
    }

    /// Every file that a conversion could read, in a fixed order.
    pub fn inputs(&self) -> Vec<PathBuf> {
        let files =
            self.path.iter().chain(&self.adapter).chain(&self.outer).flat_map(|folder| inputs_in(folder));
        files.chain([self.config_path.clone()]).collect()
    }
}

/// The folder inside `path` that holds the model, as older versions of sentence-transformers saved it.
fn transformer_folder(path: &Path) -> Option<PathBuf> {
    let modules: Json = json::read(&path.join(MODULES)).ok()?;
    let is_transformer =
        |module: &&Json| module["type"].as_str().is_some_and(|class| class.ends_with("Transformer"));
    let name = modules.as_array()?.iter().find(is_transformer)?["path"]
        .as_str()
        .filter(|name| !["", "."].contains(name))?;
    let inner = path.join(name);
    (safetensors::stays_inside(name) && inner.join(CONFIG).is_file()).then_some(inner)
}

/// Whether a small file can change a conversion. Some are in many folders, and matter in few.
fn is_stamped(folder: &Path, name: &str) -> bool {
    match name {
        SENTENCE_MODEL => {
            let settings: Json = json::read(&folder.join(name)).unwrap_or_default();
            let is_set = |key: &&str| !settings[*key].is_null() && settings[*key] != "cosine";
            ["default_prompt_name", "truncate_dim", "similarity_fn_name", "activation_fn"].iter().any(is_set)
        }
        // It never changes without the weights.
        PROMPT_ENCODER => false,
        _ if is_fallback(name) => !folder.join(TOKENIZERS[0]).exists(),
        _ => is_small_input(name) || [safetensors::SINGLE, safetensors::INDEX].contains(&name),
    }
}

/// The model cache stamps these files in this order, so a change here makes its entries stale.
fn inputs_in(folder: &Path) -> Vec<PathBuf> {
    let mut names = list(folder);
    names.retain(|name| is_stamped(folder, name));
    if let Ok(index) = safetensors::Index::read(&folder.join(safetensors::INDEX)) {
        names.extend(index.shards().into_iter().map(str::to_owned));
    }
    let Needed { small, shards, .. } = Needed::of(&LocalFolder(folder.to_owned())).unwrap_or_default();
    let others: Vec<_> = small.into_iter().chain(shards).filter(|name| !names.contains(name)).collect();
    names.iter().chain(&others).map(|name| folder.join(name)).filter(|path| path.exists()).collect()
}
