//! Finds a checkpoint, on disk or on the Hub, and an adapter's base too.
//!
//! Invariant: finding fetches small files and adapters alone. A model's weights move only when they are read.

use std::path::{Path, PathBuf};

use hf2q_formats::checkpoint::{Adapter, Checkpoint, Files, LocalFolder, Needed};

use crate::folder::{CONFIG, Folder, text_settings};
use crate::hub::{Fetch, Hub, Snapshot};
use crate::provenance::Identity;
use crate::{Error, HubName, Location, RepoName, Report, Result};

#[derive(Clone, Copy)]
pub struct Search<'a> {
    pub revision: Option<&'a str>,
    /// Replaces the base that an adapter names.
    pub base: Option<&'a Location>,
    /// Whether a checkpoint that is whole in the Hub's cache is taken without asking for a newer one.
    pub prefers_cached: bool,
    pub report: Report<'a>,
}

pub struct Found {
    pub folder: Folder,
    /// Where the weights are, if not in the folder.
    pub snapshot: Option<Snapshot>,
    adapter: Option<Adapter>,
}

impl Found {
    pub fn find(location: &Location, search: Search) -> Result<Found> {
        let found = match location {
            Location::Hub(name) => Found::of_snapshot(snapshot_of(name, search)?, search),
            _ if search.revision.is_some() => {
                Err(Error::Usage("`--revision` applies to a Hub name, not to a local path"))
            }
            Location::Folder(path) if Needed::of(&LocalFolder(path.clone()))?.is_adapter => {
                Found::of_adapter(path, true, search)
            }
            _ => Found::of_model(location, search),
        }?;
        if search.base.is_some() && found.adapter.is_none() {
            return Err(Error::Usage("`--base` applies to a LoRA adapter, and this is a whole model"));
        }
        Ok(found)
    }

    pub fn of_snapshot(snapshot: Snapshot, search: Search) -> Result<Found> {
        if !snapshot.is_adapter() {
            return Ok(Found {
                folder: snapshot.fetch_folder(search.report)?,
                snapshot: Some(snapshot),
                adapter: None,
            });
        }
        snapshot.fetch_small(search.report)?;
        snapshot.fetch_weights(search.report)?;
        Found::of_adapter(&snapshot.path(), false, search)
    }

    /// A checkpoint that is no adapter.
    fn of_model(location: &Location, search: Search) -> Result<Found> {
        let is_json =
            |path: &Path| path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("json"));
        let (folder, snapshot) = match location {
            Location::Hub(name) => {
                let snapshot = snapshot_of(name, search)?;
                (snapshot.fetch_folder(search.report)?, Some(snapshot))
            }
            Location::Folder(path) => (Folder::open(path)?, None),
            Location::File(path) if is_json(path) => (Folder::of_config(path)?, None),
            Location::File(path) => {
                let remedy = "name the folder that holds config.json and the weights, or else a GGUF file";
                return Err(Error::NotACheckpoint { path: path.clone(), remedy });
            }
        };
        Ok(Found { folder, snapshot, adapter: None })
    }

    /// Only a local adapter may name a local base.
    fn of_adapter(path: &Path, is_local: bool, search: Search) -> Result<Found> {
        let adapter = Adapter::open(path)?;
        let named = || {
            let name = adapter.base()?;
            let local = is_local.then(|| local_base(name, path)).flatten();
            local
                .map(Location::Folder)
                .or_else(|| name.parse::<RepoName>().ok().map(|repo| Location::Hub(repo.into())))
        };
        let no_base = || Error::NoBase { adapter: path.to_owned(), base: adapter.base().map(str::to_owned) };
        let base = search.base.cloned().or_else(named).ok_or_else(no_base)?;
        let revision = adapter.revision().filter(|_| search.base.is_none());
        let mut found = Found::of_model(&base, Search { revision, ..search })
            .map_err(|cause| Error::Base { adapter: path.to_owned(), cause: Box::new(cause) })?;

        let folder = &mut found.folder;
        (folder.name, folder.adapter) = (Identity::of_folder(path).short(), Some(path.to_owned()));
        if let Some((size, settings)) = adapter.vocab_size().zip(text_settings(&mut folder.config)) {
            settings.insert("vocab_size".into(), size.into());
        }
        Ok(Found { adapter: Some(adapter), ..found })
    }

    /// Whether converting it needs no download.
    pub fn is_on_disk(&self) -> bool {
        self.snapshot.as_ref().is_none_or(Snapshot::has_weights)
    }

    /// Runs `work` on the weights. It runs again if it has read bytes of a download that proved corrupt,
    /// so it must leave its result uncommitted.
    pub fn with_weights<T>(
        &self,
        fetch: Fetch,
        report: Report,
        mut work: impl FnMut(&Checkpoint) -> Result<T>,
    ) -> Result<T> {
        let mut open = |files: &dyn Files| {
            let checkpoint = Checkpoint::open_from(files)?;
            work(&hf2q_models::as_published(&self.folder.config, checkpoint, self.adapter.as_ref())?)
        };
        match &self.snapshot {
            Some(snapshot) => snapshot.with_weights(fetch, report, open),
            None => open(&LocalFolder(self.folder.weights()?.to_owned())),
        }
    }
}

fn snapshot_of(name: &HubName, search: Search) -> Result<Snapshot> {
    let (hub, name) = (Hub::from_env()?, name.at(search.revision)?);
    match hub.local(&name) {
        Some(cached) if search.prefers_cached && cached.has_whole_checkpoint() => Ok(cached),
        _ => hub.latest(&name),
    }
}

/// A relative path began where the training ran, which is most often here or in a folder above the adapter.
fn local_base(name: &str, adapter: &Path) -> Option<PathBuf> {
    let adapter = std::path::absolute(adapter).ok()?;
    let starts = [Path::new("")].into_iter().chain(adapter.ancestors());
    starts.map(|start| start.join(name)).find(|base| base.join(CONFIG).is_file())
}
