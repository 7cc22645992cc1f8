//! `convert`: finds the source, settles the recipe and the output's paths, and runs the pipeline.
//!
//! Invariant: whatever can be refused without the weights is refused before they are downloaded, and
//! the output gets its name only after the self-check and the download's hashes have passed.

use std::io::Read;
use std::path::{Path, PathBuf, is_separator};
use std::sync::Arc;

use hf2q_engine::images::beside;
use hf2q_formats::atomic::{self, Existing};
use hf2q_formats::gguf::{self, Layout, Metadata, Output};
use hf2q_formats::imatrix::Imatrix;
use hf2q_models::{drafters, towers};

use crate::calibrate::Calibration;
use crate::companion::Companion;
use crate::drafter::{head_beside, head_of, keys_of_target};
use crate::found::{Found, Search};
use crate::hub::Fetch;
use crate::importance::{self, Importance};
use crate::model::{Input, Model};
use crate::pipeline::Job;
use crate::plan::Plan;
use crate::projector::{ProjectorFile, projector_of};
use crate::published::{Chosen, Purpose, Wanted};
use crate::recipe::{Mix, Recipe};
use crate::replacing::{self, Replaced};
use crate::tuning::fit::{Fitted, Fitting, recipe_path};
use crate::tuning::{Finished, Wish};
use crate::{
    ConvertOptions, Converted, Error, Fit, ImatrixSource, Location, ModelName, Preset, Report, Result,
    layers, provenance,
};

/// A conversion's result, and what has yet to be put in place. A dry run has nothing.
struct Made {
    converted: Converted,
    outputs: Vec<Output>,
    fitted: Option<Fitted>,
    finished: Option<Finished>,
}

/// A file that goes beside the model, with its place and what is there now.
struct Placed<'m> {
    companion: Companion<'m>,
    layout: Layout,
    replaced: Replaced,
}

/// What `--fit` starts from.
static NO_MIX: Mix = Mix::new();

struct Request<'a> {
    options: &'a ConvertOptions,
    preset: Option<Preset>,
    importance: Option<Importance>,
    wish: Option<Wish<'a>>,
    /// What `--recipe` names.
    earlier: Option<Fitted>,
    /// The keys of the model that a drafter serves.
    target: Option<Metadata>,
    /// The files that no output may replace.
    inputs: Vec<PathBuf>,
    download_bytes: u64,
    is_streamed: bool,
    report: Report<'a>,
}

pub fn convert(model: &ModelName, options: &ConvertOptions, report: Report) -> Result<Converted> {
    let published = published_source(model, options)?;
    // In a repository of GGUF files, the tag has picked the source.
    let named = if published.is_some() { None } else { model.preset()? };
    let mut request = Request::new(named, options, report)?;
    let Made { converted, outputs, fitted, finished } = match (&model.location, &published) {
        (_, Some(chosen)) => request.of_published(chosen),
        (Location::File(path), _) if is_gguf(path) => request.of_local_gguf(path),
        (location, _) => request.of_checkpoint(location),
    }?;
    fitted.iter().zip(&converted.recipe).try_for_each(|(fitted, path)| fitted.write(path))?;
    outputs.into_iter().try_for_each(Output::commit)?;
    finished.into_iter().for_each(Finished::tidy);
    Ok(converted)
}

/// The GGUF file on the Hub that is to be converted, if the name means one.
fn published_source(model: &ModelName, options: &ConvertOptions) -> Result<Option<Chosen>> {
    let Location::Hub(name) = &model.location else { return Ok(None) };
    let name = name.at(options.revision.as_deref())?;
    let wanted = Wanted { name: &name, tag: model.tag.as_deref(), purpose: Purpose::Read, memory: None };
    match wanted.find()? {
        // The type that suits running is seldom the one to convert from.
        Some(chosen) if model.tag.is_none() && name.path.is_empty() => {
            Err(wanted.unclear(&chosen, "the one to convert"))
        }
        chosen => Ok(chosen),
    }
}

pub(crate) fn is_gguf(path: &Path) -> bool {
    let mut magic = [0; 4];
    let starts = || std::fs::File::open(path).and_then(|mut file| file.read_exact(&mut magic));
    path.is_file().then(starts).is_some_and(|read| read.is_ok()) && magic == *b"GGUF"
}

impl<'a> Request<'a> {
    fn new(named: Option<Preset>, options: &'a ConvertOptions, report: Report<'a>) -> Result<Request<'a>> {
        let preset = match (named, options.preset) {
            (Some(named), Some(flagged)) if named != flagged => {
                return Err(Error::TwoPresets { named, flagged });
            }
            (named, flagged) => named.or(flagged),
        };
        if options.layers.is_some() && !options.random_weights {
            return Err(Error::Usage(
                "`--layers` needs `--random-weights`: a trained model cannot lose layers",
            ));
        }
        let (wish, fit) = (Wish::of(options, report)?, options.tuning.fit);
        if fit.is_some() && options.dry_run {
            return Err(Error::Usage(
                "`--fit` has to run the model, so it has no dry run. `--recipe` alone shows what a saved one gives",
            ));
        }
        let earlier = options.tuning.recipe.as_deref().map(Fitted::read).transpose()?;
        if let Some(preset) = preset.filter(|_| fit.is_some() || earlier.is_some()) {
            tracing::warn!("{preset} is not used, since `--fit` or `--recipe` chooses the types");
        }
        let preset = earlier.as_ref().map(|earlier| earlier.preset).or(fit.map(|_| Preset::Q2K)).or(preset);
        let importance =
            options.imatrix.as_ref().filter(|_| wish.is_none()).map(Importance::read).transpose()?;
        let mut inputs: Vec<_> = options.imatrix.iter().map(|source| source.input().to_owned()).collect();
        if let Some(ModelName { location: Location::File(path), .. }) = &options.target {
            inputs.extend(crate::folder::gguf_parts(path));
        }
        Ok(Request {
            options,
            preset,
            importance,
            wish,
            earlier,
            target: options.target.as_ref().map(|target| keys_of_target(target, report)).transpose()?,
            inputs,
            download_bytes: 0,
            is_streamed: options.stream,
            report,
        })
    }

    fn of_local_gguf(&mut self, path: &Path) -> Result<Made> {
        if self.options.revision.is_some() {
            return Err(Error::Usage("`--revision` applies to a Hub name, not to a local path"));
        }
        self.check_flags_for_gguf()?;
        self.of_gguf(&Arc::new(gguf::File::open(path)?))
    }

    fn of_published(&mut self, chosen: &Chosen) -> Result<Made> {
        self.check_flags_for_gguf()?;
        self.download_bytes = chosen.download_bytes()?;
        if self.options.dry_run {
            return self.of_gguf(&chosen.header);
        }
        if self.options.stream {
            return Err(Error::Usage("a GGUF file is downloaded whole, so `--stream` does not apply"));
        }
        let sketch = Model::open(Input::Gguf(&chosen.header))?;
        Plan::new(&sketch, self.recipe(self.preset.unwrap_or(Preset::Copy)))?.require_imatrix()?;
        self.of_gguf(&Arc::new(gguf::File::open(chosen.fetch(self.report)?)?))
    }

    fn check_flags_for_gguf(&self) -> Result<()> {
        if self.options.base.is_some() || self.options.random_weights {
            return Err(Error::Usage("`--base` and `--random-weights` do not apply to a GGUF file"));
        }
        Ok(())
    }

    fn of_gguf(&mut self, file: &Arc<gguf::File>) -> Result<Made> {
        self.inputs.extend(crate::folder::gguf_parts(file.path()).into_iter().chain([beside(file.path())]));
        self.make(&Model::open(Input::Gguf(file))?)
    }

    fn of_checkpoint(&mut self, location: &Location) -> Result<Made> {
        let (options, report) = (self.options, self.report);
        let (revision, base) = (options.revision.as_deref(), options.base.as_ref());
        let mut found = Found::find(location, Search { revision, base, prefers_cached: false, report })?;
        self.inputs.extend(found.folder.inputs());
        if options.random_weights {
            options.layers.inspect(|depth| layers::set_depth(&mut found.folder.config, *depth));
            return self.make(&Model::open(Input::Config(&found.folder))?);
        }
        if drafters::is_drafter_config(&found.folder.config)
            && found.folder.tokenizer().is_none()
            && self.target.is_none()
        {
            return Err(Error::Usage(
                "this drafter has no tokenizer: name the model that it drafts for with `--target`",
            ));
        }
        let fetch = self.how_to_fetch(&found)?;
        found.with_weights(fetch, report, |weights| {
            let model = Model::open(Input::Checkpoint(&found.folder, weights))?;
            let head = if self.target.is_some() { head_of(&model)? } else { None };
            self.make(head.as_ref().unwrap_or(&model))
        })
    }

    /// Plans from the config alone, so that a request which must fail does so before any weight is asked for.
    fn how_to_fetch(&mut self, found: &Found) -> Result<Fetch> {
        let Some(snapshot) = &found.snapshot else { return Ok(Fetch::Download) };
        let sketch = Model::open(Input::Config(&found.folder))?;
        let plan = Plan::new(&sketch, self.recipe(self.preset.unwrap_or(Preset::Q8_0)))?;
        if !self.options.dry_run {
            plan.require_imatrix()?;
        }
        if !self.options.text_only {
            towers::describe(&found.folder.config, found.folder.path.as_deref(), None)
                .map_err(Error::Tower)?;
        }
        let path = self.output_path(&plan);
        let fetch = match (self.options.stream, &self.importance) {
            (true, _) => Fetch::Stream,
            _ if self.wish.is_some() => {
                snapshot.how_to_fetch(&path, plan.bytes() + self.work_bytes(&plan)?)?
            }
            (_, Some(Importance::ToCollect(_))) => snapshot.how_to_fetch(
                &path,
                plan.bytes().max(Plan::new(&sketch, Recipe::plain(Preset::Copy))?.bytes()),
            )?,
            _ => snapshot.how_to_fetch(&path, plan.bytes())?,
        };
        self.download_bytes = snapshot.missing_bytes()?;
        self.is_streamed = fetch == Fetch::Stream;
        Ok(if self.options.dry_run { Fetch::Headers } else { fetch })
    }

    fn recipe(&self, preset: Preset) -> Recipe<'_> {
        let mix =
            self.options.tuning.fit.map(|_| &NO_MIX).or(self.earlier.as_ref().map(|earlier| &earlier.mix));
        let has_imatrix = self.importance.is_some() || self.wish.is_some();
        Recipe { preset, overrides: &self.options.tensor_types, mix, has_imatrix }
    }

    fn work_bytes(&self, plan: &Plan) -> Result<u64> {
        self.wish.as_ref().map_or(Ok(0), |wish| wish.work_bytes(plan.model, plan.bytes()))
    }

    fn make(&self, model: &Model) -> Result<Made> {
        let ConvertOptions { dry_run, no_clobber, workers, .. } = *self.options;
        let mut fitted = None;
        let mut plan = self.plan(model)?;
        let (path, own_keys) = (self.output_path(&plan), self.keys(model)?);
        self.wish.iter().try_for_each(|wish| wish.check(model, &own_keys))?;
        let size_of = |plan: &Plan| Ok(self.lay_out(plan, &path, &own_keys, None)?.1.size());
        let fitting = Fitting { model, recipe: plan.recipe, size_of: &size_of };
        if let Some(Fit::Within(size)) = self.options.tuning.fit {
            plan = Plan::new(model, self.recipe(fitting.preset(size)?))?;
        }
        let (mut metadata, mut layout) = self.lay_out(&plan, &path, &own_keys, None)?;
        self.check_outputs(&layout)?;
        let recipe = self.options.tuning.fit.map(|_| recipe_path(&path));
        self.check_displaced(recipe.iter().filter(|path| path.symlink_metadata().is_ok()).cloned())?;
        // Whoever names a model that is there means to replace it, and the files that go with it.
        let is_replacing = self.named_output().is_some() && !layout.displaced().is_empty();
        let replaced = self.replaced(&plan, &layout, &metadata)?;
        if let Some(recipe) =
            recipe.as_ref().filter(|recipe| self.named_output().is_none() && recipe.exists())
        {
            return Err(replacing::kept(recipe, "is an earlier recipe").into());
        }
        let projector = if self.options.text_only { None } else { projector_of(model, plan.recipe.preset)? };
        let projector = projector.map(|own| self.place(own, &beside(&path), is_replacing)).transpose()?;
        let projector_bytes = projector.as_ref().map_or(0, |placed| placed.layout.size());
        // With a target, the head is what is being converted.
        let head = if self.target.is_some() { None } else { head_beside(model, plan.recipe.preset) };
        let head = head.map(|own| self.place(own, &drafters::head_path(&path), is_replacing)).transpose()?;
        let companion_bytes = projector_bytes + head.as_ref().map_or(0, |placed| placed.layout.size());
        let calibration = match &self.importance {
            Some(Importance::ToCollect(corpus)) => {
                corpus.check_length(&own_keys, 1)?;
                Some(Calibration::new(corpus, model, &path, workers)?)
            }
            _ => None,
        };
        let needed = (layout.size() + companion_bytes + self.work_bytes(&plan)?)
            .max(calibration.as_ref().map_or(0, Calibration::scratch_bytes));
        if let Some(free) = atomic::free_space(&path).filter(|free| *free < needed) {
            self.refuse_unless_dry(Error::DiskTooSmall { path: path.clone(), needed, free, flag: "-o" })?;
        }

        let run = |calibration: Calibration| calibration.run(&own_keys, &plan, self.report);
        let collected = calibration.filter(|_| !dry_run).map(run).transpose()?;
        let mut finished = None;
        if let Some(wish) = self.wish.as_ref().filter(|_| !dry_run) {
            let session = wish.begin(model, &own_keys, &path)?;
            if let Some(fit) = self.options.tuning.fit {
                let Fitted { preset, mix, .. } =
                    fitted.insert(fitting.run(fit, companion_bytes, &session, self.earlier.as_ref())?);
                plan = Plan::new(model, Recipe { preset: *preset, mix: Some(mix), ..plan.recipe })?;
                (metadata, layout) = self.lay_out(&plan, &path, &own_keys, None)?;
                self.check_outputs(&layout)?;
            }
            finished = Some(session.finish(&plan.formats())?);
        }
        if collected.is_some() {
            (metadata, layout) = self.lay_out(&plan, &path, &own_keys, collected.as_ref())?;
        }
        drop(own_keys);
        replaced
            .check_header(&metadata, &plan.specs())
            .or_else(|error| self.refuse_unless_dry(error.into()))?;
        let imatrix = collected.as_ref().or(self.importance.as_ref().and_then(Importance::ready));
        let unreached = imatrix.map(|imatrix| importance::unreached(imatrix, &plan));
        let parts: Vec<_> = layout.parts().iter().map(|part| part.path.clone()).collect();
        let mut converted = Converted {
            path: parts[0].clone(),
            parts,
            projector: projector
                .as_ref()
                .map(|_| ProjectorFile { path: beside(&path), bytes: projector_bytes }),
            draft_head: head.as_ref().map(|_| drafters::head_path(&path)),
            preset: plan.recipe.preset,
            metadata,
            tensors: plan.specs(),
            bytes: layout.size(),
            download_bytes: self.download_bytes,
            disk_bytes: needed + if self.is_streamed { 0 } else { self.download_bytes },
            unreached: finished.as_ref().map(Finished::unreached).or(unreached).unwrap_or_default(),
            tuned: finished.as_ref().map(|finished| finished.tuned.clone()),
            recipe,
            checked: None,
        };
        if dry_run {
            return Ok(Made { converted, outputs: Vec::new(), fitted: None, finished });
        }
        let existing = if no_clobber { Existing::Keep } else { Existing::Replace };
        let output = Output::create(layout, existing)?;
        let job =
            Job { plan: &plan, imatrix, metadata: Some(&converted.metadata), workers, report: self.report };
        let rounded = finished.as_ref().map(|finished| &finished.rounded);
        converted.checked = Some(job.run_with(rounded, &|tensor, offset, bytes| {
            replaced.check_bytes(&plan.tensors[tensor].spec.name, offset, bytes)?;
            output.write_at(tensor, offset, bytes)
        })?);
        let write = |Placed { companion, layout, replaced }| {
            companion.write(layout, existing, &replaced, workers, self.report)
        };
        // The model comes last, so that a new one is never without the files beside it.
        let outputs = projector.into_iter().chain(head).map(write).chain([Ok(output)]);
        Ok(Made { converted, outputs: outputs.collect::<Result<_>>()?, fitted, finished })
    }

    fn keys(&self, model: &Model) -> Result<Metadata> {
        let mut keys = model.metadata()?;
        if let Some(target) = self.target.as_ref().filter(|_| model.is_drafter()) {
            drafters::adopt_target(&mut keys, target)?;
        }
        match self.wish.as_ref().filter(|_| self.options.tuning.tune) {
            Some(wish) => keys.set(provenance::TUNED_ON, wish.text_name()),
            None if self.preset.is_some_and(|preset| preset != Preset::Copy) => {
                drop(keys.remove(provenance::TUNED_ON))
            }
            None => {}
        }
        Ok(keys)
    }

    /// The models that a name of hf2q's choosing would replace, unless they are known to be others.
    fn replaced(&self, plan: &Plan, layout: &Layout, keys: &Metadata) -> Result<Replaced> {
        if self.named_output().is_some() {
            return Ok(Replaced::default());
        }
        let open = || {
            // Its size is not recorded, and measuring takes too long to find out.
            if let (Some(_), Some(path)) = (self.options.tuning.fit, layout.displaced().first()) {
                return Err(replacing::kept(path, "may have been fitted to another size"));
            }
            let replaced = Replaced::open(layout, keys)?;
            // The counts of a matrix that has yet to be collected are stand-ins.
            if !matches!(self.importance, Some(Importance::ToCollect(_))) {
                replaced.check_header(keys, &plan.specs())?;
            }
            Ok(replaced)
        };
        open().or_else(|error| self.refuse_unless_dry(error.into()).map(|()| Replaced::default()))
    }

    fn place<'m>(&self, companion: Companion<'m>, path: &Path, is_replacing: bool) -> Result<Placed<'m>> {
        let layout = companion.lay_out(path)?;
        self.check_outputs(&layout)?;
        let replaced = if is_replacing { Ok(Replaced::default()) } else { companion.replaced(&layout) };
        let replaced =
            replaced.or_else(|error| self.refuse_unless_dry(error).map(|()| Replaced::default()))?;
        Ok(Placed { companion, layout, replaced })
    }

    fn plan<'m>(&'m self, model: &'m Model) -> Result<Plan<'m>> {
        let unasked = || Ok::<_, Error>(model.preset_of_source()?.unwrap_or(Preset::Q8_0));
        let plan = Plan::new(model, self.recipe(self.preset.map_or_else(unasked, Ok)?))?;
        self.earlier.iter().try_for_each(|earlier| earlier.check(model))?;
        if self.wish.is_some() && !plan.recipe.quantizes() {
            return Err(Error::Usage("`--tune` needs a preset that quantizes, such as `--quant q4_k_m`"));
        }
        // Noise has no important columns.
        if !self.options.random_weights {
            plan.require_imatrix().or_else(|error| self.refuse_unless_dry(error))?;
        }
        if let Some(imatrix) = self.importance.as_ref().and_then(Importance::ready) {
            importance::check(imatrix, &plan).or_else(|error| self.refuse_unless_dry(error))?;
        }
        plan.recipe.warn_of_idle_overrides(&model.description);
        plan.warn_if_quantized();
        plan.warn_of_fallbacks();
        Ok(plan)
    }

    /// A dry run still shows the plan, which is what helps to choose another.
    fn refuse_unless_dry(&self, error: Error) -> Result<()> {
        if !self.options.dry_run {
            return Err(error);
        }
        tracing::warn!("{error}");
        Ok(())
    }

    /// The file that `-o` names, unless it names a folder.
    fn named_output(&self) -> Option<&Path> {
        let is_folder = |path: &Path| path.is_dir() || path.to_string_lossy().ends_with(is_separator);
        self.options.output.as_deref().filter(|path| !is_folder(path))
    }

    fn output_path(&self, plan: &Plan) -> PathBuf {
        let folder = self.options.output.clone().unwrap_or_default();
        self.named_output().map_or_else(|| folder.join(format!("{}.gguf", plan.name())), Path::to_owned)
    }

    fn lay_out(
        &self,
        plan: &Plan,
        path: &Path,
        keys: &Metadata,
        collected: Option<&Imatrix>,
    ) -> Result<(Metadata, Layout)> {
        let summary = self.importance.as_ref().map(|importance| importance.summary(collected));
        let metadata = plan.metadata(keys.clone(), summary.as_ref());
        let layout = Layout::new(path, &metadata, &plan.specs(), self.options.split_size)?;
        Ok((metadata, layout))
    }

    fn check_outputs(&self, layout: &Layout) -> Result<()> {
        let imatrix = self.options.imatrix.as_ref().and_then(ImatrixSource::output);
        if imatrix.is_some_and(|imatrix| layout.parts().iter().any(|part| is_same_place(&part.path, imatrix)))
        {
            return Err(Error::Usage("`--imatrix-out` and the model need different paths"));
        }
        let imatrix = imatrix.filter(|path| path.symlink_metadata().is_ok()).map(Path::to_owned);
        self.check_displaced(layout.displaced().into_iter().chain(imatrix))
    }

    fn check_displaced(&self, paths: impl Iterator<Item = PathBuf>) -> Result<()> {
        for path in paths {
            if self.inputs.iter().any(|input| is_same_place(input, &path)) {
                return Err(Error::OutputIsSource { path });
            }
            if self.options.no_clobber {
                return Err(Error::OutputExists { path });
            }
            if path.is_dir() {
                return Err(Error::Usage("an output's path is a folder. Name a file"));
            }
        }
        Ok(())
    }
}

/// Neither file need exist.
fn is_same_place(a: &Path, b: &Path) -> bool {
    let real = |path: &Path| {
        let whole = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
        let in_real_folder = || Some(whole.parent()?.canonicalize().ok()?.join(whole.file_name()?));
        whole.canonicalize().ok().or_else(in_real_folder).unwrap_or_else(|| whole.clone())
    };
    real(a) == real(b)
}
