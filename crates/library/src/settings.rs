//! The settings that belong to one model.

use std::path::PathBuf;

use hf2q_engine::{ChatTemplate, Defaults, KvType, Size, Speculation};

use crate::Result;

/// `None` leaves a choice to the engine.
#[derive(Clone, Default)]
pub struct ModelSettings {
    pub context: Option<usize>,
    pub kv_type: Option<KvType>,
    pub speculation: Speculation,
    /// A `MODEL`.
    pub draft: Option<String>,
    pub projector: Option<PathBuf>,
    pub is_text_only: bool,
    pub image_max_tokens: Option<usize>,
    /// A file that takes the place of the model's own template.
    pub template: Option<PathBuf>,
    pub defaults: Defaults,
    pub max_slots: Option<usize>,
    pub kv_cache_budget: Option<Size>,
    /// Whether an encoder cuts a long input where the request does not say.
    pub truncate: bool,
    /// How long it stays loaded after a request that does not say.
    pub keep_alive: Option<KeepAlive>,
}

/// How long a model stays loaded after its last request, unless another needs its room.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeepAlive {
    For(std::time::Duration),
    Forever,
}

/// A `[models.NAME]` of the config file.
#[derive(Clone)]
pub struct ConfiguredModel {
    pub name: String,
    /// A `MODEL`.
    pub model: String,
    pub settings: ModelSettings,
}

impl ModelSettings {
    pub fn read_template(&self) -> Result<Option<ChatTemplate>> {
        Ok(self.template.as_deref().map(ChatTemplate::from_file).transpose()?)
    }
}
