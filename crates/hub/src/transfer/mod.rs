//! Fetches files, as a download into the cache or as a stream. In both, threads fetch and readers wait for them.

mod blob;
mod download;
mod remote;
mod stream;
pub mod weights;

use std::io;
use std::ops::Range;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use hf2q_formats::Error as FileError;

pub use self::blob::Blob;
pub use self::download::Download;
pub use self::remote::RemoteFile;
pub use self::stream::RangeStream;
use crate::http::CONNECTIONS;
use crate::scope::NetworkScope;
use crate::{Error, Result};

/// How often a whole file is fetched before a wrong hash is given up on.
const TRIES: usize = 3;
const REPORT_EVERY: Duration = Duration::from_millis(100);

/// How far a download has come, in bytes. The last report has `done == total`.
#[derive(Clone, Copy, Debug)]
pub struct DownloadProgress<'a> {
    pub name: &'a str,
    pub done: u64,
    pub total: u64,
}

pub type DownloadReporter<'a> = &'a (dyn Fn(DownloadProgress) + Sync);

/// A chunk of one of a transfer's files.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct ChunkId {
    file: usize,
    index: usize,
}

/// Some files on their way. Their bytes can be read before their hashes are known to be right.
pub trait Transfer: Send + Sync {
    /// Works as one connection, until [`Transfer::stop`].
    fn serve(&self);

    /// Waits for the bytes. After a failure, [`Transfer::verify`] has the reason.
    fn read(&self, file: usize, range: Range<u64>) -> Result<Vec<u8>, FileError>;

    /// Waits until these files have had the right hash. False, and sooner, if bytes that were read
    /// since the last call turned out to be wrong.
    fn verify(&self, files: &[usize]) -> Result<bool>;

    fn bytes_done(&self) -> u64;

    fn stop(&self);

    /// Stops, and makes those that wait for it fail.
    fn cancel(&self);
}

pub fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn wait<'a, T>(change: &Condvar, guard: MutexGuard<'a, T>) -> MutexGuard<'a, T> {
    change.wait(guard).unwrap_or_else(PoisonError::into_inner)
}

/// What a read gives once there is no point in going on.
fn called_off(name: &str) -> FileError {
    FileError::Read { path: name.into(), cause: io::Error::other("its download was called off") }
}

struct Stopper<'a>(&'a dyn Transfer);

impl Drop for Stopper<'_> {
    fn drop(&mut self) {
        self.0.stop();
    }
}

/// Runs the transfer, of `total` bytes, for as long as `work` takes.
pub fn during<T, E: From<Error>>(
    transfer: &Arc<dyn Transfer>,
    name: &str,
    total: u64,
    report: DownloadReporter,
    work: impl FnOnce() -> Result<T, E>,
) -> Result<T, E> {
    let cancelled = NetworkScope::current().cancelled;
    let is_cancelled = || cancelled.as_ref().is_some_and(|flag| flag.load(Ordering::Relaxed));
    if is_cancelled() {
        return Err(Error::Cancelled.into());
    }
    let _stopper = Stopper(&**transfer);
    // These are not joined: after a failure, one may still be waiting for a silent server.
    for _ in 0..CONNECTIONS {
        let transfer = Arc::clone(transfer);
        let started = std::thread::Builder::new().spawn(move || transfer.serve());
        started.map_err(|error| Error::network(name, format!("no thread can be started ({error})")))?;
    }
    let progress = |done| report(DownloadProgress { name, done, total });
    let output = std::thread::scope(|scope| {
        let (_until_dropped, ended) = channel::<()>();
        scope.spawn(move || {
            progress(transfer.bytes_done());
            while ended.recv_timeout(REPORT_EVERY) == Err(RecvTimeoutError::Timeout) {
                if is_cancelled() {
                    transfer.cancel();
                }
                progress(transfer.bytes_done());
            }
        });
        work()
    })?;
    progress(total);
    Ok(output)
}

/// Maps the items over several connections, in order, and starts no more after a failure.
pub fn in_parallel<T: Sync, R: Send>(items: &[T], map: impl Fn(&T) -> Result<R> + Sync) -> Result<Vec<R>> {
    let queue = Mutex::new(0..items.len());
    let results = Mutex::new(Vec::new());
    let next = || locked(&queue).next();
    std::thread::scope(|scope| {
        for _ in 0..CONNECTIONS.min(items.len()) {
            scope.spawn(|| {
                while let Some(index) = next() {
                    let result = map(&items[index]);
                    if result.is_err() {
                        *locked(&queue) = 0..0;
                    }
                    locked(&results).push((index, result));
                }
            });
        }
    });
    let mut results = std::mem::take(&mut *locked(&results));
    results.sort_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}
