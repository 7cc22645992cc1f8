//! The dispatches of one mode of a plan, with their buffers bound.

use std::collections::HashSet;
use std::iter;

use hf2q_graph::{Access, Buffers, Error, PlanLimits, Rows, ValueId};
use wgpu::Buffer;

use super::dispatch::Dispatch;
use super::fusion::fuse;
use super::memory::{Memory, ValueBuffers};
use super::state::StateBuffers;
use crate::device::context::Context;
use crate::device::queue::EncodedPass;
use crate::kernels::launch::Slice;
use crate::kernels::step::StepShape;
use crate::kernels::task::Mode;
use crate::kernels::{GpuKernel, KernelSetting, Resource};
use crate::weights::expert_cache::CacheBuffer;

/// The first submission is short, so that the GPU starts early. Each next one is four times longer.
const FIRST_DISPATCHES: usize = 12;

/// A program before it touches the device.
pub struct ProgramOutline {
    mode: Mode,
    pub homes: Buffers,
    pub kernels: Vec<GpuKernel>,
    submission_work: u64,
}

impl ProgramOutline {
    /// `inputs` are the values that the host writes before each step.
    pub fn new(setting: KernelSetting, inputs: &[ValueId]) -> Result<Self, Error> {
        let kernels = setting.kernels_of(&fuse(setting))?;
        let mut made: HashSet<ValueId> = inputs.iter().copied().collect();
        let access = |kernel: &GpuKernel| {
            let mut access = Access::default();
            for binding in &kernel.bindings {
                let Resource::Value(id) = binding.resource else { continue };
                // A split weight's later pieces only keep their result alive.
                let is_made_here = binding.is_written && made.insert(id);
                if is_made_here {
                    access.writes.push(id);
                } else {
                    access.reads.push(id);
                }
            }
            access
        };
        let upload = Access { reads: Vec::new(), writes: inputs.to_vec() };
        let accesses: Vec<Access> = iter::once(upload).chain(kernels.iter().map(access)).collect();
        let rows = setting.capacity(Rows::All);
        let outputs = setting.capacity(Rows::Output);
        let homes = Buffers::assign(setting.graph, PlanLimits { rows, outputs, ..setting.limits }, &accesses);
        Ok(Self { mode: setting.mode, homes, kernels, submission_work: setting.abilities.submission_work })
    }
}

pub struct GpuProgram {
    pub mode: Mode,
    pub values: ValueBuffers,
    /// Whether its kernels may ask the host for sums.
    pub shares_misses: bool,
    dispatches: Vec<Dispatch>,
    /// That of the state's buffers which they have bound.
    state_generation: u64,
    submission_work: u64,
    /// The rounds of `draw.wgsl`, each bound by the first step that wants it.
    rounds: [Option<Dispatch>; 4],
    choices: Option<Buffer>,
}

impl GpuProgram {
    pub fn new(outline: &ProgramOutline, memory: &mut Memory, state: &StateBuffers) -> Result<Self, Error> {
        let values = memory.values(&outline.homes)?;
        let dispatches = outline.kernels.iter().map(|kernel| Dispatch::new(kernel, memory, &values, state));
        let mut bindings = outline.kernels.iter().flat_map(|kernel| &kernel.bindings);
        Ok(Self {
            mode: outline.mode,
            shares_misses: bindings
                .any(|binding| matches!(binding.resource, Resource::Experts(CacheBuffer::Requests))),
            dispatches: dispatches.collect::<Result<_, _>>()?,
            values,
            state_generation: state.generation(),
            submission_work: outline.submission_work,
            rounds: Default::default(),
            choices: None,
        })
    }

    /// Binds the state again if it has grown, and says whether it had.
    pub fn follow(&mut self, device: &wgpu::Device, state: &StateBuffers) -> bool {
        if self.state_generation == state.generation() {
            return false;
        }
        for dispatch in &mut self.dispatches {
            dispatch.rebind(device, state);
        }
        self.state_generation = state.generation();
        true
    }

    /// Encodes the choice of each output row's token. Also returns the buffer that will hold them.
    pub fn choose(
        &mut self,
        setting: KernelSetting,
        memory: &mut Memory,
        state: &StateBuffers,
        shape: StepShape,
        is_greedy: bool,
    ) -> Result<(EncodedPass, Buffer), Error> {
        let wanted: &[usize] = if is_greedy { &[0, 3] } else { &[0, 1, 2, 3] };
        for &nth in wanted {
            if self.rounds[nth].is_none() {
                self.rounds[nth] =
                    Some(Dispatch::new(&setting.sampling_kernels()[nth], memory, &self.values, state)?);
            }
        }
        let pass = memory.context.queue.encode_pass(|pass| {
            for round in wanted.iter().flat_map(|&nth| &self.rounds[nth]) {
                for slice in round.launch.slices(shape, self.submission_work) {
                    round.encode(pass, &slice);
                }
            }
        });
        let choices = match &mut self.choices {
            Some(choices) => choices,
            unbound => unbound.insert(memory.buffer(&setting.choices(), &self.values)?),
        };
        Ok((pass, choices.clone()))
    }

    pub fn multiplications(&self, shape: StepShape) -> u64 {
        self.dispatches.iter().map(|dispatch| dispatch.launch.multiplications(shape)).sum()
    }

    /// The multiplications after which a submission ends.
    pub fn submission_work(&self, context: &Context) -> u64 {
        self.submission_work.min(context.pace.work())
    }

    /// The step's dispatches, in their order.
    pub fn slices(&self, shape: StepShape, most_work: u64) -> impl Iterator<Item = (&Dispatch, Slice)> {
        self.dispatches.iter().flat_map(move |dispatch| {
            dispatch.launch.slices(shape, most_work).map(move |slice| (dispatch, slice))
        })
    }

    /// The step's submissions, each encoded when it is asked for.
    pub fn encode(&self, context: &Context, shape: StepShape) -> impl Iterator<Item = EncodedPass> {
        let most_work = self.submission_work(context);
        let mut waiting = self.slices(shape, most_work).peekable();
        let mut most = FIRST_DISPATCHES;
        iter::from_fn(move || {
            waiting.peek()?;
            let encoded = context.queue.encode_pass(|pass| {
                let mut count = 0;
                let mut work = 0;
                while let Some((dispatch, slice)) = waiting.next_if(|(dispatch, slice)| {
                    let has_room = count < most && work + slice.multiplications <= most_work;
                    count == 0 || (has_room && !dispatch.launch.starts_a_pass())
                }) {
                    dispatch.encode(pass, &slice);
                    count += 1;
                    work += slice.multiplications;
                }
            });
            most = most.saturating_mul(4);
            Some(encoded)
        })
    }
}
