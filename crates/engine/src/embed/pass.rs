//! An encoder planned on a device: whole inputs in, their rows out.
//! Invariant: nothing outlives a step, so every step takes its pages from the first on.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use hf2q_graph::{
    Batch, BlockTable, Buffers, Device, Graph, KvType, PAGE_ROWS, Plan, PlanLimits, RecurrentSlots,
    StateLayout, Tap,
};

use super::Input;
use crate::{Compute, Error, Model, STEP_ROWS, Size};

/// The inputs that a step may hold on any device. Each takes at least a page.
const STEP_INPUTS: usize = 32;
/// Steps longer than the context may take one part in so many of the memory.
const LONG_STEP_SHARE: u64 = 8;
/// A step holds a whole input, so its buffers grow with the context. `--ctx` may ask for more.
const USUAL_CONTEXT: usize = 8192;

/// Displays as a line on where the model runs.
pub(crate) struct Pass {
    plan: Box<dyn Plan>,
    after_pooling: Option<Box<dyn Plan>>,
    batch: Batch,
    pages: Vec<u32>,
    pub device: Arc<dyn Device>,
    /// The most tokens in one input.
    pub context: usize,
    pub limits: PlanLimits,
    /// What weights, state and buffers take.
    pub bytes: u64,
}

/// What a pass would take. Nothing is allocated.
pub(crate) struct PassSize {
    graph: Graph,
    pub context: usize,
    limits: PlanLimits,
    layout: StateLayout,
    pub bytes: u64,
}

impl PassSize {
    pub fn new(device: &dyn Device, model: &Model, compute: &Compute, taps: &[Tap]) -> Result<Self, Error> {
        let graph = model.graph().with_taps(taps);
        let context = compute.settings.context.unwrap_or(USUAL_CONTEXT).min(model.trained_context());
        // State that lasts one step gains nothing from 8 bits.
        let asked = compute.settings.kv_type.filter(|&kv_type| kv_type != KvType::Q8);
        let kv_type = asked.unwrap_or(if graph.is_f32() { KvType::F32 } else { KvType::F16 });
        let sized = |wanted: usize| {
            let rows = context.max(wanted);
            let sequences = STEP_INPUTS.max(wanted / PAGE_ROWS);
            let limits = PlanLimits { rows, outputs: rows, sequences };
            let layout = state_layout(&graph, kv_type, rows, sequences);
            let bytes = Buffers::unfused_bytes(&graph, limits) + layout.bytes();
            (limits, layout, bytes)
        };
        let available = compute.settings.memory_of(device);
        let weights =
            device.weight_bytes(&graph) + model.after_pooling().map_or(0, |graph| device.weight_bytes(graph));
        let spare = available.saturating_sub(weights) / LONG_STEP_SHARE;
        let mut wanted = device.prefill_rows(&graph).unwrap_or(STEP_ROWS);
        while wanted > STEP_ROWS && sized(wanted).2 > spare {
            wanted /= 2;
        }
        let (limits, layout, working) = sized(wanted.max(STEP_ROWS));
        let bytes = weights + working;
        if bytes > available {
            let (needed, available) = (Size(bytes), Size(available));
            return Err(Error::DoesNotFit { device: device.to_string(), context, needed, available });
        }
        Ok(Self { graph, context, limits, layout, bytes })
    }
}

impl Pass {
    pub fn new(model: &Model, compute: &Compute, taps: &[Tap]) -> Result<Self, Error> {
        compute.on_device(|device| Self::on(device, model, compute, taps))
    }

    fn on(device: Arc<dyn Device>, model: &Model, compute: &Compute, taps: &[Tap]) -> Result<Self, Error> {
        let PassSize { graph, context, limits, layout, bytes } =
            PassSize::new(&*device, model, compute, taps)?;
        let state = device.state(&layout)?;
        let plan = device.plan(&graph, &state, limits)?;
        let pooled = PlanLimits { rows: limits.sequences, outputs: limits.sequences, sequences: 1 };
        let after_pooling =
            model.after_pooling().map(|graph| device.plan(graph, &state, pooled)).transpose()?;
        let pages = (0..layout.pages as u32).collect();
        Ok(Self { plan, after_pooling, batch: Batch::default(), pages, device, context, limits, bytes })
    }

    /// Returns the rows that are `wanted` of an input of each length, one input after another.
    pub fn run<'i>(
        &mut self,
        inputs: impl IntoIterator<Item = &'i Input>,
        wanted: impl Fn(usize) -> Range<usize>,
    ) -> Result<&[f32], Error> {
        self.batch.clear();
        let mut free = &self.pages[..];
        for Input { tokens, second, .. } in inputs {
            let too_long = || Error::ContextFull { tokens: tokens.len(), context: self.context };
            let pages =
                free.split_off(..tokens.len().div_ceil(PAGE_ROWS)).filter(|_| tokens.len() <= self.context);
            let pages = pages.ok_or_else(too_long)?;
            // Every input starts its recurrent states from zeros, so slot 0 is named and never read.
            let slots = RecurrentSlots { from: 0, to: self.batch.segments().len() as u32 + 1 };
            self.batch.begin_with_block_table(0, BlockTable { pages, window_pages: pages, slots });
            let wanted = wanted(tokens.len());
            for (index, &token) in tokens.iter().enumerate() {
                self.batch.push_token(token, index as u32, wanted.contains(&index));
                self.batch.set_token_type(u32::from(second.is_some_and(|second| index >= second)));
            }
        }
        Ok(self.plan.run(&self.batch)?)
    }

    pub fn goes_on_after_pooling(&self) -> bool {
        self.after_pooling.is_some()
    }

    /// Returns a row for each input of the last step, given its pooled vector.
    pub fn finish(&mut self, pooled: &[Vec<f32>]) -> Result<&[f32], Error> {
        self.batch.clear();
        self.batch.begin_sequence(0, &self.pages[..pooled.len().div_ceil(PAGE_ROWS)]);
        for vector in pooled {
            self.batch.push_ready(vector, 0, true);
        }
        Ok(self.after_pooling.as_mut().expect("the model goes on after pooling").run(&self.batch)?)
    }

    /// The value of one of the taps in the last step.
    pub fn tap(&mut self, tap: Tap) -> Result<&[f32], Error> {
        Ok(self.plan.tap(tap)?)
    }
}

/// Room for `rows` in up to `inputs` inputs. A decoder that embeds may also have windows and recurrent state.
fn state_layout(graph: &Graph, kv_type: KvType, rows: usize, inputs: usize) -> StateLayout {
    let empty = StateLayout::empty(graph, kv_type);
    let pages = rows.div_ceil(PAGE_ROWS) + inputs;
    let window_pages = if empty.window().is_some() { pages } else { 0 };
    let recurrent_slots = if empty.recurrent_states.is_empty() { 0 } else { inputs + 1 };
    StateLayout { pages, window_pages, recurrent_slots, ..empty }
}

impl fmt::Display for Pass {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}, inputs of up to {} tokens", self.device, self.context)
    }
}
