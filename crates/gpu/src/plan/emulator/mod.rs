//! A device for tests that runs the kernels' Metal source on the CPU, with the lanes and matrices of a GPU that is not
//! at hand. It shows faults of translation, overruns, missing barriers and dependence on strict arithmetic. It shows
//! nothing of Apple's compiler, or of speed.

#![allow(unsafe_code)]

mod compiler;
mod tests;

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use hf2q_graph::{
    Batch, Device, Drawn, Draws, Error, Graph, Interpreter, Plan, PlanLimits, State, StateLayout, Tap,
    ValueId,
};

use self::compiler::{Region, compiled};
use super::Source;
use super::program::ProgramOutline;
use crate::device::adapter::Abilities;
use crate::device::checks::in_parallel;
use crate::kernels::kv_cache::KvSide;
use crate::kernels::sampling::draws::DrawTable;
use crate::kernels::step::StepShape;
use crate::kernels::task::Mode;
use crate::kernels::{GpuKernel, Resource, ScratchBuffer};
use crate::weights::{in_place, repacked};

pub struct Emulator(pub Abilities);

impl fmt::Display for Emulator {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "Metal source on the CPU ({:?}, {:?})", self.0.matrix, self.0.tiles)
    }
}

impl Device for Emulator {
    fn memory(&self) -> u64 {
        Interpreter.memory()
    }

    /// Only its layout is used: each plan has its own KV caches and recurrent states.
    fn state(&self, layout: &StateLayout) -> Result<Arc<dyn State>, Error> {
        Interpreter.state(layout)
    }

    fn plan(
        &self,
        graph: &Graph,
        state: &Arc<dyn State>,
        limits: PlanLimits,
    ) -> Result<Box<dyn Plan>, Error> {
        let source = Source::new(graph, self.0, state.layout().clone(), limits);
        Ok(Box::new(EmulatedPlan { source, memory: HostMemory::default(), tokens: Vec::new() }))
    }
}

#[derive(PartialEq, Eq, Hash)]
enum BufferName {
    Step,
    Draws,
    /// Modes share a buffer by its place and its length, so that it holds what another left there, as on a GPU.
    Value(usize, usize),
    Scratch(ScratchBuffer, usize),
    KvCache(usize, KvSide),
    Recurrent(usize),
    Constants(Vec<u8>),
}

#[derive(Default)]
struct HostMemory(HashMap<BufferName, Vec<u128>>);

impl HostMemory {
    fn region(&mut self, name: BufferName, bytes: usize) -> Region {
        // The smallest buffer on a GPU has 16 bytes too.
        let bytes = bytes.max(16);
        let words = self.0.entry(name).or_default();
        words.resize(words.len().max(bytes.div_ceil(16)), 0);
        Region { start: words.as_mut_ptr(), bytes }
    }

    fn floats(&mut self, name: BufferName, count: usize) -> &mut [f32] {
        let words = self.0.entry(name).or_default();
        words.resize(words.len().max(count.div_ceil(4)), 0);
        &mut bytemuck::cast_slice_mut(words)[..count]
    }

    fn constants(&mut self, bytes: &[u8]) -> Region {
        let name = || BufferName::Constants(bytes.to_vec());
        let region = self.region(name(), bytes.len());
        bytemuck::cast_slice_mut(self.0.get_mut(&name()).unwrap())[..bytes.len()].copy_from_slice(bytes);
        region
    }
}

struct EmulatedPlan {
    source: Source,
    memory: HostMemory,
    tokens: Vec<u32>,
}

fn value_name(outline: &ProgramOutline, id: ValueId) -> BufferName {
    let home = outline.homes.home(id);
    BufferName::Value(home, outline.homes.lengths[home])
}

impl EmulatedPlan {
    fn bind(&mut self, outline: &ProgramOutline, resource: &Resource) -> Result<Region, Error> {
        let Self { source: Source { layout, step, limits, .. }, memory, .. } = self;
        Ok(match *resource {
            Resource::Step => memory.region(BufferName::Step, 4 * step.most_words(*limits, layout.pages)),
            Resource::Draws => memory.region(BufferName::Draws, 16 * memory.0[&BufferName::Draws].len()),
            Resource::Value(id) => {
                memory.region(value_name(outline, id), 4 * outline.homes.lengths[outline.homes.home(id)])
            }
            Resource::Scratch(scratch, bytes) => memory.region(BufferName::Scratch(scratch, bytes), bytes),
            Resource::KvCache { cache, side, piece: 0 } => {
                let shape = layout.kv_caches[cache.0];
                let bytes = layout.units(shape.unit_kind()) * side.page_bytes(shape, layout.kv_type) as usize;
                memory.region(BufferName::KvCache(cache.0, side), bytes)
            }
            Resource::Recurrent(id) => memory.region(
                BufferName::Recurrent(id.0),
                4 * layout.recurrent_slots * layout.recurrent_states[id.0],
            ),
            Resource::Constants(ref words) => memory.constants(bytemuck::cast_slice(words)),
            Resource::Vector(ref weight) => memory.constants(bytemuck::cast_slice(&weight.decode())),
            Resource::Piece { ref weight, piece: 0, in_place: false } => {
                memory.constants(&repacked::whole(weight)?)
            }
            Resource::Piece { ref weight, piece: 0, in_place: true } => {
                let mut pages = vec![0xff; in_place::start_of(weight, &(0..weight.rows()))];
                pages.extend_from_slice(weight.bytes());
                pages.resize(pages.len().next_multiple_of(16), 0xff);
                memory.constants(&pages)
            }
            Resource::Experts(_) => unreachable!("Metal has no expert cache"),
            Resource::KvCache { .. } | Resource::Piece { .. } => unreachable!("a test's buffers are small"),
        })
    }

    fn dispatch(
        &mut self,
        outline: &ProgramOutline,
        kernels: &[GpuKernel],
        shape: StepShape,
    ) -> Result<(), Error> {
        let lanes = self.source.abilities.matrix.map_or(32, |matrix| matrix.subgroup);
        for (kernel, compiled) in kernels.iter().zip(in_parallel(kernels, |_, kernel| compiled(kernel))) {
            let failed = |why| Error::Failed(format!("{}: {why}", kernel.name));
            let compiled = compiled.map_err(failed)?;
            let mut buffers = Vec::new();
            for binding in &kernel.bindings {
                buffers.push(self.bind(outline, &binding.resource)?);
            }
            for slice in kernel.launch.slices(shape, self.source.abilities.submission_work) {
                // SAFETY: `self` owns the buffers, and none of them has been resized since it was bound.
                unsafe { compiled.run(&buffers, &slice, lanes) }.map_err(failed)?;
            }
        }
        Ok(())
    }

    fn step(&mut self, batch: &Batch) -> Result<(ProgramOutline, StepShape), Error> {
        let mut words = Vec::new();
        let shape = self.source.step.describe(batch, &mut words);
        let outline = self.source.outline(Mode::of(shape.rows, shape.outputs))?;
        self.memory.floats(BufferName::Step, words.len()).copy_from_slice(bytemuck::cast_slice(&words));
        for &id in &self.source.inputs {
            let node = self.source.graph.node(id);
            let rows = self.memory.floats(value_name(&outline, id), shape.rows * node.width);
            for (row, values) in rows.chunks_mut(node.width).enumerate() {
                super::fill_input(&node.op, batch, row, values);
            }
        }
        self.dispatch(&outline, &outline.kernels, shape)?;
        Ok((outline, shape))
    }
}

impl Plan for EmulatedPlan {
    fn run(&mut self, batch: &Batch) -> Result<&[f32], Error> {
        let (outline, shape) = self.step(batch)?;
        let id = self.source.graph.output();
        let output = self.source.graph.node(id);
        Ok(self.memory.floats(value_name(&outline, id), shape.row_count(output.rows) * output.width))
    }

    /// Every row must be one that the device can decide.
    fn run_drawing(&mut self, batch: &Batch, draws: Draws) -> Result<Drawn<'_>, Error> {
        let (outline, shape) = self.step(batch)?;
        let width = self.source.graph.node(self.source.graph.output()).width;
        let words = DrawTable::words(width, draws);
        self.memory.floats(BufferName::Draws, words.len()).copy_from_slice(bytemuck::cast_slice(&words));
        let setting = self.source.setting(Mode::of(shape.rows, shape.outputs));
        let Resource::Scratch(choices, bytes) = setting.choices() else {
            unreachable!("choices are scratch")
        };
        self.dispatch(&outline, &setting.sampling_kernels(), shape)?;
        let tokens = self.memory.floats(BufferName::Scratch(choices, bytes), draws.rows.len());
        self.tokens = bytemuck::cast_slice(tokens).to_vec();
        Ok(Drawn::new(&self.tokens, &[], width))
    }

    fn tap(&mut self, tap: Tap) -> Result<&[f32], Error> {
        Err(Error::NoSuchTap(tap))
    }
}
