//! The Hugging Face Hub, and the cache that its other clients share.
//!
//! Invariant: nothing that the Hub says becomes a path until it has been checked to stay inside the
//! repository's folder, and a file gets its name there only after its size and hash were right.

mod blob;
mod client;
mod download;
mod remote;
mod retry;
mod route;
pub mod shared;
mod snapshot;
mod status;
mod stream;
mod transfer;
mod weights;

use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use client::{Client, Token};
use hf2q_formats::Error as FileError;
use hf2q_formats::safetensors::stays_inside;
pub use route::agent_for;
pub use snapshot::{Fetch, Snapshot};
pub use status::{HubStatus, hub_status};

use crate::name::MAIN;
use crate::{Error, HubName, RepoName, Result};

/// How many requests are under way at once.
const CONNECTIONS: usize = 8;

#[derive(Clone)]
pub struct Hub {
    client: Arc<Client>,
    cache: PathBuf,
    offline: bool,
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

fn is_on(value: String) -> bool {
    ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str())
}

/// A path from the environment, where Python's client also expands a leading `~`.
fn path_variable(name: &str) -> Option<PathBuf> {
    let path = PathBuf::from(std::env::var_os(name).filter(|value| !value.is_empty())?);
    let in_home = path.strip_prefix("~").ok().zip(std::env::home_dir()).map(|(rest, home)| home.join(rest));
    in_home.or(Some(path))
}

fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn is_commit(text: &str) -> bool {
    is_hex(text, 40)
}

fn held<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn wait<'a, T>(change: &Condvar, guard: MutexGuard<'a, T>) -> MutexGuard<'a, T> {
    change.wait(guard).unwrap_or_else(PoisonError::into_inner)
}

fn make_parent(path: &Path) -> Result<()> {
    Ok(path.parent().map_or(Ok(()), std::fs::create_dir_all).map_err(FileError::writing(path))?)
}

/// The files under `folder`, as a repository would list them. Links to folders are not followed.
fn list_files(folder: &Path) -> Vec<String> {
    let mut files = Vec::new();
    for entry in folder.read_dir().into_iter().flatten().flatten() {
        let Ok(name) = entry.file_name().into_string() else { continue };
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            files.extend(list_files(&entry.path()).into_iter().map(|inner| format!("{name}/{inner}")));
        } else if entry.path().is_file() {
            files.push(name);
        }
    }
    files.sort();
    files
}

impl Hub {
    /// Reads the variables that the Hub's own tools read.
    pub fn from_env() -> Result<Hub> {
        let home =
            path_variable("HF_HOME").or_else(|| Some(hf2q_formats::xdg::cache_home()?.join("huggingface")));
        let cache = path_variable("HF_HUB_CACHE").or_else(|| path_variable("HUGGINGFACE_HUB_CACHE"));
        let cache = cache.or_else(|| Some(home.as_ref()?.join("hub")));
        let token_file = path_variable("HF_TOKEN_PATH").or_else(|| Some(home.as_ref()?.join("token")));
        let saved = || {
            Some(std::fs::read_to_string(token_file?).ok()?.trim_start_matches('\u{feff}').trim().to_owned())
        };
        let token = variable("HF_TOKEN").or_else(|| variable("HUGGING_FACE_HUB_TOKEN"));
        let token = match token.or_else(saved).filter(|token| !token.is_empty()) {
            _ if variable("HF_HUB_DISABLE_IMPLICIT_TOKEN").is_some_and(is_on) => Token::Withheld,
            Some(token) => Token::Given(token),
            None => Token::Absent,
        };
        let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        let patience = variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|seconds| seconds.parse::<u32>().ok());
        let patience = Duration::from_secs(patience.unwrap_or(30).max(1).into());
        Ok(Hub {
            client: Arc::new(Client::new(&endpoint, token, patience)),
            cache: cache.ok_or(Error::NoHome { what: "downloads", remedy: "Set HF_HOME" })?,
            offline: variable("HF_HUB_OFFLINE")
                .or_else(|| variable("TRANSFORMERS_OFFLINE"))
                .is_some_and(is_on),
        })
    }

    pub fn cache(&self) -> &Path {
        &self.cache
    }

    /// What the cache holds of a revision, if anything. This never touches the network.
    pub fn local(&self, name: &HubName) -> Option<Snapshot> {
        let revision =
            Some(name.revision.as_deref().unwrap_or(MAIN)).filter(|revision| stays_inside(revision))?;
        let root = self.cache.join(name.repo.as_folder());
        let commit =
            std::fs::read_to_string(root.join("refs").join(revision)).unwrap_or_else(|_| revision.into());
        let commit = Some(commit.trim()).filter(|commit| is_commit(commit))?;
        let files = list_files(&root.join("snapshots").join(commit));
        let hub = Hub { offline: true, ..self.clone() };
        (!files.is_empty()).then(|| Snapshot::new(hub, name, commit, &files))
    }

    /// The revision as the Hub has it now.
    pub fn current(&self, name: &HubName) -> Result<Snapshot> {
        let (repo, revision) = (&name.repo, name.revision.as_deref().unwrap_or(MAIN));
        if !stays_inside(revision) {
            return Err(Error::RevisionNotFound { repo: repo.to_string(), revision: revision.into() });
        }
        if self.offline {
            return Err(self.offline_error(repo));
        }
        let (commit, files) = self.client.list(repo, revision)?;
        Ok(Snapshot::new(self.clone(), name, &commit, &files))
    }

    /// [`Hub::current`], and failing that, a whole copy of the checkpoint in the cache.
    pub fn latest(&self, name: &HubName) -> Result<Snapshot> {
        self.current(name).or_else(|error| match self.local(name) {
            Some(local) if self.offline => Ok(local),
            Some(local) if local.has_weights() => {
                tracing::warn!("using the copy of {name} in {}, because {error}", self.cache.display());
                Ok(local)
            }
            _ => Err(error),
        })
    }

    fn offline_error(&self, repo: &RepoName) -> Error {
        Error::Offline { repo: repo.to_string(), cache: self.cache.clone() }
    }
}
