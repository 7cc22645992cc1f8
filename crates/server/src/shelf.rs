//! The chat models of a server. Each is loaded when a request names it, in place of the least recently used.
//! Invariant: the plans of the loaded models together stay within the ceiling, and none is dropped while in use.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use hf2q_engine::{Compute, Engine, EngineOptions, MemoryPlan, Model, Size};

use crate::error::ApiError;
use crate::service::blocking;
use crate::{Error, Served};

/// How often a model that must go is asked whether its last request has ended.
const DRAINING: Duration = Duration::from_millis(10);

#[derive(Default)]
pub struct Shelf {
    pub(crate) entries: Vec<Entry>,
    options: EngineOptions,
    ceiling: u64,
    /// Held while models are dropped and loaded. It is fair, so no model starves.
    changing: tokio::sync::Mutex<()>,
}

pub(crate) struct Entry {
    pub id: String,
    pub plan: MemoryPlan,
    model: Model,
    compute: Compute,
    status: Mutex<Status>,
}

#[derive(Default)]
struct Status {
    engine: Option<Arc<Engine>>,
    used: Option<Instant>,
    has_failed: bool,
}

impl Entry {
    fn status(&self) -> MutexGuard<'_, Status> {
        self.status.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Looks at its engine, if it is loaded, and does not count as a use.
    pub fn inspect<T>(&self, look: impl FnOnce(&Engine) -> T) -> Option<T> {
        self.status().engine.as_deref().map(look)
    }

    /// False if its engine has stopped, or did not start when it was last asked for.
    pub fn is_sound(&self) -> bool {
        self.inspect(Engine::is_running).unwrap_or_else(|| !self.status().has_failed)
    }

    fn in_use(&self) -> Option<Arc<Engine>> {
        let mut status = self.status();
        status.used = Some(Instant::now());
        status.engine.clone().filter(|engine| engine.is_running())
    }

    fn load(&self, options: &EngineOptions) -> Result<Arc<Engine>, Error> {
        let engine = Engine::start(&self.model, &self.compute, options.clone()).map(Arc::new);
        *self.status() = Status {
            engine: engine.as_ref().ok().cloned(),
            used: Some(Instant::now()),
            has_failed: engine.is_err(),
        };
        engine.map_err(|source| Error::Model { id: self.id.clone(), source })
    }

    /// New requests no longer get its engine, and those that have it finish first.
    async fn unload(&self) {
        let Some(engine) = self.status().engine.take() else { return };
        while Arc::strong_count(&engine) > 1 {
            tokio::time::sleep(DRAINING).await;
        }
        drop(tokio::task::spawn_blocking(|| drop(engine)).await);
        tracing::info!("dropped {}", self.id);
    }
}

impl Shelf {
    /// Plans every model, so that one which cannot fit is refused now, and loads the first.
    pub fn open(
        models: Vec<Served<Model>>,
        compute: &Compute,
        options: EngineOptions,
    ) -> Result<Self, Error> {
        let plan = |Served { id, model }: &Served<Model>, compute: &Compute| {
            Engine::plan(model, compute, &options).map_err(|source| Error::Model { id: id.clone(), source })
        };
        let alone = models.iter().map(|served| plan(served, compute)).collect::<Result<Vec<_>, _>>()?;
        let (ceiling, count) = (compute.memory(), models.len() as u64);
        let spare = ceiling.checked_sub(alone.iter().map(MemoryPlan::least).sum());
        let mut entries = Vec::new();
        for (served, alone) in models.into_iter().zip(alone) {
            // Where not all fit, each takes room for two contexts, so that as many as possible stay loaded.
            let share = ceiling.min(alone.least() + spare.map_or(alone.least_state, |spare| spare / count));
            let compute = if count > 1 && alone.ceiling == ceiling {
                compute.within(Size(share))
            } else {
                compute.clone()
            };
            let (plan, Served { id, model }) = (plan(&served, &compute)?, served);
            entries.push(Entry { id, plan, model, compute, status: Mutex::default() });
        }
        entries.first().map(|first| first.load(&options)).transpose()?;
        Ok(Self { entries, options, ceiling, changing: tokio::sync::Mutex::default() })
    }

    /// The id and the context of each model.
    pub fn models(&self) -> impl Iterator<Item = (&str, usize)> {
        self.entries.iter().map(|entry| (entry.id.as_str(), entry.plan.context))
    }

    /// Whether the model with this id takes images.
    pub fn sees(&self, id: &str) -> bool {
        self.entries.iter().any(|entry| entry.id == id && entry.model.projector().is_ok())
    }

    /// The model stays loaded while the result is held.
    pub(crate) async fn engine(self: &Arc<Self>, index: usize) -> Result<Arc<Engine>, ApiError> {
        if let Some(engine) = self.entries[index].in_use() {
            return Ok(engine);
        }
        // A task of its own finishes the change even if this client leaves.
        let loaded = tokio::spawn(self.clone().load(index)).await;
        loaded.map_err(|error| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "internal_error", error))?
    }

    async fn load(self: Arc<Self>, index: usize) -> Result<Arc<Engine>, ApiError> {
        let (_turn, wanted) = (self.changing.lock().await, &self.entries[index]);
        if let Some(engine) = wanted.in_use() {
            return Ok(engine);
        }
        wanted.unload().await;
        let mut loaded: Vec<_> =
            self.entries.iter().filter(|entry| entry.status().engine.is_some()).collect();
        loaded.sort_by_cached_key(|entry| std::cmp::Reverse(entry.status().used));
        while loaded.iter().chain([&wanted]).map(|entry| entry.plan.total()).sum::<u64>() > self.ceiling
            && let Some(oldest) = loaded.pop()
        {
            oldest.unload().await;
        }
        tracing::info!("loading {}", wanted.id);
        let shelf = self.clone();
        blocking(move || {
            shelf.entries[index].load(&shelf.options).map_err(|error| {
                tracing::error!("{error}");
                ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "engine_stopped", error)
            })
        })
        .await
    }
}
