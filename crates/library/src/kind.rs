//! What a GGUF file holds, by its header.

use std::path::Path;

use hf2q_formats::gguf::{self, Value};
use hf2q_models::{drafters, towers};

use crate::Error;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GgufKind {
    Model,
    Drafter,
    Projector,
    Imatrix,
    Adapter,
}

impl GgufKind {
    pub fn of(file: &gguf::File) -> GgufKind {
        match file.metadata().get("general.type").and_then(Value::as_str) {
            Some("imatrix") => GgufKind::Imatrix,
            Some("adapter") => GgufKind::Adapter,
            _ if towers::is_projector(file.metadata()) => GgufKind::Projector,
            _ if drafters::is_drafter(file) => GgufKind::Drafter,
            _ => GgufKind::Model,
        }
    }

    /// Why the file of this name cannot be run as a model, if its kind is the reason.
    pub fn refusal(self, name: &str) -> Option<Error> {
        let what = match self {
            GgufKind::Model => return None,
            GgufKind::Drafter => {
                "a drafter, which only guesses for another model. Run that model, with `--draft` and this one"
            }
            GgufKind::Projector => "a projector, not a model. Run its model, with `--mmproj` and this one",
            GgufKind::Imatrix => "an importance matrix, not a model. `hf2q convert --imatrix` takes it",
            GgufKind::Adapter => {
                "a LoRA adapter, not a model. Merge the original adapter with `hf2q convert`"
            }
        };
        Some(Error::NotAModel { name: name.to_owned(), what })
    }
}

/// If this is a sound GGUF file that only goes with a model: what it is, and how it is used.
pub fn not_a_model(path: &Path) -> Option<Error> {
    match gguf::File::open(path) {
        Ok(file) => GgufKind::of(&file).refusal(&path.to_string_lossy()),
        Err(later @ hf2q_formats::Error::NotFirstPart { .. }) => Some(later.into()),
        Err(_) => None,
    }
}
