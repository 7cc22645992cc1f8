//! What the cache remembers of a repository, in `v1/repos/`: the revision that `pull` has pinned, and that its last
//! conversion was removed.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use hf2q_formats::folders::create_parent;
use hf2q_formats::{Error as FileError, atomic};
use hf2q_hub::{HubName, RepoName};

use super::versioned;
use crate::Result;

const FOLDER: &str = "repos";

pub struct RepoRecords {
    /// It holds the revision.
    pin: PathBuf,
    /// It is empty.
    removed: PathBuf,
}

impl RepoRecords {
    /// `root` takes the place of `hf2q` in the user's cache folder.
    pub fn of(root: Option<&Path>, repo: &RepoName) -> Result<Self> {
        Ok(Self::under(&versioned(root)?, repo))
    }

    pub fn under(versioned: &Path, repo: &RepoName) -> Self {
        let file = |ending: &str| versioned.join(FOLDER).join(repo.as_folder()).with_added_extension(ending);
        Self { pin: file("pin"), removed: file("removed") }
    }

    pub fn pin_file(&self) -> &Path {
        &self.pin
    }

    pub fn pinned_revision(&self) -> Option<String> {
        let text = fs::read_to_string(&self.pin).ok()?;
        Some(text.trim().to_owned()).filter(|revision| !revision.is_empty())
    }

    /// The name at the pinned revision, unless it has one of its own.
    pub fn with_pin(&self, name: &HubName) -> HubName {
        HubName { revision: name.revision.clone().or_else(|| self.pinned_revision()), ..name.clone() }
    }

    /// `None` follows `main` again.
    pub fn pin(&self, revision: Option<&str>) -> Result<()> {
        keep(&self.pin, revision)
    }

    /// The library does not offer a removed model's checkpoint, though the Hub's cache may still hold it.
    pub fn is_removed(&self) -> bool {
        self.removed.exists()
    }

    pub fn mark_removed(&self, is_removed: bool) -> Result<()> {
        keep(&self.removed, is_removed.then_some(""))
    }
}

/// `None` removes the file.
fn keep(path: &Path, text: Option<&str>) -> Result<()> {
    match text {
        Some(text) => {
            create_parent(path)?;
            Ok(atomic::write(path, text.as_bytes())?)
        }
        None => match fs::remove_file(path) {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(FileError::writing(path)(error).into()),
            _ => Ok(()),
        },
    }
}
