//! The one conversion to GGUF, for `hf2q convert` and for the model cache.
//!
//! Invariant: whatever can be refused without the weights is refused before they are downloaded, and
//! the output gets its name only after the self-check and the download's hashes have passed.

mod destination;
mod set;
mod stage;
mod staged;

use std::path::Path;
use std::sync::Arc;

use hf2q_engine::images::beside;
use hf2q_formats::gguf::{self, Metadata};
use hf2q_hub::{Fetch, RemoteGguf};
use hf2q_models::{drafters, towers};

use self::destination::Destination;
pub use self::set::ConvertedSet;
use self::set::StagedSet;
pub use self::staged::{ConvertedGguf, ProjectorFile, StagedGguf};
use crate::calibrate::{FittedRecipe, Importance, TuneRequest};
use crate::card::is_license_file;
use crate::gguf::drafter::{head_of, keys_of_target};
use crate::gguf::{GgufPlan, weight_bytes};
use crate::options::{ConvertOptions, SetOptions};
use crate::progress::{Reporter, report_downloads};
use crate::recipe::{Mix, Preset, Recipe};
use crate::source::{FoundCheckpoint, Location, ModelInput, ModelSource, SourceModel, set_depth};
use crate::{Error, Result};

/// What `--fit` starts from.
static NO_MIX: Mix = Mix::new();

pub fn convert(source: &ModelSource, options: &ConvertOptions, report: Reporter) -> Result<ConvertedGguf> {
    Ok(Conversion::new(options, report)?.run(source)?.files.remove(0))
}

/// Makes each preset's file, with the bytes that [`convert`] gives it, from one calibration and one pass.
pub fn convert_set(
    source: &ModelSource,
    options: &ConvertOptions,
    set: &SetOptions,
    report: Reporter,
) -> Result<ConvertedSet> {
    set.check(options)?;
    let mut conversion = Conversion::new(options, report)?;
    conversion.presets = set.presets.iter().copied().map(Some).collect();
    conversion.destination.is_set = true;
    conversion.carded_set = (!set.no_card).then_some(set);
    conversion.run(source)
}

/// A conversion whose options have been checked, and whose other inputs have been read.
pub struct Conversion<'a> {
    options: &'a ConvertOptions,
    destination: Destination<'a>,
    /// One for each file. `None` leaves it to the source.
    presets: Vec<Option<Preset>>,
    /// A set whose folder gets a model card.
    carded_set: Option<&'a SetOptions>,
    importance: Option<Importance>,
    tune_request: Option<TuneRequest<'a>>,
    /// What `--recipe` names.
    saved_recipe: Option<FittedRecipe>,
    /// The keys of the model that a drafter serves.
    target_keys: Option<Metadata>,
    download_bytes: u64,
    is_streamed: bool,
    report: Reporter<'a>,
}

impl<'a> Conversion<'a> {
    pub fn new(options: &'a ConvertOptions, report: Reporter<'a>) -> Result<Conversion<'a>> {
        if options.layers.is_some() && !options.random_weights {
            return Err(Error::Usage(
                "`--layers` needs `--random-weights`: a trained model cannot lose layers",
            ));
        }
        options.edits.check()?;
        let tune_request = TuneRequest::of(options, report)?;
        if options.tuning.fit.is_some() && options.dry_run {
            return Err(Error::Usage(
                "`--fit` has to run the model, so it has no dry run. `--recipe` alone shows what a saved one gives",
            ));
        }
        let saved_recipe = options.tuning.recipe.as_deref().map(FittedRecipe::read).transpose()?;
        let preset = starting_preset(options, saved_recipe.as_ref());
        let importance = match &options.imatrix {
            // Tuning has taken the corpus for itself.
            Some(source) if tune_request.is_none() => Some(Importance::read(source)?),
            _ => None,
        };

        let mut inputs = Vec::new();
        if let Some(source) = &options.imatrix {
            inputs.push(source.input().to_owned());
        }
        if let Some(ModelSource::At(Location::File(path))) = &options.target {
            inputs.extend(gguf::part_paths(path));
        }
        Ok(Conversion {
            options,
            destination: Destination { options, inputs, is_set: false },
            presets: vec![preset],
            carded_set: None,
            importance,
            tune_request,
            saved_recipe,
            target_keys: options.target.as_ref().map(|target| keys_of_target(target, report)).transpose()?,
            download_bytes: 0,
            is_streamed: options.stream,
            report,
        })
    }

    fn run(mut self, source: &ModelSource) -> Result<ConvertedSet> {
        let staged = match source {
            ModelSource::Published(file) => self.stage_published(file)?,
            ModelSource::At(location) => match location.as_gguf() {
                Some(path) => self.stage_local_gguf(path)?,
                None => self.stage_checkpoint(location)?,
            },
        };
        staged.commit(self.report)
    }

    fn stage_local_gguf(&mut self, path: &Path) -> Result<StagedSet> {
        if self.options.revision.is_some() {
            return Err(Error::Usage("`--revision` applies to a Hub name, not to a local path"));
        }
        self.check_flags_for_gguf()?;
        self.stage_gguf(&Arc::new(gguf::File::open(path)?))
    }

    fn stage_published(&mut self, file: &RemoteGguf) -> Result<StagedSet> {
        self.check_flags_for_gguf()?;
        self.download_bytes = file.download_bytes()?;
        if self.options.dry_run {
            return self.stage_gguf(&file.header);
        }
        if self.options.stream {
            return Err(Error::Usage("a GGUF file is downloaded whole, so `--stream` does not apply"));
        }
        let sketch = SourceModel::open(ModelInput::Gguf(&file.header))?;
        for preset in &self.presets {
            GgufPlan::new(&sketch, self.recipe(preset.unwrap_or(Preset::Copy)))?.require_imatrix()?;
        }
        let path = file.fetch(&report_downloads(self.report))?;
        self.stage_gguf(&Arc::new(gguf::File::open(path)?))
    }

    fn check_flags_for_gguf(&self) -> Result<()> {
        if self.options.base.is_some() || self.options.random_weights {
            return Err(Error::Usage("`--base` and `--random-weights` do not apply to a GGUF file"));
        }
        Ok(())
    }

    fn stage_gguf(&mut self, file: &Arc<gguf::File>) -> Result<StagedSet> {
        self.destination.inputs.extend(gguf::part_paths(file.path()));
        self.destination.inputs.push(beside(file.path()));
        self.stage_all(&SourceModel::open(ModelInput::Gguf(file))?)
    }

    fn stage_checkpoint(&mut self, location: &Location) -> Result<StagedSet> {
        let mut found = FoundCheckpoint::find(location, self.options.find_options(self.report))?;
        self.destination.inputs.extend(found.folder.inputs());
        if self.options.random_weights {
            if let Some(depth) = self.options.layers {
                set_depth(&mut found.folder.config, depth);
            }
            return self.stage_all(&SourceModel::of_config(&found.folder)?);
        }
        let has_target = self.target_keys.is_some();
        if drafters::is_drafter_config(&found.folder.config)
            && found.folder.tokenizer().is_none()
            && !has_target
        {
            return Err(Error::Usage(
                "this drafter has no tokenizer: name the model that it drafts for with `--target`",
            ));
        }
        let fetch = self.how_to_fetch(&found)?;
        if let Some(snapshot) = &found.snapshot
            && self.carded_set.is_some()
        {
            snapshot.fetch_small(is_license_file, &report_downloads(self.report))?;
        }
        found.with_model(fetch, self.report, |model| {
            let head = if has_target { head_of(model)? } else { None };
            self.stage_all(head.as_ref().unwrap_or(model))
        })
    }

    /// Plans from the config alone, so that a request which must fail does so before any weight is asked for.
    pub fn how_to_fetch(&mut self, found: &FoundCheckpoint) -> Result<Fetch> {
        let Some(snapshot) = &found.snapshot else { return Ok(Fetch::Download) };
        let sketch = SourceModel::of_config(&found.folder)?;
        let mut plans = Vec::new();
        for preset in &self.presets {
            let plan = GgufPlan::new(&sketch, self.recipe(preset.unwrap_or(Preset::Q8_0)))?;
            if !self.options.dry_run {
                plan.require_imatrix()?;
            }
            plans.push(plan);
        }
        if !self.options.text_only {
            towers::describe(&found.folder.config, found.folder.path.as_deref(), None)
                .map_err(Error::Tower)?;
        }
        let fetch = if self.options.stream {
            Fetch::Stream
        } else {
            snapshot.how_to_fetch(
                &self.destination.path(&plans[0]),
                self.estimated_disk_bytes(&sketch, &plans)?,
            )?
        };
        self.download_bytes = snapshot.missing_bytes()?;
        self.is_streamed = fetch == Fetch::Stream;
        Ok(if self.options.dry_run { Fetch::Headers } else { fetch })
    }

    fn estimated_disk_bytes(&self, model: &SourceModel, plans: &[GgufPlan]) -> Result<u64> {
        let output = plans.iter().map(GgufPlan::bytes).sum::<u64>();
        if self.needs_comparison(model) {
            return Ok(output + self.work_bytes(model, output)? + weight_bytes(model, Preset::Copy)?);
        }
        if matches!(self.importance, Some(Importance::ToCollect(_))) {
            // The scratch copy is gone before the output is written.
            return Ok(output.max(weight_bytes(model, Preset::Copy)?));
        }
        Ok(output + self.work_bytes(model, output)?)
    }

    /// The disk that tuning takes beside outputs of this size.
    fn work_bytes(&self, model: &SourceModel, output: u64) -> Result<u64> {
        self.tune_request.as_ref().map_or(Ok(0), |request| request.work_bytes(model, output))
    }

    /// Whether the files are run for the card. Tuning measures them by itself.
    fn needs_comparison(&self, model: &SourceModel) -> bool {
        let predicts = !model.embeds() && !model.is_drafter() && !self.options.random_weights;
        predicts && self.carded_set.is_some_and(|set| set.eval_text.is_some() || self.tune_request.is_none())
    }

    fn recipe(&self, preset: Preset) -> Recipe<'_> {
        let mix = match self.options.tuning.fit {
            Some(_) => Some(&NO_MIX),
            None => self.saved_recipe.as_ref().map(|saved| &saved.mix),
        };
        let has_imatrix = self.importance.is_some() || self.tune_request.is_some();
        Recipe { preset, overrides: &self.options.tensor_types, mix, has_imatrix }
    }
}

fn starting_preset(options: &ConvertOptions, saved_recipe: Option<&FittedRecipe>) -> Option<Preset> {
    let of_mix = match saved_recipe {
        Some(saved) => saved.preset,
        None if options.tuning.fit.is_some() => Preset::Q2K,
        None => return options.preset,
    };
    if let Some(preset) = options.preset {
        tracing::warn!("{preset} is not used, since `--fit` or `--recipe` chooses the types");
    }
    Some(of_mix)
}
