//! Spreads the host's work between two steps over the cores that a GPU leaves idle.

use std::sync::LazyLock;

use rayon::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};

const MOST_THREADS: usize = 16;

/// In rayon's global pool a step could wait behind a tokenizer's work.
static POOL: LazyLock<Option<ThreadPool>> = LazyLock::new(|| {
    let threads = std::thread::available_parallelism().ok()?.get().min(MOST_THREADS);
    ThreadPoolBuilder::new().num_threads(threads).build().ok()
});

/// The results of `work` on each item, in their order. Unless `in_parallel`, it all runs on this thread.
pub fn map<T: Send, R: Send>(
    items: Vec<T>,
    in_parallel: bool,
    work: impl Fn(T) -> R + Send + Sync,
) -> Vec<R> {
    if in_parallel
        && items.len() > 1
        && let Some(pool) = &*POOL
    {
        return pool.install(|| items.into_par_iter().map(work).collect());
    }
    items.into_iter().map(work).collect()
}
