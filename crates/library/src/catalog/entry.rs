//! One model that is on disk.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use hf2q_formats::folders::{children, folder_of};
use hf2q_formats::gguf;
use hf2q_hub::{HubName, has_ending};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum EntrySource {
    /// In the model cache, from this checkpoint on the Hub or else from a local one.
    Converted(Option<HubName>),
    /// A GGUF file or a split set in the Hub's cache.
    Downloaded(HubName),
    /// A checkpoint in the Hub's cache, which is converted when it is first used.
    HubCheckpoint(HubName),
    /// The user's own file or checkpoint.
    Own,
}

#[derive(Clone, Debug)]
pub struct CatalogEntry {
    pub id: String,
    /// The id that it has where the library holds no other preset of it.
    pub base: String,
    /// Its preset, or its file's stem. A tag is compared with this.
    pub variant: String,
    /// The `MODEL` that opens it.
    pub name: String,
    pub source: EntrySource,
    /// Its GGUF file, or its checkpoint's folder.
    pub path: PathBuf,
    /// Whether its folder is a copy of one repository, so that a projector there is meant for it.
    pub is_in_repo_copy: bool,
    /// Beside its own files, those whose change could make its id mean another.
    pub pointers: Vec<PathBuf>,
}

/// The size and time of some files, by which a change is seen.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct FileStamps(Vec<Option<(u64, SystemTime)>>);

impl FileStamps {
    pub fn of(files: &[PathBuf]) -> Self {
        let stamp = |path: &PathBuf| {
            let found = path.metadata().ok()?;
            Some((found.len(), found.modified().ok()?))
        };
        Self(files.iter().map(stamp).collect())
    }
}

/// The files beside a model whose names say that they are projectors.
pub fn projectors_beside(model: &Path) -> Vec<PathBuf> {
    let is_projector = |path: &PathBuf| {
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        name.contains("mmproj") && has_ending(&name, ".gguf")
    };
    children(folder_of(model)).into_iter().filter(is_projector).collect()
}

impl CatalogEntry {
    pub fn new(base: String, variant: String, name: String, source: EntrySource, path: PathBuf) -> Self {
        let id = base.clone();
        Self { id, base, variant, name, source, path, is_in_repo_copy: false, pointers: Vec::new() }
    }

    /// The repository that it came from, at its revision.
    pub fn on_hub(&self) -> Option<&HubName> {
        match &self.source {
            EntrySource::Converted(name) => name.as_ref(),
            EntrySource::Downloaded(name) | EntrySource::HubCheckpoint(name) => Some(name),
            EntrySource::Own => None,
        }
    }

    /// The files that decide what it computes.
    pub fn files(&self) -> Vec<PathBuf> {
        if self.path.is_dir() {
            children(&self.path).into_iter().filter(|path| path.is_file()).collect()
        } else {
            [gguf::part_paths(&self.path), projectors_beside(&self.path)].concat()
        }
    }
}
