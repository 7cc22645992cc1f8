//! Loads a model and generates from it: the library that other programs embed.
//!
//! [`Compute`] opens a device, [`Model`] opens a GGUF file, and a [`Runner`] plans the one on the
//! other and turns tokens into logits. An [`Engine`] drives a runner for many requests at once, and
//! an [`embed::Embedder`] does the same for an encoder.
//!
//! ```no_run
#![doc = include_str!("../examples/answer.rs")]
//! ```

mod cores;
mod decode;
mod device;
pub mod embed;
mod engine;
mod error;
mod intake;
mod limits;
mod memory;
mod model;
mod prompter;
mod request;
mod runner;
mod scheduler;
mod settings;
mod size;
mod speculation;
mod stepper;
mod trace;
mod vision;

pub use device::compute::Compute;
pub use engine::{Engine, EngineOptions};
pub use error::Error;
pub use hf2q_cpu::{Isa, MAX_THREADS};
pub use hf2q_graph::{KvType, PAGE_ROWS, Tap, host_memory};
pub use hf2q_state::{PagePool, Persistence, Sequence};
pub use hf2q_text::reply::Piece;
pub use hf2q_text::{
    ChatTemplate, Constraint, Conversation, Effort, Message, Role, Tool, ToolCall, ToolChoice,
};
pub use intake::Generation;
pub use limits::{MAX_BLOCK, MAX_CONTEXT, STEP_ROWS};
pub use memory::plan::{Cache, MemoryPlan};
pub use memory::workload::Workload;
pub use model::Model;
pub use prompter::Prompter;
pub use request::defaults::Defaults;
pub use request::events::{Event, Events, Failure, FinishReason, Summary};
pub use request::sampling::{OutOfRange, Sampling};
pub use request::scores::{Scored, Scores};
pub use request::{MAX_CHOICES, MAX_LOGPROBS, Prompt, Refusal, Request};
pub use runner::{Feed, Runner};
pub use scheduler::Load;
pub use settings::{Adapters, DeviceKind, Settings, Speculate, Speculation};
pub use size::Size;
pub use speculation::Probe;
pub use trace::{Trace, TracedTensor};

/// Images in prompts, and the projectors that encode them.
pub mod images {
    pub use crate::vision::{
        Image, ImageError, MAX_BYTES, MAX_IMAGES, MAX_PIXELS, MAX_PROMPT_PIXELS, Projector, ProjectorError,
        PromptImageError, STAMP_KEY, STAMPED_TENSOR, beside, image_mark, stamp,
    };
}
