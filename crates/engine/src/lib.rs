//! Loads a model and generates from it: the library that other programs embed.
//!
//! [`Compute`] opens a device, [`Model`] opens a GGUF file, and a [`Runner`] plans the one on the
//! other and turns tokens into logits. An [`Engine`] drives a runner for many requests at once, and
//! an [`embed::Embedder`] does the same for an encoder.

pub mod bench;
pub mod embed;
mod engine;
mod error;
pub mod eval;
pub mod imatrix;
mod events;
mod job;
mod memory;
mod model;
pub mod parity;
mod placement;
mod request;
mod runner;
mod sampler;
mod scheduler;
mod settings;
mod size;
mod stop;

pub use engine::{Engine, EngineOptions};
pub use error::Error;
pub use events::{Event, Events, Failure, FinishReason, Summary};
pub use hf2q_cpu::{Isa, MAX_THREADS};
pub use hf2q_graph::{KvType, PAGE_ROWS, Tap};
pub use hf2q_state::{PagePool, Sequence};
pub use hf2q_text::{Chat, ChatTemplate, Message, Role};
pub use job::Generation;
pub use memory::MAX_CONTEXT;
pub use model::Model;
pub use request::{Prompt, Refusal, Request};
pub use runner::{Feed, Runner, STEP_ROWS, Workload};
pub use sampler::{OutOfRange, Sampling};
pub use settings::{Compute, DeviceKind, Settings};
pub use size::Size;
