//! What every protocol shares: the models being served, and the bridge from async code to them.

use std::sync::Arc;
use std::time::{Instant, SystemTime};

use axum::http::StatusCode;
use futures_util::{Stream, StreamExt, stream};
use hf2q_engine::embed::{self, Answer, Embedder, Fault, Task};
use hf2q_engine::{Engine, Event, Generation, Request};

use crate::error::ApiError;

/// A running model, and the name that clients know it by.
pub struct Served<M> {
    pub id: String,
    pub model: M,
}

#[derive(Default)]
pub struct Models {
    pub generator: Option<Served<Engine>>,
    /// Models that make embeddings, and cross-encoders.
    pub embedders: Vec<Served<Embedder>>,
}

impl Models {
    pub fn ids(&self) -> impl Iterator<Item = &str> {
        let generator = self.generator.iter().map(|served| served.id.as_str());
        generator.chain(self.embedders.iter().map(|served| served.id.as_str()))
    }
}

pub(crate) struct Service {
    pub models: Models,
    pub started: u64,
}

pub(crate) fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}

/// Runs work that would hold up the thread which moves every client's bytes.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    let joined = tokio::task::spawn_blocking(work).await;
    joined.map_err(|error| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "internal_error", error))?
}

impl Service {
    pub fn new(models: Models) -> Self {
        Self { models, started: unix_time() }
    }

    pub fn is_running(&self) -> bool {
        let Models { generator, embedders } = &self.models;
        generator.iter().all(|served| served.model.is_running())
            && embedders.iter().all(|served| served.model.is_running())
    }

    pub fn generator(&self) -> Result<&Served<Engine>, ApiError> {
        self.models.generator.as_ref().ok_or_else(|| self.wrong_kind("generates text", "Serve a chat model"))
    }

    /// Any name reaches the only model of its kind. Among several, a wrong guess would spoil an index.
    pub fn embedder(&self, name: Option<&str>, reranks: bool) -> Result<&Served<Embedder>, ApiError> {
        let embedders = self.models.embedders.iter();
        let fitting: Vec<_> = embedders.filter(|served| served.model.reranks() == reranks).collect();
        match fitting[..] {
            [] if reranks => {
                Err(self.wrong_kind("reranks", "Add a cross-encoder with `--embedding-model MODEL`"))
            }
            [] => Err(self.wrong_kind("makes embeddings", "Add one with `--embedding-model MODEL`")),
            [only] => Ok(only),
            _ => {
                let named = fitting.iter().find(|served| Some(served.id.as_str()) == name);
                named
                    .copied()
                    .ok_or_else(|| ApiError::unknown_model(fitting.iter().map(|served| served.id.as_str())))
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
        let (reranks, started) = (matches!(request.task, Task::Rerank { .. }), Instant::now());
        let param = if reranks { "documents" } else { "input" };
        let (sender, answer) = tokio::sync::oneshot::channel();
        let (id, _ticket) = blocking(move || {
            let Served { id, model } = self.embedder(name.as_deref(), reranks)?;
            let ticket = model.submit(request, move |answer| drop(sender.send(answer)));
            Ok((id.clone(), ticket.map_err(|fault| ApiError::embedding(fault, param))?))
        })
        .await?;
        let answer = answer.await.unwrap_or(Err(Fault::Stopped)).map_err(|fault| {
            tracing::error!("{fault}");
            ApiError::embedding(fault, param)
        })?;
        let (inputs, seconds) = (answer.vectors.len(), started.elapsed().as_secs_f64());
        tracing::info!("read {} tokens of {inputs} inputs in {seconds:.2} s", answer.tokens);
        Ok((id, answer))
    }

    /// The prompt's length and the request's events. Dropping them cancels it.
    pub async fn submit(
        self: Arc<Self>,
        request: Request,
        prompt_param: &'static str,
    ) -> Result<(usize, impl Stream<Item = Event> + Unpin + use<>), ApiError> {
        let Generation { prompt, mut events } = blocking(move || {
            self.generator()?
                .model
                .submit(request)
                .map_err(|refusal| ApiError::refused(refusal, prompt_param))
        })
        .await?;
        let prompt_tokens = prompt.len();
        let events = stream::poll_fn(move |context| events.poll_next(context));
        Ok((prompt_tokens, events.inspect(move |event| log(prompt_tokens, event))))
    }
}

/// Counts and times only: what people write never reaches the log.
fn log(prompt_tokens: usize, event: &Event) {
    match event {
        Event::Token { .. } => {}
        Event::Finished(summary) => tracing::info!("{}", summary.describe(prompt_tokens)),
        Event::Failed(failure) => tracing::error!("{failure}"),
    }
}
