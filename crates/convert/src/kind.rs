//! What a GGUF file holds, by its header.

use std::path::Path;

use hf2q_formats::gguf::{self, Value};
use hf2q_models::{drafters, towers};

use crate::Error;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Model,
    Drafter,
    Projector,
    Imatrix,
    Adapter,
}

impl Kind {
    pub fn of(file: &gguf::File) -> Kind {
        match file.metadata().get("general.type").and_then(Value::as_str) {
            Some("imatrix") => Kind::Imatrix,
            Some("adapter") => Kind::Adapter,
            _ if towers::is_projector(file.metadata()) => Kind::Projector,
            _ if drafters::is_drafter(file) => Kind::Drafter,
            _ => Kind::Model,
        }
    }

    /// Why the file of this name cannot be run as a model, if its kind is the reason.
    pub fn refusal(self, name: &str) -> Option<Error> {
        let what = match self {
            Kind::Model => return None,
            Kind::Drafter => {
                "a drafter, which only guesses for another model. Run that model, with `--draft` and this one"
            }
            Kind::Projector => "a projector, not a model. Run its model, with `--mmproj` and this one",
            Kind::Imatrix => "an importance matrix, not a model. `hf2q convert --imatrix` takes it",
            Kind::Adapter => "a LoRA adapter, not a model. Merge the original adapter with `hf2q convert`",
        };
        Some(Error::NotAModel { name: name.to_owned(), what })
    }
}

/// If this is a sound GGUF file that only goes with a model: what it is, and how it is used.
pub fn not_a_model(path: &Path) -> Option<Error> {
    match gguf::File::open(path) {
        Ok(file) => Kind::of(&file).refusal(&path.to_string_lossy()),
        Err(later @ hf2q_formats::Error::NotFirstPart { .. }) => Some(later.into()),
        Err(_) => None,
    }
}
