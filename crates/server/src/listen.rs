//! Accepts connections, within limits on their number and on how slowly they may send, and hears signals.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

const MAX_CONNECTIONS: usize = 4096;
/// It also closes an idle connection, so it is longer than clients and proxies keep one.
const MAX_HEADER_TIME: Duration = Duration::from_secs(120);
const MAX_HEADER_BYTES: usize = 64 << 10;
/// Accepting fails while the process is out of file handles.
const RETRY: Duration = Duration::from_millis(100);

/// Returns the connections that are still open, and what `end` gave.
pub(crate) async fn accept_until<T>(
    listener: TcpListener,
    router: Router,
    end: impl Future<Output = T>,
) -> (GracefulShutdown, T) {
    let open = GracefulShutdown::new();
    let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(MAX_HEADER_TIME).max_buf_size(MAX_HEADER_BYTES);
    let accept = async || {
        let place = places.clone().acquire_owned().await;
        let Ok((stream, _)) = listener.accept().await else { return tokio::time::sleep(RETRY).await };
        // Each token is a small write that should leave at once.
        drop(stream.set_nodelay(true));
        let connection =
            open.watch(http.serve_connection(TokioIo::new(stream), TowerToHyperService::new(router.clone())));
        tokio::spawn(async move {
            _ = connection.await;
            drop(place);
        });
    };
    let mut end = std::pin::pin!(end);
    let ended = loop {
        tokio::select! {
            () = accept() => {}
            ended = &mut end => break ended,
        }
    };
    (open, ended)
}

/// While it lives, no signal that it hears ends the process.
#[cfg(unix)]
pub(crate) struct Signals {
    interrupt: tokio::signal::unix::Signal,
    terminate: tokio::signal::unix::Signal,
}

#[cfg(unix)]
impl Signals {
    pub fn new() -> io::Result<Self> {
        use tokio::signal::unix::{SignalKind, signal};
        Ok(Self { interrupt: signal(SignalKind::interrupt())?, terminate: signal(SignalKind::terminate())? })
    }

    pub async fn any(&mut self) {
        tokio::select! {
            _ = self.interrupt.recv() => {}
            _ = self.terminate.recv() => {}
        }
    }

    pub async fn terminate(&mut self) {
        self.terminate.recv().await;
    }
}

#[cfg(windows)]
pub(crate) struct Signals(tokio::signal::windows::CtrlC);

#[cfg(windows)]
impl Signals {
    pub fn new() -> io::Result<Self> {
        tokio::signal::windows::ctrl_c().map(Self)
    }

    pub async fn any(&mut self) {
        self.0.recv().await;
    }

    pub async fn terminate(&mut self) {
        std::future::pending().await
    }
}
