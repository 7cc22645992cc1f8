//! The buffers that a plan's kernels bind.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, PoisonError};

use hf2q_graph::{Buffers, Error, Graph, Op, ValueId};
use wgpu::Buffer;

use super::fusion::is_uploaded;

use crate::Gpu;
use crate::device::context::Context;
use crate::device::residency::ResidencySet;
use crate::kernels::pipelines::Pipelines;
use crate::kernels::{Resource, ScratchBuffer};
use crate::weights::expert_cache::{CacheLayout, ExpertCache};
use crate::weights::{self, in_place, repacked};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Purpose {
    /// By place among a program's values of one size.
    Value(usize),
    Scratch(ScratchBuffer),
}

/// What holds nothing from step to step, by size. Programs that never run together share it.
#[derive(Clone, Default)]
pub struct BufferPool(Arc<Mutex<HashMap<(Purpose, usize), Buffer>>>);

pub struct Memory {
    pub context: Arc<Context>,
    pub pipelines: Arc<Pipelines>,
    experts: Arc<ExpertCache>,

    pub step: Buffer,
    pub draws: Buffer,
    pool: BufferPool,
    constants: HashMap<Vec<u32>, Buffer>,
    /// Held so that other plans find them on the device.
    matrices: Vec<Arc<Vec<Buffer>>>,
    vectors: Vec<Arc<Buffer>>,
    resident: Option<Arc<dyn ResidencySet>>,
}

pub struct ValueBuffers {
    homes: Buffers,
    buffers: Vec<Buffer>,
}

impl ValueBuffers {
    pub fn buffer(&self, id: ValueId) -> &Buffer {
        &self.buffers[self.homes.home(id)]
    }
}

impl Memory {
    pub fn new(gpu: &Gpu, pool: BufferPool, step: Buffer, draws: Buffer) -> Self {
        Self {
            context: gpu.context.clone(),
            pipelines: gpu.pipelines.clone(),
            experts: gpu.experts.clone(),
            step,
            draws,
            pool,
            constants: HashMap::new(),
            matrices: vec![],
            vectors: vec![],
            resident: None,
        }
    }

    /// Covers the weights and the values that have been bound so far.
    pub fn keep_resident(&mut self) {
        let pool = self.pool.0.lock().unwrap_or_else(PoisonError::into_inner);
        let matrices = self.matrices.iter().flat_map(|pieces| pieces.iter());
        let vectors = self.vectors.iter().map(|vector| &**vector);
        self.resident = self.context.keep_resident(matrices.chain(vectors).chain(pool.values()));
    }

    pub fn values(&self, homes: &Buffers) -> Result<ValueBuffers, Error> {
        let buffer = |(home, &length): (usize, &usize)| {
            let nth = homes.lengths[..home].iter().filter(|&&other| other == length).count();
            self.pooled(Purpose::Value(nth), 4 * length)
        };
        let buffers = homes.lengths.iter().enumerate().map(buffer).collect::<Result<_, _>>()?;
        Ok(ValueBuffers { homes: homes.clone(), buffers })
    }

    fn pooled(&self, purpose: Purpose, bytes: usize) -> Result<Buffer, Error> {
        Ok(match self.pool.0.lock().unwrap_or_else(PoisonError::into_inner).entry((purpose, bytes)) {
            Entry::Occupied(entry) => entry.get().clone(),
            Entry::Vacant(entry) => {
                entry.insert(self.context.storage("the values of a step", bytes as u64)?).clone()
            }
        })
    }

    pub fn buffer(&mut self, resource: &Resource, values: &ValueBuffers) -> Result<Buffer, Error> {
        let context = &*self.context;
        Ok(match resource {
            Resource::Step => self.step.clone(),
            Resource::Draws => self.draws.clone(),
            Resource::Value(id) => values.buffer(*id).clone(),
            Resource::KvCache { .. } | Resource::Recurrent(_) => {
                unreachable!("a dispatch binds the state itself")
            }
            Resource::Constants(words) => match self.constants.entry(words.clone()) {
                Entry::Occupied(entry) => entry.get().clone(),
                Entry::Vacant(entry) => entry.insert(context.filled("a kernel's constants", words)?).clone(),
            },
            Resource::Experts(which) => self.experts.buffer(context, *which)?,
            Resource::Scratch(scratch, bytes) => self.pooled(Purpose::Scratch(*scratch), *bytes)?,
            Resource::Vector(weight) => {
                let vector =
                    context.vectors.get_or_pack(weight, || weights::upload_vector(context, weight))?;
                self.vectors.push(vector.clone());
                Buffer::clone(&vector)
            }
            &Resource::Piece { ref weight, piece, in_place } => {
                let held = if in_place { &context.matrices_in_place } else { &context.matrices };
                let make = if in_place { in_place::buffer } else { repacked::upload_piece };
                let all = || weights::pieces(weight, context.binding_bytes).into_iter();
                let pieces =
                    held.get_or_pack(weight, || all().map(|rows| make(context, weight, rows)).collect())?;
                self.matrices.push(pieces.clone());
                pieces[piece].clone()
            }
        })
    }
}

/// What a graph's weights take on the device. The tables that the host reads are not there, nor are cached experts.
pub fn weight_bytes(graph: &Graph, experts: &CacheLayout) -> u64 {
    let mut seen = HashSet::new();
    let mut bytes = 0;
    for node in graph.nodes().iter().filter(|node| !is_uploaded(&node.op)) {
        let is_matrix = matches!(node.op, Op::Matmul { .. } | Op::RoutedMatmul { .. });
        for weight in node.op.weights() {
            if !seen.insert((weight.identity(), is_matrix)) {
                continue;
            }
            if is_matrix && experts.place_of(weight).is_some() {
                continue;
            }
            bytes += if is_matrix {
                weights::packed_bytes(weight, weight.rows())
            } else {
                4 * weight.rows() * weight.columns()
            };
        }
    }
    bytes as u64
}
