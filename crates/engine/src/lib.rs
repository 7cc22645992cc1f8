//! Loads a model and generates from it: the library that other programs embed.
//!
//! [`Compute`] opens a device, [`Model`] opens a GGUF file, and a [`Runner`] plans the one on the
//! other and turns tokens into logits. An [`Engine`] drives a runner for many requests at once, and
//! an [`embed::Embedder`] does the same for an encoder.
//!
//! ```no_run
#![doc = include_str!("../examples/answer.rs")]
//! ```

mod answer;
pub mod bench;
mod cores;
mod defaults;
pub mod doctor;
pub mod embed;
mod engine;
mod error;
pub mod eval;
mod events;
pub mod images;
pub mod imatrix;
mod intake;
mod job;
mod memory;
mod model;
mod offload;
pub mod parity;
mod placement;
mod request;
mod runner;
mod sampler;
mod scheduler;
mod scores;
mod settings;
mod size;
mod speculation;
mod steering;
mod stop;
mod worker;

pub use defaults::Defaults;
pub use engine::{Engine, EngineOptions};
pub use error::Error;
pub use events::{Event, Events, Failure, FinishReason, Summary};
pub use hf2q_cpu::{Isa, MAX_THREADS};
pub use hf2q_graph::{KvType, PAGE_ROWS, Tap, host_memory};
pub use hf2q_state::{PagePool, Persistence, Sequence};
pub use hf2q_text::reply::Piece;
pub use hf2q_text::{
    ChatTemplate, Constraint, Conversation, Effort, Message, Role, Tool, ToolCall, ToolChoice,
};
pub use intake::Generation;
pub use memory::{Cache, MAX_CONTEXT, MemoryPlan};
pub use model::Model;
pub use request::{MAX_CHOICES, MAX_LOGPROBS, Prompt, Refusal, Request};
pub use runner::{Feed, Runner, STEP_ROWS, Workload};
pub use sampler::{OutOfRange, Sampling};
pub use scheduler::Load;
pub use scores::{Scored, Scores};
pub use settings::{Compute, DeviceKind, Settings};
pub use size::Size;
pub use speculation::{MAX_BLOCK, Probe, Speculate, Speculation, sweep};
