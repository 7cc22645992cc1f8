//! The steps from an open model to its files: plan, check, calibrate, write.

use std::iter::zip;
use std::path::{Path, PathBuf};

use hf2q_engine::images::beside;
use hf2q_formats::folders::folder_of;
use hf2q_formats::gguf::{GgufLayout, Metadata, Output};
use hf2q_formats::imatrix::Imatrix;
use hf2q_models::drafters;

use super::Conversion;
use super::destination::PlacedCompanion;
use super::set::{StagedSet, listed};
use super::staged::{ConvertedGguf, ProjectorFile, StagedGguf};
use crate::calibrate::{
    Calibration, Importance, MixSearch, ScratchModel, TuneResult, importance, recipe_path,
};
use crate::card::{CARD_FILES, Card, Comparison};
use crate::gguf::drafter::head_beside;
use crate::gguf::{GgufPlan, GgufWrite, Replaced, projector_of, write_together};
use crate::metadata::{self, edits, provenance};
use crate::options::FitTarget;
use crate::recipe::{Preset, Recipe};
use crate::source::SourceModel;
use crate::{Error, Result};

/// A plan's keys and the places of its tensors.
struct PlannedHeader {
    metadata: Metadata,
    layout: GgufLayout,
}

/// The model's path has been found free, and so have those of the files beside it.
struct CheckedPaths<'m> {
    replaced: Replaced,
    recipe: Option<PathBuf>,
    projector: Option<PlacedCompanion<'m>>,
    draft_head: Option<PlacedCompanion<'m>>,
}

impl CheckedPaths<'_> {
    fn companion_bytes(&self) -> u64 {
        self.projector.iter().chain(&self.draft_head).map(|placed| placed.layout.size()).sum()
    }
}

/// One preset's file, on its way from a plan to its bytes.
struct PlannedFile<'m> {
    plan: GgufPlan<'m>,
    /// The preset that was asked for, if one was.
    asked: Option<Preset>,
    path: PathBuf,
    header: PlannedHeader,
    paths: CheckedPaths<'m>,
    collected: Option<Imatrix>,
    tune_result: Option<TuneResult>,
}

impl Conversion<'_> {
    /// Writes the model and the files that go beside it, and commits none. A dry run only plans them.
    pub fn stage(&self, model: &SourceModel) -> Result<StagedGguf> {
        Ok(self.stage_all(model)?.files.remove(0))
    }

    /// [`Conversion::stage`] for every preset.
    pub(super) fn stage_all(&self, model: &SourceModel) -> Result<StagedSet> {
        let options = self.options;
        let mut fitted = None;
        let plans =
            self.presets.iter().map(|asked| self.first_plan(model, *asked)).collect::<Result<Vec<_>>>()?;
        let keys = self.keys(model)?;
        if let Some(request) = &self.tune_request {
            request.check(model, &keys)?;
        }
        let files = zip(plans, &self.presets).map(|(plan, asked)| self.plan_file(model, plan, *asked, &keys));
        let mut files = files.collect::<Result<Vec<_>>>()?;
        // Scratch files go beside it.
        let first = files[0].path.clone();
        let card = self.card(model, &files)?;
        let (mut comparison, base_plan) = self.comparison(model, &keys, &first)?;
        let calibration = self.calibration(model, &keys, &first)?;
        let disk_bytes = self.disk_bytes(model, &files, base_plan.as_ref(), calibration.as_ref())?;
        options.check_free_space(&first, disk_bytes)?;

        if !options.dry_run
            && let Some(calibration) = calibration
        {
            let plans: Vec<_> = files.iter().map(|file| &file.plan).collect();
            let matrices = calibration.run(&keys, &plans, self.report)?;
            for (file, imatrix) in zip(&mut files, matrices) {
                file.header = self.header(&file.plan, file.asked, &file.path, &keys, Some(&imatrix))?;
                file.collected = Some(imatrix);
            }
        }
        if !options.dry_run
            && let Some(request) = &self.tune_request
        {
            let session = request.begin(model, &keys, &first)?;
            if let Some(target) = options.tuning.fit {
                let file = &mut files[0];
                let size_of =
                    |plan: &GgufPlan| Ok(self.header(plan, file.asked, &first, &keys, None)?.layout.size());
                let search = MixSearch {
                    model,
                    recipe: self.recipe(file.asked.unwrap_or(Preset::Q2K)),
                    size_of: &size_of,
                };
                let found =
                    search.run(target, file.paths.companion_bytes(), &session, self.saved_recipe.as_ref())?;
                let found = &*fitted.insert(found);
                let recipe = Recipe { preset: found.preset, mix: Some(&found.mix), ..file.plan.recipe };
                file.plan = GgufPlan::new(model, recipe)?;
                file.header = self.header(&file.plan, file.asked, &first, &keys, None)?;
                self.destination.check_paths(&file.header.layout)?;
            }
            let sets: Vec<_> = files.iter().map(|file| file.plan.formats()).collect();
            for (file, result) in zip(&mut files, session.round(&sets)?) {
                file.tune_result = Some(result);
            }
        }
        for PlannedFile { plan, header, paths, .. } in &files {
            options.excuse_in_dry_run(paths.replaced.check_header(&header.metadata, &plan.specs()))?;
        }
        if options.dry_run {
            let planned = |file: &PlannedFile| StagedGguf {
                converted: self.summary(file, file.header.metadata.clone(), disk_bytes),
                outputs: Vec::new(),
                fitted: None,
                tune_result: None,
            };
            return Ok(StagedSet {
                files: files.iter().map(planned).collect(),
                card: None,
                comparison: None,
            });
        }

        let scratch = base_plan.as_ref().map(|plan| ScratchModel::begin(plan, &keys, &first)).transpose()?;
        // Each header has its own copy of the vocabulary.
        drop(keys);
        let mut files = self.write(files, base_plan.as_ref().zip(scratch.as_ref()), disk_bytes)?;
        files[0].fitted = fitted;
        if let Some(comparison) = &mut comparison {
            comparison.scratch = scratch;
        }
        Ok(StagedSet { files, card, comparison })
    }

    fn plan_file<'m>(
        &'m self,
        model: &'m SourceModel,
        mut plan: GgufPlan<'m>,
        asked: Option<Preset>,
        keys: &Metadata,
    ) -> Result<PlannedFile<'m>> {
        let path = self.destination.path(&plan);
        if let Some(FitTarget::Within(size)) = self.options.tuning.fit {
            let size_of = |plan: &GgufPlan| Ok(self.header(plan, asked, &path, keys, None)?.layout.size());
            let search = MixSearch { model, recipe: plan.recipe, size_of: &size_of };
            plan = GgufPlan::new(model, self.recipe(search.preset(size)?))?;
        }
        let header = self.header(&plan, asked, &path, keys, None)?;
        let paths = self.check_paths(model, &plan, &path, &header)?;
        Ok(PlannedFile { plan, asked, path, header, paths, collected: None, tune_result: None })
    }

    /// Makes one pass for all the files, and for the copy of the source that the card's comparison runs.
    fn write(
        &self,
        mut files: Vec<PlannedFile>,
        base: Option<(&GgufPlan, &ScratchModel)>,
        disk_bytes: u64,
    ) -> Result<Vec<StagedGguf>> {
        let (workers, report) = (self.options.workers, self.report);
        let mut summaries = Vec::new();
        let mut outputs = Vec::new();
        for file in &mut files {
            let metadata = std::mem::take(&mut file.header.metadata);
            summaries.push(self.summary(file, metadata, disk_bytes));
            outputs.push(Output::create(file.header.layout.clone(), self.options.overwrite.existing())?);
        }
        let writes: Vec<_> = zip(&files, &summaries)
            .map(|(file, summary)| GgufWrite {
                plan: &file.plan,
                imatrix: file.collected.as_ref().or(self.imatrix()),
                rounded: file.tune_result.as_ref().map(|result| &result.rounded),
                metadata: Some(&summary.metadata),
                workers,
                report,
            })
            .collect();
        let base = base.map(|(plan, scratch)| (GgufWrite::plain(plan, workers, report), scratch));
        let mut sinks: Vec<_> = zip(&writes, zip(&files, &outputs))
            .map(|(write, (file, output))| (write, write.file_sink(output, &file.paths.replaced)))
            .collect();
        sinks.extend(base.as_ref().map(|(write, scratch)| (write, scratch.sink())));
        let recipes: Vec<_> = files.iter().map(|file| file.plan.recipe.name()).collect();
        let checks = write_together(&sinks, &format!("{}-{}", files[0].plan.model.name, recipes.join(",")))?;
        drop(sinks);

        let mut staged = Vec::new();
        for ((file, output), (summary, checked)) in zip(zip(files, outputs), zip(summaries, checks)) {
            let mut outputs = self.write_companions(file.paths)?;
            outputs.push(output);
            let converted = ConvertedGguf { checked: Some(checked), ..summary };
            staged.push(StagedGguf { converted, outputs, fitted: None, tune_result: file.tune_result });
        }
        Ok(staged)
    }

    /// The most disk that is taken at once.
    fn disk_bytes(
        &self,
        model: &SourceModel,
        files: &[PlannedFile],
        base: Option<&GgufPlan>,
        calibration: Option<&Calibration>,
    ) -> Result<u64> {
        let outputs: u64 =
            files.iter().map(|file| file.header.layout.size() + file.paths.companion_bytes()).sum();
        let work = self.work_bytes(model, files.iter().map(|file| file.plan.bytes()).sum())?;
        let kept_together = outputs + work + base.map_or(0, GgufPlan::bytes);
        Ok(kept_together.max(calibration.map_or(0, Calibration::scratch_bytes)))
    }

    /// The set's card, if it gets one, once its folder has been found fit.
    fn card(&self, model: &SourceModel, files: &[PlannedFile]) -> Result<Option<Card>> {
        let Some(set) = self.carded_set else { return Ok(None) };
        if set.eval_text.is_some() && !self.needs_comparison(model) {
            return Err(Error::Usage("`--eval-text` needs a trained model that writes text"));
        }
        let folder = folder_of(&files[0].path);
        for name in CARD_FILES {
            self.destination.check_displaced(&folder.join(name))?;
        }
        let models: Vec<_> =
            files.iter().map(|file| listed(&self.summary(file, Metadata::default(), 0))).collect();
        let names = models.iter().flat_map(|model| model.parts.iter().chain(&model.companions));
        let card = Card::new(model, folder)?;
        self.options.excuse_in_dry_run(card.check_folder(&names.map(String::as_str).collect::<Vec<_>>()))?;
        Ok(Some(card))
    }

    fn comparison<'m>(
        &self,
        model: &'m SourceModel,
        keys: &Metadata,
        path: &Path,
    ) -> Result<(Option<Comparison>, Option<GgufPlan<'m>>)> {
        if !self.needs_comparison(model) {
            return Ok((None, None));
        }
        let text = self.carded_set.and_then(|set| set.eval_text.as_ref());
        let (comparison, copy) = Comparison::new(model, keys, text, path, self.options.workers)?;
        Ok((Some(comparison), copy))
    }

    /// The plan, as far as it is known before the model has run. `--fit` makes another.
    fn first_plan<'m>(&'m self, model: &'m SourceModel, asked: Option<Preset>) -> Result<GgufPlan<'m>> {
        let preset = match asked {
            Some(preset) => preset,
            None => model.preset_of_source()?.unwrap_or(Preset::Q8_0),
        };
        let plan = GgufPlan::new(model, self.recipe(preset))?;
        if let Some(saved) = &self.saved_recipe {
            saved.check(model)?;
        }
        if self.tune_request.is_some() && !plan.recipe.quantizes() {
            return Err(Error::Usage("`--tune` needs a preset that quantizes, such as `--quant q4_k_m`"));
        }
        // Noise has no important columns.
        if !self.options.random_weights {
            self.options.excuse_in_dry_run(plan.require_imatrix())?;
        }
        if let Some(imatrix) = self.imatrix() {
            self.options.excuse_in_dry_run(importance::check(imatrix, &plan))?;
        }
        plan.recipe.warn_of_idle_overrides(&model.description);
        plan.warn_if_quantized();
        plan.warn_of_fallbacks();
        Ok(plan)
    }

    /// The importance matrix, if it has been read from a file.
    fn imatrix(&self) -> Option<&Imatrix> {
        self.importance.as_ref()?.ready()
    }

    /// The keys that do not depend on the types.
    fn keys(&self, model: &SourceModel) -> Result<Metadata> {
        let mut keys = metadata::of_model(model)?;
        if let Some(target) = &self.target_keys
            && model.is_drafter()
        {
            drafters::adopt_target(&mut keys, target)?;
        }
        if let Some(request) = &self.tune_request
            && self.options.tuning.tune
        {
            keys.set(provenance::TUNED_ON, request.text_name());
        }
        edits::apply(&self.options.edits, &mut keys)?;
        Ok(keys)
    }

    fn header(
        &self,
        plan: &GgufPlan,
        asked: Option<Preset>,
        path: &Path,
        keys: &Metadata,
        collected: Option<&Imatrix>,
    ) -> Result<PlannedHeader> {
        let record = self.importance.as_ref().map(|importance| importance.record(collected));
        let mut metadata = plan.metadata(keys.clone(), record.as_ref());
        if !self.options.tuning.tune && asked.is_some_and(|preset| preset != Preset::Copy) {
            metadata.remove(provenance::TUNED_ON);
        }
        // Again, so that they win over the recipe's keys too.
        edits::apply(&self.options.edits, &mut metadata)?;
        let layout = GgufLayout::new(path, &metadata, &plan.specs(), self.options.split_size)?;
        Ok(PlannedHeader { metadata, layout })
    }

    fn check_paths<'m>(
        &self,
        model: &SourceModel<'m>,
        plan: &GgufPlan,
        path: &Path,
        header: &PlannedHeader,
    ) -> Result<CheckedPaths<'m>> {
        let PlannedHeader { metadata, layout } = header;
        let destination = &self.destination;
        destination.check_paths(layout)?;
        let recipe = self.options.tuning.fit.is_some().then(|| recipe_path(path));
        if let Some(recipe) = &recipe {
            destination.check_displaced(recipe)?;
        }
        let is_final = !matches!(self.importance, Some(Importance::ToCollect(_)));
        let replaced =
            self.options.excuse_in_dry_run(destination.replaced(plan, layout, metadata, is_final))?;
        if let Some(recipe) = &recipe {
            destination.refuse_earlier_recipe(recipe)?;
        }

        let mut paths = CheckedPaths { replaced, recipe, projector: None, draft_head: None };
        if !self.options.text_only
            && let Some(projector) = projector_of(model, plan.recipe.preset)?
        {
            paths.projector = Some(destination.place(projector, beside(path), layout)?);
        }
        // With a target, the head is what is being converted.
        if self.target_keys.is_none()
            && let Some(head) = head_beside(model, plan.recipe.preset)
        {
            paths.draft_head = Some(destination.place(head, drafters::head_path(path), layout)?);
        }
        Ok(paths)
    }

    /// The run that collects an importance matrix, if one is to be collected.
    fn calibration<'m>(
        &'m self,
        model: &'m SourceModel,
        keys: &Metadata,
        path: &Path,
    ) -> Result<Option<Calibration<'m>>> {
        let Some(Importance::ToCollect(corpus)) = &self.importance else { return Ok(None) };
        corpus.check_length(keys, 1)?;
        Calibration::new(corpus, model, path, self.options.workers).map(Some)
    }

    /// All that is known of the result without writing the model.
    fn summary(&self, file: &PlannedFile, metadata: Metadata, disk_bytes: u64) -> ConvertedGguf {
        let PlannedFile { plan, header: PlannedHeader { layout, .. }, paths, tune_result, .. } = file;
        let unreached = match (tune_result, file.collected.as_ref().or(self.imatrix())) {
            (Some(result), _) => result.unreached(),
            (None, Some(imatrix)) => importance::unreached(imatrix, plan),
            (None, None) => Vec::new(),
        };
        let parts: Vec<_> = layout.parts().iter().map(|part| part.path.clone()).collect();
        let projector_file = |placed: &PlacedCompanion| ProjectorFile {
            path: placed.path.clone(),
            bytes: placed.layout.size(),
        };
        let kept_download_bytes = if self.is_streamed { 0 } else { self.download_bytes };
        ConvertedGguf {
            path: parts[0].clone(),
            parts,
            projector: paths.projector.as_ref().map(projector_file),
            draft_head: paths.draft_head.as_ref().map(|placed| placed.path.clone()),
            preset: plan.recipe.preset,
            metadata,
            tensors: plan.specs(),
            bytes: layout.size(),
            download_bytes: self.download_bytes,
            disk_bytes: disk_bytes + kept_download_bytes,
            unreached,
            tuned: tune_result.as_ref().map(|result| result.tuned.clone()),
            recipe: paths.recipe.clone(),
            checked: None,
        }
    }

    fn write_companions(&self, paths: CheckedPaths) -> Result<Vec<Output>> {
        let existing = self.options.overwrite.existing();
        let mut outputs = Vec::new();
        for PlacedCompanion { companion, layout, replaced, .. } in
            paths.projector.into_iter().chain(paths.draft_head)
        {
            outputs.push(companion.write(layout, existing, &replaced, self.options.workers, self.report)?);
        }
        Ok(outputs)
    }
}
