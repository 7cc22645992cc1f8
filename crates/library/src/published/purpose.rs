//! Whether a GGUF file suits what it is wanted for. Only its header need be at hand.
//!
//! Invariant: the checks are the calls that loading makes, so whatever loading comes to refuse is refused here too.

use std::sync::Arc;

use hf2q_engine::{Model, Speculate};
use hf2q_formats::gguf::{self, Metadata, Value};
use hf2q_models::drafters::{self, DraftTarget};
use hf2q_models::towers;
use hf2q_text::Tokenizer;

use crate::Error;
use crate::kind::GgufKind;

#[derive(Clone, Copy)]
pub enum FileUse<'a> {
    Run {
        needs_tokenizer: bool,
    },
    /// To draft for this model, in the way that the user has asked for.
    Draft(&'a Model, Speculate),
    /// To be the projector of the model with these keys.
    Project(&'a Metadata),
    /// To be shown or converted. A checkpoint in the same repository is the better source.
    Read,
}

pub enum Unfit {
    /// It is not the kind of file that was meant, so the name may mean another.
    OtherKind(Error),
    /// It is the kind that was meant, and cannot be used.
    Refused(Error),
}

fn refused(error: impl Into<Error>) -> Unfit {
    Unfit::Refused(error.into())
}

fn check_model(file: &Arc<gguf::File>, needs_tokenizer: bool) -> Result<(), Unfit> {
    // A file that is on disk is about to be loaded anyway.
    if file.is_on_disk() {
        return Ok(());
    }
    hf2q_models::load(file).map_err(refused)?;
    // Without a tokenizer a model still takes token ids.
    let has_tokenizer = file.metadata().get("tokenizer.ggml.model").and_then(Value::as_str) != Some("none");
    if needs_tokenizer && has_tokenizer {
        Tokenizer::from_metadata(file.metadata()).map_err(refused)?;
    }
    Ok(())
}

fn check_drafter(file: &Arc<gguf::File>, model: &Model) -> Result<(), Unfit> {
    let architecture = model.metadata().architecture().unwrap_or_default();
    match drafters::attach(file, DraftTarget { graph: model.graph(), architecture, apart: false }) {
        Ok(_) => Ok(()),
        Err(error @ hf2q_models::Error::WrongTarget { .. }) => Err(Unfit::OtherKind(error.into())),
        Err(error) => Err(refused(error)),
    }
}

fn check_projector(file: &Arc<gguf::File>, name: &str, model: &Metadata) -> Result<(), Unfit> {
    let foreign =
        |reason: String| Unfit::OtherKind(Error::ForeignProjector { name: name.to_owned(), reason });
    if GgufKind::of(file) != GgufKind::Projector {
        return Err(foreign("it holds no image tower".into()));
    }
    let tower = towers::load(file).map_err(refused)?;
    towers::misfit(&tower, file.metadata(), model).map_or(Ok(()), |reason| Err(foreign(reason)))
}

impl FileUse<'_> {
    /// `name` is what messages call the file.
    pub fn check(self, file: &Arc<gguf::File>, name: &str) -> Result<(), Unfit> {
        let kind = GgufKind::of(file);
        match (self, kind.refusal(name)) {
            (FileUse::Project(model), _) => check_projector(file, name, model),
            (FileUse::Draft(model, _), _) if kind == GgufKind::Drafter => check_drafter(file, model),
            (FileUse::Read, _) => Ok(()),
            (_, Some(refusal)) => Err(Unfit::OtherKind(refusal)),
            (FileUse::Run { needs_tokenizer }, None) => check_model(file, needs_tokenizer),
            (FileUse::Draft(..), None) => check_model(file, true),
        }
    }
}
