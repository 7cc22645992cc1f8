//! Whether downloads would work.

use std::path::PathBuf;

use crate::name::MAIN;
use crate::{Error, Hub, Result};

/// Its listing is small, and it is public.
const PROBE: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

#[derive(Debug)]
#[non_exhaustive]
pub struct HubStatus {
    pub cache: PathBuf,
    pub has_token: bool,
    /// `None` if the environment says to stay offline.
    pub reached: Option<Result<()>>,
}

/// Asks the Hub for one listing.
pub fn hub_status() -> Result<HubStatus> {
    let hub = Hub::from_env()?;
    let reach = || match hub.client.list(&PROBE.parse()?, MAIN) {
        // A mirror need not have this model, and has answered.
        Ok(_) | Err(Error::RepoNotFound { .. } | Error::RevisionNotFound { .. }) => Ok(()),
        Err(error) => Err(error),
    };
    Ok(HubStatus { reached: (!hub.offline).then(reach), has_token: hub.client.has_token(), cache: hub.cache })
}
