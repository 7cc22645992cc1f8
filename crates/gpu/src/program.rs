//! The dispatches of one mode of a plan, with their buffers bound once.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::iter;
use std::sync::Arc;

use hf2q_graph::{Access, Buffers, Error, PlanLimits, Rows, ValueId};
use wgpu::{Buffer, CommandBuffer};

use crate::context::Context;
use crate::fuse::fuse;
use crate::kernel::{Kernel, Launch, Resource, Scratch, Target};
use crate::state::Logs;
use crate::step::Shape;
use crate::task::{Mode, Task};
use crate::weights;

/// A submission ends after this many multiplications: a fraction of a second on a slow GPU, where a
/// watchdog allows two.
const SUBMISSION_WORK: u64 = 100_000_000_000;
/// The first submission is short, so that the GPU starts early. Each next one is four times longer.
const FIRST_DISPATCHES: usize = 12;

/// The buffers of a plan. Its programs share them, since only one runs at a time.
pub struct Memory {
    pub context: Arc<Context>,
    pub logs: Arc<Logs>,
    pub step: Buffer,
    /// By length, and by place among a program's buffers of that length.
    values: HashMap<(usize, usize), Buffer>,
    scratch: HashMap<(Scratch, usize), Buffer>,
    /// Held so that other plans find them on the device.
    matrices: Vec<Arc<Vec<Buffer>>>,
    vectors: Vec<Arc<Buffer>>,
}

impl Memory {
    pub fn new(context: Arc<Context>, logs: Arc<Logs>, step: Buffer) -> Self {
        Self {
            context,
            logs,
            step,
            values: HashMap::new(),
            scratch: HashMap::new(),
            matrices: vec![],
            vectors: vec![],
        }
    }

    fn values(&mut self, lengths: &[usize]) -> Result<Vec<Buffer>, Error> {
        let buffer = |(home, &length): (usize, &usize)| {
            let nth = lengths[..home].iter().filter(|&&other| other == length).count();
            get_or_allocate(&self.context, self.values.entry((length, nth)), 4 * length)
        };
        lengths.iter().enumerate().map(buffer).collect()
    }

    fn buffer(&mut self, resource: &Resource, values: &Values) -> Result<Buffer, Error> {
        let context = &*self.context;
        Ok(match resource {
            Resource::Step => self.step.clone(),
            Resource::Value(id) => values.buffer(*id).clone(),
            Resource::Log(log, side) => self.logs.buffer(*log, *side).clone(),
            Resource::Scratch(scratch, bytes) => {
                get_or_allocate(context, self.scratch.entry((*scratch, *bytes)), *bytes)?
            }
            Resource::Vector(weight) => {
                let vector =
                    context.vectors.get_or_pack(weight, || weights::upload_vector(context, weight))?;
                self.vectors.push(vector.clone());
                Buffer::clone(&vector)
            }
            Resource::Piece(weight, piece) => {
                let pieces =
                    context.matrices.get_or_pack(weight, || weights::upload_matrix(context, weight))?;
                self.matrices.push(pieces.clone());
                pieces[*piece].clone()
            }
        })
    }
}

fn get_or_allocate<K>(context: &Context, entry: Entry<K, Buffer>, bytes: usize) -> Result<Buffer, Error> {
    Ok(match entry {
        Entry::Occupied(entry) => entry.get().clone(),
        Entry::Vacant(entry) => entry.insert(context.storage("the values of a step", bytes as u64)?).clone(),
    })
}

pub struct Values {
    homes: Buffers,
    buffers: Vec<Buffer>,
}

impl Values {
    pub fn buffer(&self, id: ValueId) -> &Buffer {
        &self.buffers[self.homes.home(id)]
    }
}

struct Dispatch {
    pipeline: wgpu::ComputePipeline,
    bindings: wgpu::BindGroup,
    launch: Launch,
}

/// A program before it touches the device.
pub struct Outline {
    mode: Mode,
    homes: Buffers,
    pub kernels: Vec<Kernel>,
}

impl Outline {
    /// `input` is the value that the host writes before each step.
    pub fn new(target: Target, input: ValueId) -> Result<Self, Error> {
        let tasks = fuse(target.graph, target.abilities, target.kv_type, target.mode);
        let upload = Access { reads: Vec::new(), writes: vec![input] };
        let accesses: Vec<Access> = iter::once(upload).chain(tasks.iter().map(Task::access)).collect();
        let (rows, outputs) = (target.capacity(Rows::All), target.capacity(Rows::Output));
        let homes = Buffers::assign(target.graph, PlanLimits { rows, outputs, ..target.limits }, &accesses);
        let mut kernels = Vec::new();
        for task in &tasks {
            kernels.extend(target.kernels(task)?);
        }
        Ok(Self { mode: target.mode, homes, kernels })
    }
}

pub struct Program {
    pub mode: Mode,
    pub values: Values,
    dispatches: Vec<Dispatch>,
}

impl Program {
    pub fn new(outline: &Outline, memory: &mut Memory) -> Result<Self, Error> {
        let values = Values { buffers: memory.values(&outline.homes.lengths)?, homes: outline.homes.clone() };
        let dispatches = outline.kernels.iter().map(|kernel| Dispatch::new(kernel, memory, &values));
        Ok(Self { mode: outline.mode, dispatches: dispatches.collect::<Result<_, _>>()?, values })
    }

    /// The step's submissions, each encoded when it is asked for.
    pub fn encode(&self, device: &wgpu::Device, shape: Shape) -> impl Iterator<Item = CommandBuffer> {
        let has_rows = move |dispatch: &&Dispatch| shape.row_count(dispatch.launch.rows) > 0;
        let mut waiting = self.dispatches.iter().filter(has_rows).peekable();
        let mut most = FIRST_DISPATCHES;
        iter::from_fn(move || {
            waiting.peek()?;
            let mut encoder = device.create_command_encoder(&Default::default());
            let mut pass = encoder.begin_compute_pass(&Default::default());
            let mut work = 0;
            for dispatch in waiting.by_ref().take(most) {
                let [x, y, z] = dispatch.launch.workgroups(shape);
                pass.set_pipeline(&dispatch.pipeline);
                pass.set_bind_group(0, &dispatch.bindings, &[]);
                pass.dispatch_workgroups(x, y, z);
                work += dispatch.launch.multiplications(shape);
                if work >= SUBMISSION_WORK {
                    break;
                }
            }
            drop(pass);
            most = most.saturating_mul(4);
            Some(encoder.finish())
        })
    }
}

impl Dispatch {
    fn new(kernel: &Kernel, memory: &mut Memory, values: &Values) -> Result<Self, Error> {
        let buffers = kernel.bindings.iter().map(|binding| memory.buffer(&binding.resource, values));
        let buffers = buffers.collect::<Result<Vec<_>, _>>()?;
        let entry =
            |(binding, buffer)| wgpu::BindGroupEntry { binding, resource: Buffer::as_entire_binding(buffer) };
        let entries: Vec<_> = (0..).zip(&buffers).map(entry).collect();
        let context = &memory.context;
        let compiled = context.shaders.pipeline(context, kernel)?;
        let descriptor =
            wgpu::BindGroupDescriptor { label: None, layout: &compiled.layout, entries: &entries };
        let bindings = context.device.create_bind_group(&descriptor);
        Ok(Self { pipeline: compiled.pipeline, bindings, launch: kernel.launch })
    }
}
