//! The engine's events as one JSON reply, or as server-sent chunks.
//! Invariant: a refusal comes before the headers, so it is an HTTP error in both forms.

use std::convert::Infallible;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::response::sse::{self, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt, stream};
use hf2q_engine::{Event, Failure, Prompt, Summary};
use serde_json::{Value, json};

use super::options::Options;
use crate::error::ApiError;
use crate::service::{Service, unix_time};

const KEEP_ALIVE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Route {
    Chat,
    Completions,
}

struct Reply {
    route: Route,
    /// The fields that every chunk repeats.
    head: Value,
    prompt_tokens: usize,
    streams_usage: bool,
}

pub(super) async fn answer(
    service: Arc<Service>,
    route: Route,
    options: Options,
    prompt: Prompt,
) -> Result<Response, ApiError> {
    let (streamed, streams_usage) = (options.stream, options.streams_usage());
    let (prompt_param, id_prefix, object) = match route {
        Route::Chat if streamed => ("messages", "chatcmpl", "chat.completion.chunk"),
        Route::Chat => ("messages", "chatcmpl", "chat.completion"),
        Route::Completions => ("prompt", "cmpl", "text_completion"),
    };
    let id = format!("{id_prefix}-{:016x}", RandomState::new().hash_one(()));
    let head = json!({"id": id, "object": object, "created": unix_time(), "model": service.generator()?.id});
    let (prompt_tokens, events) = service.submit(options.into_request(prompt), prompt_param).await?;
    let reply = Reply { route, head, prompt_tokens, streams_usage };
    if streamed { Ok(reply.stream(events)) } else { reply.collect(events).await }
}

impl Reply {
    async fn collect(self, mut events: impl Stream<Item = Event> + Unpin) -> Result<Response, ApiError> {
        let mut whole = String::new();
        let summary = loop {
            match events.next().await.unwrap_or(Event::Failed(Failure::Stopped)) {
                Event::Token { text, .. } => whole += &text,
                Event::Finished(summary) => break summary,
                Event::Failed(failure) => return Err(failure.into()),
            }
        };
        let mut body = match self.route {
            Route::Chat => {
                let message = json!({"role": "assistant", "content": whole, "refusal": null});
                self.choice("message", message, Some(&summary))
            }
            Route::Completions => self.choice("text", whole.into(), Some(&summary)),
        };
        body["usage"] = self.usage(&summary);
        Ok(Json(body).into_response())
    }

    fn stream(self, events: impl Stream<Item = Event> + Send + 'static) -> Response {
        let role = json!({"role": "assistant", "content": ""});
        let opening = (self.route == Route::Chat).then(|| self.choice("delta", role, None));
        let chunks =
            stream::iter(opening).chain(events.flat_map(move |event| stream::iter(self.chunks(event))));
        let data = chunks.map(|chunk| chunk.to_string()).chain(stream::iter(["[DONE]".to_owned()]));
        let events = data.map(|data| Ok::<_, Infallible>(sse::Event::default().data(data)));
        let sse = Sse::new(events).keep_alive(KeepAlive::new().interval(KEEP_ALIVE).text("keep-alive"));
        // Without this, nginx holds the stream back until it ends.
        ([("x-accel-buffering", "no")], sse).into_response()
    }

    fn chunks(&self, event: Event) -> Vec<Value> {
        let chunk = |text: String, summary| match self.route {
            Route::Chat if text.is_empty() => self.choice("delta", json!({}), summary),
            Route::Chat => self.choice("delta", json!({"content": text}), summary),
            Route::Completions => self.choice("text", text.into(), summary),
        };
        match event {
            Event::Token { text, .. } if text.is_empty() => Vec::new(),
            Event::Token { text, .. } => vec![chunk(text, None)],
            Event::Finished(summary) => {
                let mut chunks = vec![chunk(String::new(), Some(&summary))];
                if self.streams_usage {
                    let mut last = self.head.clone();
                    (last["choices"], last["usage"]) = (json!([]), self.usage(&summary));
                    chunks.push(last);
                }
                chunks
            }
            Event::Failed(failure) => vec![ApiError::from(failure).body()],
        }
    }

    /// A reply or chunk whose one choice has `value` under `field`.
    fn choice(&self, field: &str, value: Value, summary: Option<&Summary>) -> Value {
        let finish_reason = summary.map(|summary| summary.reason.name());
        let mut body = self.head.clone();
        body["choices"] =
            json!([{"index": 0, field: value, "logprobs": null, "finish_reason": finish_reason}]);
        if self.streams_usage {
            body["usage"] = Value::Null;
        }
        body
    }

    fn usage(&self, summary: &Summary) -> Value {
        json!({
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": summary.generated,
            "total_tokens": self.prompt_tokens + summary.generated,
        })
    }
}
