//! Remembers which parts of a file the store has, so that a stopped upload goes on from there.
//!
//! Its addresses let anyone write those parts, so only its owner may read it. Losing it costs only time.

use std::io::Write;
use std::path::PathBuf;

use hf2q_formats::atomic::AtomicFile;
use hf2q_formats::{Error as FileError, folders, json, xdg};
use serde::{Deserialize, Serialize};

use crate::checksums;

/// An upload in parts that the Hub has begun.
#[derive(Clone, Serialize, Deserialize)]
pub struct Multipart {
    pub part_bytes: u64,
    pub parts: Vec<Part>,
    /// Where to say that all the parts are there.
    pub completion: String,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Part {
    pub address: String,
    /// What the store answered, once it has the part.
    pub etag: Option<String>,
}

/// There is none without a home folder.
pub struct Journal(Option<PathBuf>);

impl Journal {
    /// `repo` is the repository's whole address.
    pub fn of(repo: &str, sha256: &str) -> Journal {
        let name = format!("{}.json", checksums::of_bytes(format!("{repo} {sha256}").as_bytes()));
        Journal(xdg::state_home().map(|home| home.join("hf2q").join("uploads-v1").join(name)))
    }

    pub fn read(&self) -> Option<Multipart> {
        json::read(self.0.as_ref()?).ok()
    }

    pub fn write(&self, upload: &Multipart) {
        let Some(path) = &self.0 else { return };
        let write = || {
            folders::create_parent(path)?;
            let mut file = AtomicFile::create(path)?;
            #[cfg(unix)]
            file.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o600))?;
            file.write_all(serde_json::json!(upload).to_string().as_bytes())
                .map_err(FileError::writing(path))?;
            file.commit()
        };
        if let Err(error) = write() {
            static WARNING: std::sync::Once = std::sync::Once::new();
            WARNING.call_once(|| tracing::warn!("if this upload is stopped, its file starts again: {error}"));
        }
    }

    pub fn remove(&self) {
        if let Some(path) = &self.0 {
            let _ = std::fs::remove_file(path);
        }
    }
}
