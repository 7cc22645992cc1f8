//! Which of a folder's files are published.

use std::path::{Path, PathBuf};

use hf2q_formats::Error as FileError;

use crate::{Error, Result, checksums, has_ending};

#[derive(Clone, Debug)]
pub struct FolderFile {
    /// In the repository, with `/` between folders.
    pub name: String,
    pub path: PathBuf,
    pub bytes: u64,
}

/// Every file but the hidden ones, tuning's work, and those behind a link to a folder.
pub fn files_to_publish(folder: &Path) -> Result<Vec<FolderFile>> {
    let not_a_set = || Error::NothingToPublish { folder: folder.to_owned() };
    if folder.is_file() {
        return Err(not_a_set());
    }
    let is_model = |name: &String| has_ending(name, ".gguf") || has_ending(name, ".safetensors");
    let mut files = Vec::new();
    // This keeps a slip, such as a home folder, from being published.
    if folder.is_dir() && !hf2q_formats::folders::names(folder).iter().any(is_model) {
        return Err(not_a_set());
    }
    add_files(folder, "", &mut files)?;
    files.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(files)
}

fn add_files(folder: &Path, prefix: &str, files: &mut Vec<FolderFile>) -> Result<()> {
    let failed = FileError::reading(folder);
    for entry in folder.read_dir().map_err(&failed)? {
        let entry = entry.map_err(&failed)?;
        let path = entry.path();
        let own = entry.file_name().to_string_lossy().into_owned();
        if own.starts_with('.') {
            continue;
        }
        let name = format!("{prefix}{own}");
        let found = path.metadata().map_err(FileError::reading(&path))?;
        if found.is_file() {
            files.push(FolderFile { name, path, bytes: found.len() });
        } else if found.is_dir() && !path.is_symlink() && !own.ends_with(".work") {
            add_files(&path, &format!("{name}/"), files)?;
        }
    }
    Ok(())
}

/// Each file's SHA-256. Those that the folder's checksums list must be there, and agree with them.
pub fn checked_hashes(folder: &Path, files: &[FolderFile]) -> Result<Vec<String>> {
    let names: Vec<_> = files.iter().map(|file| file.name.as_str()).collect();
    let listed = checksums::read(folder)?;
    let stale = |name: &str| Error::StaleChecksum { path: folder.join(name) };
    if let Some(missing) = listed.keys().find(|name| !names.contains(&name.as_str())) {
        return Err(stale(missing));
    }
    let hashes = checksums::of_files(folder, &names)?;
    match std::iter::zip(&names, &hashes)
        .find(|(name, hash)| listed.get(**name).is_some_and(|sum| sum != *hash))
    {
        Some((name, _)) => Err(stale(name)),
        None => Ok(hashes),
    }
}
