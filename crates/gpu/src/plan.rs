//! Runs steps: uploads the batch, submits the program for its size, and reads the result back.

use std::sync::Arc;

use hf2q_graph::{Batch, BatchRules, Error, Graph, Op, Plan, PlanLimits, State, Tap, ValueId, own_state};
use wgpu::{Buffer, CommandBuffer, CommandEncoder};

use crate::context::Context;
use crate::fuse::is_uploaded;
use crate::kernel::Setting;
use crate::program::{Memory, Outline, Program};
use crate::state::Store;
use crate::step::{Shape, StepLayout, fill_rows};
use crate::task::{Mode, NARROW_ROWS};

pub struct GpuPlan {
    graph: Graph,
    rules: BatchRules,
    /// The values that the host writes before each step.
    inputs: Vec<ValueId>,
    step: StepLayout,
    memory: Memory,
    programs: Vec<Program>,
    /// That of the last step.
    shape: Shape,
    /// The submissions for another step of that shape, encoded while the last one ran.
    ahead: Vec<CommandBuffer>,
    readable: Buffer,
    words: Vec<u32>,
    /// A step's input on its way in, and then the last value that was read.
    rows: Vec<f32>,
}

impl GpuPlan {
    pub fn new(
        context: &Arc<Context>,
        graph: &Graph,
        state: &Arc<dyn State>,
        limits: PlanLimits,
    ) -> Result<Self, Error> {
        let store: Arc<Store> = own_state(state)?;
        if !store.is_on(context) {
            return Err(Error::ForeignState);
        }
        let layout = state.layout();
        let rules = BatchRules::new(graph, layout, limits)?;
        let inputs: Vec<_> =
            (0..graph.nodes().len()).map(ValueId).filter(|&id| is_uploaded(&graph.node(id).op)).collect();
        let step = StepLayout::new(graph, context.abilities);
        let step_buffer =
            context.storage("a step's description", 4 * step.most_words(limits, layout.pages) as u64)?;
        let mut memory = Memory::new(context.clone(), store, step_buffer);

        let (abilities, kv_type, pages) = (context.abilities, layout.kv_type, layout.pages);
        let outline = |mode| {
            Outline::new(Setting { graph, abilities, kv_type, pages, mode, limits, step: &step }, &inputs)
        };
        let outlines = Mode::up_to(limits.rows, limits.outputs).into_iter().map(outline);
        let outlines = outlines.collect::<Result<Vec<_>, _>>()?;
        let bind = || outlines.iter().map(|outline| Program::new(outline, &mut memory)).collect();
        let kernels = outlines.iter().flat_map(|outline| &outline.kernels);
        let programs = context
            .shaders
            .compiling(context, kernels, || context.checked("a plan", graph.weight_bytes(), bind))?;
        Ok(Self {
            graph: graph.clone(),
            rules,
            inputs,
            step,
            memory,
            programs,
            shape: Shape::default(),
            ahead: Vec::new(),
            readable: context.readable("a step's result", 0)?,
            words: Vec::new(),
            rows: Vec::new(),
        })
    }

    fn program_at(&self) -> usize {
        let mode = Mode::of(self.shape.rows, self.shape.outputs);
        self.programs
            .iter()
            .position(|program| program.mode == mode)
            .expect("every mode within the limits is planned")
    }

    fn program(&self) -> &Program {
        &self.programs[self.program_at()]
    }

    fn submit(&mut self, context: &Context, batch: &Batch) {
        let shape = self.step.describe(batch, &mut self.words);
        if std::mem::replace(&mut self.shape, shape) != shape {
            self.ahead.clear();
        }
        context.queue.write_buffer(&self.memory.step, 0, bytemuck::cast_slice(&self.words));
        for &id in &self.inputs {
            let node = self.graph.node(id);
            self.rows.resize(shape.rows * node.width, 0.0);
            fill_rows(&mut self.rows, node.width, |row, values| match &node.op {
                Op::Lookup { table, key } => batch.look_up(row, table, *key, values),
                embed => batch.embed(row, embed.weight(), values),
            });
            context.queue.write_buffer(self.program().values.buffer(id), 0, bytemuck::cast_slice(&self.rows));
        }

        let submit = |commands| _ = context.queue.submit([commands]);
        if self.ahead.is_empty() {
            self.program().encode(&context.device, shape).for_each(submit);
        } else {
            self.ahead.drain(..).for_each(submit);
        }
    }

    /// Waits for the step, and puts one of its values in `rows`.
    fn read(&mut self, context: &Context, id: ValueId) -> Result<(), Error> {
        let (node, buffer) = (self.graph.node(id), self.program().values.buffer(id).clone());
        let encoder = context.device.create_command_encoder(&Default::default());
        self.read_after(context, encoder, &buffer, node.width * self.shape.row_count(node.rows))
    }

    /// Waits for the step, and puts the bits of its greedy choices in `rows`.
    fn choose(&mut self, context: &Context) -> Result<(), Error> {
        let (at, mut encoder) =
            (self.program_at(), context.device.create_command_encoder(&Default::default()));
        let choices = self.programs[at].choose(&mut self.memory, &mut encoder, self.shape)?;
        let rows = self.shape.row_count(self.graph.node(self.graph.output()).rows);
        self.read_after(context, encoder, &choices, rows)
    }

    fn read_after(
        &mut self,
        context: &Context,
        mut encoder: CommandEncoder,
        buffer: &Buffer,
        words: usize,
    ) -> Result<(), Error> {
        let bytes = 4 * words as u64;
        if self.readable.size() < bytes {
            self.readable = context.readable("a step's result", bytes)?;
        }
        encoder.copy_buffer_to_buffer(buffer, 0, &self.readable, 0, bytes);
        context.queue.submit([encoder.finish()]);

        let program = &self.programs[self.program_at()];
        let encode_ahead = || {
            if self.ahead.is_empty() && self.shape.rows <= NARROW_ROWS {
                self.ahead = program.encode(&context.device, self.shape).collect();
            }
        };
        context.read(&self.readable, encode_ahead, |view| {
            self.rows.clear();
            self.rows.extend_from_slice(bytemuck::cast_slice(&view[..bytes as usize]));
        })
    }

    fn checked(
        &mut self,
        work: impl FnOnce(&mut Self, &Context) -> Result<(), Error>,
    ) -> Result<&[f32], Error> {
        let context = self.memory.context.clone();
        let result = context.checked("a step", self.memory.step.size(), || work(self, &context));
        if result.is_err() {
            self.ahead.clear();
        }
        result.map(|()| self.rows.as_slice())
    }
}

impl Plan for GpuPlan {
    fn run(&mut self, batch: &Batch) -> Result<&[f32], Error> {
        self.rules.check(batch)?;
        self.checked(|plan, context| {
            plan.submit(context, batch);
            plan.read(context, plan.graph.output())
        })
    }

    fn run_greedy(&mut self, batch: &Batch, choices: &mut [u32]) -> Result<(), Error> {
        self.rules.check(batch)?;
        let chosen = self.checked(|plan, context| {
            plan.submit(context, batch);
            plan.choose(context)
        })?;
        choices.iter_mut().zip(bytemuck::cast_slice(chosen)).for_each(|(choice, chosen)| *choice = *chosen);
        Ok(())
    }

    fn tap(&mut self, tap: Tap) -> Result<&[f32], Error> {
        let id = self.graph.tapped(tap).ok_or(Error::NoSuchTap(tap))?;
        if self.shape.rows == 0 {
            return Ok(&[]);
        }
        self.checked(|plan, context| plan.read(context, id))
    }
}
