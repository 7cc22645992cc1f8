//! From a name to a running model.
//!
//! [`resolve`] turns any `MODEL` into a GGUF file, by downloading it or by converting it into the model [`cache`], and
//! [`pull`] keeps that up to date. A [`ModelOpener`] opens it with its projector and its drafter. A [`Library`] offers
//! what is on disk to a server, and keeps models loaded within a ceiling.
//! Invariant: a model that has run once starts again without the network.

pub mod cache;
mod catalog;
mod convert;
mod error;
pub mod heap;
mod kind;
mod lookup;
mod name;
mod open;
mod own_drafter;
mod pool;
mod published;
mod pull;
mod removal;
mod resolve;
mod served;
mod settings;
mod task;

pub use catalog::LibraryFolders;
pub use convert::{convert, convert_set, published_header};
pub use error::Error;
pub use hf2q_convert::Activity;
pub use hf2q_formats::atomic::remove_unfinished;
pub use hf2q_formats::gguf::Metadata;
pub use kind::not_a_model;
pub use name::{ModelName, Named};
pub use open::{InputKind, ModelOpener};
pub use pool::Lease;
pub use pull::{Pulled, pull};
pub use removal::Removal;
pub use resolve::{ResolveOptions, ResolvedModel, resolve};
pub use served::{
    Library, LibraryModel, LibraryOptions, LoadedModel, ModelDetails, ModelFacts, ModelToServe,
};
pub use settings::{ConfiguredModel, KeepAlive, ModelSettings};
pub use task::ModelTask;

pub type Result<T, E = Error> = std::result::Result<T, E>;
