//! Does a few things at once.

use std::sync::atomic::{AtomicUsize, Ordering};

use crate::Result;

const THREADS: usize = 4;

/// The results, in order. After a failure, what is under way ends and nothing more begins.
pub fn each_at_once<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> Result<R> + Sync) -> Result<Vec<R>> {
    let next = AtomicUsize::new(0);
    let worker = || {
        let mut results = Vec::new();
        loop {
            let nth = next.fetch_add(1, Ordering::Relaxed);
            let Some(item) = items.get(nth) else { return results };
            let result = work(item);
            if result.is_err() {
                next.fetch_max(items.len(), Ordering::Relaxed);
            }
            results.push((nth, result));
        }
    };
    let mut results = std::thread::scope(|scope| {
        // With fewer threads, it only takes longer.
        let spawn = |_| std::thread::Builder::new().spawn_scoped(scope, worker).ok();
        let others: Vec<_> = (1..THREADS.min(items.len())).filter_map(spawn).collect();
        let mut results = worker();
        results.extend(others.into_iter().flat_map(|thread| thread.join().expect("a worker does not panic")));
        results
    });
    results.sort_by_key(|(nth, _)| *nth);
    results.into_iter().map(|(_, result)| result).collect()
}
