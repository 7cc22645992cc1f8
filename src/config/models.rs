//! The config file's `[models.NAME]`, as the command that is running sees them.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use clap::ArgMatches;

/// The flags that belong to one model. The others belong to the machine or to the server.
pub(super) const MODEL_FLAGS: [&str; 26] = [
    "model",
    "ctx",
    "kv-type",
    "speculate",
    "draft",
    "block-size",
    "mmproj",
    "text-only",
    "image-max-tokens",
    "chat-template",
    "system",
    "max-tokens",
    "stop",
    "temperature",
    "top-k",
    "top-p",
    "min-p",
    "repetition-penalty",
    "repeat-penalty",
    "presence-penalty",
    "frequency-penalty",
    "seed",
    "max-slots",
    "kv-cache-budget",
    "truncate",
    "idle-unload",
];

static MODELS: OnceLock<Vec<NamedSettings>> = OnceLock::new();

pub struct NamedSettings {
    pub name: String,
    /// Its `model`, or else its name.
    pub model: String,
    /// As its table gives them. The command line's own are for its first model alone.
    pub draft: Option<String>,
    pub projector: Option<PathBuf>,
    /// The command's arguments, with this model's settings among them. Only `serve` and `launch` have them.
    pub arguments: Option<ArgMatches>,
}

/// It is called once, when the command line is read.
pub(super) fn set(models: Vec<NamedSettings>) {
    MODELS.get_or_init(|| models);
}

pub fn all() -> &'static [NamedSettings] {
    MODELS.get().map_or(&[], Vec::as_slice)
}

/// Takes the name in any letter case, with the `:latest` that Ollama's users add, and without its owner if that is clear.
pub fn find(name: &str) -> Option<&'static NamedSettings> {
    let name = name.strip_suffix(":latest").unwrap_or(name);
    if let Some(model) = all().iter().find(|model| model.name.eq_ignore_ascii_case(name)) {
        return Some(model);
    }
    let is_short_for = |model: &&NamedSettings| {
        model.name.split_once('/').is_some_and(|(_, short)| short.eq_ignore_ascii_case(name))
    };
    match all().iter().filter(is_short_for).collect::<Vec<_>>()[..] {
        [only] if !Path::new(name).exists() => Some(only),
        _ => None,
    }
}

/// The `MODEL` that a name stands for, or else the name itself.
pub fn model_of(name: &str) -> &str {
    find(name).map_or(name, |named| &named.model)
}
