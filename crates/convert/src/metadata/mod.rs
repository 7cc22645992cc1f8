//! The keys of a converted file, beyond those of its family.

pub mod edits;
mod front_matter;
pub mod general;
mod model_id;
pub mod provenance;

use hf2q_formats::gguf::Metadata;
use hf2q_models::drafters;

use crate::Result;
use crate::source::{Folder, ModelInput, SourceModel};

/// Every key that does not depend on the recipe. It takes a while, since it reads the tokenizer.
pub fn of_model(model: &SourceModel) -> Result<Metadata> {
    let mut metadata = model.description.metadata.clone();
    match model.input {
        ModelInput::Checkpoint(folder, _) | ModelInput::Config(folder) => {
            let is_random = matches!(model.input, ModelInput::Config(_));
            general::describe(folder, model.specs(), &mut metadata)?;
            add_tokenizer(folder, is_random, model.description.vocab_size, &mut metadata)?;
            provenance::record_folder(folder, is_random, &mut metadata);
        }
        ModelInput::Gguf(file) => provenance::record_gguf(file.path(), &mut metadata),
    }
    Ok(metadata)
}

fn add_tokenizer(folder: &Folder, is_random: bool, vocab_size: usize, metadata: &mut Metadata) -> Result<()> {
    let is_needed = !is_random && !drafters::is_drafter_config(&folder.config);
    // Where one is needed and there is none, the export names the files that it has looked for.
    let last_resort = if is_needed { folder.path.as_deref() } else { None };
    match folder.tokenizer().or(last_resort) {
        Some(path) => hf2q_text::vocab::export_over(path, folder.path.as_deref(), vocab_size, metadata)?,
        None => metadata.set("tokenizer.ggml.model", "none"),
    }
    Ok(())
}
