//! What goes when a model is removed: its conversions, and what a pull downloaded for it alone.
//! Invariant: a download that another program or command began stays, unless it is asked for.

use std::path::Path;

use hf2q_hub::{RepoName, disk_usage};

use crate::cache::{ModelStore, StoredModel, select_named};
use crate::catalog::{Catalog, CatalogEntry, EntrySource, LibraryFolders};
use crate::pull::is_pulled;
use crate::{Error, Result};

pub struct Removal {
    /// Each is for [`ModelStore::remove`].
    pub items: Vec<StoredModel>,
}

struct Inventory {
    stored: Vec<StoredModel>,
    catalog: Catalog,
}

impl Removal {
    /// Every name must mean something to remove. With `downloads`, a model's download goes whoever made it.
    pub fn of_names(cache_dir: Option<&Path>, names: &[String], downloads: bool) -> Result<Self> {
        let inventory = Inventory::take(cache_dir)?;
        if downloads {
            return Ok(Self { items: select_named(&inventory.stored, names, true)? });
        }
        let mut conversions = Vec::new();
        let mut files = Vec::new();
        for name in names {
            match select_named(&inventory.stored, std::slice::from_ref(name), false) {
                Ok(found) => conversions.extend(found),
                Err(error @ Error::AmbiguousName { .. }) => return Err(error),
                Err(error) => {
                    let found = inventory.pulled_files(name)?;
                    if found.is_empty() {
                        return Err(error);
                    }
                    files.extend(found);
                }
            }
        }
        let paths =
            conversions.iter().map(|stored| &stored.path).chain(files.iter().map(|entry| &entry.path));
        Ok(inventory.removal(&paths.map(|path| &**path).collect::<Vec<_>>()))
    }

    /// It is empty for a download that no pull made.
    pub(crate) fn of_entry(cache_dir: Option<&Path>, entry: &CatalogEntry) -> Result<Self> {
        Ok(Inventory::take(cache_dir)?.removal(&[&entry.path]))
    }
}

fn is_from(entry: &CatalogEntry, repo: &RepoName) -> bool {
    entry.on_hub().is_some_and(|name| name.repo == *repo)
}

impl Inventory {
    fn take(cache_dir: Option<&Path>) -> Result<Self> {
        let folders = LibraryFolders { cache_dir: cache_dir.map(Path::to_owned), models_dirs: Vec::new() };
        Ok(Self { stored: ModelStore::open(cache_dir)?.list(), catalog: Catalog::scan(&folders) })
    }

    /// Each download that a pull made, with its repository.
    fn pulled(&self) -> impl Iterator<Item = (&StoredModel, RepoName)> {
        let downloads =
            self.stored.iter().filter(|stored| stored.preset.is_none() && is_pulled(&stored.path));
        downloads.filter_map(|stored| Some((stored, stored.model.parse().ok()?)))
    }

    /// The models that the name means, and that run as a pull downloaded them.
    fn pulled_files(&self, name: &str) -> Result<Vec<&CatalogEntry>> {
        let mut found = self.catalog.presets_of(name)?;
        found.retain(|entry| self.pulled().any(|(_, repo)| is_from(entry, &repo)));
        Ok(found)
    }

    /// A pull's download goes whole with the last of its models, and before that, file by file.
    fn removal(&self, paths: &[&Path]) -> Removal {
        let goes = |path: &Path| paths.contains(&path);
        let mut items: Vec<_> = self.stored.iter().filter(|stored| goes(&stored.path)).cloned().collect();
        for (download, repo) in self.pulled() {
            let models = self.catalog.entries.iter().filter(|entry| is_from(entry, &repo));
            let (going, staying): (Vec<_>, Vec<_>) = models.partition(|entry| goes(&entry.path));
            if !going.is_empty() && staying.is_empty() {
                items.push(download.clone());
            } else {
                items.extend(going.into_iter().filter_map(|entry| part_of(download, entry)));
            }
        }
        Removal { items }
    }
}

/// `None` for a conversion, whose checkpoint the others share.
fn part_of(download: &StoredModel, entry: &CatalogEntry) -> Option<StoredModel> {
    let EntrySource::Downloaded(_) = entry.source else { return None };
    let parts = hf2q_formats::gguf::part_paths(&entry.path);
    let bytes = parts.iter().flat_map(|part| part.canonicalize()).map(|blob| disk_usage(&blob)).sum();
    Some(StoredModel { model: entry.id.clone(), bytes, only_files: parts, ..download.clone() })
}
