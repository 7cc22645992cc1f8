//! What every protocol shares: the model being served, and the bridge from async code to its engine.

use std::sync::Arc;
use std::time::SystemTime;

use axum::http::StatusCode;
use futures_util::{Stream, StreamExt, stream};
use hf2q_engine::{Engine, Event, Generation, Request};

use crate::error::ApiError;

pub(crate) struct Service {
    pub engine: Engine,
    pub model_id: String,
    pub started: u64,
}

pub(crate) fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}

impl Service {
    pub fn new(engine: Engine, model_id: String) -> Self {
        Self { engine, model_id, started: unix_time() }
    }

    /// The prompt's length and the request's events. Dropping them cancels it.
    pub async fn submit(
        self: Arc<Self>,
        request: Request,
        prompt_param: &str,
    ) -> Result<(usize, impl Stream<Item = Event> + Unpin + use<>), ApiError> {
        let Generation { prompt, mut events } =
            tokio::task::spawn_blocking(move || self.engine.submit(request))
                .await
                .map_err(|error| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "internal_error", error))?
                .map_err(|refusal| ApiError::refused(refusal, prompt_param))?;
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
