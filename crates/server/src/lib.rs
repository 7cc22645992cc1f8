//! The HTTP server. Each protocol is one module that maps its requests onto the engine's request,
//! and the engine's events onto its replies.
//! Invariant: every route but `/health` is behind the key, and every route is behind the check of
//! `Host` and `Origin`, because both wrap the whole router.

mod body;
mod embeddings;
mod error;
mod guard;
mod openai;
mod service;

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::http::{Method, StatusCode, Uri};
use axum::routing::get;
use axum::serve::ListenerExt;
use axum::{Json, Router, middleware};
use hf2q_engine::Engine;
use serde_json::{Value, json};

use crate::error::ApiError;
pub use crate::guard::{Access, AllowedOrigin};
use crate::guard::{Guard, HEALTH};
use crate::service::Service;
pub use crate::service::{Models, Served};

/// How long running requests may go on after a signal to stop.
const DRAIN: Duration = Duration::from_secs(5);
/// The cores belong to the model: these only move bytes, and tokenize.
const IO_THREADS: usize = 1;
const TOKENIZER_THREADS: usize = 4;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "cannot listen on {host}:{port}: {source}. Choose another `--host` or `--port`; port 0 picks a free one"
    )]
    Bind { host: String, port: u16, source: io::Error },
    #[error("the server failed: {0}")]
    Io(#[from] io::Error),
}

/// A port that is held but not yet answered, so that a busy port is found before the model loads.
pub struct Server {
    listener: TcpListener,
    address: SocketAddr,
    guard: Guard,
}

impl Server {
    pub fn bind(host: &str, port: u16, access: Access) -> Result<Self, Error> {
        let listener = TcpListener::bind((host.trim_matches(['[', ']']), port))
            .map_err(|source| Error::Bind { host: host.to_owned(), port, source })?;
        let address = listener.local_addr()?;
        let loopback = address.ip().is_loopback();
        if !loopback && access.auth_token.is_none() {
            tracing::warn!(
                "anyone who can reach {address} can use the model. Set `--auth-token` to require a key"
            );
        }
        Ok(Self { listener, address, guard: Guard::new(access, loopback) })
    }

    /// As [`Server::run_models`], for one model that generates text.
    pub fn run(self, engine: Engine, model_id: String, ready: impl FnOnce(&str)) -> Result<(), Error> {
        self.run_models(
            Models { generator: Some(Served { id: model_id, model: engine }), ..Models::default() },
            ready,
        )
    }

    /// Serves until Ctrl-C or SIGTERM. `ready` gets the URL once both requests and signals are heard.
    pub fn run_models(self, models: Models, ready: impl FnOnce(&str)) -> Result<(), Error> {
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(IO_THREADS)
            .max_blocking_threads(TOKENIZER_THREADS)
            .enable_all()
            .build()?;
        let service = Arc::new(Service::new(models));
        let result = runtime.block_on(self.serve(service.clone(), ready));
        // Dropping the connections cancels their requests, so the engine can then stop at once.
        drop(runtime);
        result
    }

    async fn serve(self, service: Arc<Service>, ready: impl FnOnce(&str)) -> Result<(), Error> {
        let mut stop_signal = stop_signals()?;
        self.listener.set_nonblocking(true)?;
        // Each token is a small write that should leave at once.
        let listener =
            tokio::net::TcpListener::from_std(self.listener)?.tap_io(|stream| drop(stream.set_nodelay(true)));
        let (drain, draining) = tokio::sync::oneshot::channel::<()>();
        let serving = axum::serve(listener, router(service, self.guard))
            .with_graceful_shutdown(async { drop(draining.await) });
        let serving = tokio::spawn(serving.into_future());
        ready(&format!("http://{}", self.address));

        stop_signal().await;
        tracing::info!("stopping: running requests have {} seconds to finish", DRAIN.as_secs());
        drop(drain);
        tokio::select! {
            _ = tokio::time::timeout(DRAIN, serving) => {}
            () = stop_signal() => {}
        }
        Ok(())
    }
}

#[cfg(unix)]
fn stop_signals() -> io::Result<impl AsyncFnMut()> {
    use tokio::signal::unix::{SignalKind, signal};
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    Ok(async move || {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}

#[cfg(windows)]
fn stop_signals() -> io::Result<impl AsyncFnMut()> {
    let mut interrupt = tokio::signal::windows::ctrl_c()?;
    Ok(async move || {
        interrupt.recv().await;
    })
}

fn router(service: Arc<Service>, guard: Guard) -> Router {
    let routes = Router::new()
        .route(HEALTH, get(health))
        .merge(openai::routes())
        .merge(embeddings::routes())
        .fallback(unknown_route)
        .method_not_allowed_fallback(wrong_method)
        .with_state(service);
    Router::new()
        .fallback_service(routes)
        .layer(middleware::from_fn_with_state(Arc::new(guard), guard::check))
}

async fn health(State(service): State<Arc<Service>>) -> Result<Json<Value>, ApiError> {
    if service.is_running() { Ok(Json(json!({"status": "ok"}))) } else { Err(ApiError::stopped()) }
}

async fn unknown_route(method: Method, uri: Uri) -> ApiError {
    let message = format!(
        "there is no route {method} {}. Use /v1/chat/completions, /v1/completions, /v1/embeddings, \
         /v1/rerank or /v1/models",
        uri.path()
    );
    ApiError::new(StatusCode::NOT_FOUND, "unknown_url", message)
}

async fn wrong_method(method: Method, uri: Uri) -> ApiError {
    let message = format!("{} does not take {method}. The `Allow` header lists what it takes", uri.path());
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", message)
}
