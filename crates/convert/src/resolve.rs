//! Turns `MODEL` into a GGUF file to run, converting or downloading it if need be.
//!
//! Invariant: a model that has run once starts again without the network.

use std::path::{Path, PathBuf};

use hf2q_formats::gguf;
use hf2q_models::towers::{self, PROCESSOR_FILES};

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
    Request { model, name: &ModelName::parse(model)?, sees: false, options, report }.resolve()
}

/// Also converts or downloads the model's projector, if it has one. The path is given for a converted model and a
/// repository's. A local GGUF file has its projector beside it.
pub fn resolve_with_projector(
    model: &str,
    options: &ResolveOptions,
    report: Report,
) -> Result<(Resolved, Option<PathBuf>)> {
    let request = Request { model, name: &ModelName::parse(model)?, sees: true, options, report };
    let resolved = request.resolve()?;
    let projector = request.projector(&resolved.path)?;
    Ok((resolved, projector))
}

/// A GGUF file's name, less its ending and its part number.
pub(crate) fn stem(path: &Path) -> String {
    let whole = path.file_name().and_then(|name| gguf::split_name(name.to_str()?));
    whole.map_or_else(
        || path.file_stem().unwrap_or_default().to_string_lossy().into(),
        |(name, ..)| name.into(),
    )
}

struct Request<'a> {
    model: &'a str,
    name: &'a ModelName,
    sees: bool,
    options: &'a ResolveOptions,
    report: Report<'a>,
}

impl Request<'_> {
    fn resolve(&self) -> Result<Resolved> {
        match &self.name.location {
            Location::File(_) if self.name.tag.is_some() => {
                Err(Error::Usage("a GGUF file runs as it is, so it takes no `:preset`"))
            }
            Location::File(path) => Ok(Resolved { path: path.clone(), id: stem(path) }),
            Location::Folder(path) => {
                let (found, entry) = self.in_folder(path)?;
                let path = self.cached(&entry).map_or_else(|| self.converted(&found, &entry), Ok)?;
                Ok(Resolved { path, id: found.folder.name })
            }
            Location::Hub(repo) => Ok(Resolved { path: self.on_hub(repo)?, id: repo.to_string() }),
        }
    }

    fn in_folder(&self, path: &Path) -> Result<(Found, Entry)> {
        let found = Found::find(&self.name.location, self.search())?;
        let entry = Entry::of_folder(self.options.cache_dir.as_deref(), path, &found.folder)?;
        Ok((found, entry))
    }

    /// The projector of the model that was resolved to `model`.
    fn projector(&self, model: &Path) -> Result<Option<PathBuf>> {
        match &self.name.location {
            Location::File(_) => Ok(None),
            Location::Folder(path) => {
                let (found, entry) = self.in_folder(path)?;
                let settings = PROCESSOR_FILES.map(|name| path.join(name));
                self.cached_projector(&entry, model, &settings, || Ok(Some(found)))
            }
            Location::Hub(repo) => {
                let (entry, hub) =
                    (Entry::of_repo(self.options.cache_dir.as_deref(), repo)?, Hub::from_env()?);
                if !entry.holds(model) {
                    return self.ready_made_projector(&hub, repo, model);
                }
                let local = || hub.local(repo, None).filter(Snapshot::has_whole_checkpoint);
                self.cached_projector(&entry, model, &[], || {
                    local().map(|own| Found::of_snapshot(own, self.search())).transpose()
                })
            }
        }
    }

    /// An entry that was made for text alone gets its projector now, if the checkpoint is `at_hand`.
    fn cached_projector(
        &self,
        entry: &Entry,
        model: &Path,
        settings: &[PathBuf],
        at_hand: impl FnOnce() -> Result<Option<Found>>,
    ) -> Result<Option<PathBuf>> {
        let preset = stem(model).parse()?;
        if entry.has_tower() && entry.find_projector(preset, settings).is_none() {
            match at_hand()? {
                Some(found) => entry.add_projector(&found, preset, self.options.workers, self.report)?,
                None => tracing::warn!(
                    "{} was converted for text alone, and its weights are gone. For images, remove {} and run it again",
                    self.model,
                    model.display()
                ),
            }
        }
        Ok(entry.find_projector(preset, &[]))
    }

    /// Without the network, a model that has run before runs again, though it cannot see.
    fn ready_made_projector(&self, hub: &Hub, repo: &RepoName, model: &Path) -> Result<Option<PathBuf>> {
        if !towers::may_see(gguf::File::open(model)?.metadata()) {
            return Ok(None);
        }
        let fetch = |snapshot: Snapshot| snapshot.fetch_projector(self.report);
        if let Some(Ok(Some(path))) = hub.local(repo, None).map(fetch) {
            return Ok(Some(path));
        }
        // The model's own commit has the projector that was made with it.
        let commit = model
            .ancestors()
            .find(|folder| folder.parent().is_some_and(|parent| parent.ends_with("snapshots")));
        let commit = commit.and_then(|folder| folder.file_name()?.to_str());
        Ok(hub.latest(repo, commit).and_then(fetch).unwrap_or_else(|error| {
            tracing::warn!("{repo} will read only text, since its projector is out of reach: {error}");
            None
        }))
    }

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
        entry.fill(
            found,
            |widest| self.preset(&found.folder, widest),
            self.sees,
            self.options.workers,
            self.report,
        )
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
