//! From a source to a GGUF file or an MLX folder.
//!
//! [`convert`] and [`mlx::convert`] read a [`source`], give each tensor a type by a recipe, and write it in one pass.
//! Invariant: the bytes of a converted file depend only on the source, the recipe and the importance
//! matrix, never on the processor or the thread count. Those that a text has guided repeat only on one machine.

mod calibrate;
mod card;
mod command;
mod error;
mod gguf;
mod metadata;
pub mod mlx;
mod options;
mod pass;
mod progress;
mod recipe;
pub mod source;

pub use calibrate::{Tuned, Unreached};
pub use command::{Conversion, ConvertedGguf, ConvertedSet, ProjectorFile, StagedGguf, convert, convert_set};
pub use error::Error;
pub use gguf::{
    needs_imatrix, projector_preset, resident_bytes, stage_projector, tensor_bytes, weight_bytes,
};
pub use metadata::provenance;
pub use options::{
    ConvertOptions, DEFAULT_CHUNK, EvalText, FitTarget, ImatrixSource, KeyEdits, Overwrite, SetOptions,
    Tuning, Workers,
};
pub use pass::{Checked, TensorError};
pub use progress::{Activity, ProgressUpdate, Reporter, report_downloads};
pub use recipe::{Override, Preset, RecipeError, room_for_weights, runs_with_expert_cache};

pub type Result<T, E = Error> = std::result::Result<T, E>;
