//! Turns `MODEL` into a GGUF file to run, converting or downloading it if need be.

use std::path::{Path, PathBuf};

use hf2q_convert::source::{FindOptions, Folder, FoundCheckpoint, Identity, Location, SourceModel};
use hf2q_convert::{
    Preset, Reporter, Workers, report_downloads, resident_bytes, room_for_weights, runs_with_expert_cache,
    tensor_bytes,
};
use hf2q_engine::Speculate;
use hf2q_formats::gguf::{self, Metadata};
use hf2q_hub::HubName;
use hf2q_models::towers::{self, PROCESSOR_FILES};

use crate::cache::{CacheEntry, RepoRecords, commit_of};
use crate::name::ModelName;
use crate::published::{FileUse, Wanted};
use crate::{Error, Result};

#[derive(Clone, Debug, Default)]
pub struct ResolveOptions {
    /// The device's memory in bytes, which decides the preset if the name gives none.
    pub memory: Option<u64>,
    /// Where converted models are kept, in place of `hf2q` in the user's cache folder.
    pub cache_dir: Option<PathBuf>,
    pub workers: Workers,
    /// Whether the model will be given token ids alone, so that a tokenizer which hf2q lacks is no obstacle.
    pub ids_only: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ResolvedModel {
    pub path: PathBuf,
    /// The Hub name, the folder's name, or the file's stem.
    pub id: String,
}

pub fn resolve(model: &str, options: &ResolveOptions, report: Reporter) -> Result<ResolvedModel> {
    Resolver::new(model, options, report)?.resolve()
}

/// Also converts or downloads the model's projector, if it has one. The path is given for a converted model and a
/// repository's. A local GGUF file has its projector beside it.
pub fn resolve_with_projector(
    model: &str,
    options: &ResolveOptions,
    report: Reporter,
) -> Result<(ResolvedModel, Option<PathBuf>)> {
    let resolver = Resolver { sees: true, ..Resolver::new(model, options, report)? };
    let resolved = resolver.resolve()?;
    let projector = resolver.projector(&resolved.path)?;
    Ok((resolved, projector))
}

/// As [`resolve`], for what drafts for `target`. In a repository of GGUF files, that is a drafter before a model.
pub fn resolve_draft(
    draft: &str,
    target: &hf2q_engine::Model,
    mode: Speculate,
    options: &ResolveOptions,
    report: Reporter,
) -> Result<PathBuf> {
    let resolver =
        Resolver { purpose: FileUse::Draft(target, mode), ..Resolver::new(draft, options, report)? };
    Ok(resolver.resolve()?.path)
}

/// The projector that the user has named for the model with these keys: a local file, or one on the Hub.
pub fn resolve_projector(projector: &Path, model: &Metadata, report: Reporter) -> Result<PathBuf> {
    let name = projector.to_str().and_then(|text| ModelName::parse(text).ok());
    let Some(ModelName { location: Location::Hub(name), tag }) = name else {
        return Ok(projector.to_owned());
    };
    let wanted = Wanted { name: &name, tag: tag.as_deref(), purpose: FileUse::Project(model), memory: None };
    let file = wanted.find()?.ok_or(Error::Usage("`--mmproj` takes a GGUF file, not a checkpoint"))?;
    Ok(file.fetch(&report_downloads(report))?)
}

/// Converts this commit of a checkpoint on the Hub, with its projector. `None` if that had been done.
pub(crate) fn convert_commit(
    name: &HubName,
    tag: Option<String>,
    commit: &str,
    options: &ResolveOptions,
    report: Reporter,
) -> Result<Option<PathBuf>> {
    let resolver = Resolver {
        model: &name.to_string(),
        name: ModelName { location: Location::Hub(name.clone()), tag },
        purpose: FileUse::Run { needs_tokenizer: true },
        sees: true,
        commit: Some(commit),
        options,
        report,
    };
    let entry = CacheEntry::of_hub(options.cache_dir.as_deref(), name)?;
    if let Some(preset) = resolver.name.preset()?
        && entry.find_current(preset, Some(commit)).is_some()
    {
        return Ok(None);
    }
    let search = FindOptions { prefers_cached: false, ..FindOptions::cache_first(report) };
    resolver.converted(&FoundCheckpoint::find(&resolver.name.location, search)?, &entry).map(Some)
}

struct Resolver<'a> {
    model: &'a str,
    name: ModelName,
    purpose: FileUse<'a>,
    sees: bool,
    /// The commit that a conversion must be from, if any.
    commit: Option<&'a str>,
    options: &'a ResolveOptions,
    report: Reporter<'a>,
}

impl<'a> Resolver<'a> {
    fn new(model: &'a str, options: &'a ResolveOptions, report: Reporter<'a>) -> Result<Resolver<'a>> {
        let purpose = FileUse::Run { needs_tokenizer: !options.ids_only };
        let mut name = ModelName::parse(model)?;
        if let Location::Hub(on_hub) = &mut name.location {
            *on_hub = RepoRecords::of(options.cache_dir.as_deref(), &on_hub.repo)?.with_pin(on_hub);
        }
        Ok(Resolver { model, name, purpose, sees: false, commit: None, options, report })
    }

    fn resolve(&self) -> Result<ResolvedModel> {
        match &self.name.location {
            Location::File(_) if self.name.tag.is_some() => {
                Err(Error::Usage("a GGUF file runs as it is, so it takes no `:preset`"))
            }
            Location::File(path) => Ok(ResolvedModel { path: path.clone(), id: gguf::model_stem(path) }),
            Location::Folder(path) => {
                let (found, entry) = self.in_folder(path)?;
                let path = match self.cached(&entry) {
                    Some(path) if entry.is_current(&path) => path,
                    Some(path) => self.renewed(path, &entry, &found)?,
                    None => self.converted(&found, &entry)?,
                };
                Ok(ResolvedModel { path, id: found.folder.name })
            }
            Location::Hub(name) => Ok(ResolvedModel { path: self.on_hub(name)?, id: name.repo.to_string() }),
        }
    }

    fn in_folder(&self, path: &Path) -> Result<(FoundCheckpoint, CacheEntry)> {
        let found = self.find_checkpoint()?;
        let entry = CacheEntry::of_folder(self.options.cache_dir.as_deref(), path, &found.folder)?;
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
            Location::Hub(name) => {
                let entry = CacheEntry::of_hub(self.options.cache_dir.as_deref(), name)?;
                if !entry.holds(model) {
                    return self.published_projector(name, model);
                }
                self.cached_projector(&entry, model, &[], || self.source_on_disk(name, model))
            }
        }
    }

    /// An entry that was made for text alone gets its projector now, if the checkpoint is `at_hand`.
    fn cached_projector(
        &self,
        entry: &CacheEntry,
        model: &Path,
        settings: &[PathBuf],
        at_hand: impl FnOnce() -> Result<Option<FoundCheckpoint>>,
    ) -> Result<Option<PathBuf>> {
        let preset = gguf::model_stem(model).parse()?;
        if entry.has_tower() && entry.find_projector(preset, settings).is_none() {
            match at_hand()? {
                Some(found) => {
                    // The cache may be read-only, for one.
                    if let Err(error) = entry.add_projector(&found, preset, self.options.workers, self.report)
                    {
                        tracing::warn!("{} gets no new projector, since {error}", self.model);
                    }
                }
                None => tracing::warn!(
                    "{} was converted for text alone, and its weights are gone. For images, remove {} and run it again",
                    self.model,
                    model.display()
                ),
            }
        }
        Ok(entry.find_projector(preset, &[]))
    }

    /// A model whose projector is out of reach or of no use still runs, though it cannot see.
    fn published_projector(&self, name: &HubName, model: &Path) -> Result<Option<PathBuf>> {
        let file = gguf::File::open(model)?;
        if !towers::may_see(file.metadata()) {
            return Ok(None);
        }
        // The model's own commit has the projector that was made with it.
        let place = Identity::of_folder(model);
        let name = HubName { revision: place.revision, ..name.top() };
        let in_repo = place.name.splitn(3, '/').last().unwrap_or_default();
        let wanted =
            Wanted { name: &name, tag: None, purpose: FileUse::Project(file.metadata()), memory: None };
        let fetch = || -> Result<_> {
            let Some(projector) = wanted.find_projector_of(in_repo)? else { return Ok(None) };
            Ok(Some(projector.fetch(&report_downloads(self.report))?))
        };
        Ok(fetch().unwrap_or_else(|error| {
            tracing::warn!("{} will read only text, since its projector cannot be used: {error}", name.repo);
            None
        }))
    }

    fn on_hub(&self, name: &HubName) -> Result<PathBuf> {
        let entry = CacheEntry::of_hub(self.options.cache_dir.as_deref(), name)?;
        if let Some(path) = self.cached(&entry) {
            if entry.is_current(&path) {
                return Ok(path);
            }
            return match self.source_on_disk(name, &path) {
                Ok(Some(found)) => self.renewed(path, &entry, &found),
                Err(refusal @ Error::Model(_)) => Err(refusal),
                Ok(None) | Err(_) => Ok(path),
            };
        }
        let wanted = Wanted {
            name,
            tag: self.name.tag.as_deref(),
            purpose: self.purpose,
            memory: self.options.memory,
        };
        match wanted.find()? {
            Some(file) => Ok(file.fetch(&report_downloads(self.report))?),
            None => self.converted(&self.find_checkpoint()?, &entry),
        }
    }

    /// The checkpoint from which a cached model was converted, if the Hub's cache still has that commit.
    fn source_on_disk(&self, name: &HubName, model: &Path) -> Result<Option<FoundCheckpoint>> {
        let name = HubName { revision: commit_of(model).or(name.revision.clone()), ..name.clone() };
        Ok(FoundCheckpoint::in_hub_cache(&name, self.report)?)
    }

    /// Converts again what an earlier release has converted, perhaps wrongly. If this one refuses the checkpoint,
    /// the old file is not run. If it only cannot write, the old file is.
    fn renewed(&self, old: PathBuf, entry: &CacheEntry, found: &FoundCheckpoint) -> Result<PathBuf> {
        if !found.is_on_disk() {
            return Ok(old);
        }
        tracing::info!("{} was converted by an earlier hf2q, so it is converted once more", self.model);
        match self.converted(found, entry) {
            Err(
                error @ (Error::Convert(hf2q_convert::Error::DiskTooSmall { .. })
                | Error::Format(hf2q_formats::Error::Write { .. })),
            ) => {
                tracing::warn!("the earlier conversion is used, since {error}");
                Ok(old)
            }
            outcome => outcome,
        }
    }

    fn find_checkpoint(&self) -> Result<FoundCheckpoint> {
        Ok(FoundCheckpoint::find(&self.name.location, FindOptions::cache_first(self.report))?)
    }

    /// The file of an earlier conversion, found without the checkpoint.
    fn cached(&self, entry: &CacheEntry) -> Option<PathBuf> {
        let config = entry.config()?;
        match self.fitting_preset(&config, entry.widest()) {
            // A mixture that fits in no preset runs in any, so one that is here saves a download.
            Err(Error::TooLarge { memory, .. }) => {
                streaming_preset(&config, entry.widest(), memory).ok()??;
                let mut presets: Vec<Preset> =
                    entry.widest().into_iter().chain(Preset::automatic()).collect();
                presets.sort_by_key(|&preset| rank(preset));
                presets.into_iter().rev().find_map(|preset| entry.find(preset))
            }
            Ok(preset) => entry.find(preset),
            // An earlier release took this config, and its file may be all that is left of the model.
            Err(Error::Model(refusal)) => {
                let path = entry
                    .widest()
                    .into_iter()
                    .chain(Preset::automatic())
                    .find_map(|preset| entry.find(preset))?;
                if !entry.is_current(&path) {
                    tracing::warn!("an earlier hf2q may have converted {} wrongly: {refusal}", self.model);
                }
                Some(path)
            }
            Err(_) => None,
        }
    }

    fn converted(&self, found: &FoundCheckpoint, entry: &CacheEntry) -> Result<PathBuf> {
        // A tag that is no preset is refused before any header is fetched.
        self.name.preset()?;
        entry.fill(
            found,
            self.commit,
            |widest| self.preset(&found.folder, widest),
            self.sees,
            self.options.workers,
            self.report,
        )
    }

    fn preset(&self, folder: &Folder, widest: Option<Preset>) -> Result<Preset> {
        let fitting = self.fitting_preset(folder, widest);
        let Err(Error::TooLarge { memory, .. }) = fitting else { return fitting };
        streaming_preset(folder, widest, memory)?.map_or(fitting, Ok)
    }

    /// The named preset, or else the best that fits and is no wider than `widest`.
    fn fitting_preset(&self, folder: &Folder, widest: Option<Preset>) -> Result<Preset> {
        if let Some(settled) = self.name.preset()?.or(widest.filter(|widest| *widest == Preset::Copy)) {
            return Ok(settled);
        }
        let model = SourceModel::of_config(folder)?;
        let best = widest.unwrap_or(Preset::Q8_0);
        let choices =
            [best].into_iter().chain(Preset::automatic().filter(|preset| rank(*preset) > rank(best)));
        let memory = self.options.memory.unwrap_or(u64::MAX);
        let mut needed = u64::MAX;
        for preset in choices {
            needed = needed.min(resident_bytes(&model, preset)?);
            if needed <= room_for_weights(memory) {
                return Ok(preset);
            }
        }
        let remedy = format!("name a preset to try anyway, as in `{}:q4_0`", self.model);
        Err(Error::TooLarge { model: self.model.to_owned(), needed, memory, remedy })
    }
}

/// A mixture that fits in no preset takes four bits, since a token waits for each byte of the experts that it misses.
/// `None` for a model that cannot run in `memory` even so.
fn streaming_preset(folder: &Folder, widest: Option<Preset>, memory: u64) -> Result<Option<Preset>> {
    let narrow = widest.filter(|&widest| rank(widest) > rank(Preset::Q4KM)).unwrap_or(Preset::Q4KM);
    let tensors = tensor_bytes(&SourceModel::of_config(folder)?, narrow)?;
    let tensors = tensors.iter().map(|(name, bytes)| (name.as_str(), *bytes));
    Ok(runs_with_expert_cache(tensors, memory).then_some(narrow))
}

/// Wider presets come first.
fn rank(preset: Preset) -> Option<usize> {
    Preset::ALL.iter().position(|each| *each == preset)
}
