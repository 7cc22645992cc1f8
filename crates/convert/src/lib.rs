//! Sources, the model cache, recipes and the conversion pipeline.
//!
//! [`convert`] is the command of that name, and [`resolve`] turns any `MODEL` into a GGUF file to run.
//! Invariant: the bytes of a converted file depend only on the source, the recipe and the importance
//! matrix, never on the processor or the thread count. Those that a text has guided repeat only on one machine.

mod cache;
mod calibrate;
mod command;
mod companion;
mod drafter;
mod encoder;
mod error;
mod folder;
mod found;
mod general;
mod hub;
mod importance;
mod kind;
mod layers;
pub mod mlx;
mod model;
mod name;
mod options;
mod pipeline;
mod plan;
mod preset;
mod projector;
mod provenance;
mod published;
mod recipe;
mod replacing;
mod resolve;
mod source;
pub mod store;
mod tuning;

pub use command::convert;
pub use error::Error;
pub use hub::{HubStatus, agent_for, hub_status};
pub use importance::{DEFAULT_CHUNK, ImatrixSource, Unreached};
pub use kind::not_a_model;
pub use name::{HubName, Location, ModelName, RepoName};
pub use options::{ConvertOptions, Converted};
pub use pipeline::{Checked, Workers};
pub use preset::Preset;
pub use projector::ProjectorFile;
pub use published::published_header;
pub use recipe::Override;
pub use resolve::{
    ResolveOptions, Resolved, resolve, resolve_draft, resolve_projector, resolve_with_projector,
};
pub use source::Noise;
pub use tuning::{DEFAULT_TUNE_TOKENS, Fit, Tuned, Tuning};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// How far the making of one file has come, in bytes. The last report has `done == total`.
#[derive(Clone, Copy, Debug)]
pub struct Progress<'a> {
    pub stage: Stage,
    pub name: &'a str,
    pub done: u64,
    pub total: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Download,
    Convert,
    /// Collecting an importance matrix, counted in bytes of its text.
    Calibrate,
    /// The model writes its own calibration text.
    Write,
    /// This and the next two go through the model's layers, counted in bytes of its weights.
    Measure,
    Tune,
    Score,
}

/// Receives [`Progress`].
pub type Report<'a> = &'a (dyn Fn(Progress) + Sync);
