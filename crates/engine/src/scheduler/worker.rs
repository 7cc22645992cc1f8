//! The thread that owns a model, and plans it again when its device is lost or a step panics.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crate::decode::job::Job;
use crate::scheduler::{Load, Scheduler};
use crate::stepper::Stepper;
use crate::{Error, Refusal};

/// Past this many faults with no good step between them, planning again will not help.
const MOST_FAULTS: usize = 3;
/// How often an idle worker hands the disk more.
const SAVING: Duration = Duration::from_millis(1);

pub(crate) struct Worker {
    jobs: Option<mpsc::Sender<Job>>,
    thread: Option<JoinHandle<()>>,
    load: Arc<Mutex<Load>>,
}

impl Worker {
    pub fn start<M: Stepper + Send + 'static>(
        scheduler: Scheduler<M>,
        plan_again: impl Fn() -> Result<Scheduler<M>, Error> + Send + 'static,
    ) -> Self {
        let (jobs, arrivals) = mpsc::channel();
        let load = Arc::new(Mutex::new(scheduler.load()));
        let shown = load.clone();
        let thread = thread::spawn(move || {
            if let Err(error) = work(scheduler, plan_again, &arrivals, &shown) {
                tracing::error!("the engine cannot go on: {error}");
            }
        });
        Self { jobs: Some(jobs), thread: Some(thread), load }
    }

    pub fn send(&self, job: Job) -> Result<(), Refusal> {
        let jobs = self.jobs.as_ref().ok_or(Refusal::Stopped)?;
        jobs.send(job).map_err(|_| Refusal::Stopped)
    }

    pub fn load(&self) -> Load {
        *self.load.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn is_running(&self) -> bool {
        self.thread.as_ref().is_some_and(|thread| !thread.is_finished())
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // The closed channel is what tells the thread to stop. A panic there was already printed.
        self.jobs = None;
        if let Some(thread) = self.thread.take() {
            drop(thread.join());
        }
    }
}

fn work<M: Stepper>(
    mut scheduler: Scheduler<M>,
    plan_again: impl Fn() -> Result<Scheduler<M>, Error>,
    arrivals: &Receiver<Job>,
    load: &Mutex<Load>,
) -> Result<(), String> {
    let mut faults = 0;
    loop {
        *load.lock().unwrap_or_else(PoisonError::into_inner) = scheduler.load();
        let has_more_to_save = scheduler.save_some();
        let patience = if !scheduler.is_idle() {
            Duration::ZERO
        } else if has_more_to_save {
            SAVING
        } else {
            Duration::MAX
        };
        match arrivals.recv_timeout(patience) {
            Ok(job) => {
                scheduler.add(job);
                for job in arrivals.try_iter() {
                    scheduler.add(job);
                }
                *load.lock().unwrap_or_else(PoisonError::into_inner) = scheduler.load();
            }
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => break,
        }
        let stepped = catch_unwind(AssertUnwindSafe(|| scheduler.step()));
        match stepped.unwrap_or_else(|_| Err("it panicked".to_owned())) {
            Ok(()) => faults = 0,
            Err(fault) if faults == MOST_FAULTS => return Err(fault),
            Err(fault) => {
                tracing::warn!("planning the model again, after a fault: {fault}");
                let survivors = scheduler.abandon(&fault);
                scheduler = plan_again().map_err(|error| error.to_string())?;
                faults += 1;
                for job in survivors {
                    scheduler.add(job);
                }
            }
        }
    }
    scheduler.retire_all();
    while scheduler.save_some() {
        thread::sleep(SAVING);
    }
    Ok(())
}
