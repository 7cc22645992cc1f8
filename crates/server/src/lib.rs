//! The HTTP server. Each protocol is one module that maps its requests onto the engine's request,
//! and the engine's events onto its replies.
//! Invariant: every route but the health checks is behind the key, and every route is behind the check of
//! `Host` and `Origin`, because both wrap the whole router.

mod anthropic;
mod blocking;
mod body;
mod budget;
mod content;
mod cost;
mod embeddings;
mod error;
mod exchange;
mod format;
mod guard;
mod heap;
mod images;
mod listen;
mod llama;
mod metrics;
mod models;
mod ollama;
mod openai;
mod openapi;
mod options;
mod page;
mod progress;
mod replica;
mod reply;
mod responses;
mod route;
mod router;
mod service;
mod signals;
mod stall;
mod status;
mod tokens;
mod toolbox;
mod trim;
mod unsupported;
mod workers;

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use hf2q_library::Library;

use crate::exchange::Commons;
use crate::guard::RequestGuard;
pub use crate::guard::{AccessPolicy, AllowedOrigin};
use crate::images::Fetcher;
pub use crate::images::ImageHost;
use crate::service::Service;
use crate::signals::Signals;
use crate::workers::RouteThreads;

/// It only moves bytes.
const IO_THREADS: usize = 1;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error(
        "cannot listen on {host}:{port}: {source}. Choose another `--host` or `--port`; port 0 picks a free one"
    )]
    Bind { host: String, port: u16, source: io::Error },
    #[error(
        "anyone who can reach {0} could use the model. Set `--auth-token`, or pass `--allow-unauthenticated`"
    )]
    Unguarded(String),
    #[error("the server failed: {0}")]
    Io(#[from] io::Error),
}

/// A port that is held but not yet answered, so that a busy port is found before the model loads.
pub struct Server {
    listener: TcpListener,
    address: SocketAddr,
    guard: RequestGuard,
    fetcher: Fetcher,
}

impl Server {
    pub fn bind(host: &str, port: u16, access: AccessPolicy) -> Result<Self, Error> {
        let failed = |source| Error::Bind { host: host.to_owned(), port, source };
        let addresses = std::net::ToSocketAddrs::to_socket_addrs(&(host.trim_matches(['[', ']']), port));
        let addresses: Vec<_> = addresses.map_err(failed)?.collect();
        let loopback = addresses.iter().all(|address| address.ip().is_loopback());
        if !loopback && access.auth_token.is_none() && !access.allows_unauthenticated {
            return Err(Error::Unguarded(host.to_owned()));
        }
        let listener = TcpListener::bind(&addresses[..]).map_err(failed)?;
        let address = listener.local_addr()?;
        let fetcher = Fetcher::new(&access.image_hosts);
        Ok(Self { address, listener, guard: RequestGuard::new(access, loopback), fetcher })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Serves until Ctrl-C or SIGTERM, and then for up to `drain` while requests finish. A second signal
    /// ends the process. `ready` is called once both requests and signals are heard.
    pub fn run(self, library: Arc<Library>, drain: Duration, ready: impl FnOnce()) -> Result<(), Error> {
        signals::exit_on_second_signal()?;
        self.block_on(library, async |listener, router, commons| {
            let mut signals = Signals::new()?;
            ready();
            let (open, ()) = listen::accept_until(listener, router, signals.any()).await;
            tracing::info!("stopping: running requests have {} seconds to finish", drain.as_secs());
            open.drain(drain, commons).await;
            Ok(())
        })
    }

    /// Serves until `work` returns, or until SIGTERM, which gives `None`. Ctrl-C is left to what `work` runs.
    pub fn run_beside<T: Send + 'static>(
        self,
        library: Arc<Library>,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<Option<T>, Error> {
        self.block_on(library, async |listener, router, _| {
            let mut signals = Signals::new()?;
            let (sender, done) = tokio::sync::oneshot::channel();
            std::thread::spawn(move || drop(sender.send(work())));
            let end = async {
                tokio::select! {
                    result = done => result.ok(),
                    () = signals.terminate() => None,
                }
            };
            let (_, result) = listen::accept_until(listener, router, end).await;
            Ok(result)
        })
    }

    fn block_on<T>(
        self,
        library: Arc<Library>,
        serve: impl AsyncFnOnce(tokio::net::TcpListener, axum::Router, &Commons) -> io::Result<T>,
    ) -> Result<T, Error> {
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(IO_THREADS).enable_all().build()?;
        let workers = RouteThreads::start(library.request_room())?;
        let service = Arc::new(Service::new(library.clone(), self.fetcher));
        let router = router::router(service.clone(), self.guard, &workers);
        self.listener.set_nonblocking(true)?;
        let result = runtime.block_on(async {
            serve(tokio::net::TcpListener::from_std(self.listener)?, router, &workers.commons).await
        });
        // Dropping the connections cancels their requests, so the engines can then stop at once.
        drop(runtime);
        drop(workers);
        library.close();
        Ok(result?)
    }
}
