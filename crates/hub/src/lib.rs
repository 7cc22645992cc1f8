//! The Hugging Face Hub, and the cache that its other clients share.
//!
//! A [`HubName`] names a place in a repository, and a [`Snapshot`] is one commit of it, whose files it fetches.
//! [`publish`] goes the other way.
//! Invariant: nothing that the Hub says becomes a path until it has been checked to stay inside the
//! repository's folder, and a file gets its name there only after its size and hash were right.

mod cache;
pub mod checksums;
mod environment;
mod error;
pub mod http;
mod hub;
mod name;
mod scope;
mod snapshot;
mod status;
mod transfer;
mod upload;
mod workers;

pub use cache::{CachedRepo, cached_repos, disk_usage, repo_of_folder};
pub use error::{Error, WorkError};
pub use hub::Hub;
pub use name::{HubName, RepoName, has_ending, is_address};
pub use scope::{cancellable, without_network};
pub use snapshot::{Fetch, RemoteGguf, Snapshot};
pub use status::{HubStatus, hub_status};
pub use transfer::{DownloadProgress, DownloadReporter};
pub use upload::{FolderFile, PublishOptions, Published, files_to_publish, publish};

pub type Result<T, E = Error> = std::result::Result<T, E>;
