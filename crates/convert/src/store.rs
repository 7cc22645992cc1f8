//! What the model cache and the Hub's cache hold, and the removing of it.
//! Invariant: nothing is removed while another process converts into its folder, and a download only when it is named.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use hf2q_formats::{Error as FileError, atomic, gguf};
use hf2q_models::drafters::head_path;

use crate::cache::{EDITION, LOCK, SOURCE, USED, lock, versioned};
use crate::hub::{Hub, shared};
use crate::{Preset, Result, provenance};

const REPO_PREFIX: &str = "models--";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Condition {
    Whole,
    /// It does not open, and would be converted again.
    Damaged,
    /// Its checkpoint's folder is gone, or on a disk that is not mounted. It may be the model's last copy.
    Orphaned,
    /// A download that was broken off, or is under way.
    Partial,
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
        // Chunks arrive in any order, so such a file has holes.
        #[cfg(unix)]
        Ok(found) if is_unfinished(path) => {
            found.len().min(512 * std::os::unix::fs::MetadataExt::blocks(&found))
        }
        found => found.map_or(0, |found| if found.is_file() { found.len() } else { 0 }),
    }
}

fn is_unfinished(blob: &Path) -> bool {
    blob.extension().is_some_and(|ending| ending == "incomplete")
}

/// Whether a folder, or one below it, has some files of a numbered series and lacks others.
fn lacks_a_part(folder: &Path) -> bool {
    let mut series = HashMap::<(String, String), u64>::new();
    for path in children(folder) {
        if path.symlink_metadata().is_ok_and(|found| found.is_dir()) && lacks_a_part(&path) {
            return true;
        }
        let name = path.file_stem().unwrap_or_default().to_string_lossy();
        if let Some((before, count)) = name.rsplit_once("-of-")
            && path.is_file()
        {
            let stem = before.trim_end_matches(|c: char| c.is_ascii_digit());
            *series.entry((stem.to_owned(), count.to_owned())).or_default() += 1;
        }
    }
    series.iter().any(|((_, count), found)| count.parse().is_ok_and(|count: u64| *found < count))
}

fn download(path: PathBuf) -> Option<Item> {
    let blobs = path.join("blobs");
    let is_partial =
        children(&blobs).iter().any(|blob| is_unfinished(blob)) || lacks_a_part(&path.join("snapshots"));
    Some(Item {
        model: repo_of(&path)?,
        preset: None,
        bytes: size(&path) + shared::linked_from(&path).iter().map(|file| size(file)).sum::<u64>(),
        used: changed(&blobs).max(changed(&path)),
        condition: if is_partial { Condition::Partial } else { Condition::Whole },
        path,
    })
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
    // Where a disk is not mounted, an empty folder may be left.
    let is_local = repo_of(folder).is_none();
    let is_gone = is_local && source.as_ref().is_some_and(|source| children(Path::new(source)).is_empty());
    let item = |path: PathBuf| {
        let (preset, file) = (preset_of(&path)?, gguf::File::open(&path).ok());
        let recorded = || Some(file.as_ref()?.metadata().get(provenance::SOURCE)?.as_str()?.to_owned());
        let model = source.clone().or_else(|| repo_of(folder)).or_else(recorded);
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
        let downloads = self.downloads.iter().flat_map(|folder| children(folder)).filter_map(download);
        children(&self.root).iter().flat_map(|folder| conversions(folder)).chain(downloads).collect()
    }

    /// A checkpoint's last conversion takes its config and its projector with it. Returns the bytes that
    /// are freed, which leave out the files that a download shares with another.
    pub fn remove(&self, item: &Item) -> Result<u64> {
        let failed = FileError::writing(&item.path);
        let Some(folder) = item.path.parent().filter(|_| item.preset.is_some()) else {
            let linked = shared::linked_from(&item.path);
            fs::remove_dir_all(&item.path).map_err(failed)?;
            for file in &linked {
                shared::release(file, &item.path).map_err(FileError::writing(file))?;
            }
            return Ok(item.bytes.saturating_sub(linked.iter().map(|file| size(file)).sum()));
        };
        let _held = lock(&folder.join(LOCK))?;
        fs::remove_file(&item.path).map_err(&failed)?;
        [head_path(&item.path), item.path.with_extension(USED), item.path.with_extension(EDITION)]
            .iter()
            .for_each(|path| drop(fs::remove_file(path)));
        if !children(folder).iter().any(|path| preset_of(path).is_some()) {
            empty(folder);
        }
        Ok(item.bytes)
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
