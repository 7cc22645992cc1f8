//! What is on disk, and the id of each model there. Making the list reads no header and asks the Hub nothing.
//! Invariant: no two entries have the same id, in any letter case.

mod cached;
mod entry;
mod own;

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use hf2q_convert::source::Location;

pub(crate) use self::entry::{CatalogEntry, EntrySource, FileStamps, projectors_beside};
use crate::lookup::{self, Spellings};
use crate::name::{ModelName, Named, split_tag};
use crate::published::written_type;
use crate::{Error, Result};

/// Where the library's models are, beside the Hub's cache.
#[derive(Clone, Debug, Default)]
pub struct LibraryFolders {
    /// It takes the place of `hf2q` in the user's cache folder.
    pub cache_dir: Option<PathBuf>,
    /// The user's own folders.
    pub models_dirs: Vec<PathBuf>,
}

pub(crate) struct Catalog {
    pub entries: Vec<CatalogEntry>,
}

impl CatalogEntry {
    pub fn spellings(&self) -> Spellings<'_> {
        let on_hub = self.name.strip_prefix("hf.co/");
        Spellings { id: &self.id, base: &self.base, variant: Some(&self.variant), on_hub }
    }
}

impl Catalog {
    pub fn scan(folders: &LibraryFolders) -> Self {
        let own = own::entries(&folders.models_dirs);
        let mut entries = cached::entries(folders.cache_dir.as_deref());
        // A checkpoint in the user's folders stands for its conversions.
        let checkpoints: HashSet<_> = own.iter().filter_map(|entry| entry.path.canonicalize().ok()).collect();
        entries.retain(|entry| !checkpoints.contains(Path::new(split_tag(&entry.name).0)));
        entries.extend(own);
        give_distinct_ids(&mut entries);
        entries.sort_by_cached_key(|entry| entry.base.to_lowercase());
        Self { entries }
    }

    /// All that the name could mean.
    pub fn matches(&self, name: &str) -> Vec<&CatalogEntry> {
        let spellings: Vec<_> = self.entries.iter().map(CatalogEntry::spellings).collect();
        lookup::find(&spellings, name).into_iter().map(|place| &self.entries[place]).collect()
    }

    /// The presets of the one model that the name means, the best first.
    pub fn presets_of(&self, name: &str) -> Result<Vec<&CatalogEntry>> {
        let found = self.matches(name);
        if found.iter().any(|entry| entry.base != found[0].base) {
            let ids = found.iter().map(|entry| entry.id.clone()).collect();
            return Err(Error::AmbiguousName { name: name.to_owned(), ids });
        }
        Ok(found)
    }

    /// What any `MODEL` means, if that is on disk.
    pub fn entry_of(&self, model: &str) -> Result<CatalogEntry> {
        let parsed = ModelName::parse(model);
        if let Ok(ModelName { location: Location::File(path) | Location::Folder(path), .. }) = &parsed
            && let Some(entry) = own::of_path(path)
        {
            return Ok(CatalogEntry { name: model.to_owned(), ..entry });
        }
        match (self.presets_of(model)?.first(), parsed) {
            (Some(entry), _) => Ok((*entry).clone()),
            (None, Ok(_)) => Err(Error::NotPulled { name: model.to_owned() }),
            (None, Err(error)) => Err(self.with_suggestion(model, error)),
        }
    }

    pub fn with_suggestion(&self, name: &str, error: Error) -> Error {
        match lookup::nearest(self.entries.iter().map(|entry| entry.id.as_str()), name) {
            Some(id) if id != name => Error::Misspelled { cause: Box::new(error), id: id.to_owned() },
            _ => error,
        }
    }
}

impl LibraryFolders {
    /// The `MODEL` of each preset that a short name means, the best first. It is empty for a path or a Hub name.
    pub fn expand(&self, name: &str) -> Result<Vec<Named<String>>> {
        Ok(self
            .entries_of(name)?
            .into_iter()
            .map(|entry| Named { id: entry.id, model: entry.name })
            .collect())
    }

    /// The GGUF file that a short name means, if it means one.
    pub fn file_of(&self, name: &str) -> Result<Option<PathBuf>> {
        Ok(self.entries_of(name)?.into_iter().next().map(|entry| entry.path).filter(|path| path.is_file()))
    }

    fn entries_of(&self, name: &str) -> Result<Vec<CatalogEntry>> {
        let unknown = match ModelName::parse(name) {
            // Where two of the user's files have one stem, their ids look like Hub names.
            Ok(ModelName { location: Location::Hub(_), .. }) if !self.models_dirs.is_empty() => {
                let is_meant = |entry: &&CatalogEntry| entry.source == EntrySource::Own && entry.id == name;
                return Ok(Catalog::scan(self).entries.iter().filter(is_meant).cloned().collect());
            }
            Ok(_) => return Ok(Vec::new()),
            Err(error) => error,
        };
        let catalog = Catalog::scan(self);
        let is_a_path = name.contains(['/', '\\']) || hf2q_hub::has_ending(name, ".gguf");
        let found = if is_a_path {
            catalog.entries.iter().filter(|entry| entry.id == name).collect()
        } else {
            catalog.presets_of(name)?
        };
        if found.is_empty() {
            return Err(catalog.with_suggestion(name, unknown));
        }
        Ok(found.into_iter().cloned().collect())
    }

    /// Adds the id that was probably meant to an error that says that the Hub has no such model.
    pub fn with_suggestion(&self, name: &str, error: Error) -> Error {
        use hf2q_hub::Error::{Denied, Offline, RepoNotFound};
        match error {
            Error::Hub(RepoNotFound { .. } | Denied { .. } | Offline { .. }) => {
                Catalog::scan(self).with_suggestion(name, error)
            }
            _ => error,
        }
    }
}

/// Presets of one model go by `ID:PRESET`, and the user's files of one stem by their folders too.
fn give_distinct_ids(entries: &mut Vec<CatalogEntry>) {
    const MOST_FOLDERS: usize = 16;
    for place in shared_ids(entries) {
        let entry = &mut entries[place];
        if entry.source != EntrySource::Own {
            let preset = written_type(&entry.variant).unwrap_or_else(|| entry.variant.clone());
            entry.id = format!("{}:{preset}", entry.base);
        }
    }
    for folders in 1..=MOST_FOLDERS {
        for place in shared_ids(entries) {
            let entry = &mut entries[place];
            let place = match entry.source {
                EntrySource::Own => entry.path.as_path(),
                EntrySource::Converted(None) => Path::new(&entry.name),
                _ => {
                    entry.id = format!("{}:{}", entry.base, entry.variant);
                    continue;
                }
            };
            if let Some(folder) = place.ancestors().nth(folders).and_then(Path::file_name) {
                entry.id = format!("{}/{}", folder.to_string_lossy(), entry.id);
                entry.base = format!("{}/{}", folder.to_string_lossy(), entry.base);
            }
        }
    }
    let mut ids = HashSet::new();
    entries.retain(|entry| ids.insert(entry.id.to_lowercase()));
}

/// The places of the entries whose id another has too.
fn shared_ids(entries: &[CatalogEntry]) -> Vec<usize> {
    let mut places = HashMap::<String, Vec<usize>>::new();
    for (place, entry) in entries.iter().enumerate() {
        places.entry(entry.id.to_lowercase()).or_default().push(place);
    }
    places.into_values().filter(|places| places.len() > 1).flatten().collect()
}
