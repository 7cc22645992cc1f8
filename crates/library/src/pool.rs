//! The model pool. A chat model is loaded when it is asked for, in place of the least recently used.
//! Invariant: the plans of the loaded models together stay within the ceiling, and none is dropped while in use.

use std::cmp::Reverse;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use hf2q_engine::{Compute, Engine, EngineOptions, MemoryPlan, Model, Size};

use crate::name::Named;
use crate::{Error, Result};

/// How often a model that must go is asked whether its last request has ended.
const DRAINING: Duration = Duration::from_millis(10);

pub struct ModelPool {
    models: Vec<PooledModel>,
    options: EngineOptions,
    ceiling: u64,
    /// Held while models are dropped and loaded.
    changing: Mutex<()>,
}

pub struct PooledModel {
    pub id: String,
    pub plan: MemoryPlan,
    model: Model,
    compute: Compute,
    status: Mutex<LoadStatus>,
}

#[derive(Default)]
struct LoadStatus {
    engine: Option<Arc<Engine>>,
    used: Option<Instant>,
    has_failed: bool,
}

impl PooledModel {
    fn status(&self) -> MutexGuard<'_, LoadStatus> {
        self.status.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn takes_images(&self) -> bool {
        self.model.projector().is_ok()
    }

    /// Looks at its engine, if it is loaded, and does not count as a use.
    pub fn inspect<T>(&self, look: impl FnOnce(&Engine) -> T) -> Option<T> {
        self.status().engine.as_deref().map(look)
    }

    /// False if its engine has stopped, or did not start when it was last asked for.
    pub fn is_sound(&self) -> bool {
        self.inspect(Engine::is_running).unwrap_or_else(|| !self.status().has_failed)
    }

    /// Its engine, if that is running. This counts as a use, and the model stays loaded while the result is held.
    pub fn acquire(&self) -> Option<Arc<Engine>> {
        let mut status = self.status();
        status.used = Some(Instant::now());
        status.engine.clone().filter(|engine| engine.is_running())
    }

    fn load(&self, options: &EngineOptions) -> Result<Arc<Engine>> {
        let engine = Engine::start(&self.model, &self.compute, options.clone()).map(Arc::new);
        *self.status() = LoadStatus {
            engine: engine.as_ref().ok().cloned(),
            used: Some(Instant::now()),
            has_failed: engine.is_err(),
        };
        engine.map_err(|source| Error::Start { id: self.id.clone(), source })
    }

    /// New requests no longer get its engine, and those that have it finish first.
    fn unload(&self) {
        let Some(engine) = self.status().engine.take() else { return };
        while Arc::strong_count(&engine) > 1 {
            std::thread::sleep(DRAINING);
        }
        drop(engine);
        tracing::info!("dropped {}", self.id);
    }
}

impl ModelPool {
    /// Plans every model, so that one which cannot fit is refused now, and loads the first.
    pub fn open(models: Vec<Named<Model>>, compute: &Compute, options: EngineOptions) -> Result<Self> {
        let plan = |Named { id, model }: &Named<Model>, compute: &Compute| {
            Engine::plan(model, compute, &options).map_err(|source| Error::Start { id: id.clone(), source })
        };
        let alone = models.iter().map(|named| plan(named, compute)).collect::<Result<Vec<_>>>()?;
        let ceiling = compute.memory();
        let count = models.len() as u64;
        let spare = ceiling.checked_sub(alone.iter().map(MemoryPlan::least).sum());
        let mut pooled = Vec::new();
        for (named, alone) in models.into_iter().zip(alone) {
            // Where not all fit, each takes room for two contexts, so that as many as possible stay loaded.
            let share = ceiling.min(alone.least() + spare.map_or(alone.least_state, |spare| spare / count));
            let compute = if count > 1 && alone.ceiling == ceiling {
                compute.within(Size(share))
            } else {
                compute.clone()
            };
            let plan = plan(&named, &compute)?;
            pooled.push(PooledModel {
                id: named.id,
                plan,
                model: named.model,
                compute,
                status: Mutex::default(),
            });
        }
        if let Some(first) = pooled.first() {
            first.load(&options)?;
        }
        Ok(Self { models: pooled, options, ceiling, changing: Mutex::default() })
    }

    pub fn models(&self) -> &[PooledModel] {
        &self.models
    }

    /// The engine of the model at `index`, which is loaded if need be. It blocks as [`ModelPool::make_room`] does.
    pub fn load(&self, index: usize) -> Result<Arc<Engine>> {
        let _changing = self.changing.lock().unwrap_or_else(PoisonError::into_inner);
        let wanted = &self.models[index];
        if let Some(engine) = wanted.acquire() {
            return Ok(engine);
        }
        self.evict_for(wanted);
        tracing::info!("loading {}", wanted.id);
        wanted.load(&self.options)
    }

    /// The first half of [`ModelPool::load`], for a caller that may give up before the second. It blocks until the
    /// requests of the models that must go have ended.
    pub fn make_room(&self, index: usize) {
        let _changing = self.changing.lock().unwrap_or_else(PoisonError::into_inner);
        let wanted = &self.models[index];
        if wanted.acquire().is_none() {
            self.evict_for(wanted);
        }
    }

    fn evict_for(&self, wanted: &PooledModel) {
        // It may still have an engine that has stopped.
        wanted.unload();
        let mut loaded: Vec<_> = self.models.iter().filter(|model| model.status().engine.is_some()).collect();
        loaded.sort_by_cached_key(|model| Reverse(model.status().used));
        while loaded.iter().chain([&wanted]).map(|model| model.plan.total()).sum::<u64>() > self.ceiling
            && let Some(oldest) = loaded.pop()
        {
            oldest.unload();
        }
    }
}
