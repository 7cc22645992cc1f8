//! `hub/blobs`, where huggingface_hub keeps a large file once for all the repositories that have it.
//!
//! A repository's `blobs/ETAG` is then a link to `hub/blobs/XX/HASH`, and `HASH.refs` lists such links.
//! Invariant: a file is removed only under its lock, and only if its list can be read and has no link left.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

const STORE: &str = "blobs";
/// It holds the version of the store's layout.
const MARKER: &str = ".huggingface-shared-blobs";

/// The files in the store that a repository's folder links to.
pub fn linked_from(repo: &Path) -> Vec<PathBuf> {
    let Ok(store) = repo.with_file_name(STORE).canonicalize() else { return Vec::new() };
    if !fs::read_to_string(store.join(MARKER)).is_ok_and(|version| version.trim() == "1") {
        return Vec::new();
    }
    let blobs = repo.join("blobs").read_dir().into_iter().flatten().flatten();
    let targets = blobs.filter_map(|blob| blob.path().canonicalize().ok());
    let mut files: Vec<_> = targets.filter(|target| target.starts_with(&store)).collect();
    files.sort();
    files.dedup();
    files
}

/// Whether a link outside the folder `repo` leads to this file of the store. In doubt, one does.
fn is_needed_elsewhere(file: &Path, repo: &Path) -> bool {
    let Ok(links) = fs::read_to_string(file.with_added_extension("refs")) else { return true };
    let mut links =
        links.lines().map(|link| repo.with_file_name(link)).filter(|link| !link.starts_with(repo));
    links.any(|link| match link.canonicalize() {
        Ok(target) => target == file,
        Err(error) => error.kind() != ErrorKind::NotFound,
    })
}

/// Removes a file of the store that `repo` linked to, unless another repository does.
pub fn release(file: &Path, repo: &Path) -> std::io::Result<()> {
    let lock =
        fs::File::options().create(true).read(true).append(true).open(file.with_added_extension("lock"))?;
    lock.lock()?;
    if !is_needed_elsewhere(file, repo) {
        fs::remove_file(file)?;
        fs::remove_file(file.with_added_extension("refs"))?;
    }
    Ok(())
}
