//! The model cache, which keeps each checkpoint that was converted in order to run it.
//!
//! A checkpoint has one folder, `v1/KEY/`, with `PRESET.gguf` files and a copy of its config, from
//! which a preset can be chosen without the source. A local checkpoint's key ends in a stamp of its
//! files, so that a changed one gets a new folder and the old one is removed.

use std::fs;
use std::path::{Path, PathBuf};

use hf2q_formats::{Error as FileError, atomic, json};
use serde_json::Value as Json;
use sha2::{Digest, Sha256};

use crate::folder::{CONFIG, Folder};
use crate::pipeline::{self, Workers};
use crate::plan::Plan;
use crate::weights::Weights;
use crate::{Error, Preset, RepoName, Report, Result};

/// Raise this when a conversion's output changes in a way that old files must not survive.
const VERSION: &str = "v1";

/// The user's cache folder, by the XDG rules on every system, as the Hub's own tools have it.
pub fn user_cache() -> Option<PathBuf> {
    let xdg = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    xdg.or_else(|| Some(std::env::home_dir()?.join(".cache")))
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Waits until no other process holds `path`, and holds it until the result is dropped.
pub fn lock(path: &Path) -> Result<fs::File> {
    let failed = FileError::writing(path);
    path.parent().map_or(Ok(()), fs::create_dir_all).map_err(&failed)?;
    let file = fs::File::options().create(true).append(true).read(true).open(path).map_err(&failed)?;
    // A file system without locks only risks doing the work twice: results are renamed into place.
    if let Err(fs::TryLockError::WouldBlock) = file.try_lock() {
        tracing::warn!("waiting for another process that holds {}", path.display());
        file.lock().map_err(&failed)?;
    }
    Ok(file)
}

/// One checkpoint's place in the cache.
pub struct Entry {
    path: PathBuf,
    /// How the keys of this checkpoint's earlier states begin.
    lineage: Option<String>,
}

impl Entry {
    pub fn of_repo(root: Option<&Path>, repo: &RepoName) -> Result<Entry> {
        Ok(Entry { path: versioned(root)?.join(repo.as_folder()), lineage: None })
    }

    pub fn of_folder(root: Option<&Path>, path: &Path, folder: &Folder) -> Result<Entry> {
        let place = path.canonicalize().map_err(FileError::reading(path))?;
        let lineage = format!("local--{}--", hex(&Sha256::digest(place.as_os_str().as_encoded_bytes())[..8]));
        let mut stamp = Sha256::new();
        for input in folder.inputs() {
            let found = input.metadata().map_err(FileError::reading(&input))?;
            let changed =
                found.modified().ok().and_then(|time| time.duration_since(std::time::UNIX_EPOCH).ok());
            stamp.update(input.file_name().unwrap_or_default().as_encoded_bytes());
            stamp.update(format!(" {} {}\n", found.len(), changed.unwrap_or_default().as_nanos()));
        }
        let key = format!("{lineage}{}", hex(&stamp.finalize()[..8]));
        Ok(Entry { path: versioned(root)?.join(key), lineage: Some(lineage) })
    }

    /// The checkpoint's config, if it has been converted before.
    pub fn config(&self) -> Option<Json> {
        json::read(&self.path.join(CONFIG)).ok()
    }

    /// The converted file, if it is there and whole.
    pub fn find(&self, preset: Preset) -> Option<PathBuf> {
        Some(self.file(preset)).filter(|path| hf2q_formats::gguf::File::open(path).is_ok())
    }

    /// Converts the checkpoint, unless that has been done.
    pub fn fill(&self, folder: &Folder, preset: Preset, workers: Workers, report: Report) -> Result<PathBuf> {
        if let Some(path) = self.find(preset) {
            return Ok(path);
        }
        let checkpoint = folder.weights()?;
        let plan = Plan::new(folder, Some(&checkpoint), preset)?;
        let _held = lock(&self.path.join("lock"))?;
        if self.find(preset).is_none() {
            atomic::remove_abandoned(&self.path);
            pipeline::run(&plan, &Weights::new(&checkpoint, preset), &self.file(preset), workers, report)?;
            atomic::write(&self.path.join(CONFIG), folder.config.to_string().as_bytes())?;
            self.remove_earlier_states();
        }
        Ok(self.file(preset))
    }

    fn file(&self, preset: Preset) -> PathBuf {
        self.path.join(format!("{preset}.gguf"))
    }

    fn remove_earlier_states(&self) {
        let (Some(lineage), Some(root)) = (&self.lineage, self.path.parent()) else { return };
        for other in root.read_dir().into_iter().flatten().flatten() {
            if other.file_name().to_string_lossy().starts_with(lineage) && other.path() != self.path {
                // Windows refuses while another process runs the old file. It only costs space.
                let _ = fs::remove_dir_all(other.path());
            }
        }
    }
}

fn versioned(root: Option<&Path>) -> Result<PathBuf> {
    let root = root.map(Path::to_owned).or_else(|| Some(user_cache()?.join("hf2q")));
    Ok(root.ok_or(Error::NoHome { what: "converted models", remedy: "Pass `--cache-dir`" })?.join(VERSION))
}
