//! The models on a server's command line, which are opened and planned before it answers.

use std::collections::HashSet;
use std::sync::Arc;

use hf2q_convert::Reporter;
use hf2q_engine::{Compute, MemoryPlan, Model, Size};

use super::facts::ModelFacts;
use super::model::{ModelInstance, OfferedBy, OfferedModel};
use super::options::LibraryOptions;
use super::plan::ModelPlan;
use crate::catalog::{CatalogEntry, EntrySource};
use crate::name::{Named, split_tag};
use crate::settings::ModelSettings;
use crate::{Error, Result};

/// The room for requests takes at most one part in so many of a context that is cut to fit memory.
const CONTEXT_GIVEN_UP: u64 = 4;

pub struct ModelToServe {
    /// A `MODEL`.
    pub name: String,
    /// In place of the one that its name gives.
    pub id: Option<String>,
    pub settings: ModelSettings,
    /// Whether it was named as one, so that a chat model is refused.
    pub is_embedder: bool,
}

pub(super) struct NamedModels {
    pub offered: Vec<OfferedModel>,
    /// The device, less what the encoders and the requests take.
    pub compute: Compute,
    pub request_room: u64,
}

struct OpenedModel {
    asked: ModelToServe,
    id: String,
    model: Model,
}

impl OpenedModel {
    fn is_encoder(&self) -> bool {
        self.asked.is_embedder || self.model.embeds()
    }

    fn failed(&self, source: Error) -> Error {
        Error::Start { id: self.id.clone(), source: Box::new(source) }
    }

    fn plan_alone(&self, compute: &Compute, options: &LibraryOptions) -> Result<ModelPlan> {
        let persistence = options.persistence.as_ref();
        ModelPlan::alone(&self.model, self.is_encoder(), compute, &self.asked.settings, persistence)
            .map_err(|error| self.failed(error))
    }

    fn offered(self, plan: ModelPlan) -> Result<OfferedModel> {
        let Self { asked, id, model } = self;
        let facts = ModelFacts::of_file(model.path(), &asked.settings)?;
        let facts = ModelFacts { takes_images: model.projector().is_ok(), ..facts };
        let base = split_tag(&id).0.to_owned();
        let entry =
            CatalogEntry::new(base, String::new(), asked.name.clone(), EntrySource::Own, model.path().into());
        let instance = ModelInstance::new(asked.name, Arc::new(asked.settings), Some(model));
        instance.facts.get_or_init(|| Ok(Arc::new(facts)));
        instance.plan.get_or_init(|| plan);
        Ok(OfferedModel::fixed(CatalogEntry { id, ..entry }, OfferedBy::CommandLine, instance))
    }
}

impl NamedModels {
    /// Encoders keep their memory, and the chat models share what is left. One that cannot fit is refused now.
    pub fn open(asked: Vec<ModelToServe>, options: &LibraryOptions, report: Reporter) -> Result<Self> {
        let mut compute = Compute::open(options.device.clone())?;
        let (encoders, generators): (Vec<_>, Vec<_>) =
            open_all(asked, &compute, options, report)?.into_iter().partition(OpenedModel::is_encoder);
        if generators.is_empty()
            && !options.offers_all
            && let Some(encoder) = encoders.iter().find(|encoder| encoder.asked.settings.template.is_some())
        {
            return Err(Error::TemplateForEncoder { id: encoder.id.clone() });
        }
        let mut offered_encoders = Vec::new();
        for encoder in encoders {
            let plan = encoder.plan_alone(&compute, options)?;
            if let Some(Size(ceiling)) = compute.settings().memory {
                compute = compute.within(Size(ceiling.saturating_sub(plan.bytes)));
            }
            offered_encoders.push(encoder.offered(plan)?);
        }

        let mut request_room = options.request_room();
        if options.device.memory.is_some() && compute.uses_host_memory() {
            request_room = room_to_spare(&generators, &compute, options)?;
            compute = compute.within(Size(compute.memory() - request_room));
        }
        let plans = share(&generators, &compute, options)?;
        let offered = generators.into_iter().zip(plans).map(|(generator, plan)| generator.offered(plan));
        let mut offered = offered.collect::<Result<Vec<_>>>()?;
        offered.extend(offered_encoders);
        Ok(Self { offered, compute, request_room })
    }
}

fn open_all(
    asked: Vec<ModelToServe>,
    compute: &Compute,
    options: &LibraryOptions,
    report: Reporter,
) -> Result<Vec<OpenedModel>> {
    let mut models = Vec::new();
    for asked in asked {
        let projector = asked.settings.projector.as_deref();
        let Named { id, model } = options
            .open(&asked.name, projector, &asked.settings, compute, report)
            .map_err(|error| options.folders.with_suggestion(&asked.name, error))?;
        models.push(OpenedModel { id: asked.id.clone().unwrap_or(id), asked, model });
    }
    // Two presets of one model go by `ID:PRESET`.
    let ids: Vec<String> = models.iter().map(|model| model.id.clone()).collect();
    for OpenedModel { asked, id, .. } in &mut models {
        let is_shared = ids.iter().filter(|other| *other == id).count() > 1;
        if is_shared && let (_, Some(preset)) = split_tag(&asked.name) {
            *id = format!("{id}:{preset}");
        }
    }
    let mut ids = HashSet::new();
    if let Some(second) = models.iter().find(|model| !ids.insert(&model.id)) {
        return Err(Error::SharedId { id: second.id.clone() });
    }
    Ok(models)
}

/// As much of the room that requests should have as leaves every model able to start, and all together if they fit.
fn room_to_spare(generators: &[OpenedModel], compute: &Compute, options: &LibraryOptions) -> Result<u64> {
    let ceiling = compute.memory();
    let mut room = options.request_room().min(ceiling);
    let mut together = 0;
    for generator in generators {
        let Some(alone) = generator.plan_alone(compute, options)?.memory else { continue };
        together += alone.least();
        let unused = ceiling.saturating_sub(alone.least());
        let with_cut = room.min(unused.max(alone.least_state / CONTEXT_GIVEN_UP));
        let cut = generator.plan_alone(&compute.within(Size(ceiling - with_cut)), options);
        let fits = cut
            .is_ok_and(|cut| alone.expert_cache > 0 || cut.memory.is_some_and(|cut| cut.expert_cache == 0));
        room = if fits { with_cut } else { room.min(unused) };
    }
    if generators.len() > 1 && together <= ceiling {
        room = room.min(ceiling - together);
    }
    Ok(room)
}

/// Where not all fit, each takes room for two contexts, so that as many as possible stay loaded.
fn share(generators: &[OpenedModel], compute: &Compute, options: &LibraryOptions) -> Result<Vec<ModelPlan>> {
    let plans = generators.iter().map(|generator| generator.plan_alone(compute, options));
    let mut plans = plans.collect::<Result<Vec<_>>>()?;
    let count = plans.len() as u64;
    let least: u64 = plans.iter().filter_map(|plan| plan.memory.as_ref()).map(MemoryPlan::least).sum();
    let spare = compute.memory().checked_sub(least);
    for (generator, plan) in generators.iter().zip(&mut plans) {
        if count > 1
            && let Some(alone) = plan.divisible()
        {
            let share = alone.least() + spare.map_or(alone.least_state, |spare| spare / count);
            let within = plan.within(&generator.model, share.min(alone.ceiling));
            *plan = within.map_err(|error| generator.failed(error))?;
        }
    }
    Ok(plans)
}
