//! A checkpoint on disk: its name, its config, and the files that conversion reads.

use std::path::{Path, PathBuf};

use hf2q_formats::safetensors::{self, Checkpoint};
use hf2q_formats::{Error as FileError, json};
use serde_json::Value as Json;

use crate::{Error, Result};

pub const CONFIG: &str = "config.json";
pub const GENERATION_CONFIG: &str = "generation_config.json";
pub const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
/// A checkpoint has a tokenizer if it has either of these.
pub const TOKENIZERS: [&str; 2] = ["tokenizer.json", "tokenizer.model"];
const MORE_TEMPLATES: &str = "additional_chat_templates";

/// Whether conversion reads the file of this name, and it is not one of the weights' files.
pub fn is_small_input(name: &str) -> bool {
    let others =
        ["added_tokens.json", "special_tokens_map.json", "chat_template.jinja", "chat_template.json"];
    [CONFIG, GENERATION_CONFIG, TOKENIZER_CONFIG]
        .iter()
        .chain(&TOKENIZERS)
        .chain(&others)
        .any(|known| *known == name)
        || name
            .split_once('/')
            .is_some_and(|(folder, file)| folder == MORE_TEMPLATES && file.ends_with(".jinja"))
}

/// The files in `folder` and in the folders just inside it, as a repository would list them.
pub fn list(folder: &Path) -> Vec<String> {
    let names = |folder: &Path| {
        let entries = folder.read_dir().into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().into_string().ok()).collect::<Vec<_>>()
    };
    let mut files = Vec::new();
    for name in names(folder) {
        files.extend(names(&folder.join(&name)).into_iter().map(|inner| format!("{name}/{inner}")));
        files.push(name);
    }
    files.retain(|name| folder.join(name).is_file());
    files.sort();
    files
}

pub struct Folder {
    /// What the model is called.
    pub name: String,
    pub config: Json,
    config_path: PathBuf,
    /// Where the other files are. A config under another name stands alone.
    pub path: Option<PathBuf>,
}

impl Folder {
    pub fn open(path: &Path) -> Result<Folder> {
        if !path.join(CONFIG).exists() {
            let remedy =
                "it has no config.json. Name the folder that holds that file, or else a GGUF file itself";
            return Err(Error::NotACheckpoint { path: path.to_owned(), remedy });
        }
        // `.` has no name of its own.
        let whole = path.canonicalize().map_err(FileError::reading(path))?;
        let name = path
            .file_name()
            .or(whole.file_name())
            .map_or("model".into(), |name| name.to_string_lossy().into());
        let config_path = path.join(CONFIG);
        Ok(Folder { name, config: json::read(&config_path)?, config_path, path: Some(path.to_owned()) })
    }

    pub fn of_config(file: &Path) -> Result<Folder> {
        if file.ends_with(CONFIG) {
            return Folder::open(
                file.parent().filter(|parent| *parent != Path::new("")).unwrap_or(Path::new(".")),
            );
        }
        let name = file.file_stem().unwrap_or_default().to_string_lossy().into();
        Ok(Folder { name, config: json::read(file)?, config_path: file.to_owned(), path: None })
    }

    /// One of the checkpoint's files, if it is there.
    pub fn file(&self, name: &str) -> Option<PathBuf> {
        self.path.as_ref().map(|path| path.join(name)).filter(|file| file.exists())
    }

    pub fn weights(&self) -> Result<Checkpoint> {
        let remedy = "it is only a config. Name a checkpoint's folder, or add `--random-weights`";
        let alone = || Error::NotACheckpoint { path: self.config_path.clone(), remedy };
        Ok(Checkpoint::open(self.path.as_ref().ok_or_else(alone)?)?)
    }

    /// Every file that a conversion could read, in a fixed order.
    pub fn inputs(&self) -> Vec<PathBuf> {
        let mut names = self.path.as_deref().map(list).unwrap_or_default();
        names.retain(|name| {
            is_small_input(name) || [safetensors::SINGLE, safetensors::INDEX].contains(&name.as_str())
        });
        if let Some(index) =
            self.file(safetensors::INDEX).and_then(|path| safetensors::Index::read(&path).ok())
        {
            names.extend(index.shards().into_iter().map(str::to_owned));
        }
        names.iter().filter_map(|name| self.file(name)).chain([self.config_path.clone()]).collect()
    }
}
