//! The handle through which any number of threads generate from one model.
//! Invariant: only the worker thread touches the model, and it never waits for a client.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, TryRecvError};
use std::thread::{self, JoinHandle};

use hf2q_text::ChatTemplate;

use crate::job::{Generation, Intake, Job};
use crate::request::{Refusal, Request};
use crate::sampler::Sampling;
use crate::scheduler::{Scheduler, Stepper};
use crate::{Compute, Error, Model, Runner, STEP_ROWS, Workload};

/// The most requests that may wait for a slot.
const QUEUE: usize = 256;

pub struct EngineOptions {
    /// How many requests generate at once, from 1 to [`STEP_ROWS`].
    pub slots: usize,
    /// Takes the place of the model's own.
    pub template: Option<ChatTemplate>,
}

/// Dropping it stops the worker after its step, and fails the requests that were not done.
pub struct Engine {
    intake: Intake,
    // Fields drop in order: the closed channel is what tells the worker to stop.
    jobs: mpsc::Sender<Job>,
    worker: Worker,
}

struct Worker(Option<JoinHandle<()>>);

impl Drop for Worker {
    fn drop(&mut self) {
        // A panic was already printed, and its requests have failed.
        drop(self.0.take().map(JoinHandle::join));
    }
}

impl Engine {
    /// Plans the model on the device, builds its tokenizer meanwhile, and starts the worker.
    pub fn start(model: &Model, compute: &Compute, options: EngineOptions) -> Result<Self, Error> {
        let (slots, metadata) = (options.slots.clamp(1, STEP_ROWS), model.metadata());
        let (runner, tokenizer) = thread::scope(|scope| {
            let tokenizer = scope.spawn(|| model.tokenizer());
            (Runner::new(model, compute, &Workload::generation(slots)), tokenizer.join())
        });
        let (runner, tokenizer) =
            (runner?, tokenizer.unwrap_or_else(|panic| std::panic::resume_unwind(panic))?);
        tracing::info!("{runner}");
        let template = options.template.map(Ok).or_else(|| ChatTemplate::from_metadata(metadata).transpose());
        let intake = Intake {
            tokenizer: Arc::new(tokenizer),
            template: template.transpose().map_err(|error| error.to_string()),
            sampling: Sampling::from_metadata(metadata),
            context: runner.context(),
            slots,
            queue: QUEUE,
            in_progress: Arc::default(),
        };
        Ok(Self::with_model(runner, intake))
    }

    pub(crate) fn with_model(model: impl Stepper + Send + 'static, intake: Intake) -> Self {
        let (jobs, arrivals) = mpsc::channel();
        let slots = intake.slots;
        let worker = thread::spawn(move || work(Scheduler::new(model, slots), &arrivals));
        Self { intake, jobs, worker: Worker(Some(worker)) }
    }

    /// Checks and tokenizes a request on this thread, and queues it.
    pub fn submit(&self, request: Request) -> Result<Generation, Refusal> {
        let (job, generation) = self.intake.accept(request)?;
        self.jobs.send(job).map_err(|_| Refusal::Stopped)?;
        Ok(generation)
    }

    /// The most tokens in a prompt and its answer together.
    pub fn context(&self) -> usize {
        self.intake.context
    }

    pub fn is_running(&self) -> bool {
        self.worker.0.as_ref().is_some_and(|worker| !worker.is_finished())
    }
}

fn work(mut scheduler: Scheduler<impl Stepper>, arrivals: &Receiver<Job>) {
    loop {
        let arrival = if scheduler.is_idle() {
            arrivals.recv().map_err(TryRecvError::from)
        } else {
            arrivals.try_recv()
        };
        match arrival {
            Ok(job) => scheduler.add(job),
            Err(TryRecvError::Empty) => scheduler.step(),
            Err(TryRecvError::Disconnected) => return,
        }
    }
}
