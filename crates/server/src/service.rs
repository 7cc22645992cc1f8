//! What every protocol shares: the models being served, and the bridge from async code to them.

use std::sync::Arc;
use std::time::SystemTime;

use axum::http::StatusCode;
use futures_util::stream::{self, BoxStream, StreamExt};
use hf2q_engine::embed::{self, Answer, EmbedError, Embedder, Task};
use hf2q_engine::{Engine, Event, Generation, Refusal, Request};
use hf2q_library::{Named, ServedModels};

use crate::blocking::blocking;
use crate::error::ApiError;
use crate::exchange;
use crate::images::{Fetcher, RequestImages};
use crate::metrics::Metrics;
use crate::names;
use crate::trim::Trim;

pub(crate) struct Service {
    pub models: ServedModels,
    pub metrics: Metrics,
    pub started: u64,
    fetcher: Fetcher,
    /// Requests wait here for their turn to load a model, and take no thread. It is fair, so no model starves.
    loading: tokio::sync::Mutex<()>,
}

/// A chat model that stays loaded while this lives.
pub(crate) struct Generator {
    pub id: String,
    engine: Arc<Engine>,
    service: Arc<Service>,
}

/// A request as its protocol has read it, before its model is known.
pub(crate) struct Asked {
    pub request: Request,
    pub images: RequestImages,
    pub trims: Vec<Trim>,
}

impl From<Request> for Asked {
    fn from(request: Request) -> Self {
        Self { request, images: RequestImages::default(), trims: Vec::new() }
    }
}

/// Requests that were accepted. Dropping their events cancels them.
pub(crate) struct Accepted {
    /// Each request's prompt.
    pub prompts: Vec<Arc<[u32]>>,
    /// Each with the number of its choice, counted through the requests.
    pub events: BoxStream<'static, (usize, Event)>,
}

pub(crate) fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}

impl Service {
    pub fn new(models: ServedModels, fetcher: Fetcher) -> Self {
        Self {
            models,
            metrics: Metrics::new(),
            started: unix_time(),
            fetcher,
            loading: tokio::sync::Mutex::default(),
        }
    }

    /// The ids of the models that cannot answer.
    pub fn broken(&self) -> Vec<&str> {
        let generators =
            self.models.generators.models().iter().filter(|entry| !entry.is_sound()).map(|entry| &entry.id);
        let embedders = self.models.embedders.iter().filter(|served| !served.model.is_running());
        generators.chain(embedders.map(|served| &served.id)).map(String::as_str).collect()
    }

    /// Any name reaches the only chat model, and no name the first.
    pub async fn generator(self: Arc<Self>, name: Option<&str>) -> Result<Generator, ApiError> {
        let ids: Vec<_> = self.models.generators.models().iter().map(|model| model.id.as_str()).collect();
        let index = match (ids.len(), name) {
            (0, _) => return Err(self.wrong_kind("generates text", "Serve a chat model")),
            (1, _) | (_, None) => 0,
            (_, Some(name)) => *names::find(&ids, name)
                .first()
                .ok_or_else(|| ApiError::unknown_model(ids.iter().copied()))?,
        };
        exchange::current().note_model(ids[index]);
        Ok(Generator { id: ids[index].to_owned(), engine: self.engine(index).await?, service: self })
    }

    /// The model stays loaded while the result is held.
    async fn engine(self: &Arc<Self>, index: usize) -> Result<Arc<Engine>, ApiError> {
        if let Some(engine) = self.models.generators.models()[index].acquire() {
            return Ok(engine);
        }
        // A task of its own finishes the change even if this client leaves.
        let loaded = tokio::spawn(self.clone().load(index)).await;
        loaded.map_err(|error| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "internal_error", error))?
    }

    async fn load(self: Arc<Self>, index: usize) -> Result<Arc<Engine>, ApiError> {
        let _turn = self.loading.lock().await;
        if let Some(engine) = self.models.generators.models()[index].acquire() {
            return Ok(engine);
        }
        // In two steps, so that a server which stops while it makes room does not wait for the load.
        let pool = self.models.generators.clone();
        let failed = |error| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "internal_error", error);
        tokio::task::spawn_blocking(move || pool.make_room(index)).await.map_err(failed)?;
        let pool = self.models.generators.clone();
        tokio::task::spawn_blocking(move || pool.load(index)).await.map_err(failed)?.map_err(|error| {
            tracing::error!("{error}");
            ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "engine_stopped", error)
        })
    }

    /// Another model's vectors would spoil an index, so a name must be this model's, or name none. Scores are not kept,
    /// so any name reaches the only cross-encoder.
    pub fn embedder(&self, name: Option<&str>, reranks: bool) -> Result<&Named<Embedder>, ApiError> {
        let embedders = self.models.embedders.iter();
        let fitting: Vec<_> = embedders.filter(|served| served.model.reranks() == reranks).collect();
        match fitting[..] {
            [] if reranks => {
                Err(self.wrong_kind("reranks", "Add a cross-encoder with `--embedding-model MODEL`"))
            }
            [] => Err(self.wrong_kind("makes embeddings", "Add one with `--embedding-model MODEL`")),
            [only] if reranks || name.is_none_or(names::is_placeholder) => Ok(only),
            _ => {
                let ids: Vec<_> = fitting.iter().map(|served| served.id.as_str()).collect();
                match names::find(&ids, name.unwrap_or_default())[..] {
                    [index] => Ok(fitting[index]),
                    _ => Err(ApiError::unknown_model(ids.into_iter())),
                }
            }
        }
    }

    fn wrong_kind(&self, task: &str, remedy: &str) -> ApiError {
        let ids = self.models.ids().collect::<Vec<_>>().join("`, `");
        let message = format!("this server has no model that {task}, only `{ids}`. {remedy}");
        ApiError::new(StatusCode::BAD_REQUEST, "model_not_supported", message)
    }

    /// The id of the model that answered, and its answer. Dropping the future cancels the request.
    pub async fn embed(
        self: Arc<Self>,
        name: Option<String>,
        request: embed::Request,
    ) -> Result<(String, Answer), ApiError> {
        let reranks = matches!(request.task, Task::Rerank { .. });
        let param = if reranks { "documents" } else { "input" };
        let (sender, answer) = tokio::sync::oneshot::channel();
        let (id, _ticket) = blocking(move || {
            let Named { id, model } = self.embedder(name.as_deref(), reranks)?;
            let ticket = model.submit(request, move |answer| drop(sender.send(answer)));
            Ok((id.clone(), ticket.map_err(|fault| ApiError::embedding(fault, param))?))
        })
        .await?;
        let answer = answer.await.unwrap_or(Err(EmbedError::Stopped)).map_err(|fault| {
            tracing::error!("{fault}");
            ApiError::embedding(fault, param)
        })?;
        Ok((id, answer))
    }
}

impl Generator {
    /// Gives a request its images, and trims it as it asks. No image is fetched for a model that cannot see.
    pub async fn prepare(&self, asked: Asked, param: &'static str) -> Result<Request, ApiError> {
        let Asked { request, images, trims } = asked;
        if let Some(path) = images.first_path() {
            self.engine.sees().map_err(|fault| ApiError::takes_no_images(path, fault))?;
        }
        let request = Request { images: images.open(&self.service.fetcher).await?, ..request };
        if trims.is_empty() {
            return Ok(request);
        }
        self.ask(param, move |engine| {
            trims.iter().try_fold(request, |request, trim| trim.apply(engine, request))
        })
        .await
    }

    /// The ids that the model would read. Images count as their placeholders.
    pub async fn tokenize(&self, asked: Asked, param: &'static str) -> Result<Vec<u32>, ApiError> {
        let Request { prompt, images, .. } = self.prepare(asked, param).await?;
        self.ask(param, move |engine| engine.tokenize_with_images(prompt, &images)).await
    }

    pub fn context(&self) -> usize {
        self.engine.context()
    }

    /// `param` is the protocol's name for the prompt.
    pub async fn ask<T: Send + 'static>(
        &self,
        param: &'static str,
        work: impl FnOnce(&Engine) -> Result<T, Refusal> + Send + 'static,
    ) -> Result<T, ApiError> {
        let engine = self.engine.clone();
        blocking(move || work(&engine).map_err(|refusal| ApiError::refused(refusal, param))).await
    }

    pub async fn submit(
        &self,
        requests: Vec<Request>,
        choices: usize,
        param: &'static str,
    ) -> Result<Accepted, ApiError> {
        let each = move |engine: &Engine| {
            requests.into_iter().map(|request| engine.submit_choices(request, choices)).collect()
        };
        let accepted: Vec<Vec<Generation>> = self.ask(param, each).await?;
        let prompts = accepted.iter().map(|choices| choices[0].prompt.clone()).collect();
        let numbered = |(choice, Generation { prompt, mut events, .. })| {
            let mut meter = self.service.metrics.meter(&self.id, prompt.len());
            let engine = self.engine.clone();
            stream::poll_fn(move |context| events.poll_next(context)).map(move |event| {
                let _stays_loaded = &engine;
                meter.count(&event);
                (choice, event)
            })
        };
        Ok(Accepted {
            prompts,
            events: stream::select_all(accepted.into_iter().flatten().enumerate().map(numbered)).boxed(),
        })
    }
}
