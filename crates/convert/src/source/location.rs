//! Where a conversion's source is.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use hf2q_formats::text::read_start;
use hf2q_hub::{HubName, RemoteGguf};

use crate::{Error, Result};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Location {
    File(PathBuf),
    Folder(PathBuf),
    Hub(HubName),
}

#[derive(Clone, Debug)]
pub enum ModelSource {
    /// A checkpoint, an adapter, a config or a local GGUF file.
    At(Location),
    /// A GGUF file that has been chosen among a repository's.
    Published(Arc<RemoteGguf>),
}

impl Location {
    /// The file's path, if it starts as a GGUF file does.
    pub(crate) fn as_gguf(&self) -> Option<&Path> {
        let Location::File(path) = self else { return None };
        let is_gguf = path.is_file() && read_start(path, 4).is_ok_and(|magic| magic == b"GGUF");
        is_gguf.then_some(path)
    }
}

/// The same place at the revision that `--revision` gives, if it gives one.
pub fn at_revision(name: &HubName, flagged: Option<&str>) -> Result<HubName> {
    match (name.revision.as_deref(), flagged) {
        (Some(own), Some(flagged)) if own != flagged => {
            Err(Error::Usage("the model's name has one revision and `--revision` another. Give only one"))
        }
        (own, flagged) => Ok(HubName { revision: own.or(flagged).map(str::to_owned), ..name.clone() }),
    }
}
