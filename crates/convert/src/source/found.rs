//! Finds a checkpoint, on disk or on the Hub, and an adapter's base too.
//!
//! Invariant: finding fetches small files and adapters alone. A model's weights move only when they are read.

use std::path::{Path, PathBuf};

use hf2q_formats::checkpoint::{Adapter, Checkpoint, Files, LocalFolder, Needed};
use hf2q_hub::{Fetch, Hub, HubName, RepoName, Snapshot};

use super::folder::{
    CONFIG, Folder, TEKKEN, TOKENIZER_CONFIG, TOKENIZERS, VOCAB_AND_MERGES, is_fallback, is_small_input,
    text_settings,
};
use super::identity::Identity;
use super::location::{Location, at_revision};
use super::model::{ModelInput, SourceModel};
use crate::progress::{Reporter, report_downloads};
use crate::{Error, Result};

#[derive(Clone, Copy)]
pub struct FindOptions<'a> {
    pub revision: Option<&'a str>,
    /// Replaces the base that an adapter names.
    pub base: Option<&'a Location>,
    /// Whether a checkpoint that is whole in the Hub's cache is taken without asking for a newer one.
    pub prefers_cached: bool,
    pub report: Reporter<'a>,
}

impl<'a> FindOptions<'a> {
    /// For a model that is to be run, or read for its keys.
    pub fn cache_first(report: Reporter<'a>) -> Self {
        FindOptions { revision: None, base: None, prefers_cached: true, report }
    }
}

pub struct FoundCheckpoint {
    pub folder: Folder,
    /// Where the weights are, if not in the folder.
    pub snapshot: Option<Snapshot>,
    adapter: Option<Adapter>,
}

impl FoundCheckpoint {
    pub fn find(location: &Location, search: FindOptions) -> Result<FoundCheckpoint> {
        let found = match location {
            Location::Hub(name) => FoundCheckpoint::of_snapshot(snapshot_of(name, search)?, search),
            _ if search.revision.is_some() => {
                Err(Error::Usage("`--revision` applies to a Hub name, not to a local path"))
            }
            Location::Folder(path) if Needed::of(&LocalFolder(path.clone()))?.is_adapter => {
                FoundCheckpoint::of_adapter(path, true, search)
            }
            _ => FoundCheckpoint::of_model(location, search),
        }?;
        if search.base.is_some() && found.adapter.is_none() {
            return Err(Error::Usage("`--base` applies to a LoRA adapter, and this is a whole model"));
        }
        Ok(found)
    }

    /// The checkpoint or adapter of this name, if the Hub's cache has all that converting it takes.
    pub fn in_hub_cache(name: &HubName, report: Reporter) -> Result<Option<FoundCheckpoint>> {
        let Some(snapshot) = Snapshot::local(&Hub::from_env()?, name) else { return Ok(None) };
        let is_whole = has_whole_checkpoint(&snapshot) || snapshot.is_adapter() && snapshot.has_weights();
        if !is_whole {
            return Ok(None);
        }
        let found = FoundCheckpoint::of_snapshot(snapshot, FindOptions::cache_first(report))?;
        Ok(found.is_on_disk().then_some(found))
    }

    fn of_snapshot(snapshot: Snapshot, search: FindOptions) -> Result<FoundCheckpoint> {
        if !snapshot.is_adapter() {
            return FoundCheckpoint::of_hub_model(snapshot, search.report);
        }
        fetch_small(&snapshot, search.report)?;
        snapshot.fetch_weights(&report_downloads(search.report))?;
        FoundCheckpoint::of_adapter(&snapshot.path(), false, search)
    }

    /// Fetches the checkpoint's small files, and refuses a config that cannot be converted.
    fn of_hub_model(snapshot: Snapshot, report: Reporter) -> Result<FoundCheckpoint> {
        snapshot.fetch_config(&report_downloads(report))?;
        let folder = Folder::open(&snapshot.path())?;
        fetch_small(&snapshot, report)?;
        hf2q_models::describe_checkpoint(&folder.config, Some(&snapshot.path()), None)?;
        Ok(FoundCheckpoint { folder, snapshot: Some(snapshot), adapter: None })
    }

    /// A checkpoint that is no adapter.
    fn of_model(location: &Location, search: FindOptions) -> Result<FoundCheckpoint> {
        let is_json =
            |path: &Path| path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("json"));
        let folder = match location {
            Location::Hub(name) => {
                return FoundCheckpoint::of_hub_model(snapshot_of(name, search)?, search.report);
            }
            Location::Folder(path) => Folder::open(path)?,
            Location::File(path) if is_json(path) => Folder::of_config(path)?,
            Location::File(path) => {
                let remedy = "name the folder that holds config.json and the weights, or else a GGUF file";
                return Err(Error::NotACheckpoint { path: path.clone(), remedy });
            }
        };
        Ok(FoundCheckpoint { folder, snapshot: None, adapter: None })
    }

    /// Only a local adapter may name a local base.
    fn of_adapter(path: &Path, is_local: bool, search: FindOptions) -> Result<FoundCheckpoint> {
        let adapter = Adapter::open(path)?;
        let named = || {
            let name = adapter.base()?;
            if is_local && let Some(folder) = local_base(name, path) {
                return Some(Location::Folder(folder));
            }
            Some(Location::Hub(name.parse::<RepoName>().ok()?.into()))
        };
        let no_base = || Error::NoBase { adapter: path.to_owned(), base: adapter.base().map(str::to_owned) };
        let base = search.base.cloned().or_else(named).ok_or_else(no_base)?;
        let revision = if search.base.is_none() { adapter.revision() } else { None };
        let mut found = FoundCheckpoint::of_model(&base, FindOptions { revision, ..search })
            .map_err(|cause| Error::Base { adapter: path.to_owned(), cause: Box::new(cause) })?;

        let folder = &mut found.folder;
        folder.name = Identity::of_folder(path).short();
        folder.adapter = Some(path.to_owned());
        if let Some(size) = adapter.vocab_size()
            && let Some(settings) = text_settings(&mut folder.config)
        {
            settings.insert("vocab_size".into(), size.into());
        }
        Ok(FoundCheckpoint { adapter: Some(adapter), ..found })
    }

    /// Whether converting it needs no download.
    pub fn is_on_disk(&self) -> bool {
        self.snapshot.as_ref().is_none_or(Snapshot::has_weights)
    }

    /// Runs `work` on the model, with its weights. It runs again if it has read bytes of a download that proved
    /// corrupt, so it must leave its result uncommitted.
    pub fn with_model<T>(
        &self,
        fetch: Fetch,
        report: Reporter,
        mut work: impl FnMut(&SourceModel) -> Result<T>,
    ) -> Result<T> {
        self.with_weights(fetch, report, |weights| {
            work(&SourceModel::open(ModelInput::Checkpoint(&self.folder, weights))?)
        })
    }

    /// As [`FoundCheckpoint::with_model`], for work that reads the checkpoint's tensors by their own names.
    pub(crate) fn with_weights<T>(
        &self,
        fetch: Fetch,
        report: Reporter,
        mut work: impl FnMut(&Checkpoint) -> Result<T>,
    ) -> Result<T> {
        let mut open = |files: &dyn Files| {
            let checkpoint = Checkpoint::open_from(files)?;
            work(&hf2q_models::as_published(&self.folder.config, checkpoint, self.adapter.as_ref())?)
        };
        match &self.snapshot {
            Some(snapshot) => snapshot.with_weights(fetch, &report_downloads(report), open),
            None => open(&LocalFolder(self.folder.weights()?.to_owned())),
        }
    }
}

fn snapshot_of(name: &HubName, search: FindOptions) -> Result<Snapshot> {
    let hub = Hub::from_env()?;
    let name = at_revision(name, search.revision)?;
    match Snapshot::local(&hub, &name) {
        Some(cached) if search.prefers_cached && has_whole_checkpoint(&cached) => Ok(cached),
        _ => Ok(Snapshot::latest(&hub, &name)?),
    }
}

/// Whether the weights and the tokenizer are on disk. Another client may have fetched the one without the other.
pub fn has_whole_checkpoint(snapshot: &Snapshot) -> bool {
    let has_tokenizer = TOKENIZERS.iter().any(|name| snapshot.lists(name))
        || VOCAB_AND_MERGES.iter().all(|name| snapshot.lists(name));
    snapshot.has_weights() && (snapshot.lists(TOKENIZER_CONFIG) && has_tokenizer || snapshot.lists(TEKKEN))
}

/// Fetches all that conversion reads but the weights.
fn fetch_small(snapshot: &Snapshot, report: Reporter) -> Result<()> {
    let needs_bpe_files = !snapshot.lists("tokenizer.json");
    let is_wanted = |name: &str| if is_fallback(name) { needs_bpe_files } else { is_small_input(name) };
    Ok(snapshot.fetch_small(is_wanted, &report_downloads(report))?)
}

/// A relative path began where the training ran, which is most often here or in a folder above the adapter.
fn local_base(name: &str, adapter: &Path) -> Option<PathBuf> {
    let adapter = std::path::absolute(adapter).ok()?;
    let starts = [Path::new("")].into_iter().chain(adapter.ancestors());
    starts.map(|start| start.join(name)).find(|base| base.join(CONFIG).is_file())
}
