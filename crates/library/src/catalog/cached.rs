//! The models in the model cache and in the Hub's cache.

use std::path::Path;

use hf2q_convert::Preset;
use hf2q_convert::source::{CONFIG, Identity, has_whole_checkpoint};
use hf2q_formats::folders::{children, modified};
use hf2q_hub::{Hub, HubName, RepoName, Snapshot, repo_of_folder};

use super::entry::{CatalogEntry, EntrySource};
use crate::cache::{ConvertedFile, ModelStore, RepoRecords};
use crate::published::GgufListing;

/// Of one model's presets, the one that would be chosen unasked comes first.
pub fn entries(cache_dir: Option<&Path>) -> Vec<CatalogEntry> {
    let Ok(store) = ModelStore::open(cache_dir) else { return Vec::new() };
    let mut files = store.converted_files();
    files.sort_by_key(|file| Preset::automatic().take_while(|preset| *preset != file.preset).count());
    let mut entries: Vec<_> = files.into_iter().filter_map(|file| conversion(file, store.folder())).collect();
    let Ok(hub) = Hub::from_env() else { return entries };
    for folder in children(hub.cache()) {
        let Some(repo) = repo_of_folder(&folder).and_then(|name| name.parse().ok()) else { continue };
        let is_converted = entries.iter().filter_map(CatalogEntry::on_hub).any(|name| name.repo == repo);
        entries.extend(downloads(&hub, repo, is_converted, store.folder()));
    }
    entries
}

/// `None` for a conversion of `main` that a pin hides.
fn conversion(file: ConvertedFile, cache: &Path) -> Option<CatalogEntry> {
    let ConvertedFile { source, is_local, preset, path } = file;
    let variant = preset.name().to_owned();
    if is_local {
        let folder = Path::new(&source);
        // By its folder's name, it is converted again when the checkpoint has changed.
        let has_checkpoint = folder.is_absolute() && folder.join(CONFIG).is_file();
        let name = if has_checkpoint { format!("{source}:{preset}") } else { path.to_str()?.to_owned() };
        let base = Identity::of_folder(folder).name;
        return Some(CatalogEntry::new(base, variant, name, EntrySource::Converted(None), path));
    }
    let (on_hub, _) = HubName::parse(&source).ok()?;
    let records = RepoRecords::under(cache, &on_hub.repo);
    let base = match records.pinned_revision() {
        pinned if pinned == on_hub.revision => HubName { revision: None, ..on_hub.clone() }.to_string(),
        _ if on_hub.revision.is_none() => return None,
        _ => on_hub.to_string(),
    };
    let name = format!("hf.co/{on_hub}:{preset}");
    let entry = CatalogEntry::new(base, variant, name, EntrySource::Converted(Some(on_hub)), path);
    Some(CatalogEntry { pointers: vec![records.pin_file().to_owned()], ..entry })
}

/// A repository's GGUF models, or else its checkpoint if that is whole.
fn downloads(hub: &Hub, repo: RepoName, is_converted: bool, cache: &Path) -> Vec<CatalogEntry> {
    let records = RepoRecords::under(cache, &repo);
    let Some((top, snapshot)) = snapshot_on_disk(hub, records.with_pin(&repo.into())) else {
        return Vec::new();
    };
    let entry = |variant, name: &HubName, source, path| CatalogEntry {
        pointers: vec![records.pin_file().to_owned(), snapshot.reference()],
        is_in_repo_copy: true,
        ..CatalogEntry::new(top.repo.to_string(), variant, format!("hf.co/{name}"), source, path)
    };
    let listing = GgufListing::new(&snapshot.gguf_names());
    let mut entries = Vec::new();
    for file in listing.models().into_iter().filter(|file| snapshot.has_on_disk(&file.parts)) {
        let name = HubName { path: file.name().to_owned(), ..top.clone() };
        let source = EntrySource::Downloaded(top.clone());
        entries.push(entry(file.stem().to_owned(), &name, source, snapshot.path().join(file.name())));
    }
    if entries.is_empty() && !is_converted && !records.is_removed() && is_whole_model(&snapshot) {
        entries.push(entry(String::new(), &top, EntrySource::HubCheckpoint(top.clone()), snapshot.path()));
    }
    entries
}

fn is_whole_model(snapshot: &Snapshot) -> bool {
    has_whole_checkpoint(snapshot) && !snapshot.is_adapter()
}

/// The revision that the name means, or where the cache has only others, the newest of them.
fn snapshot_on_disk(hub: &Hub, name: HubName) -> Option<(HubName, Snapshot)> {
    if let Some(snapshot) = Snapshot::local(hub, &name) {
        return Some((name, snapshot));
    } else if name.revision.is_some() {
        return None;
    }
    let commits = children(&hub.cache().join(name.repo.as_folder()).join("snapshots"));
    let newest = commits.into_iter().max_by_key(|folder| modified(folder))?;
    let name = HubName { revision: Some(newest.file_name()?.to_str()?.to_owned()), ..name };
    let snapshot = Snapshot::local(hub, &name)?;
    Some((name, snapshot))
}
