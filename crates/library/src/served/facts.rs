//! What a model's header or config says of it.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use hf2q_convert::Preset;
use hf2q_convert::source::Folder;
use hf2q_engine::Model;
use hf2q_engine::images::Projector;
use hf2q_formats::folders::modified;
use hf2q_formats::gguf::{self, Metadata, Value};
use hf2q_models::{drafters, towers};
use sha2::{Digest, Sha256};

use crate::Result;
use crate::catalog::{CatalogEntry, EntrySource, projectors_beside};
use crate::kind::GgufKind;
use crate::published::written_type;
use crate::settings::ModelSettings;
use crate::task::ModelTask;

const TEMPLATE_KEY: &str = "tokenizer.chat_template";
/// The `pooling_type` of a cross-encoder.
const RANK_POOLING: u64 = 4;

#[derive(Clone, Debug)]
pub struct ModelFacts {
    pub task: ModelTask,
    /// On disk.
    pub bytes: u64,
    pub modified: SystemTime,
    /// 64 hex digits that change with its files' sizes and times. It is no hash of their contents.
    pub digest: String,
    pub family: String,
    /// A checkpoint has none.
    pub preset: Option<String>,
    pub parameters: u64,
    pub trained_context: usize,
    pub takes_images: bool,
    pub calls_tools: bool,
    pub thinks: bool,
    pub infills: bool,
    /// Its GGUF file, or its checkpoint's folder.
    pub(super) path: PathBuf,
    /// Its repository's projector, where nothing in the two files says that they belong together.
    pub(super) projector: Option<PathBuf>,
}

pub struct ModelDetails {
    /// Without the tokenizer's arrays.
    pub metadata: Metadata,
    /// The chat template in use. Of a checkpoint, only one that its settings name.
    pub template: Option<String>,
}

impl ModelDetails {
    pub(super) fn new(all: &Metadata, settings: &ModelSettings) -> Self {
        let mut metadata = Metadata::default();
        for (key, value) in all.iter() {
            if !key.starts_with("tokenizer.") || value.as_array().is_none() {
                metadata.set(key, value.clone());
            }
        }
        let own = all.get(TEMPLATE_KEY).and_then(Value::as_str).map(str::to_owned);
        Self { metadata, template: named_template(settings).or(own) }
    }

    /// Reads a GGUF file's header, or a checkpoint's config.
    pub(super) fn read(path: &Path, settings: &ModelSettings) -> Result<Self> {
        if !path.is_dir() {
            return Ok(Self::new(gguf::File::open(path)?.metadata(), settings));
        }
        let folder = Folder::open(path)?;
        let description = hf2q_models::describe_checkpoint(&folder.config, folder.path.as_deref(), None)?;
        Ok(Self::new(&description.metadata, settings))
    }
}

fn named_template(settings: &ModelSettings) -> Option<String> {
    std::fs::read_to_string(settings.template.as_ref()?).ok()
}

impl ModelFacts {
    pub(super) fn of_entry(entry: &CatalogEntry, settings: &ModelSettings) -> Result<Self> {
        let mut facts = if entry.path.is_dir() {
            Self::of_checkpoint(&entry.path, &entry.files(), settings)?
        } else {
            Self::of_file(&entry.path, settings)?
        };
        if facts.takes_images && entry.path.is_file() && settings.projector.is_none() {
            let model = Model::open(&entry.path)?;
            if Projector::find(&entry.path, &model).is_none() {
                let suits = |path: &PathBuf| entry.is_in_repo_copy && Projector::open(path, &model).is_ok();
                let found = projectors_beside(&entry.path).into_iter().find(suits);
                facts.takes_images = found.is_some();
                if entry.source == EntrySource::Own && !settings.is_text_only {
                    facts.projector = found;
                }
            }
        }
        facts.takes_images &= !settings.is_text_only;
        Ok(facts)
    }

    /// It `takes_images` if it would with a projector.
    pub(super) fn of_file(path: &Path, settings: &ModelSettings) -> Result<Self> {
        let file = Arc::new(gguf::File::open(path)?);
        if let Some(refusal) = GgufKind::of(&file).refusal(&gguf::model_stem(path)) {
            return Err(refusal);
        }
        let loaded = hf2q_models::load(&file)?;
        let metadata = file.metadata();
        let preset = Preset::of_file(metadata).map(|preset| preset.name().to_owned());
        let template = metadata.get(TEMPLATE_KEY).and_then(Value::as_str);
        let facts = Self::new(metadata, ModelTask::of(loaded.pooling), path, &gguf::part_paths(path));
        let facts = Self {
            preset: preset.or_else(|| written_type(&gguf::model_stem(path))),
            parameters: file.tensors().iter().map(|tensor| tensor.elements() as u64).sum(),
            trained_context: loaded.trained_context,
            takes_images: towers::may_see(metadata),
            infills: hf2q_text::vocab::has_infill_tokens(metadata),
            ..facts
        };
        Ok(facts.with_template(template, settings))
    }

    fn of_checkpoint(path: &Path, files: &[PathBuf], settings: &ModelSettings) -> Result<Self> {
        let folder = Folder::open(path)?;
        if drafters::is_drafter_config(&folder.config)
            && let Some(refusal) = GgufKind::Drafter.refusal(&folder.name)
        {
            return Err(refusal);
        }
        let description = hf2q_models::describe_checkpoint(&folder.config, folder.path.as_deref(), None)?;
        let setting = |key| description.metadata.setting(key);
        let task = match setting("pooling_type").and_then(Value::as_u64) {
            Some(RANK_POOLING) => ModelTask::Rerank,
            Some(_) => ModelTask::Embed,
            None if setting("attention.causal") == Some(&false.into()) => ModelTask::Embed,
            None => ModelTask::Generate,
        };
        let read = |name| std::fs::read_to_string(path.join(name)).ok();
        let in_config = || read("tokenizer_config.json").filter(|text| text.contains("\"chat_template\""));
        let facts = Self {
            parameters: description
                .specs
                .iter()
                .map(|spec| spec.shape.iter().product::<usize>() as u64)
                .sum(),
            trained_context: setting("context_length").and_then(Value::as_u64).unwrap_or(0) as usize,
            takes_images: folder.declares_tower(),
            ..Self::new(&description.metadata, task, path, files)
        };
        Ok(facts.with_template(read("chat_template.jinja").or_else(in_config).as_deref(), settings))
    }

    fn new(metadata: &Metadata, task: ModelTask, path: &Path, files: &[PathBuf]) -> Self {
        let bytes = files.iter().filter_map(|path| path.metadata().ok()).map(|found| found.len()).sum();
        let modified = files.iter().map(|path| modified(path)).max().unwrap_or(SystemTime::UNIX_EPOCH);
        let nanoseconds = modified.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_nanos();
        Self {
            task,
            bytes,
            modified,
            digest: hex::encode(Sha256::digest(format!("{bytes} {nanoseconds}"))),
            family: metadata.architecture().unwrap_or_default().to_owned(),
            preset: None,
            parameters: 0,
            trained_context: 0,
            takes_images: false,
            calls_tools: false,
            thinks: false,
            infills: false,
            path: path.to_owned(),
            projector: None,
        }
    }

    /// Any chat model can be given tools: where its template has no place for them, they go into the system prompt.
    fn with_template(self, own: Option<&str>, settings: &ModelSettings) -> Self {
        let named = named_template(settings);
        let Some(template) = named.as_deref().or(own) else { return self };
        let chats = self.task == ModelTask::Generate;
        let thinks = ["<think>", "thinking", "reasoning_content"].iter().any(|mark| template.contains(mark));
        Self { calls_tools: chats, thinks: chats && thinks, ..self }
    }
}
