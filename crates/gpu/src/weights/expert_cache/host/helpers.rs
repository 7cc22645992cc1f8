//! The threads that answer the card's requests. They spin while a step runs, and sleep otherwise.

use std::hint::spin_loop;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::balance::Balance;
use super::homes::{Homes, Portion, Worker};

/// More threads than these find no more bandwidth.
const MOST_THREADS: usize = 16;
/// How long they spin after a step, for the next one.
const LINGER: Duration = Duration::from_millis(1);
/// What a request and its answer take to cross the bus.
const LATENCY: Duration = Duration::from_micros(3);
/// Stamps come round again after millions of steps, so no cell may grow that old.
const CLEARING_STEPS: usize = 1 << 16;

pub struct Helpers {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
    balance: Mutex<Balance>,
    steps: AtomicUsize,
}

struct Shared {
    homes: Arc<Homes>,
    running_steps: AtomicUsize,
    is_closing: AtomicBool,
    efforts: Vec<Effort>,
}

/// What a thread has done since the last step began. Each has cache lines of its own.
#[derive(Default)]
#[repr(align(128))]
struct Effort {
    bytes: AtomicU64,
    nanoseconds: AtomicU64,
}

/// Keeps the threads awake.
pub struct Helping(Arc<Shared>);

impl Drop for Helping {
    fn drop(&mut self) {
        self.0.running_steps.fetch_sub(1, SeqCst);
    }
}

impl Helpers {
    /// `bus` is the bytes a second at which the card reads pinned memory.
    pub fn start(homes: Arc<Homes>, threads: usize, bus: f64) -> std::io::Result<Self> {
        let count = threads.min(MOST_THREADS);
        let shared = Arc::new(Shared {
            homes,
            running_steps: AtomicUsize::new(0),
            is_closing: AtomicBool::new(false),
            efforts: (0..count).map(|_| Effort::default()).collect(),
        });
        let balance = Mutex::new(Balance::new(bus));
        let mut helpers = Self { shared, threads: Vec::new(), balance, steps: AtomicUsize::new(0) };
        for nth in 0..count {
            let shared = helpers.shared.clone();
            let serve = move || shared.serve(Portion { nth, of: count });
            helpers.threads.push(thread::Builder::new().name("hf2q-misses".to_owned()).spawn(serve)?);
        }
        Ok(helpers)
    }

    /// Also returns the host's share of that step's misses.
    pub fn begin_step(&self) -> (usize, Option<Helping>) {
        let Shared { homes, efforts, running_steps, .. } = &*self.shared;
        let mut balance = self.balance.lock().unwrap_or_else(PoisonError::into_inner);
        let bytes: u64 = efforts.iter().map(|effort| effort.bytes.swap(0, Relaxed)).sum();
        let slowest = efforts.iter().map(|effort| effort.nanoseconds.swap(0, Relaxed)).max().unwrap_or(0);
        if bytes > 0 && slowest > 0 {
            balance.record_speed(1e9 * bytes as f64 / slowest as f64);
        }
        if homes.mailbox.take_lateness() {
            balance.record_lateness();
        }
        if self.steps.fetch_add(1, Relaxed) % CLEARING_STEPS == CLEARING_STEPS - 1 {
            homes.mailbox.clear();
        }
        let share = balance.next_share();
        if share == 0 {
            return (0, None);
        }
        running_steps.fetch_add(1, SeqCst);
        for thread in &self.threads {
            thread.thread().unpark();
        }
        (share, Some(Helping(self.shared.clone())))
    }
}

impl Drop for Helpers {
    fn drop(&mut self) {
        self.shared.is_closing.store(true, SeqCst);
        for thread in self.threads.drain(..) {
            thread.thread().unpark();
            _ = thread.join();
        }
    }
}

impl Shared {
    fn serve(&self, portion: Portion) {
        let mut worker = Worker::new(&self.homes, portion);
        let effort = &self.efforts[portion.nth];
        let mut last_stamp = 0;
        let mut idle_since = None;
        while !self.is_closing.load(Relaxed) {
            let request = self.homes.mailbox.latest();
            if request.stamp != last_stamp {
                last_stamp = request.stamp;
                let start = Instant::now();
                if let Some(bytes) = worker.answer(request) {
                    effort.bytes.fetch_add(bytes as u64, Relaxed);
                    effort.nanoseconds.fetch_add((start.elapsed() + LATENCY).as_nanos() as u64, Relaxed);
                    worker.read_ahead(request);
                }
            } else if self.running_steps.load(Relaxed) > 0 {
                idle_since = None;
            } else if idle_since.get_or_insert_with(Instant::now).elapsed() > LINGER {
                thread::park();
                idle_since = None;
            }
            spin_loop();
        }
    }
}
