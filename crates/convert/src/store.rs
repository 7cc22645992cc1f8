//! What the model cache and the Hub's cache hold, and the removing of it.
//! Invariant: nothing is removed while another process converts into its folder, and a download only when it is named.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use hf2q_formats::{Error as FileError, atomic, gguf};
use hf2q_models::drafters::head_path;

use crate::cache::{LOCK, SOURCE, USED, lock, versioned};
use crate::hub::Hub;
use crate::{Preset, Result, provenance};

const REPO_PREFIX: &str = "models--";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Condition {
    Whole,
    /// It does not open, and would be converted again.
    Damaged,
    /// Its checkpoint's folder is gone, so no name leads to it.
    Orphaned,
}

/// A converted model, or a repository in the Hub's cache.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Item {
    /// A Hub name, or a local checkpoint's folder.
    pub model: String,
    /// A download has none.
    pub preset: Option<Preset>,
    /// With its MTP head. A projector that presets share counts for the first.
    pub bytes: u64,
    pub used: SystemTime,
    pub path: PathBuf,
    pub condition: Condition,
}

pub struct Store {
    root: PathBuf,
    downloads: Option<PathBuf>,
}

fn children(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> =
        folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

/// Links are not followed, so a blob counts once.
fn size(path: &Path) -> u64 {
    match path.symlink_metadata() {
        Ok(found) if found.is_dir() => children(path).iter().map(|child| size(child)).sum(),
        found => found.map_or(0, |found| if found.is_file() { found.len() } else { 0 }),
    }
}

fn changed(path: &Path) -> SystemTime {
    path.metadata().and_then(|found| found.modified()).unwrap_or(SystemTime::UNIX_EPOCH)
}

fn repo_of(folder: &Path) -> Option<String> {
    Some(folder.file_name()?.to_str()?.strip_prefix(REPO_PREFIX)?.replacen("--", "/", 1))
}

fn preset_of(file: &Path) -> Option<Preset> {
    file.file_name()?.to_str()?.strip_suffix(".gguf")?.parse().ok()
}

fn conversions(folder: &Path) -> Vec<Item> {
    let source = fs::read_to_string(folder.join(SOURCE)).ok();
    // A disk that is not mounted takes the folders above the checkpoint with it.
    let is_gone = source
        .as_deref()
        .map(Path::new)
        .is_some_and(|source| !source.exists() && source.parent().is_some_and(Path::exists));
    let item = |path: PathBuf| {
        let (preset, file) = (preset_of(&path)?, gguf::File::open(&path).ok());
        let recorded = || Some(file.as_ref()?.metadata().get(provenance::SOURCE)?.as_str()?.to_owned());
        let model = repo_of(folder).or(source.clone()).or_else(recorded);
        let condition = match file {
            None => Condition::Damaged,
            Some(_) if is_gone => Condition::Orphaned,
            Some(_) => Condition::Whole,
        };
        Some(Item {
            model: model.unwrap_or_else(|| folder.file_name().unwrap_or_default().to_string_lossy().into()),
            preset: Some(preset),
            bytes: size(&path) + size(&head_path(&path)),
            used: changed(&path).max(changed(&path.with_extension(USED))),
            path,
            condition,
        })
    };
    let mut items: Vec<Item> = children(folder).into_iter().filter_map(item).collect();
    let is_projector = |path: &&PathBuf| {
        path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"mmproj-"))
    };
    if let Some(first) = items.first_mut() {
        first.bytes += children(folder).iter().filter(is_projector).map(|path| size(path)).sum::<u64>();
    }
    items
}

impl Store {
    /// `root` takes the place of `hf2q` in the user's cache folder.
    pub fn open(root: Option<&Path>) -> Result<Self> {
        Ok(Self { root: versioned(root)?, downloads: Hub::from_env().ok().map(|hub| hub.cache().to_owned()) })
    }

    pub fn folder(&self) -> &Path {
        &self.root
    }

    /// The conversions, and then every model in the Hub's cache, which other programs share.
    pub fn list(&self) -> Vec<Item> {
        let download = |path: PathBuf| {
            let (model, used) = (repo_of(&path)?, changed(&path.join("blobs")).max(changed(&path)));
            Some(Item { model, preset: None, bytes: size(&path), used, path, condition: Condition::Whole })
        };
        let downloads = self.downloads.iter().flat_map(|folder| children(folder)).filter_map(download);
        children(&self.root).iter().flat_map(|folder| conversions(folder)).chain(downloads).collect()
    }

    /// A checkpoint's last conversion takes its config and its projector with it.
    pub fn remove(&self, item: &Item) -> Result<()> {
        let failed = FileError::writing(&item.path);
        let Some(folder) = item.path.parent().filter(|_| item.preset.is_some()) else {
            return Ok(fs::remove_dir_all(&item.path).map_err(failed)?);
        };
        let _held = lock(&folder.join(LOCK))?;
        fs::remove_file(&item.path).map_err(&failed)?;
        [head_path(&item.path), item.path.with_extension(USED)]
            .iter()
            .for_each(|path| drop(fs::remove_file(path)));
        if !children(folder).iter().any(|path| preset_of(path).is_some()) {
            empty(folder);
        }
        Ok(())
    }

    /// Removes what killed conversions have left, and returns its size. It passes over one that is running.
    pub fn tidy(&self) -> u64 {
        let tidy = |folder: &PathBuf| {
            let held = fs::File::options()
                .append(true)
                .open(folder.join(LOCK))
                .ok()
                .filter(|file| file.try_lock().is_ok())?;
            let before = size(folder);
            atomic::remove_abandoned(folder);
            drop(held);
            Some(before.saturating_sub(size(folder)))
        };
        children(&self.root).iter().filter_map(tidy).sum()
    }
}

/// The lock's file stays, since another process may be waiting on it.
fn empty(folder: &Path) {
    children(folder).iter().filter(|path| !path.ends_with(LOCK)).for_each(|path| drop(fs::remove_file(path)));
}
