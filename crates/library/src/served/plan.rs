//! How much of the device each model gets, which is settled once so that its context never changes.

use std::sync::Arc;

use hf2q_engine::embed::Embedder;
use hf2q_engine::{Cache, Compute, Engine, EngineOptions, MemoryPlan, Model, Persistence, Size};

use crate::Result;
use crate::settings::ModelSettings;

/// An encoder's own figure leaves out the process and the tokenizer.
const ENCODER_EXTRA_BYTES: u64 = 64 << 20;
/// A context is cut to leave room for other models only where it is longer than this.
const USEFUL_CONTEXT: u64 = 32_768;
/// A model whose contexts are small may keep many, in one part in so many of the room.
const SMALL_CACHE_SHARE: u64 = 16;

#[derive(Clone)]
pub struct ModelPlan {
    pub compute: Compute,
    pub options: EngineOptions,
    /// An encoder has none.
    pub memory: Option<MemoryPlan>,
    pub bytes: u64,
    pub context: usize,
}

enum ModelRunner {
    Generator(Arc<Engine>),
    Encoder(Arc<Embedder>),
}

pub struct RunningModel {
    id: String,
    runner: ModelRunner,
}

impl RunningModel {
    pub fn is_running(&self) -> bool {
        match &self.runner {
            ModelRunner::Generator(engine) => engine.is_running(),
            ModelRunner::Encoder(embedder) => embedder.is_running(),
        }
    }

    pub fn engine(&self) -> Option<&Arc<Engine>> {
        match &self.runner {
            ModelRunner::Generator(engine) => Some(engine),
            ModelRunner::Encoder(_) => None,
        }
    }

    pub fn embedder(&self) -> Option<&Arc<Embedder>> {
        match &self.runner {
            ModelRunner::Generator(_) => None,
            ModelRunner::Encoder(embedder) => Some(embedder),
        }
    }
}

impl Drop for RunningModel {
    fn drop(&mut self) {
        tracing::info!("unloading {}", self.id);
    }
}

impl ModelPlan {
    /// As if no other model shared `compute`.
    pub fn alone(
        model: &Model,
        is_encoder: bool,
        compute: &Compute,
        settings: &ModelSettings,
        persistence: Option<&Persistence>,
    ) -> Result<Self> {
        let mut compute = compute.clone();
        if let Some(context) = settings.context {
            compute = compute.with_context(context);
        }
        if let Some(kv_type) = settings.kv_type {
            compute = compute.storing(kv_type);
        }
        if is_encoder {
            let planned = Embedder::plan(model, &compute)?;
            let options = EngineOptions::default();
            return Ok(Self {
                compute,
                options,
                memory: None,
                bytes: planned.bytes,
                context: planned.context,
            });
        }
        let cache = match settings.kv_cache_budget {
            Some(budget) => Cache::Within(budget),
            None if compute.settings().memory.is_some() => Cache::Ample,
            None => Cache::Modest,
        };
        let options = EngineOptions {
            slots: settings.max_slots.unwrap_or_else(|| compute.usual_slots(model, cache)),
            template: settings.read_template()?,
            cache,
            persistence: persistence.cloned(),
            speculation: settings.speculation,
            defaults: settings.defaults.clone(),
        };
        Self::of_generator(model, compute, options)
    }

    fn of_generator(model: &Model, compute: Compute, options: EngineOptions) -> Result<Self> {
        let memory = Engine::plan(model, &compute, &options)?;
        Ok(Self { compute, options, memory: Some(memory), bytes: memory.total(), context: memory.context })
    }

    /// Its plan for a chat model that is wholly on the device, which is the only kind that can be given less.
    pub fn divisible(&self) -> Option<MemoryPlan> {
        self.memory.filter(|memory| memory.ceiling == self.compute.memory() && memory.expert_cache == 0)
    }

    pub fn within(&self, model: &Model, share: u64) -> Result<Self> {
        Self::of_generator(model, self.compute.within(Size(share)), self.options.clone())
    }

    /// For a model of the library, beside which any other may come. It gets room for two contexts, but of what its
    /// weights leave, it takes over half only for a context that is set or short.
    pub fn leaving_room(mut self, model: &Model) -> Self {
        let Some(alone) = self.divisible() else {
            if self.memory.is_none() && self.compute.uses_host_memory() {
                self.bytes += ENCODER_EXTRA_BYTES;
            }
            return self;
        };
        if matches!(self.options.cache, Cache::Within(_)) {
            return self;
        }
        let fixed = alone.weights + alone.buffers;
        let half = (alone.ceiling - fixed) / 2;
        let context = alone.context as u64;
        let least = match self.compute.settings().context {
            Some(_) => alone.least_state,
            None if context <= USEFUL_CONTEXT => alone.least_state,
            None => alone.least_state / context * USEFUL_CONTEXT,
        };
        let small = alone.state.min(alone.ceiling / SMALL_CACHE_SHARE);
        let state = half.min(2 * alone.least_state).max(least).max(small);
        let mut shared = self.clone();
        shared.options.cache = Cache::Ample;
        shared.within(model, fixed + state).unwrap_or(self)
    }

    pub fn start(&self, id: &str, model: &Model) -> Result<RunningModel> {
        tracing::info!("loading {id}");
        let runner = match self.memory {
            Some(_) => {
                ModelRunner::Generator(Arc::new(Engine::start(model, &self.compute, self.options.clone())?))
            }
            None => ModelRunner::Encoder(Arc::new(Embedder::start(model, &self.compute)?)),
        };
        Ok(RunningModel { id: id.to_owned(), runner })
    }

    /// Of a model that the CPU shares or takes over, this is only an upper bound.
    pub fn gpu_bytes(&self) -> u64 {
        if self.compute.has_gpu() { self.bytes.min(self.compute.memory()) } else { 0 }
    }
}
