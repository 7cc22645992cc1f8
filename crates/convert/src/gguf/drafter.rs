//! What converting a drafter adds: its target's keys, and the file of a head that a model keeps apart.

use hf2q_formats::gguf::{self, Metadata};
use hf2q_models::drafters;

use super::companion::Companion;
use super::plan::needs_imatrix;
use crate::progress::Reporter;
use crate::recipe::Preset;
use crate::source::{CheckpointWeights, FindOptions, FoundCheckpoint, ModelInput, ModelSource, SourceModel};
use crate::{Result, metadata};

/// The keys that the target's GGUF file has, or would have. None of its weights is fetched.
pub fn keys_of_target(target: &ModelSource, report: Reporter) -> Result<Metadata> {
    let location = match target {
        ModelSource::Published(file) => return Ok(file.header.metadata().clone()),
        ModelSource::At(location) => location,
    };
    if let Some(path) = location.as_gguf() {
        return Ok(gguf::File::open(path)?.metadata().clone());
    }
    let found = FoundCheckpoint::find(location, FindOptions::cache_first(report))?;
    metadata::of_model(&SourceModel::of_config(&found.folder)?)
}

/// A checkpoint's draft block as a model by itself, if it does not go into the model's file.
pub fn head_of<'a>(model: &SourceModel<'a>) -> Result<Option<SourceModel<'a>>> {
    let ModelInput::Checkpoint(folder, checkpoint) = model.input else { return Ok(None) };
    let names = checkpoint.tensors().keys().map(String::as_str);
    let Some(config) = drafters::head_config(&folder.config, names) else { return Ok(None) };
    let description = hf2q_models::describe_checkpoint(&config, folder.path.as_deref(), Some(checkpoint))?;
    let source = Box::new(CheckpointWeights::new(checkpoint, description.keeps_stored_types));
    Ok(Some(SourceModel::new(format!("mtp-{}", model.name), description, model.input, source)))
}

/// That head, to go beside a model of this preset. A model is of use without it, so a fault is only a warning.
pub fn head_beside<'a>(model: &SourceModel<'a>, preset: Preset) -> Option<Companion<'a>> {
    head_companion(model, preset).unwrap_or_else(|error| {
        tracing::warn!("the MTP head is left out, since {error}");
        None
    })
}

fn head_companion<'a>(model: &SourceModel<'a>, preset: Preset) -> Result<Option<Companion<'a>>> {
    let Some(mut head) = head_of(model)? else { return Ok(None) };
    head.description.metadata = metadata::of_model(&head)?;
    // No calibration text runs the head.
    let preset = if needs_imatrix(&head, preset)? { Preset::Q4KM } else { preset };
    Ok(Some(Companion { model: head, preset, reshaped: None }))
}
