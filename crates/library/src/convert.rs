//! Converts a model by its name, which may mean one of a repository's GGUF files.

use std::sync::Arc;

use hf2q_convert::source::{Location, ModelSource, at_revision};
use hf2q_convert::{ConvertOptions, ConvertedGguf, ConvertedSet, Preset, Reporter, SetOptions};
use hf2q_formats::gguf;
use hf2q_hub::RemoteGguf;

use crate::name::ModelName;
use crate::published::{FileUse, Wanted};
use crate::{Error, Result};

/// `target` is the model that a drafter serves. It takes the place of `options.target`.
pub fn convert(
    model: &ModelName,
    target: Option<&ModelName>,
    options: &ConvertOptions,
    report: Reporter,
) -> Result<ConvertedGguf> {
    let (source, options) = resolved(model, target, options)?;
    Ok(hf2q_convert::convert(&source, &options, report)?)
}

/// [`convert`] to several presets. One that the model's name has must be among them.
pub fn convert_set(
    model: &ModelName,
    target: Option<&ModelName>,
    options: &ConvertOptions,
    set: &SetOptions,
    report: Reporter,
) -> Result<ConvertedSet> {
    let (source, options) = resolved(model, target, options)?;
    if options.preset.is_some_and(|named| !set.presets.contains(&named)) {
        one_preset(options.preset, set.presets.first().copied())?;
    }
    Ok(hf2q_convert::convert_set(&source, &options, set, report)?)
}

fn resolved(
    model: &ModelName,
    target: Option<&ModelName>,
    options: &ConvertOptions,
) -> Result<(ModelSource, ConvertOptions)> {
    let mut options = options.clone();
    let published = published_source(model, options.revision.as_deref())?;
    // In a repository of GGUF files, the tag has picked the source.
    if published.is_none() {
        options.preset = one_preset(model.preset()?, options.preset)?;
    }
    if let Some(target) = target {
        options.target = Some(source_of(target, published_file(target)?));
    }
    Ok((source_of(model, published), options))
}

/// The header of the GGUF file that a Hub name means. `None` for a checkpoint, and for any local path.
pub fn published_header(model: &ModelName) -> Result<Option<Arc<gguf::File>>> {
    Ok(published_file(model)?.map(|file| file.header))
}

fn published_file(model: &ModelName) -> Result<Option<RemoteGguf>> {
    let Location::Hub(name) = &model.location else { return Ok(None) };
    Wanted { name, tag: model.tag.as_deref(), purpose: FileUse::Read, memory: None }.find()
}

/// The GGUF file on the Hub that is to be converted, if the name means one.
fn published_source(model: &ModelName, revision: Option<&str>) -> Result<Option<RemoteGguf>> {
    let Location::Hub(name) = &model.location else { return Ok(None) };
    let name = at_revision(name, revision)?;
    let wanted = Wanted { name: &name, tag: model.tag.as_deref(), purpose: FileUse::Read, memory: None };
    match wanted.find()? {
        // The type that suits running is seldom the one to convert from.
        Some(file) if model.tag.is_none() && name.path.is_empty() => {
            Err(wanted.unclear(&file, "the one to convert"))
        }
        file => Ok(file),
    }
}

fn source_of(model: &ModelName, published: Option<RemoteGguf>) -> ModelSource {
    match published {
        Some(file) => ModelSource::Published(Arc::new(file)),
        None => ModelSource::At(model.location.clone()),
    }
}

fn one_preset(named: Option<Preset>, flagged: Option<Preset>) -> Result<Option<Preset>> {
    match (named, flagged) {
        (Some(named), Some(flagged)) if named != flagged => Err(Error::TwoPresets { named, flagged }),
        _ => Ok(named.or(flagged)),
    }
}
