//! Turns `MODEL` into a GGUF file to run, converting or downloading it if need be.
//!
//! Invariant: a model that has run once starts again without the network.

use std::path::{Path, PathBuf};

use serde_json::Value as Json;

use crate::cache::Entry;
use crate::folder::Folder;
use crate::hub::{Hub, Snapshot};
use crate::plan::weight_bytes;
use crate::{Error, Location, ModelName, Preset, RepoName, Report, Result, Workers};

#[derive(Clone, Debug, Default)]
pub struct ResolveOptions {
    /// The device's memory in bytes, which decides the preset if the name gives none.
    pub memory: Option<u64>,
    /// Where converted models are kept, in place of `hf2q` in the user's cache folder.
    pub cache_dir: Option<PathBuf>,
    pub workers: Workers,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Resolved {
    pub path: PathBuf,
    /// The Hub name, the folder's name, or the file's stem.
    pub id: String,
}

pub fn resolve(model: &str, options: &ResolveOptions, report: Report) -> Result<Resolved> {
    let name = ModelName::parse(model)?;
    let request = Request { model, name: &name, options, report };
    match &name.location {
        Location::File(_) if name.tag.is_some() => {
            Err(Error::Usage("a GGUF file runs as it is, so it takes no `:preset`"))
        }
        Location::File(path) => Ok(Resolved { path: path.clone(), id: stem(path) }),
        Location::Folder(path) => {
            let folder = Folder::open(path)?;
            let entry = Entry::of_folder(options.cache_dir.as_deref(), path, &folder)?;
            let path = entry.fill(&folder, request.preset(&folder.config)?, options.workers, report)?;
            Ok(Resolved { path, id: folder.name })
        }
        Location::Hub(repo) => Ok(Resolved { path: request.on_hub(repo)?, id: repo.to_string() }),
    }
}

fn stem(path: &Path) -> String {
    let whole = path.file_name().and_then(|name| hf2q_formats::gguf::split_name(name.to_str()?));
    whole.map_or_else(
        || path.file_stem().unwrap_or_default().to_string_lossy().into(),
        |(name, ..)| name.into(),
    )
}

struct Request<'a> {
    model: &'a str,
    name: &'a ModelName,
    options: &'a ResolveOptions,
    report: Report<'a>,
}

impl Request<'_> {
    fn on_hub(&self, repo: &RepoName) -> Result<PathBuf> {
        let entry = Entry::of_repo(self.options.cache_dir.as_deref(), repo)?;
        if let Some(path) = entry.config().and_then(|config| entry.find(self.preset(&config).ok()?)) {
            return Ok(path);
        }
        let hub = Hub::from_env()?;
        if let Some(local) = hub.local(repo, None) {
            if let Ok(Some(path)) = self.ready_made(&local) {
                return Ok(path);
            }
            if local.has_whole_checkpoint() && self.name.preset().is_ok() {
                return self.converted(&local, &entry);
            }
        }
        let snapshot = hub.latest(repo, None)?;
        match self.ready_made(&snapshot) {
            Ok(Some(path)) => Ok(path),
            Ok(None) => self.converted(&snapshot, &entry),
            Err(Error::NoSuchGguf { .. }) if snapshot.lists_weights() => self.converted(&snapshot, &entry),
            Err(error) => Err(error),
        }
    }

    /// The repository's own GGUF file, if it has any.
    fn ready_made(&self, snapshot: &Snapshot) -> Result<Option<PathBuf>> {
        let models = snapshot.gguf_models(self.name.tag.as_deref())?;
        let chosen = match &models[..] {
            [] => return Ok(None),
            [only] if self.name.tag.is_some() => only,
            _ => self.first_that_fits(&models, |parts| snapshot.size_of(parts))?,
        };
        snapshot.fetch_gguf(chosen, self.report).map(Some)
    }

    fn converted(&self, snapshot: &Snapshot, entry: &Entry) -> Result<PathBuf> {
        let folder = snapshot.fetch_folder(self.report)?;
        let preset = self.preset(&folder.config)?;
        snapshot.fetch_weights(self.report)?;
        entry.fill(&folder, preset, self.options.workers, self.report)
    }

    fn preset(&self, config: &Json) -> Result<Preset> {
        if let Some(named) = self.name.preset()? {
            return Ok(named);
        }
        let model = hf2q_models::describe(config, None)?;
        self.first_that_fits(Preset::automatic(), |preset| Ok(weight_bytes(&model, *preset)))
    }

    /// Weights fit if they leave a fifth of the memory for the state and the buffers.
    fn first_that_fits<T>(
        &self,
        choices: impl IntoIterator<Item = T>,
        size: impl Fn(&T) -> Result<u64>,
    ) -> Result<T> {
        let (memory, mut needed) = (self.options.memory.unwrap_or(u64::MAX), u64::MAX);
        for choice in choices {
            needed = needed.min(size(&choice)?);
            if needed <= memory / 5 * 4 {
                return Ok(choice);
            }
        }
        Err(Error::TooLarge { model: self.model.to_owned(), needed, memory })
    }
}
