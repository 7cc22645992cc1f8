//! Sources, the model cache, recipes and the conversion pipeline.
//!
//! [`convert`] is the command of that name, and [`resolve`] turns any `MODEL` into a GGUF file to run.
//! Invariant: the bytes of a converted file depend only on the checkpoint and the preset, never on
//! the processor or the thread count.

mod cache;
mod command;
mod error;
mod folder;
mod general;
mod hub;
mod name;
mod pipeline;
mod plan;
mod preset;
mod random;
mod recipe;
mod resolve;
pub mod tiny;
mod weights;

pub use command::{ConvertOptions, Converted, convert};
pub use error::Error;
pub use name::{Location, ModelName, RepoName};
pub use pipeline::Workers;
pub use preset::Preset;
pub use resolve::{ResolveOptions, Resolved, resolve};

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
}

/// Receives [`Progress`].
pub type Report<'a> = &'a (dyn Fn(Progress) + Sync);
