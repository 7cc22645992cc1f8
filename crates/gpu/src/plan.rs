//! Runs steps: uploads the batch, submits the program for its size, and reads the result back.

use std::sync::{Arc, mpsc};
use std::thread;

use hf2q_graph::{Batch, BatchRules, Error, Graph, Op, Plan, PlanLimits, State, Tap, ValueId, own_state};
use wgpu::{Buffer, CommandBuffer};

use crate::context::Context;
use crate::kernel::Target;
use crate::program::{Memory, Outline, Program};
use crate::state::Logs;
use crate::step::{Shape, StepLayout};
use crate::task::{Mode, NARROW_ROWS};

/// The rows that one thread embeds, while the GPU waits.
const THREAD_ROWS: usize = 128;

pub struct GpuPlan {
    graph: Graph,
    rules: BatchRules,
    input: ValueId,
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
        let logs: Arc<Logs> = own_state(state)?;
        if !logs.is_on(context) {
            return Err(Error::ForeignState);
        }
        crate::fuse::supported(graph)?;
        let layout = state.layout();
        let rules = BatchRules::new(graph, layout, limits)?;
        let input = graph.nodes().iter().position(|node| matches!(node.op, Op::Embed { .. }));
        let input = ValueId(input.expect("the rules found an input"));
        let step = StepLayout::new(graph, context.abilities);
        let step_buffer =
            context.storage("a step's description", 4 * step.most_words(limits, layout.pages) as u64)?;
        let mut memory = Memory::new(context.clone(), logs, step_buffer);

        let (abilities, kv_type) = (context.abilities, layout.kv_type);
        let outline =
            |mode| Outline::new(Target { graph, abilities, kv_type, mode, limits, step: &step }, input);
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
            input,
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

    fn program(&self) -> &Program {
        let mode = Mode::of(self.shape.rows, self.shape.outputs);
        self.programs
            .iter()
            .find(|program| program.mode == mode)
            .expect("every mode within the limits is planned")
    }

    fn bytes_of(&self, id: ValueId) -> u64 {
        let node = self.graph.node(id);
        4 * (node.width * self.shape.row_count(node.rows)) as u64
    }

    fn submit(&mut self, context: &Context, batch: &Batch) {
        let input = self.graph.node(self.input);
        self.rows.resize(batch.tokens().len() * input.width, 0.0);
        let embed = |first: usize, rows: &mut [f32]| {
            for (row, values) in (first..).zip(rows.chunks_mut(input.width)) {
                batch.embed(row, input.op.weight(), values);
            }
        };
        let shape = if batch.tokens().len() <= THREAD_ROWS {
            embed(0, &mut self.rows);
            self.step.describe(batch, &mut self.words)
        } else {
            thread::scope(|scope| {
                for (nth, rows) in self.rows.chunks_mut(THREAD_ROWS * input.width).enumerate() {
                    scope.spawn(move || embed(nth * THREAD_ROWS, rows));
                }
                self.step.describe(batch, &mut self.words)
            })
        };
        if std::mem::replace(&mut self.shape, shape) != shape {
            self.ahead.clear();
        }
        context.queue.write_buffer(&self.memory.step, 0, bytemuck::cast_slice(&self.words));
        context.queue.write_buffer(
            self.program().values.buffer(self.input),
            0,
            bytemuck::cast_slice(&self.rows),
        );

        let submit = |commands| _ = context.queue.submit([commands]);
        if self.ahead.is_empty() {
            self.program().encode(&context.device, shape).for_each(submit);
        } else {
            self.ahead.drain(..).for_each(submit);
        }
    }

    /// Waits for the step, and puts one of its values in `rows`.
    fn read(&mut self, context: &Context, id: ValueId) -> Result<(), Error> {
        let bytes = self.bytes_of(id);
        if self.readable.size() < bytes {
            self.readable = context.readable("a step's result", bytes)?;
        }
        let mut encoder = context.device.create_command_encoder(&Default::default());
        encoder.copy_buffer_to_buffer(self.program().values.buffer(id), 0, &self.readable, 0, bytes);
        context.queue.submit([encoder.finish()]);
        let (sender, mapped) = mpsc::sync_channel(1);
        self.readable.map_async(wgpu::MapMode::Read, .., move |result| _ = sender.send(result));

        if self.ahead.is_empty() && self.shape.rows <= NARROW_ROWS {
            self.ahead = self.program().encode(&context.device, self.shape).collect();
        }

        context.wait()?;
        let failed =
            |error: &dyn std::error::Error| Error::Failed(format!("its result could not be read: {error}"));
        mapped.recv().map_err(|error| failed(&error))?.map_err(|error| failed(&error))?;
        let copied = self.readable.get_mapped_range(..).map(|view| {
            self.rows.clear();
            self.rows.extend_from_slice(bytemuck::cast_slice(&view[..bytes as usize]));
        });
        self.readable.unmap();
        copied.map_err(|error| failed(&error))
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

    fn tap(&mut self, tap: Tap) -> Result<&[f32], Error> {
        let id = self.graph.tapped(tap).ok_or(Error::NoSuchTap(tap))?;
        if self.shape.rows == 0 {
            return Ok(&[]);
        }
        self.checked(|plan, context| plan.read(context, id))
    }
}
