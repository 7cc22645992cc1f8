//! Finds the file that a Hub name means, in a repository of GGUF files.
//!
//! Invariant: nothing is downloaded before its header has shown that it is of use. A name that could mean two
//! different models is refused, with the names of both.

mod listing;
mod purpose;
mod search;

use hf2q_convert::Preset;
use hf2q_engine::Speculate;
use hf2q_hub::{Hub, HubName, RemoteGguf, Snapshot, has_ending};
pub use listing::{GgufListing, fits_tag, written_type};
use listing::{ListedGguf, Matches, NameRole};
pub use purpose::FileUse;
use search::{Miss, SearchOutcome, SearchReach};

use crate::{Error, Result};

/// A file with a drafter's name counts as a model only where there is no other, and its header must agree.
const MODELS: &[&[NameRole]] = &[&[NameRole::Model, NameRole::ModelOrDrafter], &[NameRole::Drafter]];
const DRAFTERS: &[&[NameRole]] = &[&[NameRole::Drafter], &[NameRole::ModelOrDrafter]];
const PROJECTORS: &[&[NameRole]] = &[&[NameRole::Projector]];

pub struct Wanted<'a> {
    pub name: &'a HubName,
    pub tag: Option<&'a str>,
    pub purpose: FileUse<'a>,
    /// It decides among types, if the name does not.
    pub memory: Option<u64>,
}

impl Wanted<'_> {
    /// `None` if the name means the repository's checkpoint. What has run once is found again without the network.
    pub fn find(&self) -> Result<Option<RemoteGguf>> {
        let hub = Hub::from_env()?;
        let top = self.name.top();
        let has_checkpoint =
            self.takes_checkpoint() && Snapshot::local(&hub, self.name).is_some_and(|own| own.has_weights());
        if has_checkpoint && matches!(self.purpose, FileUse::Read) {
            return Ok(None);
        }
        let in_cache =
            |reach| Snapshot::local(&hub, &top).map_or(Ok(None), |local| self.choose(local, reach));
        if let Ok(Some(chosen)) = in_cache(SearchReach::Certain) {
            return Ok(Some(chosen));
        }
        if has_checkpoint && self.has_preset_or_no_tag() {
            return Ok(None);
        }
        let unreached = match Snapshot::current(&hub, &top) {
            Ok(snapshot) => return self.choose_or_checkpoint(snapshot),
            Err(error) => error,
        };
        let is_offline = matches!(unreached, hf2q_hub::Error::Offline { .. });
        match in_cache(SearchReach::Cache) {
            Ok(Some(chosen)) => {
                tracing::warn!("using {} from the cache, without asking the Hub", chosen.parts[0]);
                Ok(Some(chosen))
            }
            // A checkpoint's small files are enough for some work.
            Ok(None) if self.takes_checkpoint() && (has_checkpoint || is_offline) => Ok(None),
            Err(refusal @ (Error::NotAModel { .. } | Error::TooLarge { .. } | Error::Model(_)))
                if is_offline =>
            {
                Err(refusal)
            }
            _ => Err(unreached.into()),
        }
    }

    /// The projector that goes with the model in the file `model` of this repository, if it has any.
    pub fn find_projector_of(&self, model: &str) -> Result<Option<RemoteGguf>> {
        self.find_companion(|listing| listing.projectors_of(model))
    }

    /// The same for a drafter whose name has the word `kind`.
    pub fn find_drafter_of(&self, model: &str, kind: &str) -> Result<Option<RemoteGguf>> {
        self.find_companion(|listing| listing.drafters_of(model, kind))
    }

    fn find_companion(
        &self,
        candidates: impl Fn(&GgufListing) -> Vec<&ListedGguf>,
    ) -> Result<Option<RemoteGguf>> {
        let hub = Hub::from_env()?;
        let choose = |snapshot: Snapshot, reach| {
            let listing = GgufListing::new(&snapshot.gguf_names());
            let matches = Matches { entries: candidates(&listing), is_exact: false };
            if matches.entries.is_empty() {
                return Ok(None);
            }
            let outcome = self.first_that_suits(&snapshot, &matches, reach)?;
            self.conclude(snapshot, &listing, outcome).map(Some)
        };
        if let Some(local) = Snapshot::local(&hub, self.name) {
            let is_complete = local.knows_gguf_names();
            match choose(local, SearchReach::Cache) {
                Ok(Some(chosen)) => return Ok(Some(chosen)),
                Ok(None) if is_complete => return Ok(None),
                _ => {}
            }
        }
        choose(Snapshot::current(&hub, self.name)?, SearchReach::Hub)
    }

    /// The names of the repository's models, for a message that asks which one was meant.
    pub fn unclear(&self, chosen: &RemoteGguf, wanted: &str) -> Error {
        self.no_such_file(&GgufListing::new(&chosen.snapshot.gguf_names()), wanted.to_owned(), &[])
    }

    fn names_a_file(&self) -> bool {
        has_ending(&self.name.path, ".gguf") || self.tag.is_some_and(|tag| has_ending(tag, ".gguf"))
    }

    fn takes_checkpoint(&self) -> bool {
        !self.names_a_file() && !matches!(self.purpose, FileUse::Project(_))
    }

    fn has_preset_or_no_tag(&self) -> bool {
        self.tag.is_none_or(|tag| tag.parse::<Preset>().is_ok())
    }

    /// As [`Wanted::find`], in this snapshot of the whole repository.
    pub fn choose_or_checkpoint(&self, snapshot: Snapshot) -> Result<Option<RemoteGguf>> {
        let folder = snapshot.within(&self.name.path);
        let is_checkpoint = self.takes_checkpoint() && folder.lists_weights();
        let can_convert = is_checkpoint && self.has_preset_or_no_tag();
        if can_convert && matches!(self.purpose, FileUse::Read) {
            return Ok(None);
        }
        match self.choose(snapshot, SearchReach::Hub) {
            Ok(None) if !self.takes_checkpoint() => {
                Err(self.no_such_file(&GgufListing::new(&[]), self.described(), &[]))
            }
            Err(error @ Error::Hub(hf2q_hub::Error::Network { .. })) => Err(error),
            Err(error) if can_convert => {
                tracing::debug!("converting the checkpoint, since {error}");
                Ok(None)
            }
            chosen => chosen,
        }
    }

    /// `None` if the snapshot has no GGUF file at all.
    fn choose(&self, snapshot: Snapshot, reach: SearchReach) -> Result<Option<RemoteGguf>> {
        let names = snapshot.gguf_names();
        if names.is_empty() {
            return Ok(None);
        }
        let listing = GgufListing::new(&names);
        let matching = |tiers| listing.matching(&self.name.path, self.tag, tiers);
        let outcome = match self.purpose {
            FileUse::Project(_) => self.first_that_suits(&snapshot, &matching(PROJECTORS), reach)?,
            FileUse::Run { .. } | FileUse::Read => {
                self.first_that_suits(&snapshot, &matching(MODELS), reach)?
            }
            FileUse::Draft(_, mode) => {
                let drafters = of_mode(matching(DRAFTERS), mode);
                match self.first_that_suits(&snapshot, &drafters, reach)? {
                    // A repository's drafters are for its own model, which may itself draft for a larger one.
                    Err(miss) if miss.refusal.is_none() && !drafters.is_exact && takes_a_model(mode) => {
                        let models = matching(&MODELS[..1]);
                        if models.entries.is_empty() {
                            Err(miss)
                        } else {
                            self.first_that_suits(&snapshot, &models, reach)?
                        }
                    }
                    outcome => outcome,
                }
            }
        };
        self.conclude(snapshot, &listing, outcome).map(Some)
    }

    fn conclude(
        &self,
        snapshot: Snapshot,
        listing: &GgufListing,
        outcome: SearchOutcome,
    ) -> Result<RemoteGguf> {
        let miss = match outcome {
            Ok((entry, header)) => {
                tracing::debug!("{} means {}", self.name, entry.name());
                return Ok(RemoteGguf { snapshot, parts: entry.parts.clone(), header });
            }
            Err(miss) => miss,
        };
        let files = self.names_that_work(listing, &miss.passed_over);
        Err(match miss {
            Miss { refusal: Some(error), .. } => error,
            Miss { needed: Some(needed), .. } => Error::TooLarge {
                model: self.name.to_string(),
                needed,
                memory: self.memory.unwrap_or_default(),
                remedy: format!("add `:` and one of these names to try anyway: {files}"),
            },
            Miss { other_kind: Some(error), .. } if files.is_empty() || !self.wants_a_model() => error,
            _ => self.no_such_file(listing, self.described(), &miss.passed_over),
        })
    }

    fn names_that_work(&self, listing: &GgufListing, passed_over: &[String]) -> String {
        let entries = listing.of_roles(match self.purpose {
            FileUse::Project(_) => PROJECTORS,
            FileUse::Draft(..) => &[&[NameRole::Drafter], &[NameRole::Model, NameRole::ModelOrDrafter]],
            FileUse::Run { .. } | FileUse::Read => &[&[NameRole::Model], &[NameRole::ModelOrDrafter]],
        });
        let names = entries
            .into_iter()
            .map(ListedGguf::name)
            .filter(|name| passed_over.iter().all(|other| other != name));
        names.collect::<Vec<_>>().join(", ")
    }

    fn no_such_file(&self, listing: &GgufListing, wanted: String, passed_over: &[String]) -> Error {
        let repo = self.name.repo.to_string();
        let files = self.names_that_work(listing, passed_over);
        if !files.is_empty() {
            return Error::NoSuchGguf { repo, wanted, files };
        }
        let remedy = match self.purpose {
            _ if listing.is_empty() => "It has no whole GGUF file at all",
            FileUse::Project(_) => "It has no projector",
            _ => "Its GGUF files only go with a model, as drafters and projectors do",
        };
        Error::NoGgufOfUse { repo, wanted, remedy }
    }

    /// What was asked for, as a message has it.
    fn described(&self) -> String {
        match (self.name.path.as_str(), self.tag) {
            ("", None) => "the one to use".into(),
            (path, None) => format!("`{path}`"),
            ("", Some(tag)) => format!("`{tag}`"),
            (path, Some(tag)) => format!("`{path}:{tag}`"),
        }
    }
}

fn takes_a_model(mode: Speculate) -> bool {
    !matches!(mode, Speculate::Mtp | Speculate::DFlash)
}

/// Leaves out the drafters whose names say that they are of another kind than `--speculate` asks for.
fn of_mode(mut matches: Matches, mode: Speculate) -> Matches {
    let fills_blocks = |entry: &ListedGguf| entry.has_word("dflash") || entry.has_word("dspark");
    if !matches.is_exact {
        matches.entries.retain(|entry| match mode {
            Speculate::Mtp => !fills_blocks(entry),
            Speculate::DFlash => !entry.has_word("mtp"),
            Speculate::Draft => !fills_blocks(entry) && !entry.has_word("mtp"),
            _ => true,
        });
    }
    matches
}
