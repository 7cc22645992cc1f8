//! Turns `MODEL` into a GGUF file to run, converting or downloading it if need be.
//!
//! Invariant: a model that has run once starts again without the network.

use std::path::{Path, PathBuf};

use crate::cache::Entry;
use crate::folder::Folder;
use crate::found::{Found, Search};
use crate::hub::{Hub, Snapshot};
use crate::model::{Input, Model};
use crate::plan::Plan;
use crate::recipe::Recipe;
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
            let found = Found::find(&name.location, request.search())?;
            let entry = Entry::of_folder(options.cache_dir.as_deref(), path, &found.folder)?;
            let path = request.cached(&entry).map_or_else(|| request.converted(&found, &entry), Ok)?;
            Ok(Resolved { path, id: found.folder.name })
        }
        Location::Hub(repo) => Ok(Resolved { path: request.on_hub(repo)?, id: repo.to_string() }),
    }
}

/// A GGUF file's name, less its ending and its part number.
pub(crate) fn stem(path: &Path) -> String {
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
        if let Some(path) = self.cached(&entry) {
            return Ok(path);
        }
        let converted = |snapshot| self.converted(&Found::of_snapshot(snapshot, self.search())?, &entry);
        let hub = Hub::from_env()?;
        if let Some(local) = hub.local(repo, None) {
            if let Ok(Some(path)) = self.ready_made(&local) {
                return Ok(path);
            }
            if local.has_whole_checkpoint() && self.name.preset().is_ok() {
                return converted(local);
            }
        }
        let snapshot = hub.latest(repo, None)?;
        match self.ready_made(&snapshot) {
            Ok(Some(path)) => Ok(path),
            Ok(None) => converted(snapshot),
            Err(Error::NoSuchGguf { .. }) if snapshot.lists_weights() => converted(snapshot),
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

    fn search(&self) -> Search<'_> {
        Search { revision: None, base: None, prefers_cached: true, report: self.report }
    }

    /// The file of an earlier conversion, found without the checkpoint.
    fn cached(&self, entry: &Entry) -> Option<PathBuf> {
        entry.find(self.preset(&entry.config()?, entry.widest()).ok()?)
    }

    fn converted(&self, found: &Found, entry: &Entry) -> Result<PathBuf> {
        self.name.preset()?;
        entry.fill(found, |widest| self.preset(&found.folder, widest), self.options.workers, self.report)
    }

    /// The named preset, or else the best that fits and is no wider than `widest`.
    fn preset(&self, folder: &Folder, widest: Option<Preset>) -> Result<Preset> {
        if let Some(settled) = self.name.preset()?.or(widest.filter(|widest| *widest == Preset::Copy)) {
            return Ok(settled);
        }
        let model = Model::open(Input::Config(folder))?;
        let best = widest.unwrap_or(Preset::Q8_0);
        let rank = |preset: Preset| Preset::ALL.iter().position(|each| *each == preset);
        let choices =
            [best].into_iter().chain(Preset::automatic().filter(|preset| rank(*preset) > rank(best)));
        self.first_that_fits(choices, |preset| Ok(Plan::new(&model, Recipe::plain(*preset))?.bytes()))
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
