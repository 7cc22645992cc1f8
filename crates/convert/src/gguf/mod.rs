//! A GGUF file: its plan, the one way to write it, and the files that go beside it.

mod companion;
pub mod drafter;
mod encoder;
mod plan;
mod projector;
mod replacing;
mod write;

pub use companion::Companion;
pub use plan::{GgufPlan, PlannedTensor, needs_imatrix, resident_bytes, tensor_bytes, weight_bytes};
pub use projector::{projector_of, projector_preset, stage_projector};
pub use replacing::Replaced;
pub use write::{GgufWrite, TensorSink, write_together};
