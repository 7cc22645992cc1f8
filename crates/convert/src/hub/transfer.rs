//! What a download and a stream have in common: threads that fetch, and readers that wait for them.

use std::io;
use std::ops::Range;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hf2q_formats::Error as FileError;

use super::client::network;
use super::{CONNECTIONS, held};
use crate::{Progress, Report, Result, Stage};

/// How often a whole file is fetched before a wrong hash is given up on.
pub const TRIES: usize = 3;
const REPORT_EVERY: Duration = Duration::from_millis(100);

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
}

/// What a read gives once there is no point in going on.
pub fn called_off(name: &str) -> FileError {
    FileError::Read { path: name.into(), cause: io::Error::other("its download was called off") }
}

struct Stopper<'a>(&'a dyn Transfer);

impl Drop for Stopper<'_> {
    fn drop(&mut self) {
        self.0.stop();
    }
}

/// Runs the transfer, of `total` bytes, for as long as `work` takes.
pub fn during<T>(
    transfer: &Arc<dyn Transfer>,
    name: &str,
    total: u64,
    report: Report,
    work: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let _stopper = Stopper(&**transfer);
    // These are not joined: after a failure, one may still be waiting for a silent server.
    for _ in 0..CONNECTIONS {
        let transfer = Arc::clone(transfer);
        let started = std::thread::Builder::new().spawn(move || transfer.serve());
        started.map_err(|error| network(name, format!("no thread can be started ({error})")))?;
    }
    let progress = |done| report(Progress { stage: Stage::Download, name, done, total });
    std::thread::scope(|scope| {
        let (_until_dropped, ended) = channel::<()>();
        scope.spawn(move || {
            progress(transfer.bytes_done());
            while ended.recv_timeout(REPORT_EVERY) == Err(RecvTimeoutError::Timeout) {
                progress(transfer.bytes_done());
            }
        });
        work()
    })
    .inspect(|_| progress(total))
}

/// Maps the items over several connections, in order, and starts no more after a failure.
pub fn in_parallel<T: Sync, R: Send>(items: &[T], map: impl Fn(&T) -> Result<R> + Sync) -> Result<Vec<R>> {
    let (queue, results) = (Mutex::new(0..items.len()), Mutex::new(Vec::new()));
    let next = || held(&queue).next();
    std::thread::scope(|scope| {
        for _ in 0..CONNECTIONS.min(items.len()) {
            scope.spawn(|| {
                while let Some(index) = next() {
                    let result = map(&items[index]).inspect_err(|_| *held(&queue) = 0..0);
                    held(&results).push((index, result));
                }
            });
        }
    });
    let mut results = std::mem::take(&mut *held(&results));
    results.sort_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}
