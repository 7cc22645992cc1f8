//! The second file of a model that sees, with its image tower.

use std::path::Path;
use std::sync::Arc;

use hf2q_engine::images::{STAMP_KEY, STAMPED_TENSOR, beside, stamp};
use hf2q_formats::atomic::Existing;
use hf2q_formats::gguf::{self, Output};
use hf2q_models::{Description, towers};

use super::companion::Companion;
use super::replacing::Replaced;
use crate::metadata::{general, provenance};
use crate::options::Workers;
use crate::progress::Reporter;
use crate::recipe::Preset;
use crate::source::{
    CheckpointWeights, GgufWeights, ModelInput, RandomWeights, SourceModel, WeightSource, spec_as_stored,
};
use crate::{Error, Result};

/// A tower's preset, beside a text model with this one. Towers are small, and suffer from fewer bits.
pub fn projector_preset(text: Preset) -> Preset {
    if text == Preset::F32 { Preset::F32 } else { Preset::F16 }
}

/// Writes the projector alone, if the model has a tower. Once committed, it replaces what is at `path`.
pub fn stage_projector(
    text: &SourceModel,
    preset: Preset,
    path: &Path,
    workers: Workers,
    report: Reporter,
) -> Result<Option<Output>> {
    let Some(projector) = projector_of(text, preset)? else { return Ok(None) };
    let layout = projector.lay_out(path)?;
    projector.write(layout, Existing::Replace, &Replaced::default(), workers, report).map(Some)
}

/// The tower that goes with a text model, if it has one. That of a GGUF file is copied.
pub fn projector_of<'a>(text: &SourceModel<'a>, preset: Preset) -> Result<Option<Companion<'a>>> {
    let (folder, checkpoint) = match text.input {
        ModelInput::Checkpoint(folder, checkpoint) => (folder, Some(checkpoint)),
        ModelInput::Config(folder) => (folder, None),
        ModelInput::Gguf(file) => return copy_of(text, &beside(file.path())),
    };
    let described =
        towers::describe(&folder.config, folder.path.as_deref(), checkpoint).map_err(Error::Tower)?;
    let Some(towers::ProjectorDescription { mut description, patch_shape }) = described else {
        if folder.declares_tower() {
            tracing::warn!(
                "the config declares an image tower, but its tensors are not there: the model will read only text"
            );
        }
        return Ok(None);
    };
    let metadata = &mut description.metadata;
    general::describe(folder, text.specs(), metadata)?;
    metadata.set("general.type", "mmproj");
    provenance::record_folder(folder, checkpoint.is_none(), metadata);
    // Noise is not read the same way twice.
    if checkpoint.is_some()
        && let Some(spec) = text.specs().iter().find(|spec| spec.name == STAMPED_TENSOR)
    {
        let mut values = vec![0.0; spec.height()];
        text.source.read(spec, 0..spec.height(), &mut values)?;
        metadata.set(STAMP_KEY, stamp(&values));
    }
    let source: Box<dyn WeightSource> = match checkpoint {
        Some(checkpoint) => Box::new(CheckpointWeights::new(checkpoint, false)),
        None => Box::<RandomWeights>::default(),
    };
    let model = SourceModel::new(format!("mmproj-{}", text.name), description, text.input, source);
    Ok(Some(Companion { model, preset: projector_preset(preset), reshaped: Some(patch_shape) }))
}

fn copy_of<'a>(text: &SourceModel<'a>, path: &Path) -> Result<Option<Companion<'a>>> {
    if !path.is_file() {
        return Ok(None);
    }
    let file = match gguf::File::open(path) {
        Ok(file) => Arc::new(file),
        Err(error) => {
            tracing::warn!("the projector is left out, since {error}");
            return Ok(None);
        }
    };
    let specs = file.tensors().iter().filter_map(spec_as_stored).collect();
    let mut metadata = file.metadata().clone();
    metadata.remove("general.alignment");
    let description =
        Description { metadata, specs, vocab_size: 0, favours_values: false, keeps_stored_types: false };
    let model = SourceModel::new(
        format!("mmproj-{}", text.name),
        description,
        text.input,
        Box::new(GgufWeights(file)),
    );
    Ok(Some(Companion { model, preset: Preset::Copy, reshaped: None }))
}
