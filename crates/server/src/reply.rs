//! Carries the engine's events to a client: as one JSON value, as server-sent events, or as lines of JSON.
//! Invariant: a refusal comes before the headers, and after them a stream is never silent for long. Events are taken
//! as fast as they come, whatever the reader does, so a reply that is complete holds no model.

use std::convert::Infallible;
use std::fmt::Write;
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::response::{IntoResponse, Response};
use futures_util::stream::{self, BoxStream, StreamExt};
use hf2q_engine::Event;
use serde::{Serialize, Serializer};
use serde_json::Value;
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout_at};

use crate::budget::Hold;
use crate::cost;
use crate::error::ApiError;
use crate::exchange::{self, Exchange};

pub(crate) const PULSE: Duration = Duration::from_secs(5);
pub(crate) const EVENT_STREAM: &str = "text/event-stream";
pub(crate) const JSON_LINES: &str = "application/x-ndjson";

/// One protocol's reply in the making.
pub(crate) trait ReplyWriter: Send + 'static {
    const STREAM_TYPE: &str = EVENT_STREAM;

    fn open(&mut self, frames: &mut Frames);

    /// Takes any event but `Failed`.
    fn take(&mut self, choice: usize, event: Event, frames: &mut Frames);

    /// Whether it wants no more events, by a rule of its protocol that the engine does not know.
    fn is_ended_early(&self) -> bool {
        false
    }

    /// Shows that the reply is still coming.
    fn pulse(&mut self, frames: &mut Frames);

    /// Ends a stream whose events have all come, or one that has failed.
    fn close(&mut self, failure: Option<ApiError>, frames: &mut Frames);

    /// The reply, once all events have come.
    fn whole(self) -> impl Serialize;
}

/// Events on their way out. Those of a reply that is not streamed go nowhere.
pub(crate) struct Frames(Option<String>);

impl Frames {
    pub fn streamed() -> Self {
        Self(Some(String::new()))
    }

    pub fn is_streamed(&self) -> bool {
        self.0.is_some()
    }

    fn write_json(&mut self, before: &str, value: &impl Serialize, after: &str) {
        if let Some(text) = &mut self.0 {
            text.extend([before, &serde_json::to_string(value).expect("a reply's keys are strings"), after]);
        }
    }

    fn write(&mut self, words: std::fmt::Arguments) {
        if let Some(text) = &mut self.0 {
            _ = text.write_fmt(words);
        }
    }

    pub fn data(&mut self, data: &impl Serialize) {
        self.write_json("data: ", data, "\n\n");
    }

    /// OpenAI's last event, which is not JSON.
    pub fn done(&mut self) {
        self.write(format_args!("data: [DONE]\n\n"));
    }

    /// Names the event by its `type`.
    pub fn typed(&mut self, event: &Value) {
        self.write(format_args!("event: {}\n", event["type"].as_str().unwrap_or_default()));
        self.data(event);
    }

    pub fn comment(&mut self, text: &str) {
        self.write(format_args!(": {text}\n\n"));
    }

    pub fn line(&mut self, value: &impl Serialize) {
        self.write_json("", value, "\n");
    }

    fn into_text(self) -> String {
        self.0.unwrap_or_default()
    }
}

/// A list whose items become JSON one at a time. Scores take ten times the memory as JSON values.
pub(crate) struct LazyList<T>(pub Arc<Vec<T>>, pub fn(&T) -> Value);

impl<T> Serialize for LazyList<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.iter().map(self.1))
    }
}

pub(crate) fn new_id(prefix: &str) -> String {
    format!("{prefix}{:016x}{:08x}", RandomState::new().hash_one(0), RandomState::new().hash_one(1) as u32)
}

type ChoiceEvents = BoxStream<'static, (usize, Event)>;

/// A writer, and the memory of what it has been given.
struct Transcript<W> {
    writer: W,
    hold: Hold,
    exchange: Arc<Exchange>,
}

impl<W: ReplyWriter> Transcript<W> {
    fn take(&mut self, choice: usize, event: Event, frames: &mut Frames) -> Result<(), ApiError> {
        match &event {
            Event::Failed(failure) => return Err(failure.clone().into()),
            Event::Finished(summary) => self.exchange.note_summary(summary),
            _ => {}
        }
        let bytes = cost::of_event(&event, frames.is_streamed());
        self.hold.try_add(bytes).map_err(ApiError::no_room_for_reply)?;
        self.writer.take(choice, event, frames);
        Ok(())
    }
}

pub(crate) async fn answer<W: ReplyWriter>(
    writer: W,
    mut events: ChoiceEvents,
    is_streamed: bool,
) -> Result<Response, ApiError> {
    let exchange = exchange::current();
    let mut transcript = Transcript { writer, hold: exchange.new_hold(), exchange };
    if is_streamed {
        let (outbox, response) = Outbox::open(W::STREAM_TYPE);
        tokio::spawn(write_stream(transcript, events, outbox));
        return Ok(response);
    }
    while !transcript.writer.is_ended_early()
        && let Some((choice, event)) = events.next().await
    {
        transcript.take(choice, event, &mut Frames(None))?;
    }
    drop(events);
    transcript.exchange.keep(transcript.hold);
    Ok(Json(transcript.writer.whole()).into_response())
}

/// A stream that opens and at once fails.
pub(crate) fn failed_stream<W: ReplyWriter>(mut writer: W, error: ApiError) -> Response {
    exchange::current().note_failure(error.code);
    let mut frames = Frames::streamed();
    writer.open(&mut frames);
    writer.close(Some(error), &mut frames);
    stream_response(W::STREAM_TYPE, frames.into_text().into())
}

async fn write_stream(mut transcript: Transcript<impl ReplyWriter>, events: ChoiceEvents, outbox: Outbox) {
    let exchange = transcript.exchange.clone();
    let writing = write_events(&mut transcript, events, &outbox);
    let Some(written) = outbox.unless_cut_short(&exchange, writing).await else { return };
    let mut frames = Frames::streamed();
    transcript.writer.close(written.err(), &mut frames);
    outbox.send(frames);
}

async fn write_events(
    transcript: &mut Transcript<impl ReplyWriter>,
    mut events: ChoiceEvents,
    outbox: &Outbox,
) -> Result<(), ApiError> {
    let mut frames = Frames::streamed();
    transcript.writer.open(&mut frames);
    loop {
        outbox.try_send(frames)?;
        if transcript.writer.is_ended_early() {
            return Ok(());
        }
        frames = Frames::streamed();
        let deadline = Instant::now() + PULSE;
        while frames.0.as_ref().is_some_and(String::is_empty) {
            match timeout_at(deadline, events.next()).await {
                Ok(Some((choice, event))) => transcript.take(choice, event, &mut frames)?,
                Ok(None) => return Ok(()),
                Err(_) => {
                    transcript.writer.pulse(&mut frames);
                    break;
                }
            }
        }
    }
}

/// The frames that a reader has not yet taken, which count against the budget.
pub(crate) struct Outbox {
    sender: mpsc::UnboundedSender<String>,
    backlog: Arc<Mutex<Hold>>,
}

fn locked(backlog: &Mutex<Hold>) -> MutexGuard<'_, Hold> {
    backlog.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Outbox {
    /// Also gives the response that carries its frames.
    pub fn open(content_type: &'static str) -> (Self, Response) {
        let (sender, mut receiver) = mpsc::unbounded_channel::<String>();
        // A backlog is the reader's doing, and does not make the request too large.
        let backlog = Arc::new(Mutex::new(exchange::current().commons.budget.hold()));
        let outbox = Self { sender, backlog: backlog.clone() };
        let taken = stream::poll_fn(move |context| receiver.poll_recv(context)).map(move |text| {
            locked(&backlog).release(text.capacity());
            Ok::<_, Infallible>(text)
        });
        (outbox, stream_response(content_type, Body::from_stream(taken)))
    }

    /// Fails if the reader is too far behind.
    pub fn try_send(&self, frames: Frames) -> Result<(), ApiError> {
        let text = frames.into_text();
        locked(&self.backlog).try_add(text.capacity()).map_err(|_| ApiError::reader_too_slow())?;
        _ = self.sender.send(text);
        Ok(())
    }

    /// For a stream's last frames, which always go.
    pub fn send(self, frames: Frames) {
        let text = frames.into_text();
        locked(&self.backlog).add_anyway(text.capacity());
        _ = self.sender.send(text);
    }

    /// Runs `writing` until it ends, or the server does. Gives `None` if the reader has left.
    pub async fn unless_cut_short(
        &self,
        exchange: &Exchange,
        writing: impl Future<Output = Result<(), ApiError>>,
    ) -> Option<Result<(), ApiError>> {
        let written = tokio::select! {
            written = writing => written,
            () = exchange.server_ends() => Err(ApiError::server_ends()),
            () = self.sender.closed() => {
                exchange.note_failure("client_left");
                return None;
            }
        };
        if let Err(error) = &written {
            exchange.note_failure(error.code);
        }
        Some(written)
    }
}

fn stream_response(content_type: &'static str, body: Body) -> Response {
    // Without the last, nginx holds the stream back until it ends.
    let headers =
        [("content-type", content_type), ("cache-control", "no-cache"), ("x-accel-buffering", "no")];
    (headers, body).into_response()
}
