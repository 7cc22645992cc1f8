//! The second file of a model that sees, with its image tower.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use hf2q_engine::images::{STAMP_KEY, STAMPED_TENSOR, beside, stamp};
use hf2q_formats::gguf;
use hf2q_models::{Description, towers};

use crate::companion::Companion;
use crate::model::{Input, Model, spec_as_stored};
use crate::source::{GgufFile, RandomWeights, Source, Weights};
use crate::{Error, Preset, Result, general, provenance};

/// A projector that was written, or that a dry run would write.
#[derive(Debug)]
pub struct ProjectorFile {
    pub path: PathBuf,
    pub bytes: u64,
}

/// A tower's preset, beside a text model with this one. Towers are small, and suffer from fewer bits.
pub fn preset_beside(text: Preset) -> Preset {
    if text == Preset::F32 { Preset::F32 } else { Preset::F16 }
}

/// The tower that goes with a text model, if it has one. That of a GGUF file is copied.
pub fn projector_of<'a>(text: &Model<'a>, preset: Preset) -> Result<Option<Companion<'a>>> {
    let (folder, checkpoint) = match text.input {
        Input::Checkpoint(folder, checkpoint) => (folder, Some(checkpoint)),
        Input::Config(folder) => (folder, None),
        Input::Gguf(file) => return copy_of(text, &beside(file.path())),
    };
    let described =
        towers::describe(&folder.config, folder.path.as_deref(), checkpoint).map_err(Error::Tower)?;
    let Some(towers::Projector { mut description, patch_shape }) = described else {
        if towers::is_declared(&folder.config) {
            tracing::warn!(
                "the config declares an image tower, but its tensors are not there: the model will read only text"
            );
        }
        return Ok(None);
    };
    description.specs.sort_by(|a, b| (a.layer, &a.name).cmp(&(b.layer, &b.name)));
    let metadata = &mut description.metadata;
    general::describe(folder, text.specs(), metadata)?;
    metadata.set("general.type", "mmproj");
    provenance::record_folder(folder, checkpoint.is_none(), metadata);
    // Noise is not read the same way twice.
    if let Some(spec) = text.specs().iter().find(|spec| spec.name == STAMPED_TENSOR && checkpoint.is_some()) {
        let mut values = vec![0.0; spec.height()];
        text.source.read(spec, 0..spec.height(), &mut values)?;
        metadata.set(STAMP_KEY, stamp(&values));
    }
    let source: Box<dyn Source> = match checkpoint {
        Some(checkpoint) => Box::new(Weights::new(checkpoint, false)),
        None => Box::<RandomWeights>::default(),
    };
    let model = Model { name: format!("mmproj-{}", text.name), description, input: text.input, source };
    Ok(Some(Companion { model, preset: preset_beside(preset), reshaped: Some(patch_shape) }))
}

fn copy_of<'a>(text: &Model<'a>, path: &Path) -> Result<Option<Companion<'a>>> {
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
    let (mut metadata, specs) =
        (file.metadata().clone(), file.tensors().iter().filter_map(spec_as_stored).collect());
    metadata.remove("general.alignment");
    let description =
        Description { metadata, specs, vocab_size: 0, favours_values: false, keeps_stored_types: false };
    let model = Model {
        name: format!("mmproj-{}", text.name),
        description,
        input: text.input,
        source: Box::new(GgufFile(file)),
    };
    Ok(Some(Companion { model, preset: Preset::Copy, reshaped: None }))
}
