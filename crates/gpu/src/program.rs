//! The dispatches of one mode of a plan, with their buffers bound once.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::iter;
use std::sync::Arc;

use hf2q_graph::{Access, Buffers, Error, PlanLimits, Rows, ValueId};
use wgpu::{Buffer, CommandBuffer, CommandEncoder, ComputePass};

use crate::context::Context;
use crate::kernel::{Kernel, Launch, Resource, Scratch, Setting};
use crate::state::Store;
use crate::step::Shape;
use crate::task::Mode;
use crate::weights;

/// A submission ends after this many multiplications: a fraction of a second on a slow GPU, where a
/// watchdog allows two.
const SUBMISSION_WORK: u64 = 100_000_000_000;
/// The first submission is short, so that the GPU starts early. Each next one is four times longer.
const FIRST_DISPATCHES: usize = 12;

/// The buffers of a plan. Its programs share them, since only one runs at a time.
pub struct Memory {
    pub context: Arc<Context>,
    pub store: Arc<Store>,
    pub step: Buffer,
    /// By length, and by place among a program's buffers of that length.
    values: HashMap<(usize, usize), Buffer>,
    scratch: HashMap<(Scratch, usize), Buffer>,
    constants: HashMap<Vec<u32>, Buffer>,
    /// Held so that other plans find them on the device.
    matrices: Vec<Arc<Vec<Buffer>>>,
    vectors: Vec<Arc<Buffer>>,
}

impl Memory {
    pub fn new(context: Arc<Context>, store: Arc<Store>, step: Buffer) -> Self {
        Self {
            context,
            store,
            step,
            values: HashMap::new(),
            scratch: HashMap::new(),
            constants: HashMap::new(),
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
            Resource::Log(log, side) => self.store.log(*log, *side).clone(),
            Resource::Fold(fold) => self.store.fold(*fold).clone(),
            Resource::Constants(words) => match self.constants.entry(words.clone()) {
                Entry::Occupied(entry) => entry.get().clone(),
                Entry::Vacant(entry) => entry.insert(context.filled("a kernel's constants", words)?).clone(),
            },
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
    choosers: Choosers,
}

impl Outline {
    /// `inputs` are the values that the host writes before each step.
    pub fn new(setting: Setting, inputs: &[ValueId]) -> Result<Self, Error> {
        let (fusion, kernels) = setting.kernels()?;
        let upload = Access { reads: Vec::new(), writes: inputs.to_vec() };
        let accesses: Vec<Access> = iter::once(upload).chain(fusion.accesses).collect();
        let (rows, outputs) = (setting.capacity(Rows::All), setting.capacity(Rows::Output));
        let homes = Buffers::assign(setting.graph, PlanLimits { rows, outputs, ..setting.limits }, &accesses);
        Ok(Self { mode: setting.mode, homes, kernels, choosers: Arc::new(setting.choosers()) })
    }
}

/// The kernels that find the first maximum of each row of the output.
type Choosers = Arc<[Kernel; 2]>;

pub struct Program {
    pub mode: Mode,
    pub values: Values,
    dispatches: Vec<Dispatch>,
    choosers: Choosers,
    /// Bound by the first step that wants them.
    choosing: Vec<Dispatch>,
}

impl Program {
    pub fn new(outline: &Outline, memory: &mut Memory) -> Result<Self, Error> {
        let values = Values { buffers: memory.values(&outline.homes.lengths)?, homes: outline.homes.clone() };
        let dispatches = Dispatch::each(&outline.kernels, memory, &values)?;
        Ok(Self {
            mode: outline.mode,
            values,
            dispatches,
            choosers: outline.choosers.clone(),
            choosing: Vec::new(),
        })
    }

    /// Encodes the greedy choice, and returns the buffer that will hold it.
    pub fn choose(
        &mut self,
        memory: &mut Memory,
        encoder: &mut CommandEncoder,
        shape: Shape,
    ) -> Result<Buffer, Error> {
        if self.choosing.is_empty() {
            self.choosing = Dispatch::each(&*self.choosers, memory, &self.values)?;
        }
        let mut pass = encoder.begin_compute_pass(&Default::default());
        self.choosing.iter().for_each(|dispatch| dispatch.encode(&mut pass, shape));
        let choices = self.choosers[1].bindings.iter().find(|binding| binding.is_written);
        memory.buffer(&choices.expect("the last kernel writes the choices").resource, &self.values)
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
                dispatch.encode(&mut pass, shape);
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
    fn each(kernels: &[Kernel], memory: &mut Memory, values: &Values) -> Result<Vec<Self>, Error> {
        kernels.iter().map(|kernel| Self::new(kernel, memory, values)).collect()
    }

    fn encode(&self, pass: &mut ComputePass, shape: Shape) {
        let [x, y, z] = self.launch.workgroups(shape);
        pass.set_pipeline(&self.pipeline);
        pass.set_bind_group(0, &self.bindings, &[]);
        pass.dispatch_workgroups(x, y, z);
    }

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
