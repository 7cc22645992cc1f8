//! What converting a drafter adds: its target's keys, and the file of a head that a model keeps apart.

use hf2q_formats::gguf::{self, Metadata};
use hf2q_models::drafters;

use crate::command::is_gguf;
use crate::companion::Companion;
use crate::found::{Found, Search};
use crate::model::{Input, Model};
use crate::plan::Plan;
use crate::recipe::Recipe;
use crate::source::Weights;
use crate::{Location, ModelName, Preset, Report, Result, published_header};

/// The keys that the target's GGUF file has, or would have. None of its weights is fetched.
pub fn keys_of_target(target: &ModelName, report: Report) -> Result<Metadata> {
    if let Location::File(path) = &target.location
        && is_gguf(path)
    {
        return Ok(gguf::File::open(path)?.metadata().clone());
    }
    if let Some(file) = published_header(target)? {
        return Ok(file.metadata().clone());
    }
    let found =
        Found::find(&target.location, Search { revision: None, base: None, prefers_cached: true, report })?;
    Model::open(Input::Config(&found.folder))?.metadata()
}

/// A checkpoint's draft block as a model by itself, if it does not go into the model's file.
pub fn head_of<'a>(model: &Model<'a>) -> Result<Option<Model<'a>>> {
    let Input::Checkpoint(folder, checkpoint) = model.input else { return Ok(None) };
    let names = checkpoint.tensors().keys().map(String::as_str);
    let Some(config) = drafters::head_config(&folder.config, names) else { return Ok(None) };
    let mut description =
        hf2q_models::describe_checkpoint(&config, folder.path.as_deref(), Some(checkpoint))?;
    description.specs.sort_by(|a, b| (a.layer, &a.name).cmp(&(b.layer, &b.name)));
    let source = Box::new(Weights::new(checkpoint, description.keeps_stored_types));
    Ok(Some(Model { name: format!("mtp-{}", model.name), description, input: model.input, source }))
}

/// That head, to go beside a model of this preset. A model is of use without it, so a fault is only a warning.
pub fn head_beside<'a>(model: &Model<'a>, preset: Preset) -> Option<Companion<'a>> {
    let companion = |mut model: Model<'a>| {
        model.description.metadata = model.metadata()?;
        // No calibration text runs the head.
        let is_plain = Plan::new(&model, Recipe::plain(preset))?.require_imatrix().is_ok();
        Ok(Companion { model, preset: if is_plain { preset } else { Preset::Q4KM }, reshaped: None })
    };
    let head: Result<_> = head_of(model).and_then(|head| head.map(companion).transpose());
    head.inspect_err(|error| tracing::warn!("the MTP head is left out, since {error}")).ok()?
}
