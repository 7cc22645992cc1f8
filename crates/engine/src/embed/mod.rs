//! Embeddings and reranking: the handle through which any number of threads use one encoder.
//! Invariant: an input is never cut into steps, since each of its rows sees all the others.

mod framing;
mod intake;
mod pass;
mod pool;
mod queue;
mod request;

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, TryRecvError};
use std::thread::{self, JoinHandle};

use hf2q_graph::{Key, Op};
use hf2q_models::Pooling;
use hf2q_text::ChatTemplate;

use self::framing::Framing;
use self::intake::EmbedIntake;
pub(crate) use self::pass::Pass;
use self::pass::PassSize;
use self::pool::Pooler;
use self::queue::{EmbedJob, EmbedQueue, PackedInput};
pub use self::request::{Answer, EmbedError, MAX_INPUTS, Passage, Request, Task};
use crate::{Compute, Error, Model, cores};

/// The most requests that may be in progress.
const QUEUE: usize = 256;

/// The tokens of one input. In a pair, the second text starts at `second`.
#[derive(Default)]
pub(crate) struct Input {
    pub tokens: Vec<u32>,
    pub second: Option<usize>,
    /// How many of the first tokens are a prompt that pooling leaves out.
    pub unpooled: usize,
}

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error(transparent)]
    Engine(#[from] Error),
    #[error(
        "this model generates text, and makes no embeddings: use one such as sentence-transformers/all-MiniLM-L6-v2"
    )]
    Generates,
    #[error("this model is a classifier of {0} labels, but reranking needs a cross-encoder with one")]
    Labels(usize),
    #[error(
        "this model embeds its texts as chat messages, but has no chat template. Convert it with its template"
    )]
    NoTemplate,
}

/// Dropping it stops the worker after its step. Requests that were not done get no answer.
pub struct Embedder {
    model: Model,
    intake: EmbedIntake,
    pooling: Pooling,
    width: usize,
    bytes: u64,
    /// Each request in progress holds a clone.
    places: Arc<()>,
    jobs: Option<mpsc::Sender<EmbedJob>>,
    worker: Option<JoinHandle<()>>,
}

/// A request in progress. Dropping it cancels the request before the next step.
pub struct Ticket {
    _caller: Arc<()>,
}

/// What an embedder would take.
#[derive(Clone, Copy, Debug)]
pub struct EmbedderPlan {
    /// Its weights, state and buffers.
    pub bytes: u64,
    /// The most tokens in an input.
    pub context: usize,
}

impl Embedder {
    /// What [`Embedder::start`] would take. Nothing is allocated.
    pub fn plan(model: &Model, compute: &Compute) -> Result<EmbedderPlan, StartError> {
        model.pooling().ok_or(StartError::Generates)?;
        let size = compute.on_device(|device| PassSize::new(&*device, model, compute, &[]))?;
        Ok(EmbedderPlan { bytes: size.bytes, context: size.context })
    }

    /// Plans the model on the device, and starts the worker.
    pub fn start(model: &Model, compute: &Compute) -> Result<Self, StartError> {
        let (graph, pooling) = (model.graph(), model.pooling().ok_or(StartError::Generates)?);
        let width_of = |graph: &hf2q_graph::Graph| graph.node(graph.output()).width;
        let width = width_of(model.after_pooling().unwrap_or(graph));
        if pooling.reranks() && width != 1 {
            return Err(StartError::Labels(width));
        }
        let (tokenizer, pass) = (model.tokenizer()?, Pass::new(model, compute, &[])?);
        tracing::info!("{pass}");
        let marks_second = (graph.nodes().iter())
            .any(|node| matches!(&node.op, Op::Lookup { table, key: Key::TokenType } if table.rows() > 1));
        let settings = model.embedding();
        let template = match settings.chat {
            Some(_) => Some(
                ChatTemplate::from_metadata(model.metadata())
                    .map_err(Error::from)?
                    .ok_or(StartError::NoTemplate)?,
            ),
            None => None,
        };
        let framing = Framing::new(settings, &tokenizer, template).map_err(Error::from)?;
        let pool = Pooler {
            pooling,
            width: width_of(graph),
            unpooled: framing.unpooled,
            keeps_length: settings.keeps_length,
        };
        let intake = EmbedIntake { tokenizer, framing, context: pass.context, marks_second };
        let bytes = pass.bytes;
        let (jobs, arrivals) = mpsc::channel();
        let (worked, compute) = (model.clone(), compute.clone());
        let worker = thread::spawn(move || work(pass, &worked, &compute, pool, &arrivals));
        Ok(Self {
            model: model.clone(),
            intake,
            pooling,
            width,
            bytes,
            places: Arc::default(),
            jobs: Some(jobs),
            worker: Some(worker),
        })
    }

    /// Checks and tokenizes a request on this thread, and queues it. The worker calls `reply`.
    pub fn submit(
        &self,
        Request { task, truncate }: Request,
        reply: impl FnOnce(Result<Answer, EmbedError>) + Send + 'static,
    ) -> Result<Ticket, EmbedError> {
        let place = self.places.clone();
        if Arc::strong_count(&place) > QUEUE + 1 {
            return Err(EmbedError::QueueFull { waiting: QUEUE });
        }
        let settings = self.model.embedding();
        let truncate = match truncate {
            Some(NonZeroUsize::MAX) => settings.max_tokens.and_then(NonZeroUsize::new).or(truncate),
            given => given,
        };
        let usual_dimensions = settings.dimensions.map_or(self.width, |own| own.min(self.width));
        let (inputs, dimensions) = match task {
            Task::Embed { .. } if self.reranks() => return Err(EmbedError::Reranks),
            Task::Embed { inputs, dimensions } => match dimensions.map_or(usual_dimensions, usize::from) {
                asked if asked > self.width => {
                    return Err(EmbedError::Dimensions { asked, width: self.width });
                }
                asked => (self.intake.passages(inputs, truncate)?, asked),
            },
            Task::Rerank { .. } if !self.reranks() => return Err(EmbedError::Embeds),
            Task::Rerank { query, documents } => (self.intake.pairs(&query, documents, truncate)?, 1),
        };
        let caller = Arc::new(());
        let reply = move |answer| {
            drop(place);
            reply(answer);
        };
        let job = EmbedJob::new(inputs, dimensions, Arc::downgrade(&caller), Box::new(reply));
        self.jobs.as_ref().and_then(|jobs| jobs.send(job).ok()).ok_or(EmbedError::Stopped)?;
        Ok(Ticket { _caller: caller })
    }

    /// Submits a request, and waits for its answer.
    pub fn run(&self, request: Request) -> Result<Answer, EmbedError> {
        let (sender, answers) = mpsc::channel();
        let _ticket = self.submit(request, move |answer| drop(sender.send(answer)))?;
        answers.recv().unwrap_or(Err(EmbedError::Stopped))
    }

    /// Whether this is a cross-encoder.
    pub fn reranks(&self) -> bool {
        self.pooling.reranks()
    }

    /// The length of a whole embedding.
    pub fn width(&self) -> usize {
        self.width
    }

    /// The most tokens in an input.
    pub fn context(&self) -> usize {
        self.intake.context
    }

    pub fn is_running(&self) -> bool {
        self.worker.as_ref().is_some_and(|worker| !worker.is_finished()) && self.model.check_files().is_ok()
    }

    /// What its weights, state and buffers take.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }
}

impl Drop for Embedder {
    fn drop(&mut self) {
        // The closed channel is what tells the worker to stop. A panic there was already printed.
        self.jobs = None;
        drop(self.worker.take().map(JoinHandle::join));
    }
}

fn work(mut pass: Pass, model: &Model, compute: &Compute, pool: Pooler, arrivals: &Receiver<EmbedJob>) {
    let mut queue = EmbedQueue::default();
    loop {
        let arrival =
            if queue.is_empty() { arrivals.recv().map_err(TryRecvError::from) } else { arrivals.try_recv() };
        match arrival {
            Ok(job) => queue.add(job),
            Err(TryRecvError::Empty) if pass.device.is_lost() => match Pass::new(model, compute, &[]) {
                Ok(planned) => pass = planned,
                Err(error) => return tracing::error!("the embedder cannot go on: {error}"),
            },
            Err(TryRecvError::Empty) => queue.step(pass.limits, |packed| {
                let check_files =
                    || model.check_files().map_err(|changed| EmbedError::Step(changed.to_string()));
                check_files()?;
                let vectors = vectors(&mut pass, pool, packed)?;
                check_files()?;
                Ok(vectors)
            }),
            Err(TryRecvError::Disconnected) => return,
        }
    }
}

fn vectors(pass: &mut Pass, pool: Pooler, packed: &[PackedInput]) -> Result<Vec<Vec<f32>>, EmbedError> {
    let wanted = |length| pool.wanted(length);
    let has_cores = pass.device.leaves_cores_idle();
    let goes_on = pass.goes_on_after_pooling();
    let failed = |error: Error| EmbedError::Step(error.to_string());
    let mut rows = pass.run(packed.iter().map(|packed| &packed.input), wanted).map_err(failed)?;
    let share = |PackedInput { input, dimensions, .. }: &PackedInput| {
        let own;
        (own, rows) = rows.split_at(wanted(input.tokens.len()).len() * pool.width);
        (own, input.unpooled, *dimensions)
    };
    let shares = packed.iter().map(share).collect();
    if !goes_on {
        return Ok(cores::map(shares, has_cores, |(own, unpooled, dimensions)| {
            pool.vector(own, unpooled, dimensions)
        }));
    }
    let pooled = cores::map(shares, has_cores, |(own, unpooled, _)| pool.pooled(own, unpooled));
    let rows = pass.finish(&pooled).map_err(failed)?;
    let last = Pooler { width: rows.len() / packed.len(), ..pool };
    Ok(rows
        .chunks_exact(last.width)
        .zip(packed)
        .map(|(row, own)| last.vector(row, 0, own.dimensions))
        .collect())
}
