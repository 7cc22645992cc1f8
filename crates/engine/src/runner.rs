//! A model planned on a device, with its pool of pages: tokens in, logits out.
//! Invariant: a sequence grows only after its step has succeeded, so a failed step can be tried again.

use std::fmt;

use hf2q_graph::{Batch, Buffers, Device, Graph, KvType, PAGE_ROWS, Plan, PlanLimits, StateLayout, Tap};
use hf2q_state::{PagePool, Sequence};

use crate::memory::Budget;
use crate::{Compute, Error, Model, Size};

/// The most rows in a step. Longer steps are no faster, and would stall the sequences beside a prompt.
pub const STEP_ROWS: usize = 512;

/// What a [`Runner`] will be asked to do.
#[derive(Clone, Debug)]
pub struct Workload {
    /// The most sequences in a step, up to [`STEP_ROWS`].
    pub sequences: usize,
    /// The most rows of logits from a step.
    pub outputs: usize,
    /// How long every sequence will grow, where that is known. It takes the place of the settings' context.
    pub length: Option<usize>,
    pub taps: Vec<Tap>,
}

impl Workload {
    /// Generating from this many sequences at once.
    pub fn generation(sequences: usize) -> Self {
        Self { sequences, outputs: sequences, length: None, taps: Vec::new() }
    }
}

/// A sequence's part in a step.
pub struct Feed<'a> {
    pub sequence: &'a mut Sequence,
    pub tokens: &'a [u32],
    /// How many of the last tokens need logits.
    pub outputs: usize,
}

/// Displays as a line on where and how the model runs.
pub struct Runner {
    plan: Box<dyn Plan>,
    pool: PagePool,
    batch: Batch,
    placement: Placement,
    vocab_size: usize,
}

struct Placement {
    device: String,
    context: usize,
    layout: StateLayout,
}

impl Runner {
    pub fn new(model: &Model, compute: &Compute, workload: &Workload) -> Result<Self, Error> {
        let planned = Self::on(compute.device.as_ref(), model, compute, workload);
        match (planned, &compute.fallback) {
            (Err(error), Some(cpu)) => {
                tracing::warn!("running on the CPU, since {error}");
                Self::on(cpu, model, compute, workload)
            }
            (planned, _) => planned,
        }
    }

    fn on(device: &dyn Device, model: &Model, compute: &Compute, workload: &Workload) -> Result<Self, Error> {
        let graph = model.graph().with_taps(&workload.taps);
        let [outputs, sequences] =
            [workload.outputs, workload.sequences].map(|most| most.clamp(1, STEP_ROWS));
        let limits = PlanLimits { rows: STEP_ROWS, outputs, sequences };
        let placement = Placement::new(device, &graph, limits, model.trained_context(), compute, workload)?;
        let plan = device.plan(&graph, &device.state(&placement.layout)?, limits)?;
        let pool = PagePool::new(placement.layout.pages as u32);
        Ok(Self { plan, pool, batch: Batch::default(), placement, vocab_size: model.vocab_size() })
    }

    /// The most tokens in one sequence. The pool always has room for one that long.
    pub fn context(&self) -> usize {
        self.placement.context
    }

    pub fn vocab_size(&self) -> usize {
        self.vocab_size
    }

    pub fn device(&self) -> &str {
        &self.placement.device
    }

    pub fn layout(&self) -> &StateLayout {
        &self.placement.layout
    }

    pub fn pool(&self) -> &PagePool {
        &self.pool
    }

    /// Runs up to [`STEP_ROWS`] tokens, and returns the logits that were asked for, row after row.
    pub fn step(&mut self, feeds: &mut [Feed]) -> Result<&[f32], Error> {
        self.batch.clear();
        for feed in feeds.iter_mut() {
            let first = feed.sequence.len();
            let end = first + feed.tokens.len();
            if end > self.context() {
                return Err(Error::ContextFull { tokens: end, context: self.context() });
            }
            feed.sequence.reserve(feed.tokens.len())?;
            self.batch.begin_sequence(first, feed.sequence.pages());
            for (index, &token) in (first..).zip(feed.tokens) {
                self.batch.push_token(token, index as u32, end - index <= feed.outputs);
            }
        }
        let logits = self.plan.run(&self.batch)?;
        feeds.iter_mut().for_each(|feed| feed.sequence.commit(feed.tokens.len()));
        Ok(logits)
    }

    /// The value of one of the workload's taps in the last step.
    pub fn tap(&mut self, tap: Tap) -> Result<&[f32], Error> {
        Ok(self.plan.tap(tap)?)
    }
}

impl fmt::Display for Runner {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Placement { device, context, layout, .. } = &self.placement;
        let state = Size(layout.page_bytes() * layout.pages as u64);
        write!(f, "{device}, context {context}, up to {state} of {} keys and values", layout.kv_type)
    }
}

impl Placement {
    fn new(
        device: &dyn Device,
        graph: &Graph,
        limits: PlanLimits,
        trained: usize,
        compute: &Compute,
        workload: &Workload,
    ) -> Result<Self, Error> {
        let kv_type =
            compute.settings.kv_type.unwrap_or(if graph.is_f32() { KvType::F32 } else { KvType::F16 });
        let mut layout = StateLayout { logs: graph.logs().to_vec(), kv_type, pages: 0 };
        let budget = Budget {
            available: compute.memory_of(device),
            fixed: graph.weight_bytes() + Buffers::unfused_bytes(graph, limits),
            page_bytes: layout.page_bytes(),
            max_pages: device.max_pages(graph.logs(), kv_type),
        };
        let asked = workload.length.or(compute.settings.context);
        let context = asked.unwrap_or(trained.min(budget.longest_context().max(STEP_ROWS))).max(1);
        // A workload of known length needs all of its sequences in memory at once.
        let held = match workload.length {
            Some(_) => context.div_ceil(PAGE_ROWS).saturating_mul(PAGE_ROWS * limits.sequences),
            None => context,
        };
        let device = device.to_string();
        if budget.bytes_for(held) > budget.available {
            let (needed, available) = (Size(budget.bytes_for(held)), Size(budget.available));
            return Err(Error::DoesNotFit { device, context: held, needed, available });
        }
        if held > budget.longest_context() {
            return Err(Error::ContextTooLarge { device, context: held, most: budget.longest_context() });
        }
        if context > trained {
            tracing::warn!(
                "a context of {context} is past the {trained} tokens that the model was trained on"
            );
        } else if asked.is_none() && context < trained {
            tracing::info!("the context is cut from {trained} to {context} tokens to fit in memory");
        }
        layout.pages = budget.pool_pages(context, limits.sequences).max(held.div_ceil(PAGE_ROWS));
        Ok(Self { device, context, layout })
    }
}
