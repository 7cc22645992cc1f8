//! The threads that run the routes, apart from the one that moves every client's bytes.
//! Invariant: that one parses and spells no body, so the health check is answered however busy these are.

use std::io;
use std::sync::Arc;

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use tokio::runtime::{Builder, Handle, Runtime};
use tokio::sync::{Semaphore, watch};
use tokio::task::JoinSet;

use crate::budget::{Hold, RequestBudget};
use crate::error::ApiError;
use crate::exchange::{self, Commons, Exchange};

/// They parse requests and spell replies. The cores belong to the model, so all these mostly sleep.
const ROUTE_THREADS: usize = 4;
const TOKENIZER_THREADS: usize = 12;
/// How many of those may work for large requests.
const LARGE_TURNS: usize = 4;
/// What every memory plan counts for requests, in its share for the process.
const PLANNED_BYTES: usize = 16 << 20;

pub(crate) struct RouteThreads {
    runtime: Runtime,
    pub commons: Arc<Commons>,
}

/// A reply that counts against the budget until its reader has taken all of it.
struct HeldBytes {
    bytes: Bytes,
    _hold: Hold,
}

impl AsRef<[u8]> for HeldBytes {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl RouteThreads {
    /// `request_room` is the memory that the models leave to requests.
    pub fn start(request_room: u64) -> io::Result<Self> {
        let runtime = Builder::new_multi_thread()
            .worker_threads(ROUTE_THREADS)
            .max_blocking_threads(TOKENIZER_THREADS)
            .enable_time()
            .build()?;
        let commons = Commons {
            budget: RequestBudget::new(PLANNED_BYTES + request_room as usize),
            large_turns: Arc::new(Semaphore::new(LARGE_TURNS)),
            is_ending: watch::Sender::new(false),
        };
        runtime.spawn(crate::heap::tend(commons.budget.clone(), request_room));
        Ok(Self { runtime, commons: Arc::new(commons) })
    }

    pub fn handle(&self) -> Handle {
        self.runtime.handle().clone()
    }
}

/// Wraps everything else, so that a request which is refused has its line too.
pub(crate) async fn track(State(commons): State<Arc<Commons>>, request: Request, next: Next) -> Response {
    let exchange = Exchange::new(commons, request.method(), request.uri().path());
    let response = exchange.clone().scope(next.run(request)).await;
    exchange.note_status(response.status().as_u16());
    if let Some(error) = response.extensions().get::<ApiError>() {
        exchange.note_failure(error.code);
    }
    response
}

/// Runs a route on the workers. It is dropped there if its client leaves, or if the server ends.
pub(crate) async fn run(State(workers): State<Handle>, request: Request, next: Next) -> Response {
    let exchange = exchange::current();
    let route = async { held(next.run(request).await).await };
    let mut task = JoinSet::new();
    task.spawn_on(exchange.clone().scope(route), &workers);
    tokio::select! {
        Some(joined) = task.join_next() => joined.map_err(ApiError::internal).into_response(),
        () = exchange.server_ends() => ApiError::server_ends().into_response(),
    }
}

/// A stream keeps its own count.
async fn held(response: Response) -> Response {
    if response.body().size_hint().exact().is_none() {
        return response;
    }
    let (head, body) = response.into_parts();
    let bytes = axum::body::to_bytes(body, usize::MAX).await.unwrap_or_default();
    let mut hold = exchange::current().new_hold();
    hold.add_anyway(bytes.len());
    Response::from_parts(head, Body::from(Bytes::from_owner(HeldBytes { bytes, _hold: hold })))
}
