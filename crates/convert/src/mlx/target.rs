//! The folder to write, and how its files appear in it together.
//!
//! Invariant: only a folder that hf2q made is written over, and only the files that hf2q writes are removed.
//! Under a name that hf2q chooses, that is so only if nothing in the old folder would be lost.

use std::io;
use std::path::{Path, PathBuf};

use hf2q_formats::atomic::{AtomicFile, Existing, commit_new_folder, commit_set};
use hf2q_formats::{Error as FileError, json};
use serde_json::Value as Json;

use super::settings::{PROVENANCE, is_text_file};
use crate::error::kept;
use crate::options::{ConvertOptions, Overwrite};
use crate::source::{CONFIG, Folder};
use crate::{Error, Result};

pub struct OutputFolder {
    pub path: PathBuf,
    exists: bool,
    existing: Existing,
    /// Whether a model is there that the user has not named.
    is_guarded: bool,
}

/// The names in a folder, but for hidden ones.
fn names(folder: &Path) -> Vec<String> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let names = entries.map(|entry| entry.file_name().to_string_lossy().into_owned());
    names.filter(|name| !name.starts_with('.')).collect()
}

impl OutputFolder {
    /// `-o` names the folder itself, unless it holds other things than a model. Then `name` is made inside it.
    pub fn find(name: &str, source: &Folder, options: &ConvertOptions) -> Result<OutputFolder> {
        let holds_other_things = |path: &Path| !names(path).is_empty() && !path.join(CONFIG).exists();
        let (path, is_named) = match &options.output {
            None => (name.into(), false),
            Some(path) if holds_other_things(path) => (path.join(name), false),
            Some(path) => (path.components().collect(), true),
        };
        let exists = path.symlink_metadata().is_ok();
        if exists && !(path.is_dir() && names(&path).is_empty()) {
            let is_source = |folder: &PathBuf| folder.canonicalize().ok() == path.canonicalize().ok();
            if source.path.iter().chain(&source.adapter).any(is_source) {
                return Err(Error::OutputIsSource { path });
            } else if options.overwrite == Overwrite::Never {
                return Err(Error::OutputExists { path });
            } else if !json::read::<Json>(&path.join(CONFIG))
                .is_ok_and(|config| config[PROVENANCE].is_object())
            {
                let reason =
                    "it is no MLX folder of hf2q's making. Remove it, or choose another path with `-o`";
                return Err(FileError::writing(&path)(io::Error::other(reason)).into());
            }
        }
        let is_guarded = !is_named && options.overwrite != Overwrite::Always && !names(&path).is_empty();
        if is_guarded && !options.dry_run {
            check_making(&path, source, options)?;
        }
        Ok(OutputFolder { path, is_guarded, exists, existing: options.overwrite.existing() })
    }

    pub fn create(&self, name: &str, start: &[u8]) -> Result<AtomicFile> {
        hf2q_formats::folders::create_parent(&self.path)?;
        let create = if self.exists { AtomicFile::create } else { AtomicFile::create_ahead };
        let file = create(&self.path.join(name))?;
        file.write_at(0, start)?;
        Ok(file)
    }

    /// The config must be the first of the files.
    pub fn commit(&self, files: Vec<AtomicFile>) -> Result<()> {
        if !self.exists {
            return Ok(commit_new_folder(files, &self.path)?);
        }
        let is_ours =
            |name: &String| is_text_file(name) || name.starts_with("model") && name.ends_with(".safetensors");
        let old = names(&self.path).into_iter().filter(is_ours).map(|name| self.path.join(name));
        let is_obsolete = |path: &PathBuf| {
            self.existing == Existing::Replace && files.iter().all(|file| file.target() != path)
        };
        let obsolete: Vec<_> = old.filter(is_obsolete).collect();
        if self.is_guarded {
            if let Some(path) = obsolete.first() {
                return Err(kept(path, "is a file that this conversion does not have"));
            }
            for file in files.iter().filter(|file| file.target().exists()) {
                if !file.repeats_target()? {
                    return Err(kept(file.target(), "differs from what this conversion gives"));
                }
            }
        }
        Ok(commit_set(files, &obsolete, self.existing)?)
    }
}

/// Refuses, before any work, a folder whose record shows another source or recipe.
fn check_making(folder: &Path, source: &Folder, options: &ConvertOptions) -> Result<()> {
    let config: Json = json::read(&folder.join(CONFIG))?;
    let record = &config[PROVENANCE];
    if record["source"] != source.identity.name
        || record["source.revision"].as_str() != source.identity.revision.as_deref()
    {
        return Err(kept(folder, "was made from another source"));
    }
    if record["recipe.tuned_on"].is_string() != options.tuning.tune {
        return Err(kept(folder, "differs from this conversion in `--tune`"));
    }
    Ok(())
}
