//! Accepts connections, within limits on their number and on how slowly they may send.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, watch};
use tokio::time::{sleep, timeout};

use crate::exchange::Commons;
use crate::stall::StallGuard;

const MAX_CONNECTIONS: u64 = 4096;
/// The file handles that connections leave to models, the saved cache and downloads.
const OTHER_FILES: u64 = 256;
/// It also closes an idle connection, so it is longer than clients and proxies keep one.
const MAX_HEADER_TIME: Duration = Duration::from_secs(120);
const MAX_HEADER_BYTES: usize = 64 << 10;
/// Accepting fails while the process is out of file handles.
const RETRY: Duration = Duration::from_millis(100);
/// How long a reader may take nothing, once the system's buffers are full.
const MAX_STALL: Duration = Duration::from_secs(60);
/// While every place is taken, one more connection is asked to close this often.
const MAKING_ROOM: Duration = Duration::from_millis(2);
/// How long the errors that end the last requests have to reach their clients.
const LAST_WORDS: Duration = Duration::from_secs(1);

/// The connections that are open. One that is asked to close first finishes its request, if it has one.
pub(crate) struct Connections {
    most: u32,
    places: Arc<Semaphore>,
    /// Asks the oldest to close.
    crowded: Arc<Notify>,
    /// Asks them all.
    is_closing: watch::Sender<bool>,
}

impl Connections {
    fn new() -> Self {
        // Shells and launchd often allow only 256 or 1024 files, unless a program asks for more.
        let wanted = MAX_CONNECTIONS + OTHER_FILES;
        let files = rlimit::increase_nofile_limit(wanted).unwrap_or(wanted).min(wanted);
        let most = files.saturating_sub(OTHER_FILES).max(files / 2) as u32;
        let places = Arc::new(Semaphore::new(most as usize));
        Self { most, places, crowded: Arc::default(), is_closing: watch::Sender::new(false) }
    }

    /// Idle connections must not keep a new client out, so the oldest make room.
    async fn place(&self) -> OwnedSemaphorePermit {
        loop {
            if let Ok(place) = self.places.clone().try_acquire_owned() {
                return place;
            }
            self.crowded.notify_one();
            sleep(MAKING_ROOM).await;
        }
    }

    async fn accept(&self, listener: &TcpListener, router: &Router) {
        let Ok((stream, _)) = listener.accept().await else { return sleep(RETRY).await };
        let place = self.place().await;
        // Each token is a small write that should leave at once.
        drop(stream.set_nodelay(true));
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new()).header_read_timeout(MAX_HEADER_TIME).max_buf_size(MAX_HEADER_BYTES);
        let stream = TokioIo::new(StallGuard::new(stream, MAX_STALL));
        let connection = http.serve_connection(stream, TowerToHyperService::new(router.clone()));
        let crowded = self.crowded.clone();
        let mut is_closing = self.is_closing.subscribe();
        tokio::spawn(async move {
            let _place = place;
            let mut connection = pin!(connection);
            tokio::select! {
                biased;
                ended = &mut connection => return log_if_unreadable(ended),
                () = crowded.notified() => {}
                _ = is_closing.wait_for(|is_closing| *is_closing) => {}
            }
            connection.as_mut().graceful_shutdown();
            _ = connection.await;
        });
    }

    /// Gives requests this long to finish, and then ends those that are left with an error.
    pub async fn drain(self, time: Duration, commons: &Commons) {
        self.is_closing.send_replace(true);
        if timeout(time, self.places.acquire_many(self.most)).await.is_err() {
            commons.is_ending.send_replace(true);
            _ = timeout(LAST_WORDS, self.places.acquire_many(self.most)).await;
        }
    }
}

/// hyper answers a request whose head is not HTTP or is too large, so no route sees it.
fn log_if_unreadable(ended: hyper::Result<()>) {
    if let Err(error) = ended
        && error.is_parse()
    {
        let status = if error.is_parse_too_large() { 431 } else { 400 };
        tracing::info!("- - model=- status={status} error=unreadable_request");
    }
}

/// Returns the connections that are still open, and what `end` gave.
pub(crate) async fn accept_until<T>(
    listener: TcpListener,
    router: Router,
    end: impl Future<Output = T>,
) -> (Connections, T) {
    let open = Connections::new();
    let mut end = pin!(end);
    let ended = loop {
        tokio::select! {
            () = open.accept(&listener, &router) => {}
            ended = &mut end => break ended,
        }
    };
    (open, ended)
}
