//! Carries the engine's events to a client, as one JSON value or as server-sent events.
//! Invariant: a refusal comes before the headers, and after them a stream is never silent for long.

use std::convert::Infallible;
use std::fmt::Write;
use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::response::{IntoResponse, Response};
use futures_util::stream::{self, BoxStream, StreamExt};
use hf2q_engine::Event;
use serde_json::Value;
use tokio::time::{Instant, timeout_at};

use crate::error::ApiError;

const PULSE: Duration = Duration::from_secs(5);

/// One protocol's reply in the making.
pub(crate) trait ReplyWriter: Send + 'static {
    fn open(&mut self, frames: &mut Frames);

    /// Takes any event but `Failed`.
    fn take(&mut self, choice: usize, event: Event, frames: &mut Frames);

    /// Shows that the reply is still coming.
    fn pulse(&mut self, frames: &mut Frames);

    /// Ends a stream whose events have all come, or one that has failed.
    fn close(&mut self, failure: Option<ApiError>, frames: &mut Frames);

    /// The reply, once all events have come.
    fn whole(self) -> Value;
}

/// Events on their way out.
#[derive(Default)]
pub(crate) struct Frames(String);

impl Frames {
    pub fn data(&mut self, data: impl std::fmt::Display) {
        let _ = write!(self.0, "data: {data}\n\n");
    }

    /// Names the event by its `type`.
    pub fn typed(&mut self, event: &Value) {
        let _ = writeln!(self.0, "event: {}", event["type"].as_str().unwrap_or_default());
        self.data(event);
    }

    pub fn comment(&mut self, text: &str) {
        let _ = write!(self.0, ": {text}\n\n");
    }
}

pub(crate) fn new_id(prefix: &str) -> String {
    format!("{prefix}{:016x}{:08x}", RandomState::new().hash_one(0), RandomState::new().hash_one(1) as u32)
}

type ChoiceEvents = BoxStream<'static, (usize, Event)>;

pub(crate) async fn answer(
    mut writer: impl ReplyWriter,
    mut events: ChoiceEvents,
    is_streamed: bool,
) -> Result<Response, ApiError> {
    if is_streamed {
        return Ok(streamed(writer, events));
    }
    while let Some((choice, event)) = events.next().await {
        match event {
            Event::Failed(failure) => return Err(failure.into()),
            event => writer.take(choice, event, &mut Frames::default()),
        }
    }
    Ok(Json(writer.whole()).into_response())
}

/// A stream that opens and at once fails.
pub(crate) fn failed_stream(mut writer: impl ReplyWriter, error: ApiError) -> Response {
    let mut frames = Frames::default();
    writer.open(&mut frames);
    writer.close(Some(error), &mut frames);
    event_stream(frames.0.into())
}

fn streamed(mut writer: impl ReplyWriter, events: ChoiceEvents) -> Response {
    let mut opening = Frames::default();
    writer.open(&mut opening);
    let rest = stream::unfold(Some((writer, events)), async |state| {
        let (mut writer, mut events) = state?;
        let mut frames = Frames::default();
        let deadline = Instant::now() + PULSE;
        while frames.0.is_empty() {
            let failure = match timeout_at(deadline, events.next()).await {
                Ok(None) => None,
                Ok(Some((_, Event::Failed(failure)))) => Some(failure.into()),
                Ok(Some((choice, event))) => {
                    writer.take(choice, event, &mut frames);
                    continue;
                }
                Err(_) => {
                    writer.pulse(&mut frames);
                    continue;
                }
            };
            writer.close(failure, &mut frames);
            return Some((frames.0, None));
        }
        Some((frames.0, Some((writer, events))))
    });
    let opening = stream::iter(Some(opening.0).filter(|text| !text.is_empty()));
    event_stream(Body::from_stream(opening.chain(rest).map(Ok::<_, Infallible>)))
}

fn event_stream(body: Body) -> Response {
    // Without the last, nginx holds the stream back until it ends.
    let headers =
        [("content-type", "text/event-stream"), ("cache-control", "no-cache"), ("x-accel-buffering", "no")];
    (headers, body).into_response()
}
