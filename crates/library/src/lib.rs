//! From a name to a running model.
//!
//! [`resolve`] turns any `MODEL` into a GGUF file, by downloading it or by converting it into the model [`cache`].
//! A [`ModelOpener`] opens that with its projector and its drafter, and a [`ModelPool`] keeps chat models loaded
//! within a ceiling. Invariant: a model that has run once starts again without the network.

pub mod cache;
mod convert;
mod error;
mod kind;
mod name;
mod open;
mod pool;
mod published;
mod resolve;
mod served;

pub use convert::{convert, published_header};
pub use error::Error;
pub use kind::not_a_model;
pub use name::{ModelName, Named};
pub use open::{InputKind, ModelOpener};
pub use pool::{ModelPool, PooledModel};
pub use resolve::{ResolveOptions, ResolvedModel, resolve};
pub use served::{ModelToServe, ServedModels};

pub type Result<T, E = Error> = std::result::Result<T, E>;
