//! One request, from its arrival to its last byte: the memory that it holds, and its line in the log.
//! Like a tracing span, it goes with the task that serves the request.
//! Invariant: the line is written once, however the request ends, and holds nothing that people wrote to a model.

use std::fmt::Write;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use axum::http::Method;
use hf2q_engine::Summary;
use tokio::sync::{Semaphore, watch};

use crate::budget::{Hold, RequestBudget};
use crate::error::ApiError;

/// nginx's status for a client that left before its answer.
const CLIENT_LEFT: u16 = 499;
/// The most of a path or of a model's name that is logged.
const MAX_NAME_BYTES: usize = 120;

tokio::task_local! {
    static CURRENT: Arc<Exchange>;
}

/// What all requests share.
pub(crate) struct Commons {
    pub budget: Arc<RequestBudget>,
    /// Large requests take turns on the threads that tokenize.
    pub large_turns: Arc<Semaphore>,
    /// True once the server will wait no longer for requests to finish.
    pub is_ending: watch::Sender<bool>,
}

pub(crate) struct Exchange {
    pub commons: Arc<Commons>,
    pub arrived: Instant,
    route: String,
    /// It stays empty. The request's holds are its siblings.
    first_hold: Hold,
    record: Mutex<ExchangeRecord>,
}

#[derive(Default)]
struct ExchangeRecord {
    holds: Vec<Hold>,
    model: Option<String>,
    status: Option<u16>,
    /// An error's code, or another word for why it was cut short.
    failure: Option<&'static str>,
    summary: Option<Summary>,
    embedded_tokens: Option<usize>,
    is_routine: bool,
}

fn shortened(name: &str) -> String {
    name[..name.floor_char_boundary(MAX_NAME_BYTES)].escape_debug().to_string()
}

/// The request that this task serves.
pub(crate) fn current() -> Arc<Exchange> {
    CURRENT.get()
}

impl Exchange {
    pub fn new(commons: Arc<Commons>, method: &Method, path: &str) -> Arc<Self> {
        let route = format!("{} {}", shortened(method.as_str()), shortened(path));
        let first_hold = commons.budget.hold();
        Arc::new(Self { commons, arrived: Instant::now(), route, first_hold, record: Mutex::default() })
    }

    /// Makes it the [`current`] request of `work`.
    pub fn scope<F: Future>(self: Arc<Self>, work: F) -> impl Future<Output = F::Output> {
        CURRENT.scope(self, work)
    }

    fn record(&self) -> MutexGuard<'_, ExchangeRecord> {
        self.record.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn new_hold(&self) -> Hold {
        self.first_hold.sibling()
    }

    /// Keeps it until the request ends.
    pub fn keep(&self, hold: Hold) {
        self.record().holds.push(hold);
    }

    /// Holds this much more until the request ends, and waits for it if need be.
    pub async fn draw(&self, bytes: usize) -> Result<(), ApiError> {
        let mut hold = self.new_hold();
        hold.resize(bytes).await.map_err(ApiError::no_room_for_reply)?;
        self.keep(hold);
        Ok(())
    }

    pub fn held_bytes(&self) -> usize {
        self.record().holds.iter().map(Hold::bytes).sum()
    }

    /// Returns when the server ends the requests that are left.
    pub async fn server_ends(&self) {
        _ = self.commons.is_ending.subscribe().wait_for(|is_ending| *is_ending).await;
    }

    /// The name that the request gives, and later the id of the model that it means.
    pub fn note_model(&self, name: &str) {
        self.record().model = Some(shortened(name));
    }

    pub fn note_status(&self, status: u16) {
        self.record().status = Some(status);
    }

    pub fn note_failure(&self, code: &'static str) {
        self.record().failure = Some(code);
    }

    /// The first choice to finish gives the prompt and the times, and all add their tokens.
    pub fn note_summary(&self, summary: &Summary) {
        match &mut self.record().summary {
            Some(first) => {
                first.generated += summary.generated;
                first.drafted += summary.drafted;
                first.accepted += summary.accepted;
            }
            none => *none = Some(summary.clone()),
        }
    }

    /// For what the page asks of its own accord. Unless it fails, its line is at the debug level.
    pub fn note_routine(&self) {
        self.record().is_routine = true;
    }

    pub fn note_embedded(&self, tokens: usize) {
        self.record().embedded_tokens = Some(tokens);
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        let record = self.record();
        let model = record.model.as_deref().unwrap_or("-");
        let status = record.status.unwrap_or(CLIENT_LEFT);
        let seconds = self.arrived.elapsed().as_secs_f64();
        let mut line = format!("{} model={model} status={status} seconds={seconds:.3}", self.route);
        if let Some(failure) = record.failure {
            _ = write!(line, " error={failure}");
        }
        if let Some(summary) = &record.summary {
            _ = write!(line, ": {}", summary.describe());
        }
        if let Some(tokens) = record.embedded_tokens {
            _ = write!(line, ": read {tokens} tokens");
        }
        if record.is_routine && record.failure.is_none() {
            tracing::debug!("{line}");
        } else {
            tracing::info!("{line}");
        }
    }
}
