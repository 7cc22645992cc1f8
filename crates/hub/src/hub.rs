//! Which Hub to ask, with which token, and where its cache is.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use hf2q_formats::xdg;

use crate::environment::{is_on, path_variable, variable};
use crate::http::{HubClient, HubToken};
use crate::scope::NetworkScope;
use crate::{Error, RepoName, Result};

const USUAL_ENDPOINT: &str = "https://huggingface.co";
const USUAL_TIMEOUT_SECONDS: u32 = 30;

#[derive(Clone)]
pub struct Hub {
    pub(crate) client: Arc<HubClient>,
    pub(crate) cache: PathBuf,
    pub(crate) offline: bool,
}

impl Hub {
    /// Reads the variables that the Hub's own tools read.
    pub fn from_env() -> Result<Hub> {
        let home = path_variable("HF_HOME").or_else(|| Some(xdg::cache_home()?.join("huggingface")));
        let cache = path_variable("HF_HUB_CACHE")
            .or_else(|| path_variable("HUGGINGFACE_HUB_CACHE"))
            .or_else(|| Some(home.as_ref()?.join("hub")))
            .ok_or(Error::NoHome)?;
        let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| USUAL_ENDPOINT.into());
        let timeout = variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|seconds| seconds.parse().ok());
        let patience = Duration::from_secs(timeout.unwrap_or(USUAL_TIMEOUT_SECONDS).max(1).into());
        let client = HubClient::new(&endpoint, token(home.as_deref()), patience);
        let offline = NetworkScope::current().is_offline
            || variable("HF_HUB_OFFLINE").or_else(|| variable("TRANSFORMERS_OFFLINE")).is_some_and(is_on);
        Ok(Hub { client: Arc::new(client), cache, offline })
    }

    pub fn cache(&self) -> &Path {
        &self.cache
    }

    pub(crate) fn offline_error(&self, repo: &RepoName) -> Error {
        Error::Offline { repo: repo.to_string(), cache: self.cache.clone() }
    }
}

fn token(home: Option<&Path>) -> HubToken {
    if variable("HF_HUB_DISABLE_IMPLICIT_TOKEN").is_some_and(is_on) {
        return HubToken::Withheld;
    }
    let token =
        variable("HF_TOKEN").or_else(|| variable("HUGGING_FACE_HUB_TOKEN")).or_else(|| saved_token(home));
    match token {
        Some(token) if !token.is_empty() => HubToken::Given(token),
        _ => HubToken::Absent,
    }
}

fn saved_token(home: Option<&Path>) -> Option<String> {
    let file = path_variable("HF_TOKEN_PATH").or_else(|| Some(home?.join("token")))?;
    let text = std::fs::read_to_string(file).ok()?;
    Some(text.trim_start_matches('\u{feff}').trim().to_owned())
}
