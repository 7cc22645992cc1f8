//! Runs steps: uploads the batch, submits the program for its size, and reads the result back.

mod dispatch;
#[cfg(all(test, target_os = "linux"))]
mod emulator;
mod fusion;
#[cfg(test)]
mod lost_work;
pub mod memory;
mod plane;
mod program;
pub mod state;
#[cfg(test)]
mod tests;
mod timing;

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use hf2q_graph::{
    Batch, BatchRules, Drawn, Draws, Error, Graph, Op, Plan, PlanLimits, Rows, State, StateLayout, Tap,
    ValueId, own_state,
};

use self::fusion::is_uploaded;
use self::memory::{BufferPool, Memory};
use self::program::{GpuProgram, ProgramOutline};
use self::state::{GpuState, StateBuffers};
use crate::Gpu;
use crate::device::adapter::Abilities;
use crate::device::context::Context;
use crate::device::queue::EncodedPass;
use crate::device::readback::{self, Readback, Words};
use crate::device::upload::{Upload, fill_rows};
use crate::kernels::KernelSetting;
use crate::kernels::sampling::draws::DrawTable;
use crate::kernels::step::{StepLayout, StepShape};
use crate::kernels::task::{MEDIUM_ROWS, Mode};
use crate::weights::expert_cache::ExpertCache;
use crate::weights::expert_cache::host::Helping;

/// For this many steps after one is read, taps come back with the output, and so cost no wait of their own.
const TAP_STEPS: usize = 8;
/// Taps that are larger than this together are fetched one at a time.
const TAP_WORDS: usize = 16 << 20;

/// What a plan's programs are made from.
struct Source {
    graph: Graph,
    abilities: Abilities,
    layout: StateLayout,
    limits: PlanLimits,
    step: StepLayout,
    experts: Arc<ExpertCache>,
    /// The values that the host writes before each step.
    inputs: Vec<ValueId>,
}

impl Source {
    fn new(graph: &Graph, abilities: Abilities, layout: StateLayout, limits: PlanLimits) -> Self {
        let inputs =
            (0..graph.nodes().len()).map(ValueId).filter(|&id| is_uploaded(&graph.node(id).op)).collect();
        Self {
            graph: graph.clone(),
            abilities,
            layout,
            limits,
            step: StepLayout::new(graph, abilities),
            experts: Arc::default(),
            inputs,
        }
    }

    fn setting(&self, mode: Mode) -> KernelSetting<'_> {
        let &Self { ref graph, abilities, ref layout, limits, ref step, .. } = self;
        let &StateLayout { kv_type, pages, window_pages, .. } = layout;
        KernelSetting {
            graph,
            abilities,
            kv_type,
            pages,
            window_pages,
            mode,
            limits,
            step,
            experts: &self.experts.layout,
        }
    }

    fn outline(&self, mode: Mode) -> Result<ProgramOutline, Error> {
        ProgramOutline::new(self.setting(mode), &self.inputs)
    }
}

/// Makes one row of a value that the host writes.
fn fill_input(op: &Op, batch: &Batch, row: usize, values: &mut [f32]) {
    match op {
        Op::Lookup { table, key } => batch.look_up(row, table, *key, values),
        Op::Ngrams { table, hash } => batch.look_up_ngrams(row, table, hash, values),
        embed => batch.embed(row, embed.weight(), values),
    }
}

pub struct GpuPlan {
    source: Source,
    rules: BatchRules,
    memory: Memory,
    state: Arc<GpuState>,
    programs: Vec<GpuProgram>,
    /// Those of the last step.
    shape: StepShape,
    program: usize,
    /// The submissions for another step of that shape, encoded while the last one ran.
    ahead: Vec<EncodedPass>,
    /// When the step that is running was submitted.
    started: Option<Instant>,
    /// Whether the last step was left running.
    is_unwaited: bool,
    /// Held while a step that the host helps with runs.
    helping: Option<Helping>,
    upload: Upload,
    draw_table: DrawTable,
    readback: Readback,
    /// The part at which `readback` has the last step's taps, if it has them.
    first_tap: Option<usize>,
    tap_steps: usize,
    words: Vec<u32>,
    tokens: Vec<u32>,
}

impl GpuPlan {
    pub fn new(
        gpu: &Gpu,
        abilities: Abilities,
        graph: &Graph,
        state: &Arc<dyn State>,
        limits: PlanLimits,
        pool: BufferPool,
    ) -> Result<Self, Error> {
        let context = &gpu.context;

        let layout = state.layout().clone();
        let state: Arc<GpuState> = own_state(state)?;
        if !state.is_on(context) {
            return Err(Error::ForeignState);
        }
        let rules = BatchRules::new(graph, &layout, limits)?;
        let source = Source { experts: gpu.experts.clone(), ..Source::new(graph, abilities, layout, limits) };
        let widest_input = source.inputs.iter().map(|&id| graph.node(id).width).max().unwrap_or(0);
        let step_buffer = context.storage(
            "a step's description",
            4 * source.step.most_words(limits, source.layout.pages) as u64,
        )?;
        let output = graph.node(graph.output());
        let draws = context
            .storage("a step's draws", DrawTable::bytes(output.width, limits.row_count(output.rows)))?;
        let mut plan = Self {
            source,
            rules,
            memory: Memory::new(gpu, pool, step_buffer, draws),
            state: state.clone(),
            programs: Vec::new(),
            shape: StepShape::default(),
            program: 0,
            ahead: Vec::new(),
            started: None,
            is_unwaited: false,
            helping: None,
            upload: Upload::new(context, 4 * (limits.rows * widest_input) as u64),
            draw_table: DrawTable::default(),
            readback: Readback::default(),
            first_tap: None,
            tap_steps: 0,
            words: Vec::new(),
            tokens: Vec::new(),
        };
        plan.add_first_programs(&state.lock())?;
        Ok(plan)
    }

    /// A graph whose widest kernels are all known has been planned before. Its other programs then need no
    /// compiling, and are left to the steps that want them.
    fn add_first_programs(&mut self, state: &StateBuffers) -> Result<(), Error> {
        let source = &self.source;
        let pipelines = &self.memory.pipelines;
        let mut modes = Mode::up_to(source.limits.rows, source.limits.outputs);
        let widest = source.outline(modes.pop().expect("there is a mode for one row"))?;
        // A kernel that the driver gives other subgroups must be found now, while plain ones can still stand in.
        let is_known =
            !source.abilities.subgroup_varies && widest.kernels.iter().all(|kernel| pipelines.knows(kernel));
        if !source.abilities.compiles_ahead || is_known {
            modes.clear();
        }
        let outlines: Result<Vec<ProgramOutline>, Error> = thread::scope(|scope| {
            let others: Vec<_> =
                modes.into_iter().map(|mode| scope.spawn(move || source.outline(mode))).collect();
            others
                .into_iter()
                .map(|other| other.join().expect("an outline does not panic"))
                .chain([Ok(widest)])
                .collect()
        });
        self.add_programs(&outlines?, state)
    }

    fn add_programs(&mut self, outlines: &[ProgramOutline], state: &StateBuffers) -> Result<(), Error> {
        let context = &self.memory.context.clone();
        let bytes = self.source.graph.weight_bytes();
        let pipelines = self.memory.pipelines.clone();
        let bind =
            || outlines.iter().map(|outline| GpuProgram::new(outline, &mut self.memory, state)).collect();
        let kernels = outlines.iter().flat_map(|outline| &outline.kernels);
        let programs: Vec<GpuProgram> =
            pipelines.compiling(context, kernels, || context.checked("a plan", bytes, bind))?;
        self.programs.extend(programs);
        self.memory.keep_resident();
        Ok(())
    }

    /// Makes room in the state, picks the step's program, and writes what it reads.
    fn upload(&mut self, context: &Context, state: &mut StateBuffers, batch: &Batch) -> Result<(), Error> {
        self.first_tap = None;
        self.tap_steps = self.tap_steps.saturating_sub(1);
        self.state.reserve_for(state, batch)?;
        let shape = self.source.step.describe(batch, &mut self.words);
        if shape != self.shape {
            let mode = Mode::of(shape.rows, shape.outputs);
            self.program = match self.programs.iter().position(|program| program.mode == mode) {
                Some(found) => found,
                None => {
                    self.add_programs(&[self.source.outline(mode)?], state)?;
                    self.programs.len() - 1
                }
            };
            self.shape = shape;
            self.ahead.clear();
        }
        self.follow(context, state);
        if self.programs[self.program].shares_misses {
            self.helping = self.source.experts.ask_for_help(context)?;
        }
        let words = bytemuck::cast_slice(&self.words);
        self.upload
            .write(context, &self.memory.step, self.words.len(), |mut bytes| bytes.copy_from_slice(words));
        for &id in &self.source.inputs {
            let node = self.source.graph.node(id);
            let fill = |row, values: &mut [f32]| fill_input(&node.op, batch, row, values);
            let buffer = self.programs[self.program].values.buffer(id);
            self.upload
                .write(context, buffer, shape.rows * node.width, |bytes| fill_rows(bytes, node.width, fill));
        }
        Ok(())
    }

    /// Keeps the last step's program bound to the state, which any plan may have made grow.
    fn follow(&mut self, context: &Context, state: &StateBuffers) {
        if self.programs[self.program].follow(&context.device, state) {
            self.ahead.clear();
        }
    }

    /// Starts a step.
    fn submit(&mut self, context: &Context, state: &mut StateBuffers, batch: &Batch) -> Result<(), Error> {
        self.upload(context, state, batch)?;
        // Waiting here keeps the host one step ahead at most.
        if std::mem::take(&mut self.is_unwaited) {
            readback::confirm(context)?;
        }
        context.keep_alive.extend();
        self.started = Some(Instant::now());
        let _turn = self.source.experts.turn();
        let submit = |pass| context.queue.submit_pass(pass);
        if self.ahead.is_empty() {
            self.programs[self.program].encode(context, self.shape).for_each(submit);
        } else {
            self.ahead.drain(..).for_each(submit);
        }
        Ok(())
    }

    fn words_of(&self, id: ValueId) -> Words {
        let node = self.source.graph.node(id);
        (
            self.programs[self.program].values.buffer(id).clone(),
            0..node.width * self.shape.row_count(node.rows),
        )
    }

    /// Submits `pass`. Waits for `parts`, and if `with_taps` for those too, unless they are too large.
    fn fetch(
        &mut self,
        context: &Context,
        pass: Option<EncodedPass>,
        mut parts: Vec<Words>,
        with_taps: bool,
    ) -> Result<(), Error> {
        let mut first_tap = None;
        if with_taps {
            let taps: Vec<Words> =
                self.source.graph.taps().iter().map(|(_, id)| self.words_of(*id)).collect();
            if taps.iter().map(|(_, words)| words.len()).sum::<usize>() <= TAP_WORDS {
                first_tap = Some(parts.len());
                parts.extend(taps);
            }
        }
        self.first_tap = None;
        self.readback.fetch(context, pass, &parts, || {
            if self.ahead.is_empty() && self.shape.rows <= MEDIUM_ROWS {
                self.ahead = self.programs[self.program].encode(context, self.shape).collect();
            }
        })?;
        self.first_tap = first_tap;
        if let Some(started) = self.started.take() {
            context.pace.record(self.programs[self.program].multiplications(self.shape), started.elapsed());
        }
        Ok(())
    }

    /// Runs a step, and leaves the device's choices in `tokens`.
    fn choose(
        &mut self,
        context: &Context,
        state: &mut StateBuffers,
        batch: &Batch,
        draws: Draws,
    ) -> Result<(), Error> {
        let output = self.source.graph.node(self.source.graph.output());
        if draws.rows.len() != batch.row_count(output.rows) {
            return Err(Error::BadBatch("its draws are not one for each output row"));
        }
        self.draw_table.upload(context, &self.memory.draws, output.width, draws);
        self.submit(context, state, batch)?;
        let is_greedy = draws.rows.iter().flatten().all(|draw| draw.temperature == 0.0);
        let program = &mut self.programs[self.program];
        let setting = self.source.setting(program.mode);
        let (pass, choices) = program.choose(setting, &mut self.memory, state, self.shape, is_greedy)?;
        self.fetch(context, Some(pass), vec![(choices, 0..draws.rows.len())], self.tap_steps > 0)?;
        self.readback.parts(0..1).clone_into(&mut self.tokens);
        Ok(())
    }

    fn output_width(&self) -> usize {
        self.source.graph.node(self.source.graph.output()).width
    }

    fn checked<T>(
        &mut self,
        work: impl FnOnce(&mut Self, &Context, &mut StateBuffers) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let context = self.memory.context.clone();
        let state = self.state.clone();
        let result =
            context.checked("a step", self.memory.step.size(), || work(self, &context, &mut state.lock()));
        self.helping = None;
        if result.is_err() {
            self.started = None;
            self.ahead.clear();
            self.draw_table = DrawTable::default();
        }
        result
    }
}

impl Plan for GpuPlan {
    fn run(&mut self, batch: &Batch) -> Result<&[f32], Error> {
        self.rules.check(batch)?;
        let output = self.source.graph.output();
        let waits = batch.row_count(self.source.graph.node(output).rows) > 0
            || batch.row_count(Rows::All) < self.source.abilities.unwaited_rows;
        self.checked(|plan, context, state| {
            plan.submit(context, state, batch)?;
            if waits {
                return plan.fetch(context, None, vec![plan.words_of(output)], plan.tap_steps > 0);
            }
            // If its work is lost, the next readback fails, and nothing leaves the device before one.
            plan.is_unwaited = true;
            plan.started = None;
            Ok(())
        })?;
        Ok(if waits { self.readback.parts(0..1) } else { &[] })
    }

    fn run_drawing(&mut self, batch: &Batch, draws: Draws) -> Result<Drawn<'_>, Error> {
        let width = self.output_width();
        if draws.rows.iter().all(Option::is_none) {
            return Ok(Drawn::new(&[], self.run(batch)?, width));
        }
        self.rules.check(batch)?;
        let undecided = self.checked(|plan, context, state| {
            plan.choose(context, state, batch, draws)?;
            let (logits, _) = plan.words_of(plan.source.graph.output());
            let undecided = (0..plan.tokens.len()).filter(|&row| plan.tokens[row] == Drawn::UNDECIDED);
            let parts: Vec<Words> =
                undecided.map(|row| (logits.clone(), row * width..(row + 1) * width)).collect();
            let count = parts.len();
            if count > 0 {
                plan.fetch(context, None, parts, plan.tap_steps > 0)?;
            }
            Ok(count)
        })?;
        let logits = if undecided == 0 { &[] } else { self.readback.parts(0..undecided) };
        Ok(Drawn::new(&self.tokens, logits, width))
    }

    fn profile(&mut self, batch: &Batch) -> Result<Vec<(String, Duration)>, Error> {
        self.rules.check(batch)?;
        self.checked(|plan, context, state| {
            plan.upload(context, state, batch)?;
            let _turn = plan.source.experts.turn();
            timing::profile(
                context,
                &plan.programs[plan.program],
                plan.shape,
                plan.source.abilities.timestamps,
            )
        })
    }

    fn tap(&mut self, tap: Tap) -> Result<&[f32], Error> {
        let taps = self.source.graph.taps();
        let nth = taps.iter().position(|(name, _)| *name == tap).ok_or(Error::NoSuchTap(tap))?;
        let id = taps[nth].1;
        if self.shape.rows == 0 {
            return Ok(&[]);
        }
        self.tap_steps = TAP_STEPS;
        let part = match self.first_tap {
            Some(first) => first + nth,
            None => {
                self.checked(|plan, context, state| {
                    // The wait may encode the next step.
                    plan.follow(context, state);
                    plan.fetch(context, None, vec![plan.words_of(id)], true)
                })?;
                0
            }
        };
        Ok(self.readback.parts(part..part + 1))
    }
}
