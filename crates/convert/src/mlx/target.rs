//! The folder to write, and how its files appear in it together.
//!
//! Invariant: only a folder that hf2q made is written over, and only the files that hf2q writes are removed.

use std::io;
use std::path::{Path, PathBuf};

use hf2q_formats::atomic::{AtomicFile, Existing, commit_new_folder, commit_set};
use hf2q_formats::{Error as FileError, json};
use serde_json::Value as Json;

use super::settings::{PROVENANCE, is_text_file};
use crate::folder::{CONFIG, Folder};
use crate::{ConvertOptions, Error, Result};

pub struct Target {
    pub path: PathBuf,
    exists: bool,
    existing: Existing,
}

/// The names in a folder, but for hidden ones.
fn names(folder: &Path) -> Vec<String> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let names = entries.map(|entry| entry.file_name().to_string_lossy().into_owned());
    names.filter(|name| !name.starts_with('.')).collect()
}

impl Target {
    /// `-o` names the folder itself, unless it holds other things than a model. Then `name` is made inside it.
    pub fn find(name: &str, source: &Folder, options: &ConvertOptions) -> Result<Target> {
        let holds_other_things = |path: &Path| !names(path).is_empty() && !path.join(CONFIG).exists();
        let path = match &options.output {
            None => name.into(),
            Some(path) if holds_other_things(path) => path.join(name),
            Some(path) => path.components().collect(),
        };
        let exists = path.symlink_metadata().is_ok();
        if exists && !(path.is_dir() && names(&path).is_empty()) {
            let is_source = |folder: &PathBuf| folder.canonicalize().ok() == path.canonicalize().ok();
            if source.path.iter().chain(&source.adapter).any(is_source) {
                return Err(Error::OutputIsSource { path });
            } else if options.no_clobber {
                return Err(Error::OutputExists { path });
            } else if !json::read::<Json>(&path.join(CONFIG))
                .is_ok_and(|config| config[PROVENANCE].is_object())
            {
                let reason =
                    "it is no MLX folder of hf2q's making. Remove it, or choose another path with `-o`";
                return Err(FileError::writing(&path)(io::Error::other(reason)).into());
            }
        }
        Ok(Target {
            path,
            exists,
            existing: if options.no_clobber { Existing::Keep } else { Existing::Replace },
        })
    }

    pub fn create(&self, name: &str, start: &[u8]) -> Result<AtomicFile> {
        self.path.parent().map_or(Ok(()), std::fs::create_dir_all).map_err(FileError::writing(&self.path))?;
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
        Ok(commit_set(files, &obsolete, self.existing)?)
    }
}
