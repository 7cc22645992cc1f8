//! The one pass over a model: each thread takes the next run of rows, encodes it and writes it in its place.
//!
//! Invariant: a few runs for each thread are in memory, whatever the model's size. The runs do not
//! depend on the thread count, so neither do the bytes.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};

use hf2q_formats::gguf::Metadata;
use hf2q_formats::imatrix::{Entry, Imatrix};
use hf2q_quant::{BlockType, Distortion, Isa};
use hf2q_tune::Rounded;

use crate::encoder::{Encoder, Measure, piece_rows};
use crate::model::Input;
use crate::plan::{Plan, Planned};
use crate::{Error, Progress, Report, Result, Stage, importance};

/// About this many values are written and released at once, so that system calls cost little.
const RUN_VALUES: usize = 1 << 19;
/// How many runs ahead a remote source hears of what will be read.
const ANNOUNCED_RUNS: usize = 32;
/// Reading a mapped page maps its neighbours too, so a run is released only after this many more.
const RETAINED_RUNS: usize = 16;
/// More would gain nothing, since writing takes its turn, and would break the bound on memory.
const MAX_THREADS: usize = 64;

/// What a conversion may use of the processor.
#[derive(Clone, Copy, Debug, Default)]
pub struct Workers {
    /// One for each core, if not given.
    pub threads: Option<usize>,
    /// A cap on the instruction set.
    pub isa: Option<Isa>,
}

impl Workers {
    pub(crate) fn count(self) -> usize {
        let cores = || std::thread::available_parallelism().map_or(1, usize::from);
        self.threads.unwrap_or_else(cores).clamp(1, MAX_THREADS)
    }
}

/// What the self-check saw of a file that passed it.
#[derive(Clone, Debug, Default)]
pub struct Checked {
    /// The tensor with the largest relative error in the rows that were sampled, its type and that error.
    pub worst: Option<(String, BlockType, f64)>,
    /// Whether there is a tokenizer, and it gave its test texts back.
    pub tokenizer: bool,
    /// Whether there is a chat template, and it rendered.
    pub template: bool,
}

/// Takes bytes at an offset within the tensor of an index.
pub type Sink<'a> = &'a (dyn Fn(usize, usize, &[u8]) -> Result<(), hf2q_formats::Error> + Sync);

pub struct Job<'a> {
    pub plan: &'a Plan<'a>,
    pub imatrix: Option<&'a Imatrix>,
    /// The keys whose tokenizer and template are to be checked.
    pub metadata: Option<&'a Metadata>,
    pub workers: Workers,
    pub report: Report<'a>,
}

/// Whole rows of one expert.
#[derive(Clone)]
struct Run {
    tensor: usize,
    rows: Range<usize>,
}

/// What the threads share.
struct State<Runs> {
    unannounced: Runs,
    waiting: VecDeque<Run>,
    finished: VecDeque<Run>,
    distortions: Vec<Distortion>,
    written: u64,
    failure: Option<Error>,
}

fn locked<T>(shared: &Mutex<T>) -> MutexGuard<'_, T> {
    shared.lock().unwrap_or_else(PoisonError::into_inner)
}

fn runs_of(tensor: &Planned, index: usize, expert: usize) -> impl Iterator<Item = Run> + use<> {
    let height = tensor.spec.height() / tensor.experts();
    let step = (RUN_VALUES / tensor.spec.width()).max(1).next_multiple_of(piece_rows(tensor));
    let end = (expert + 1) * height;
    (expert * height..end)
        .step_by(step)
        .map(move |start| Run { tensor: index, rows: start..end.min(start + step) })
}

impl Job<'_> {
    /// Gives every byte of every tensor to `sink`.
    pub fn run(&self, sink: Sink) -> Result<Checked> {
        self.run_with(None, sink)
    }

    /// [`Job::run`], where some tensors have been `rounded` already, and are only checked.
    pub fn run_with(&self, rounded: Option<&Rounded>, sink: Sink) -> Result<Checked> {
        let Plan { model, tensors, .. } = self.plan;
        let mut experts = Vec::new();
        for (index, tensor) in tensors.iter().enumerate() {
            let positions = model.source.positions(&tensor.spec, tensor.experts());
            experts.extend(
                positions.into_iter().enumerate().map(|(expert, position)| (position, expert, index)),
            );
        }
        experts.sort_unstable();
        let state = Mutex::new(State {
            unannounced: experts
                .into_iter()
                .flat_map(|(_, expert, index)| runs_of(&tensors[index], index, expert)),
            waiting: VecDeque::new(),
            finished: VecDeque::new(),
            distortions: vec![Distortion::default(); tensors.len()],
            written: 0,
            failure: None,
        });
        let note = |outcome: Result<()>| {
            if let Err(error) = outcome {
                locked(&state).failure.get_or_insert(error);
            }
        };
        let mut checked = Checked::default();
        self.show(0, self.plan.bytes());
        std::thread::scope(|scope| {
            for _ in 1..self.workers.count() {
                let thread = std::thread::Builder::new()
                    .spawn_scoped(scope, || note(self.work(&state, rounded, sink)));
                note(thread.map(drop).map_err(Error::Threads));
            }
            note(self.check_text(&mut checked).and_then(|()| self.work(&state, rounded, sink)));
        });
        let state = state.into_inner().unwrap_or_else(PoisonError::into_inner);
        state.finished.into_iter().for_each(|run| model.source.release(&tensors[run.tensor].spec, run.rows));
        state.failure.map_or(Ok(()), Err)?;
        checked.worst = self.check_errors(&state.distortions, rounded)?;
        Ok(checked)
    }

    fn work(
        &self,
        state: &Mutex<State<impl Iterator<Item = Run>>>,
        rounded: Option<&Rounded>,
        sink: Sink,
    ) -> Result<()> {
        let Plan { model, tensors, .. } = self.plan;
        let (mut encoder, mut bytes) = (Encoder::new(&*model.source, rounded, self.workers.isa), Vec::new());
        let (total, retained) = (self.plan.bytes(), RETAINED_RUNS + self.workers.count());
        while let Some(run) = self.next(state) {
            let distortion = self.encode(&mut encoder, &run, Measure::Sample, &mut bytes)?;
            let tensor = &tensors[run.tensor];
            sink(run.tensor, tensor.ty.row_bytes(run.rows.start * tensor.spec.width()), &bytes)?;

            let mut state = locked(state);
            state.distortions[run.tensor] += distortion;
            state.written += bytes.len() as u64;
            self.show(state.written, total);
            state.finished.push_back(run);
            let is_full = state.finished.len() > retained;
            let stale = state.finished.pop_front_if(|_| is_full);
            drop(state);
            stale.into_iter().for_each(|run| model.source.release(&tensors[run.tensor].spec, run.rows));
        }
        Ok(())
    }

    fn next(&self, state: &Mutex<State<impl Iterator<Item = Run>>>) -> Option<Run> {
        let state = &mut *locked(state);
        for run in state.unannounced.by_ref().take(ANNOUNCED_RUNS - state.waiting.len()) {
            self.plan.model.source.announce(&self.plan.tensors[run.tensor].spec, run.rows.clone());
            state.waiting.push_back(run);
        }
        state.waiting.pop_front().filter(|_| state.failure.is_none())
    }

    fn encode(
        &self,
        encoder: &mut Encoder,
        run: &Run,
        measure: Measure,
        bytes: &mut Vec<u8>,
    ) -> Result<Distortion> {
        let tensor = &self.plan.tensors[run.tensor];
        bytes.resize(tensor.ty.row_bytes(run.rows.len() * tensor.spec.width()), 0);
        encoder.encode(tensor, self.entry(tensor), run.rows.clone(), measure, bytes)
    }

    fn entry(&self, tensor: &Planned) -> Option<&Entry> {
        importance::entry_for(self.imatrix?, tensor)
    }

    fn show(&self, done: u64, total: u64) {
        (self.report)(Progress { stage: Stage::Convert, name: &self.plan.name(), done, total });
    }

    fn check_text(&self, checked: &mut Checked) -> Result<()> {
        let Some(metadata) = self.metadata else { return Ok(()) };
        match (hf2q_text::self_check(metadata), self.plan.model.input) {
            // These keys are copied as they are, and may suit the engine that they were made for.
            (Err(error), Input::Gguf(_)) => tracing::warn!("hf2q could not chat with this file: {error}"),
            (outcome, _) => {
                outcome?;
                checked.tokenizer = metadata.get("tokenizer.ggml.tokens").is_some();
                checked.template = checked.tokenizer && metadata.get("tokenizer.chat_template").is_some();
            }
        }
        Ok(())
    }

    /// A sample can mislead, so a tensor fails only if all its rows together do.
    fn check_errors(
        &self,
        sampled: &[Distortion],
        rounded: Option<&Rounded>,
    ) -> Result<Option<(String, BlockType, f64)>> {
        let mut errors = Vec::new();
        for (index, (tensor, sampled)) in self.plan.tensors.iter().zip(sampled).enumerate() {
            let error = match sampled.relative() {
                error if error <= tensor.ty.max_error() => error,
                _ => self.whole_distortion(index, rounded)?.relative(),
            };
            if error > tensor.ty.max_error() {
                return Err(Error::Distorted { tensor: tensor.spec.name.clone(), ty: tensor.ty, error });
            }
            errors.extend((error > 0.0).then(|| (tensor.spec.name.clone(), tensor.ty, error)));
        }
        Ok(errors.into_iter().max_by(|a, b| a.2.total_cmp(&b.2)))
    }

    fn whole_distortion(&self, index: usize, rounded: Option<&Rounded>) -> Result<Distortion> {
        let (tensor, source) = (&self.plan.tensors[index], &*self.plan.model.source);
        let (mut encoder, mut bytes) = (Encoder::new(source, rounded, self.workers.isa), Vec::new());
        let mut whole = Distortion::default();
        for run in (0..tensor.experts()).flat_map(|expert| runs_of(tensor, index, expert)) {
            source.announce(&tensor.spec, run.rows.clone());
            whole += self.encode(&mut encoder, &run, Measure::All, &mut bytes)?;
            source.release(&tensor.spec, run.rows);
        }
        Ok(whole)
    }
}
