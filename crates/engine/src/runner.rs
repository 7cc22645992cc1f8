//! A model planned on a device, with its pool of pages: tokens in, logits out.
//! Invariant: a sequence grows only after its step has succeeded, so a failed step can be tried again.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use hf2q_graph::{Batch, Device, Graph, KvType, Plan, PlanLimits, State, StateLayout, Tap};
use hf2q_state::{PagePool, Sequence};

use crate::memory::budget::Placement;
use crate::vision::{Encoder, Projector, PromptImages, decoding_reserve};
use crate::{Compute, Error, MemoryPlan, Model, Workload};

/// A sequence's part in a step.
pub struct Feed<'a> {
    pub sequence: &'a mut Sequence,
    pub tokens: &'a [u32],
    /// How many of the last tokens need logits.
    pub outputs: usize,
}

/// Displays as a line on where and how the model runs.
pub struct Runner {
    model: Model,
    plan: Box<dyn Plan>,
    pool: PagePool,
    batch: Batch,
    device: Arc<dyn Device>,
    state: Arc<dyn State>,
    memory: MemoryPlan,
    limits: PlanLimits,
    vocab_size: usize,
}

impl Runner {
    pub fn new(model: &Model, compute: &Compute, workload: &Workload) -> Result<Self, Error> {
        if model.embeds() {
            return Err(Error::Encoder);
        }
        let runner = compute.on_device_for(model, workload, |device| {
            let Placement { graph, limits, layout, plan: memory } =
                Placement::new(&*device, model, &compute.settings, workload)?;
            let state = device.state(&layout)?;
            let plan = device.plan(&graph, &state, limits)?;
            let pool = PagePool::of(&layout);
            let batch = Batch::default();
            let vocab_size = model.vocab_size();
            Ok(Self { model: model.clone(), plan, pool, batch, device, state, memory, limits, vocab_size })
        })?;
        let context = runner.context();
        let trained = model.trained_context();
        if context > trained {
            tracing::warn!(
                "a context of {context} is past the {trained} tokens that the model was trained on"
            );
        } else if context < trained && workload.length.or(compute.settings.context).is_none() {
            tracing::info!("the context is cut from {trained} to {context} tokens to fit in memory");
        }
        Ok(runner)
    }

    /// The memory that [`Runner::new`] would take. Nothing is allocated.
    pub(crate) fn plan(model: &Model, compute: &Compute, workload: &Workload) -> Result<MemoryPlan, Error> {
        compute.on_device_for(model, workload, |device| {
            Ok(Placement::new(&*device, model, &compute.settings, workload)?.plan)
        })
    }

    /// Plans another graph on its device and its state.
    pub(crate) fn plan_beside(&self, graph: &Graph, limits: PlanLimits) -> Result<Box<dyn Plan>, Error> {
        let rotated = (self.layout().kv_type == KvType::Q8).then(|| graph.rotated());
        Ok(self.device.plan(rotated.as_ref().unwrap_or(graph), &self.state, limits)?)
    }

    /// Runs a projector on its device.
    pub(crate) fn encoder(&self, projector: &Projector) -> Encoder {
        Encoder::new(projector, self.device.clone())
    }

    /// The host's memory that decoding an image may take: the plan's reserve for that, and all that it leaves unused.
    pub(crate) fn image_decoding_room(&self) -> u64 {
        if !self.device.uses_host_memory() {
            return u64::MAX;
        }
        let unused = self.memory.ceiling.saturating_sub(self.memory.total());
        decoding_reserve(self.memory.ceiling) + unused
    }

    /// The most tokens in one sequence. The pool always has room for one that long.
    pub fn context(&self) -> usize {
        self.memory.context
    }

    pub fn memory(&self) -> MemoryPlan {
        self.memory
    }

    pub(crate) fn model(&self) -> &Model {
        &self.model
    }

    pub fn vocab_size(&self) -> usize {
        self.vocab_size
    }

    pub fn device(&self) -> &dyn Device {
        &*self.device
    }

    pub fn state(&self) -> &Arc<dyn State> {
        &self.state
    }

    pub fn layout(&self) -> &StateLayout {
        self.state.layout()
    }

    pub fn limits(&self) -> PlanLimits {
        self.limits
    }

    pub fn pool(&self) -> &PagePool {
        &self.pool
    }

    /// Runs as many tokens as [`Runner::limits`] allows, and returns the logits that were asked for, row after row.
    pub fn step(&mut self, feeds: &mut [Feed]) -> Result<&[f32], Error> {
        self.fill_batch(feeds, &[])?;
        let logits = self.plan.run(&self.batch)?;
        self.model.check_files()?;
        commit(feeds);
        Ok(logits)
    }

    /// Runs a step, and returns the time that each kind of operation took in it.
    pub fn profile(&mut self, feeds: &mut [Feed]) -> Result<Vec<(String, Duration)>, Error> {
        self.fill_batch(feeds, &[])?;
        let times = self.plan.profile(&self.batch)?;
        commit(feeds);
        Ok(times)
    }

    /// Lays out a step, which the caller runs and commits.
    pub(crate) fn prepare(&mut self, feeds: &mut [Feed]) -> Result<(&mut dyn Plan, &Batch), Error> {
        self.prepare_with_images(feeds, &[])
    }

    /// [`Runner::prepare`], where the first feeds have these images.
    pub(crate) fn prepare_with_images(
        &mut self,
        feeds: &mut [Feed],
        images: &[&PromptImages],
    ) -> Result<(&mut dyn Plan, &Batch), Error> {
        self.fill_batch(feeds, images)?;
        Ok((self.plan.as_mut(), &self.batch))
    }

    pub(crate) fn last_step(&self) -> &Batch {
        &self.batch
    }

    fn fill_batch(&mut self, feeds: &mut [Feed], images: &[&PromptImages]) -> Result<(), Error> {
        self.model.check_files()?;
        self.batch.clear();
        let blind = PromptImages::default();
        for (feed, images) in feeds.iter_mut().zip(images.iter().copied().chain(std::iter::repeat(&blind))) {
            let first = feed.sequence.len();
            let end = first + feed.tokens.len();
            if end > self.context() {
                return Err(Error::ContextFull { tokens: end, context: self.context() });
            }
            feed.sequence.reserve(feed.tokens.len())?;
            self.batch.begin_with_block_table(first, feed.sequence.block_table());
            self.batch.set_earlier_tokens(feed.sequence.continue_with(feed.tokens));
            for (index, &token) in (first..).zip(feed.tokens) {
                images.push(&mut self.batch, index, token, end - index <= feed.outputs);
            }
        }
        Ok(())
    }

    /// The value of one of the workload's taps in the last step.
    pub fn tap(&mut self, tap: Tap) -> Result<&[f32], Error> {
        Ok(self.plan.tap(tap)?)
    }
}

impl fmt::Display for Runner {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(
            f,
            "{}, context {}, with {} keys and values",
            self.device,
            self.context(),
            self.layout().kv_type
        )
    }
}

fn commit(feeds: &mut [Feed]) {
    for feed in feeds.iter_mut() {
        feed.sequence.commit(feed.tokens.len());
    }
}
