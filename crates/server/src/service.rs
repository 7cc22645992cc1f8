//! What every protocol shares: the models being served, and the bridge from async code to them.

use std::ops::Deref;
use std::sync::Arc;
use std::time::SystemTime;

use futures_util::stream::{self, BoxStream, StreamExt};
use hf2q_engine::embed::{self, Answer, EmbedError, Task};
use hf2q_engine::{Engine, Event, Generation, Prompt, Prompter, Refusal, Request};
use hf2q_library::{KeepAlive, Lease, Library, LibraryModel, ModelTask};

use crate::blocking::blocking;
use crate::error::ApiError;
use crate::images::{Fetcher, RequestImages};
use crate::metrics::Metrics;
use crate::models::Models;
use crate::trim::Trim;
use crate::{cost, exchange};

pub(crate) struct Service {
    pub models: Models,
    pub metrics: Metrics,
    pub started: u64,
    fetcher: Fetcher,
}

/// A chat model's tokenizer and template.
pub(crate) struct PromptReader {
    pub id: String,
    prompter: Lease<Prompter>,
    service: Arc<Service>,
}

/// A chat model that stays loaded while this lives. It has the methods of its reader too.
pub(crate) struct Generator {
    reader: PromptReader,
    engine: Lease<Engine>,
}

impl Deref for Generator {
    type Target = PromptReader;

    fn deref(&self) -> &PromptReader {
        &self.reader
    }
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

/// A request that was accepted. Dropping its events cancels it.
pub(crate) struct Accepted {
    /// The first prompt's ids.
    pub prompt: Arc<[u32]>,
    /// Each with the number of its choice, counted through the prompts.
    pub events: BoxStream<'static, (usize, Event)>,
}

pub(crate) fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}

impl Service {
    pub fn new(library: Arc<Library>, fetcher: Fetcher) -> Self {
        Self { models: Models::new(library), metrics: Metrics::new(), started: unix_time(), fetcher }
    }

    pub async fn model_for(
        &self,
        name: Option<&str>,
        task: ModelTask,
    ) -> Result<Arc<LibraryModel>, ApiError> {
        let model = self.models.find(name, Some(task)).await?;
        exchange::current().note_model(&model.id);
        Ok(model)
    }

    pub async fn generator(self: Arc<Self>, name: Option<&str>) -> Result<Generator, ApiError> {
        let model = self.model_for(name, ModelTask::Generate).await?;
        self.generator_of(&model, None).await
    }

    pub async fn generator_of(
        self: Arc<Self>,
        model: &Arc<LibraryModel>,
        keep_alive: Option<KeepAlive>,
    ) -> Result<Generator, ApiError> {
        let engine = self.models.engine(model, keep_alive).await?;
        let reader = PromptReader { id: model.id.clone(), prompter: engine.on_prompter(), service: self };
        Ok(Generator { reader, engine })
    }

    /// This loads no weights.
    pub async fn reader(self: Arc<Self>, name: Option<&str>) -> Result<PromptReader, ApiError> {
        let model = self.model_for(name, ModelTask::Generate).await?;
        Ok(PromptReader {
            id: model.id.clone(),
            prompter: self.models.prompter(&model).await?,
            service: self,
        })
    }

    /// Dropping the future cancels the request.
    pub async fn embed(
        &self,
        model: &Arc<LibraryModel>,
        keep_alive: Option<KeepAlive>,
        request: embed::Request,
    ) -> Result<Answer, ApiError> {
        let reranks = matches!(request.task, Task::Rerank { .. });
        let param = if reranks { "documents" } else { "input" };
        let (sender, answer) = tokio::sync::oneshot::channel();
        let embedder = self.models.embedder(model, keep_alive).await?;
        let exchange = exchange::current();
        exchange.draw(cost::of_embeddings(&request.task, embedder.width())).await?;
        let submitter = embedder.clone();
        let _ticket = blocking(move || {
            let ticket = submitter.submit(request, move |answer| drop(sender.send(answer)));
            ticket.map_err(|fault| ApiError::embedding(fault, param))
        })
        .await?;
        let answer = answer.await.unwrap_or(Err(EmbedError::Stopped)).map_err(|fault| {
            tracing::error!("{fault}");
            ApiError::embedding(fault, param)
        })?;
        exchange.note_embedded(answer.tokens);
        Ok(answer)
    }
}

impl PromptReader {
    /// Gives a request its images, and trims it as it asks. No image is fetched for a model that cannot see.
    pub async fn prepare(&self, asked: Asked, param: &'static str) -> Result<Request, ApiError> {
        let Asked { request, images, trims } = asked;
        if let Some(path) = images.first_path() {
            self.prompter.sees().map_err(|fault| ApiError::takes_no_images(path, fault))?;
        }
        let request = Request { images: images.open(&self.service.fetcher).await?, ..request };
        if trims.is_empty() {
            return Ok(request);
        }
        self.ask(param, move |prompter| {
            trims.iter().try_fold(request, |request, trim| trim.apply(prompter, request))
        })
        .await
    }

    /// The ids that the model would read. Images count as their placeholders.
    pub async fn tokenize(&self, asked: Asked, param: &'static str) -> Result<Vec<u32>, ApiError> {
        let Request { prompt, images, .. } = self.prepare(asked, param).await?;
        self.ask(param, move |prompter| prompter.tokenize_with_images(prompt, &images)).await
    }

    pub fn context(&self) -> usize {
        self.prompter.context()
    }

    /// `param` is the protocol's name for the prompt.
    pub async fn ask<T: Send + 'static>(
        &self,
        param: &'static str,
        work: impl FnOnce(&Prompter) -> Result<T, Refusal> + Send + 'static,
    ) -> Result<T, ApiError> {
        let prompter = self.prompter.clone();
        blocking(move || work(&prompter).map_err(|refusal| ApiError::refused(refusal, param))).await
    }
}

impl Generator {
    pub async fn submit(
        &self,
        mut request: Request,
        choices: usize,
        param: &'static str,
    ) -> Result<Accepted, ApiError> {
        let prompt = std::mem::take(&mut request.prompt);
        self.submit_batch(request, vec![prompt], choices, param).await
    }

    /// The `prompts` take the place of the request's own, and share the rest of it.
    pub async fn submit_batch(
        &self,
        request: Request,
        prompts: Vec<Prompt>,
        choices: usize,
        param: &'static str,
    ) -> Result<Accepted, ApiError> {
        let engine = self.engine.clone();
        let generations = self.ask(param, move |_| engine.submit_batch(request, prompts, choices)).await?;
        let prompt = generations.first().map(|first| first.prompt.clone()).unwrap_or_default();
        let numbered = |(choice, Generation { prompt, mut events, .. })| {
            let mut meter = self.service.metrics.meter(&self.id, prompt.len());
            let engine = self.engine.clone();
            stream::poll_fn(move |context| events.poll_next(context)).map(move |event| {
                let _stays_loaded = &engine;
                meter.count(&event);
                (choice, event)
            })
        };
        let events = stream::select_all(generations.into_iter().enumerate().map(numbered)).boxed();
        Ok(Accepted { prompt, events })
    }
}
