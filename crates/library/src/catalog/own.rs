//! The models in the user's own folders, which are only ever read.

use std::collections::{HashSet, VecDeque};
use std::path::{Path, PathBuf};

use hf2q_convert::source::{CONFIG, Identity};
use hf2q_formats::folders::children;
use hf2q_formats::gguf;
use hf2q_hub::has_ending;

use super::entry::{CatalogEntry, EntrySource};
use crate::published::GgufListing;

const MAX_DEPTH: usize = 8;
const MAX_FOLDERS: usize = 10_000;
/// LM Studio keeps a repository's files in `OWNER/NAME/`.
const REPO_DEPTH: usize = 2;

/// Links are followed, and each folder is read once. Hidden files and folders are passed over.
pub fn entries(roots: &[PathBuf]) -> Vec<CatalogEntry> {
    let mut entries = Vec::new();
    let mut seen = HashSet::new();
    let mut folders: VecDeque<_> = roots.iter().flat_map(std::path::absolute).map(|root| (root, 0)).collect();
    while let Some((folder, depth)) = folders.pop_front()
        && seen.len() < MAX_FOLDERS
    {
        if !folder.canonicalize().is_ok_and(|place| seen.insert(place)) {
            continue;
        }
        let is_shown = |path: &PathBuf| file_name(path).is_some_and(|name| !name.starts_with('.'));
        let (inner, files): (Vec<_>, Vec<_>) =
            children(&folder).into_iter().filter(is_shown).partition(|path| path.is_dir());
        let files: Vec<String> = files
            .iter()
            .filter(|path| path.is_file())
            .filter_map(|path| file_name(path))
            .map(str::to_owned)
            .collect();
        for file in GgufListing::new(&files).all_but_projectors() {
            let entry = of_path(&folder.join(file.name()));
            entries.extend(entry.map(|entry| CatalogEntry { is_in_repo_copy: depth == REPO_DEPTH, ..entry }));
        }
        if is_checkpoint(&files) {
            entries.extend(of_path(&folder));
        } else if depth < MAX_DEPTH {
            folders.extend(inner.into_iter().map(|path| (path, depth + 1)));
        }
    }
    entries
}

/// A GGUF file or a checkpoint's folder. `None` if its path is not UTF-8.
pub fn of_path(path: &Path) -> Option<CatalogEntry> {
    let stem = if path.is_dir() { Identity::of_folder(path).name } else { gguf::model_stem(path) };
    Some(CatalogEntry::new(stem.clone(), stem, path.to_str()?.to_owned(), EntrySource::Own, path.to_owned()))
}

fn file_name(path: &Path) -> Option<&str> {
    path.file_name()?.to_str()
}

fn is_checkpoint(files: &[String]) -> bool {
    let is_weights = |name: &String| has_ending(name, ".safetensors") || name.starts_with("pytorch_model");
    files.iter().any(|name| name == CONFIG) && files.iter().any(is_weights)
}
