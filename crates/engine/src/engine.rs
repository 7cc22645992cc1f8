//! The handle through which any number of threads generate from one model.
//! Invariant: only the worker thread touches the model, and it never waits for a client.

use std::ops::Deref;
use std::panic::resume_unwind;
use std::sync::Arc;
use std::thread;

use hf2q_state::{Disk, Persistence};
use hf2q_text::{ChatTemplate, Tokenizer};

use crate::intake::{Generation, IntakeLimits};
use crate::prompter::Prompter;
use crate::request::defaults::Defaults;
use crate::request::{Prompt, Refusal, Request};
use crate::scheduler::Scheduler;
use crate::scheduler::worker::Worker;
use crate::speculation::{SpeculationPlan, Verifier};
use crate::stepper::Stepper;
use crate::vision::{ImagePreprocessor, PromptImageError};
use crate::{Cache, Compute, Error, Load, MAX_BLOCK, MemoryPlan, Model, STEP_ROWS, Speculation, Workload};

/// The most requests that may wait for a slot.
const QUEUE: usize = 256;

/// Later releases add fields, so end a literal with `..EngineOptions::default()`.
#[derive(Clone, Default)]
pub struct EngineOptions {
    /// How many requests generate at once, from 1 to [`STEP_ROWS`].
    pub slots: usize,
    /// Takes the place of the model's own.
    pub template: Option<ChatTemplate>,
    pub cache: Cache,
    /// Where the prefix cache outlives the engine.
    pub persistence: Option<Persistence>,
    pub speculation: Speculation,
    pub defaults: Defaults,
}

impl EngineOptions {
    fn workload(&self) -> Workload {
        let slots = self.slots.clamp(1, STEP_ROWS);
        let spare_units = self.persistence.as_ref().map_or(0, |_| Disk::BUFFERS);
        Workload {
            outputs: slots.max(MAX_BLOCK),
            cache: self.cache,
            spare_units,
            ..Workload::generation(slots)
        }
    }
}

/// Dropping it stops the worker after its step, fails the requests that were not done, and saves the cache.
/// It has the methods of its [`Prompter`] too.
pub struct Engine {
    prompter: Arc<Prompter>,
    worker: Worker,
}

impl Deref for Engine {
    type Target = Prompter;

    fn deref(&self) -> &Prompter {
        &self.prompter
    }
}

impl Engine {
    /// The memory that [`Engine::start`] would take. Nothing is allocated.
    pub fn plan(model: &Model, compute: &Compute, options: &EngineOptions) -> Result<MemoryPlan, Error> {
        Ok(SpeculationPlan::choose(
            &compute.fit_projector(model)?,
            compute,
            &options.workload(),
            options.speculation,
        )?
        .1)
    }

    /// The prompter that [`Engine::start`] would give. No weight is read.
    pub fn prompter_of(model: &Model, compute: &Compute, options: EngineOptions) -> Result<Prompter, Error> {
        let context = Self::plan(model, compute, &options)?.context;
        let model = compute.fit_projector(model)?;
        let tokenizer = model.tokenizer()?;
        let preprocessor = preprocessor(&model, &tokenizer, false)?;
        let limits = IntakeLimits { context, slots: 0, queue: 0, needs_snapshot_points: false };
        Ok(Prompter::new(
            model.metadata(),
            tokenizer,
            preprocessor,
            options.template,
            options.defaults,
            limits,
        ))
    }

    /// Plans the model on the device, builds its tokenizer meanwhile, and starts the worker.
    pub fn start(model: &Model, compute: &Compute, options: EngineOptions) -> Result<Self, Error> {
        model.check_files()?;
        let (asked, model) = (model, &compute.fit_projector(model)?);
        let (workload, metadata) = (options.workload(), model.metadata());
        let (speculation, _) = SpeculationPlan::choose(model, compute, &workload, options.speculation)?;
        let (built, beside) = thread::scope(|scope| {
            let beside = scope.spawn(|| {
                let tokenizer = model.tokenizer()?;
                speculation.check_tokens(&tokenizer)?;
                let preprocessor = preprocessor(model, &tokenizer, options.persistence.is_some())?;
                Ok::<_, Error>((
                    tokenizer,
                    preprocessor,
                    options.persistence.as_ref().map(|_| model.fingerprint()),
                ))
            });
            (speculation.build(compute), beside.join())
        });
        let (built, (tokenizer, preprocessor, fingerprint)) =
            (built?, beside.unwrap_or_else(|panic| resume_unwind(panic))?);
        // The fingerprint names the saved cache, so it must be of the weights that were planned.
        model.check_files()?;
        let runner = built.0.runner();
        tracing::info!("{runner}");
        tracing::info!("{}", runner.memory());
        let preprocessor = preprocessor.map(|own| own.with_decoding_room(runner.image_decoding_room()));
        if let (Ok(asked), Ok(fitted)) = (asked.projector(), model.projector()) {
            let cut = if fitted.most_tokens() < asked.most_tokens() { ", to fit in memory" } else { "" };
            tracing::info!("an image takes at most {} tokens{cut}", fitted.most_tokens());
        }
        let (context, slots) = (runner.context(), workload.sequences);
        let needs_snapshot_points = runner.pool().needs_snapshots() && options.cache != Cache::Leftover;
        let limits = IntakeLimits { context, slots, queue: QUEUE, needs_snapshot_points };
        let prompter =
            Prompter::new(metadata, tokenizer, preprocessor, options.template, options.defaults, limits);

        let (persistence, projector) =
            (options.persistence.zip(fingerprint), model.projector().ok().cloned());
        let schedule = move |(model, speculator): (Verifier, _)| {
            let open = |(settings, weights): &(Persistence, _)| {
                Disk::open(settings, Clone::clone(weights), &*model.state())
            };
            let disk = persistence.as_ref().map(open).transpose()?;
            let encoder = projector.as_ref().map(|projector| model.runner().encoder(projector));
            Ok(Scheduler::new(model, disk, slots).with_speculator(speculator).with_encoder(encoder))
        };
        let (first, mut compute) = (schedule(built)?, compute.clone());
        // Requests have been promised this context.
        compute.settings.context = Some(context);
        let model = model.clone();
        let plan_again = move || {
            model.check_files()?;
            schedule(speculation.build(&compute)?)
        };
        Ok(Self { prompter: Arc::new(prompter), worker: Worker::start(first, plan_again) })
    }

    /// Checks and tokenizes a request on this thread, and queues it.
    pub fn submit(&self, request: Request) -> Result<Generation, Refusal> {
        self.submit_choices(request, 1)?.pop().ok_or(Refusal::Stopped)
    }

    /// [`Engine::submit_choices`] for each of `prompts` in turn, which take the place of the request's own. Those that
    /// are no conversations share one compiled grammar. If one is refused, none is queued.
    pub fn submit_batch(
        &self,
        mut request: Request,
        mut prompts: Vec<Prompt>,
        choices: usize,
    ) -> Result<Vec<Generation>, Refusal> {
        self.defaults.fill(&mut request);
        for prompt in &mut prompts {
            self.defaults.fill_prompt(prompt);
        }
        let mut generations = Vec::new();
        for (job, generation) in self.intake.accept(request, prompts, choices)? {
            self.worker.send(job)?;
            generations.push(generation);
        }
        Ok(generations)
    }

    /// Queues several answers to one request, with seeds that count up from its own. They prefill its prompt once.
    pub fn submit_choices(&self, mut request: Request, choices: usize) -> Result<Vec<Generation>, Refusal> {
        let prompt = std::mem::take(&mut request.prompt);
        self.submit_batch(request, vec![prompt], choices)
    }

    /// It may outlive the engine.
    pub fn prompter(&self) -> &Arc<Prompter> {
        &self.prompter
    }

    pub fn load(&self) -> Load {
        self.worker.load()
    }

    /// It stops only if its device fails and cannot be planned on again, or if its file is rewritten.
    pub fn is_running(&self) -> bool {
        self.worker.is_running()
    }
}

/// The inner error says why the model takes no images.
fn preprocessor(
    model: &Model,
    tokenizer: &Tokenizer,
    persists: bool,
) -> Result<Result<ImagePreprocessor, PromptImageError>, Error> {
    let projector = match model.projector() {
        Ok(projector) => projector,
        Err(lack) => return Ok(Err(lack)),
    };
    let identity = if persists { crate::model::fingerprint(&projector.file).digest() } else { [0; 16] };
    Ok(Ok(ImagePreprocessor::new(projector, tokenizer, identity)?))
}
