//! What the Hub's cache holds, and the removing of it. Other programs share it.

mod shared;

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use hf2q_formats::Error as FileError;
use hf2q_formats::folders::{children, modified};

use crate::Result;

const REPO_PREFIX: &str = "models--";

/// A model's repository in the cache.
pub struct CachedRepo {
    /// `OWNER/NAME`.
    pub name: String,
    pub path: PathBuf,
    /// With the files that it shares with other repositories.
    pub bytes: u64,
    pub changed: SystemTime,
    /// Whether a download was broken off, or is under way.
    pub is_partial: bool,
}

pub fn cached_repos(cache: &Path) -> Vec<CachedRepo> {
    children(cache).into_iter().filter_map(CachedRepo::at).collect()
}

/// The repository of a folder such as `models--OWNER--NAME`.
pub fn repo_of_folder(folder: &Path) -> Option<String> {
    Some(folder.file_name()?.to_str()?.strip_prefix(REPO_PREFIX)?.replacen("--", "/", 1))
}

impl CachedRepo {
    fn at(path: PathBuf) -> Option<CachedRepo> {
        let name = repo_of_folder(&path)?;
        let blobs = path.join("blobs");
        let has_unfinished_blob = children(&blobs).iter().any(|blob| is_unfinished(blob));
        Some(CachedRepo {
            name,
            bytes: disk_usage(&path) + total_usage(&shared::linked_from(&path)),
            changed: modified(&blobs).max(modified(&path)),
            is_partial: has_unfinished_blob || lacks_a_part(&path.join("snapshots")),
            path,
        })
    }

    /// Removes the repository at `path`. Gives the bytes of its files that stay, since another repository has them.
    pub fn remove(path: &Path) -> Result<u64> {
        let linked = shared::linked_from(path);
        fs::remove_dir_all(path).map_err(FileError::writing(path))?;
        for file in &linked {
            shared::release(file, path).map_err(FileError::writing(file))?;
        }
        Ok(total_usage(&linked))
    }

    /// Removes some files of a snapshot of the repository at `path`, and their blobs. Gives the bytes that are freed.
    pub fn remove_files(path: &Path, files: &[PathBuf]) -> Result<u64> {
        let own_blobs = path.join("blobs").canonicalize().ok();
        let mut freed = 0;
        for file in files {
            let blob = file.canonicalize().map_err(FileError::reading(file))?;
            freed += disk_usage(file);
            fs::remove_file(file).map_err(FileError::writing(file))?;
            // Another repository may link to a blob that lies elsewhere.
            if blob.parent() == own_blobs.as_deref() {
                freed += disk_usage(&blob);
                fs::remove_file(&blob).map_err(FileError::writing(&blob))?;
            }
        }
        Ok(freed)
    }
}

/// The bytes of a file, or of all in a folder. Links are not followed, so a blob counts once.
pub fn disk_usage(path: &Path) -> u64 {
    match path.symlink_metadata() {
        Ok(found) if found.is_dir() => total_usage(&children(path)),
        // Chunks arrive in any order, so such a file has holes.
        #[cfg(unix)]
        Ok(found) if is_unfinished(path) => {
            found.len().min(512 * std::os::unix::fs::MetadataExt::blocks(&found))
        }
        Ok(found) if found.is_file() => found.len(),
        _ => 0,
    }
}

fn total_usage(paths: &[PathBuf]) -> u64 {
    paths.iter().map(|path| disk_usage(path)).sum()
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
