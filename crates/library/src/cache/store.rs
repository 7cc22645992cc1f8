//! What the model cache and the Hub's cache hold, and the removing of it.
//! Invariant: nothing is removed while another process converts into its folder, and a download only when it is named.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use hf2q_convert::{Preset, provenance};
use hf2q_formats::folders::{children, folder_of, modified};
use hf2q_formats::{Error as FileError, atomic, gguf};
use hf2q_hub::{CachedRepo, Hub, HubName, cached_repos, disk_usage, repo_of_folder};
use hf2q_models::drafters::head_path;

use super::records::RepoRecords;
use super::{EDITION, LOCK, SOURCE, USED, lock, versioned};
use crate::Result;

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
pub struct StoredModel {
    /// A Hub name, or a local checkpoint's folder.
    pub model: String,
    /// A download has none.
    pub preset: Option<Preset>,
    /// With its MTP head. A projector that presets share counts for the first.
    pub bytes: u64,
    pub used: SystemTime,
    pub path: PathBuf,
    pub condition: Condition,
    /// The name that means it while `pull` has pinned its revision.
    pub pinned_as: Option<String>,
    /// Where it stands for some of a download's files, those.
    pub(crate) only_files: Vec<PathBuf>,
}

impl StoredModel {
    /// How long ago it was last used.
    pub fn age(&self) -> Duration {
        self.used.elapsed().unwrap_or_default()
    }
}

pub struct ModelStore {
    root: PathBuf,
    downloads: Option<PathBuf>,
}

fn download(CachedRepo { name, path, bytes, changed, is_partial }: CachedRepo) -> StoredModel {
    let condition = if is_partial { Condition::Partial } else { Condition::Whole };
    StoredModel {
        model: name,
        preset: None,
        bytes,
        used: changed,
        path,
        condition,
        pinned_as: None,
        only_files: Vec::new(),
    }
}

pub(super) fn preset_of(file: &Path) -> Option<Preset> {
    file.file_name()?.to_str()?.strip_suffix(".gguf")?.parse().ok()
}

/// A file in the cache, known by its place alone.
pub(crate) struct ConvertedFile {
    /// A Hub name, or a local checkpoint's folder.
    pub source: String,
    pub is_local: bool,
    pub preset: Preset,
    pub path: PathBuf,
}

fn converted_files(folder: &Path) -> Vec<ConvertedFile> {
    let source = fs::read_to_string(folder.join(SOURCE)).ok().or_else(|| repo_of_folder(folder));
    let converted = |path: PathBuf| {
        let preset = preset_of(&path)?;
        let recorded = || {
            let file = gguf::File::open(&path).ok()?;
            Some(file.metadata().get(provenance::SOURCE)?.as_str()?.to_owned())
        };
        let folder_name = || folder.file_name().unwrap_or_default().to_string_lossy().into();
        let source = source.clone().or_else(recorded).unwrap_or_else(folder_name);
        Some(ConvertedFile { source, is_local: repo_of_folder(folder).is_none(), preset, path })
    };
    children(folder).into_iter().filter_map(converted).collect()
}

fn conversions(folder: &Path) -> Vec<StoredModel> {
    let has_source = folder.join(SOURCE).is_file();
    let item = |ConvertedFile { source, is_local, preset, path }| {
        // Where a disk is not mounted, an empty folder may be left.
        let is_gone = is_local && has_source && children(Path::new(&source)).is_empty();
        let condition = match gguf::File::open(&path) {
            Err(_) => Condition::Damaged,
            Ok(_) if is_gone => Condition::Orphaned,
            Ok(_) => Condition::Whole,
        };
        StoredModel {
            pinned_as: pinned_as(folder_of(folder), &source),
            model: source,
            preset: Some(preset),
            bytes: disk_usage(&path) + disk_usage(&head_path(&path)),
            used: modified(&path).max(modified(&path.with_extension(USED))),
            path,
            condition,
            only_files: Vec::new(),
        }
    };
    let mut items: Vec<StoredModel> = converted_files(folder).into_iter().map(item).collect();
    let is_projector = |path: &&PathBuf| {
        path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"mmproj-"))
    };
    if let Some(first) = items.first_mut() {
        first.bytes += children(folder).iter().filter(is_projector).map(|path| disk_usage(path)).sum::<u64>();
    }
    items
}

/// The name without its revision, if the repository is pinned to that.
fn pinned_as(root: &Path, source: &str) -> Option<String> {
    let (name, _) = HubName::parse(source).ok()?;
    let pinned = RepoRecords::under(root, &name.repo).pinned_revision()?;
    (name.revision == Some(pinned)).then(|| HubName { revision: None, ..name }.to_string())
}

impl ModelStore {
    /// `root` takes the place of `hf2q` in the user's cache folder.
    pub fn open(root: Option<&Path>) -> Result<Self> {
        Ok(Self { root: versioned(root)?, downloads: Hub::from_env().ok().map(|hub| hub.cache().to_owned()) })
    }

    pub fn folder(&self) -> &Path {
        &self.root
    }

    /// The conversions. No header is read.
    pub(crate) fn converted_files(&self) -> Vec<ConvertedFile> {
        children(&self.root).iter().flat_map(|folder| converted_files(folder)).collect()
    }

    /// The conversions, and then every model in the Hub's cache, which other programs share.
    pub fn list(&self) -> Vec<StoredModel> {
        let downloads = self.downloads.iter().flat_map(|folder| cached_repos(folder)).map(download);
        children(&self.root).iter().flat_map(|folder| conversions(folder)).chain(downloads).collect()
    }

    /// A checkpoint's last conversion takes its config and its projector with it. Returns the bytes that
    /// are freed, which leave out the files that a download shares with another.
    pub fn remove(&self, item: &StoredModel) -> Result<u64> {
        if !item.only_files.is_empty() {
            return Ok(CachedRepo::remove_files(&item.path, &item.only_files)?);
        }
        let failed = FileError::writing(&item.path);
        let records =
            HubName::parse(&item.model).ok().map(|(name, _)| RepoRecords::under(&self.root, &name.repo));
        if item.preset.is_none() {
            let is_converted = |stored: StoredModel| stored.pinned_as.as_ref() == Some(&item.model);
            if let Some(records) = records
                && !self.list().into_iter().any(is_converted)
            {
                records.pin(None)?;
            }
            return Ok(item.bytes.saturating_sub(CachedRepo::remove(&item.path)?));
        }
        let folder = folder_of(&item.path);
        let _held = lock(&folder.join(LOCK))?;
        fs::remove_file(&item.path).map_err(&failed)?;
        for path in [head_path(&item.path), item.path.with_extension(USED), item.path.with_extension(EDITION)]
        {
            _ = fs::remove_file(path);
        }
        if !children(folder).iter().any(|path| preset_of(path).is_some()) {
            empty(folder);
            if let Some(records) = records {
                records.mark_removed(true)?;
                if item.pinned_as.is_some() {
                    records.pin(None)?;
                }
            }
        }
        Ok(item.bytes)
    }

    /// Removes what killed conversions have left, and returns its size. It passes over one that is running.
    pub fn tidy(&self) -> u64 {
        let tidy = |folder: &PathBuf| {
            let held = fs::File::options()
                .read(true)
                .append(true)
                .open(folder.join(LOCK))
                .ok()
                .filter(|file| file.try_lock().is_ok())?;
            let before = disk_usage(folder);
            atomic::remove_abandoned(folder);
            drop(held);
            Some(before.saturating_sub(disk_usage(folder)))
        };
        children(&self.root).iter().filter_map(tidy).sum()
    }
}

/// The lock's file stays, since another process may be waiting on it.
fn empty(folder: &Path) {
    for path in children(folder).iter().filter(|path| !path.ends_with(LOCK)) {
        _ = fs::remove_file(path);
    }
}
