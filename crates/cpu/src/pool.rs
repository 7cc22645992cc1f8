//! The compute threads. A token takes hundreds of short jobs, so workers spin briefly and then park.
//!
//! Invariant: a worker touches a job only between joining and leaving it, it can join only while the
//! job is open, and `broadcast` returns only when the job is closed and all have left. A worker that
//! is asleep or descheduled is therefore never waited for.

use std::cell::UnsafeCell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::memory::Disjoint;

/// Long enough to cover the sampling between two steps.
const SPIN: Duration = Duration::from_millis(1);

/// The word that describes the current job: the workers inside it, whether it is open, and its number.
const INSIDE: u64 = OPEN - 1;
const OPEN: u64 = 1 << 16;
const NEXT_JOB: u64 = OPEN << 1;

type ThreadWork<'a> = &'a (dyn Fn(usize) + Sync);

pub struct ThreadPool {
    shared: Arc<PoolState>,
    workers: Vec<JoinHandle<()>>,
    /// Plans that share the pool take turns.
    turn: Mutex<()>,
}

#[derive(Default)]
struct PoolState {
    word: AtomicU64,
    job: UnsafeCell<Option<ThreadWork<'static>>>,
    sleepers: AtomicUsize,
    panicked: AtomicBool,
    stopping: AtomicBool,
}

// SAFETY: `job` is written only while no job is open and no worker is inside, and read only from inside.
unsafe impl Sync for PoolState {}

impl ThreadPool {
    /// The caller is one of the `threads`. If the system refuses some, the rest do their work.
    pub fn new(threads: usize) -> Self {
        let shared = Arc::<PoolState>::default();
        let spawn = |thread: usize| {
            let shared = shared.clone();
            thread::Builder::new().name(format!("compute-{thread}")).spawn(move || shared.work(thread)).ok()
        };
        Self { workers: (1..threads).map_while(spawn).collect(), shared, turn: Mutex::new(()) }
    }

    pub fn threads(&self) -> usize {
        self.workers.len() + 1
    }

    /// Calls `work` once for each of `0..items`, with the scratch of the thread that took the item.
    pub fn for_each<T: Send + Sync>(
        &self,
        items: usize,
        scratch: &mut [T],
        work: impl Fn(&mut T, usize) + Sync,
    ) {
        if items <= 1 || self.workers.is_empty() {
            for item in 0..items {
                work(&mut scratch[0], item);
            }
            return;
        }
        let next = AtomicUsize::new(0);
        let scratch = Disjoint::new(scratch);
        self.broadcast(&|thread| {
            // SAFETY: each thread has its own number, and enters a job once.
            let scratch = unsafe { &mut scratch.part(thread, 1)[0] };
            while let item = next.fetch_add(1, Relaxed)
                && item < items
            {
                work(scratch, item);
            }
        });
    }

    /// Calls `work` for each run of `chunk` values, the last perhaps shorter, with its number.
    pub fn for_each_chunk<T: Send + Sync>(
        &self,
        values: &mut [T],
        chunk: usize,
        work: impl Fn(usize, &mut [T]) + Sync,
    ) {
        let len = values.len();
        let values = Disjoint::new(values);
        self.for_each(len.div_ceil(chunk), &mut [(); crate::MAX_THREADS], |(), item| {
            // SAFETY: each item is taken once, and chunks do not overlap.
            work(item, unsafe { values.part(item * chunk, chunk.min(len - item * chunk)) });
        });
    }

    /// Runs `job` here, and on each worker that arrives before it is finished here.
    fn broadcast(&self, job: ThreadWork) {
        let _turn = self.turn.lock().unwrap_or_else(PoisonError::into_inner);
        let shared = &*self.shared;
        // SAFETY: no worker is inside a job now, and none is left inside this one when we return,
        // even by a panic, so the reference is never used past its real lifetime.
        unsafe { *shared.job.get() = Some(std::mem::transmute::<ThreadWork, ThreadWork<'static>>(job)) };
        shared.word.fetch_add(NEXT_JOB + OPEN, SeqCst);
        if shared.sleepers.load(SeqCst) > 0 {
            self.wake();
        }
        let outcome = catch_unwind(AssertUnwindSafe(|| job(0)));
        shared.word.fetch_and(!OPEN, SeqCst);
        let mut spins = 0;
        while shared.word.load(Acquire) & INSIDE != 0 {
            pause(&mut spins);
        }
        let worker_panicked = shared.panicked.swap(false, Relaxed);
        outcome.unwrap_or_else(|panic| resume_unwind(panic));
        assert!(!worker_panicked, "a compute thread panicked");
    }

    fn wake(&self) {
        for worker in self.workers.iter() {
            worker.thread().unpark();
        }
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        self.shared.stopping.store(true, SeqCst);
        self.wake();
        for worker in self.workers.drain(..) {
            drop(worker.join());
        }
    }
}

impl PoolState {
    fn work(&self, thread: usize) {
        crate::cores::prefer_fast_cores();
        let mut last_job = 0;
        while let Some(job) = self.join_after(last_job) {
            last_job = job;
            // SAFETY: we are inside the job, so `broadcast` neither writes the slot nor returns.
            let job = unsafe { *self.job.get() }.expect("an open job has been stored");
            if catch_unwind(AssertUnwindSafe(|| job(thread))).is_err() {
                self.panicked.store(true, Relaxed);
            }
            self.word.fetch_sub(1, Release);
        }
    }

    /// Waits for a later job, joins it and returns its number. `None` when the pool is dropped.
    fn join_after(&self, last_job: u64) -> Option<u64> {
        let mut spins = 0;
        let mut idle_since = Instant::now();
        while !self.stopping.load(Relaxed) {
            let word = self.word.load(Relaxed);
            if word & OPEN != 0 && word / NEXT_JOB != last_job {
                if self.word.compare_exchange_weak(word, word + 1, Acquire, Relaxed).is_ok() {
                    return Some(word / NEXT_JOB);
                }
            } else if pause(&mut spins) && idle_since.elapsed() > SPIN {
                self.sleepers.fetch_add(1, SeqCst);
                if self.word.load(SeqCst) == word {
                    thread::park();
                }
                self.sleepers.fetch_sub(1, SeqCst);
                idle_since = Instant::now();
            }
        }
        None
    }
}

/// Spins, and now and then yields the core in case the thread that is awaited needs it. Says if it did.
fn pause(spins: &mut u32) -> bool {
    *spins = (*spins + 1) % 1024;
    if *spins == 0 {
        thread::yield_now()
    } else {
        std::hint::spin_loop()
    }
    *spins == 0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_item_runs_once_through_many_jobs_and_after_sleep() {
        let pool = ThreadPool::new(4);
        let mut counts = vec![0u32; 37];
        for round in 0..3000 {
            if round % 1000 == 0 {
                thread::sleep(5 * SPIN);
            }
            pool.for_each_chunk(&mut counts, 1 + round % 5, |_, chunk| {
                for count in chunk.iter_mut() {
                    *count += 1;
                }
            });
        }
        assert_eq!(counts, [3000; 37]);
    }

    #[test]
    fn a_sleeping_worker_wakes_and_its_panic_reaches_the_caller() {
        let pool = ThreadPool::new(2);
        thread::sleep(5 * SPIN);
        let both = std::sync::Barrier::new(2);
        let job = |thread: &mut usize, _| {
            both.wait();
            assert_eq!(*thread, 0);
        };
        assert!(catch_unwind(AssertUnwindSafe(|| pool.for_each(2, &mut [0, 1], job))).is_err());
        let mut values = [0, 0];
        pool.for_each_chunk(&mut values, 1, |index, value| value[0] = index + 1);
        assert_eq!(values, [1, 2]);
    }
}
