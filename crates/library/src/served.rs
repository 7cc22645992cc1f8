//! The models of one server: their ids, and how they share the memory.

use std::collections::HashSet;
use std::sync::Arc;

use hf2q_engine::embed::Embedder;
use hf2q_engine::{Cache, Compute, EngineOptions, Model, Size};

use crate::name::{Named, split_tag};
use crate::pool::ModelPool;
use crate::{Error, Result};

pub struct ModelToServe<'a> {
    /// As the user gave it.
    pub name: &'a str,
    pub opened: Named<Model>,
    /// Whether it is to make embeddings even if it could chat.
    pub is_embedder: bool,
}

pub struct ServedModels {
    pub generators: Arc<ModelPool>,
    /// Models that make embeddings, and cross-encoders.
    pub embedders: Vec<Named<Embedder>>,
}

impl ServedModels {
    /// Encoders start first, since the chat models take the memory that is left. `kv_cache_budget` and
    /// `max_slots` take the place of `options.cache` and `options.slots`.
    pub fn start(
        mut models: Vec<ModelToServe>,
        mut compute: Compute,
        mut options: EngineOptions,
        kv_cache_budget: Option<Size>,
        max_slots: Option<usize>,
    ) -> Result<Self> {
        add_presets_to_shared_ids(&mut models);
        let mut ids = HashSet::new();
        if let Some(second) = models.iter().find(|model| !ids.insert(&model.opened.id)) {
            return Err(Error::SharedId { id: second.opened.id.clone() });
        }
        let mut encoders = Vec::new();
        let mut generators = Vec::new();
        for ModelToServe { opened, is_embedder, .. } in models {
            if is_embedder || opened.model.embeds() {
                encoders.push(opened);
            } else {
                generators.push(opened);
            }
        }
        if generators.is_empty()
            && options.template.is_some()
            && let Some(encoder) = encoders.first()
        {
            return Err(Error::TemplateForEncoder { id: encoder.id.clone() });
        }

        let mut embedders = Vec::new();
        for Named { id, model } in encoders {
            let model = Embedder::start(&model, &compute)
                .map_err(|source| Error::StartEmbedder { id: id.clone(), source })?;
            if let Some(Size(ceiling)) = compute.settings().memory {
                compute = compute.within(Size(ceiling.saturating_sub(model.bytes())));
            }
            embedders.push(Named { id, model });
        }
        options.cache = match kv_cache_budget {
            Some(budget) => Cache::Within(budget),
            None if compute.settings().memory.is_some() => Cache::Ample,
            None => Cache::Modest,
        };
        let usual_slots = generators.iter().map(|named| compute.usual_slots(&named.model, options.cache));
        options.slots = max_slots.or_else(|| usual_slots.min()).unwrap_or(1);
        Ok(Self { generators: Arc::new(ModelPool::open(generators, &compute, options)?), embedders })
    }

    pub fn ids(&self) -> impl Iterator<Item = &str> {
        let generators = self.generators.models().iter().map(|model| model.id.as_str());
        generators.chain(self.embedders.iter().map(|embedder| embedder.id.as_str()))
    }
}

/// Two presets of one model go by `ID:PRESET`.
fn add_presets_to_shared_ids(models: &mut [ModelToServe]) {
    let ids: Vec<String> = models.iter().map(|model| model.opened.id.clone()).collect();
    for ModelToServe { name, opened, .. } in models {
        let is_shared = ids.iter().filter(|id| **id == opened.id).count() > 1;
        if is_shared && let (_, Some(preset)) = split_tag(name) {
            opened.id = format!("{}:{preset}", opened.id);
        }
    }
}
