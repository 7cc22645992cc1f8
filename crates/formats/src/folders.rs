//! Looks into folders. One that cannot be read counts as empty.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

/// In the order of their names.
pub fn children(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> =
        folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

/// The names in a folder that are UTF-8, in no order.
pub fn names(folder: &Path) -> Vec<String> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().into_string().ok()).collect()
}

/// The start of 1970, for a file that is not there.
pub fn modified(path: &Path) -> SystemTime {
    path.metadata().and_then(|found| found.modified()).unwrap_or(SystemTime::UNIX_EPOCH)
}

/// The folder that holds a file, also where the path is a bare name.
pub fn folder_of(path: &Path) -> &Path {
    match path.parent() {
        Some(parent) if parent != Path::new("") => parent,
        _ => Path::new("."),
    }
}

/// Whether an output's path means a folder: one is there, or it ends in a separator.
pub fn names_a_folder(path: &Path) -> bool {
    path.is_dir() || path.to_string_lossy().ends_with(std::path::is_separator)
}

/// Makes the folders above a file.
pub fn create_parent(path: &Path) -> Result<(), crate::Error> {
    std::fs::create_dir_all(folder_of(path)).map_err(crate::Error::writing(path))
}
