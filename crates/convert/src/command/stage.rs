//! The steps from an open model to its files: plan, check, calibrate, write.

use std::path::{Path, PathBuf};

use hf2q_engine::images::beside;
use hf2q_formats::gguf::{GgufLayout, Metadata, Output};
use hf2q_formats::imatrix::Imatrix;
use hf2q_models::drafters;

use super::Conversion;
use super::destination::PlacedCompanion;
use super::staged::{ConvertedGguf, ProjectorFile, StagedGguf};
use crate::calibrate::{Calibration, Importance, MixSearch, importance, recipe_path};
use crate::gguf::drafter::head_beside;
use crate::gguf::{GgufPlan, GgufWrite, Replaced, projector_of};
use crate::metadata::{self, provenance};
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

impl Conversion<'_> {
    /// Writes the model and the files that go beside it, and commits none. A dry run only plans them.
    pub fn stage(&self, model: &SourceModel) -> Result<StagedGguf> {
        let options = self.options;
        let mut fitted = None;
        let mut plan = self.first_plan(model)?;
        let path = self.destination.path(&plan);
        let keys = self.keys(model)?;
        if let Some(request) = &self.tune_request {
            request.check(model, &keys)?;
        }
        let size_of = |plan: &GgufPlan| Ok(self.header(plan, &path, &keys, None)?.layout.size());
        let search = MixSearch { model, recipe: plan.recipe, size_of: &size_of };
        if let Some(FitTarget::Within(size)) = options.tuning.fit {
            plan = GgufPlan::new(model, self.recipe(search.preset(size)?))?;
        }

        let mut header = self.header(&plan, &path, &keys, None)?;
        let paths = self.check_paths(model, &plan, &path, &header)?;
        let calibration = self.calibration(model, &keys, &path)?;
        let output_bytes = header.layout.size() + paths.companion_bytes() + self.work_bytes(&plan)?;
        let scratch_bytes = calibration.as_ref().map_or(0, Calibration::scratch_bytes);
        let disk_bytes = output_bytes.max(scratch_bytes);
        options.check_free_space(&path, disk_bytes)?;

        let mut collected = None;
        if !options.dry_run
            && let Some(calibration) = calibration
        {
            collected = Some(calibration.run(&keys, &plan, self.report)?);
            header = self.header(&plan, &path, &keys, collected.as_ref())?;
        }
        let mut tune_result = None;
        if !options.dry_run
            && let Some(request) = &self.tune_request
        {
            let session = request.begin(model, &keys, &path)?;
            if let Some(target) = options.tuning.fit {
                let found =
                    search.run(target, paths.companion_bytes(), &session, self.saved_recipe.as_ref())?;
                let found = fitted.insert(found);
                plan = GgufPlan::new(
                    model,
                    Recipe { preset: found.preset, mix: Some(&found.mix), ..plan.recipe },
                )?;
                header = self.header(&plan, &path, &keys, None)?;
                self.destination.check_paths(&header.layout)?;
            }
            tune_result = Some(session.finish(&plan.formats())?);
        }
        // The header has its own copy of the vocabulary.
        drop(keys);
        options.excuse_in_dry_run(paths.replaced.check_header(&header.metadata, &plan.specs()))?;

        let imatrix = collected.as_ref().or(self.imatrix());
        let mut converted = self.summary(&plan, header.metadata, &header.layout, &paths, disk_bytes);
        if let Some(result) = &tune_result {
            converted.unreached = result.unreached();
            converted.tuned = Some(result.tuned.clone());
        } else if let Some(imatrix) = imatrix {
            converted.unreached = importance::unreached(imatrix, &plan);
        }
        if options.dry_run {
            return Ok(StagedGguf { converted, outputs: Vec::new(), fitted: None, tune_result: None });
        }

        let write = GgufWrite {
            plan: &plan,
            imatrix,
            rounded: tune_result.as_ref().map(|result| &result.rounded),
            metadata: Some(&converted.metadata),
            workers: options.workers,
            report: self.report,
        };
        let (output, checked) =
            write.to_file(header.layout, options.overwrite.existing(), &paths.replaced)?;
        converted.checked = Some(checked);
        let mut outputs = self.write_companions(paths)?;
        outputs.push(output);
        Ok(StagedGguf { converted, outputs, fitted, tune_result })
    }

    /// The plan, as far as it is known before the model has run. `--fit` makes another.
    fn first_plan<'m>(&'m self, model: &'m SourceModel) -> Result<GgufPlan<'m>> {
        let preset = match self.preset {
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
        } else if self.preset.is_some_and(|preset| preset != Preset::Copy) {
            keys.remove(provenance::TUNED_ON);
        }
        Ok(keys)
    }

    fn header(
        &self,
        plan: &GgufPlan,
        path: &Path,
        keys: &Metadata,
        collected: Option<&Imatrix>,
    ) -> Result<PlannedHeader> {
        let record = self.importance.as_ref().map(|importance| importance.record(collected));
        let metadata = plan.metadata(keys.clone(), record.as_ref());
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

    /// All that is known of the result without running or writing the model.
    fn summary(
        &self,
        plan: &GgufPlan,
        metadata: Metadata,
        layout: &GgufLayout,
        paths: &CheckedPaths,
        disk_bytes: u64,
    ) -> ConvertedGguf {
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
            unreached: Vec::new(),
            tuned: None,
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
