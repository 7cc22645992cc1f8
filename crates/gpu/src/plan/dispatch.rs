//! A compiled kernel with its buffers.

use hf2q_graph::{Error, KvCacheId, RecurrentId};
use wgpu::{Buffer, ComputePass};

use super::memory::{Memory, ValueBuffers};
use super::state::StateBuffers;
use crate::kernels::kv_cache::KvSide;
use crate::kernels::launch::{Launch, Slice};
use crate::kernels::pipelines::Pipeline;
use crate::kernels::{GpuKernel, Resource};

/// What a binding holds. The state's buffers are only named, since they are replaced as it grows.
enum BoundBuffer {
    Fixed(Buffer),
    KvCache { cache: KvCacheId, side: KvSide, piece: usize },
    Recurrent(RecurrentId),
}

pub struct Dispatch {
    pub name: String,
    pub launch: Launch,
    compiled: Pipeline,
    buffers: Vec<BoundBuffer>,
    bindings: wgpu::BindGroup,
}

impl Dispatch {
    pub fn new(
        kernel: &GpuKernel,
        memory: &mut Memory,
        values: &ValueBuffers,
        state: &StateBuffers,
    ) -> Result<Self, Error> {
        let mut buffers = Vec::new();
        for binding in &kernel.bindings {
            buffers.push(match binding.resource {
                Resource::KvCache { cache, side, piece } => BoundBuffer::KvCache { cache, side, piece },
                Resource::Recurrent(id) => BoundBuffer::Recurrent(id),
                _ => BoundBuffer::Fixed(memory.buffer(&binding.resource, values)?),
            });
        }
        let compiled = memory.pipelines.pipeline(&memory.context, kernel)?;
        let bindings = bind(&memory.context.device, &compiled, &buffers, state);
        Ok(Self { name: kernel.name.clone(), launch: kernel.launch, compiled, buffers, bindings })
    }

    /// Binds the state's present buffers, if the kernel has any of them.
    pub fn rebind(&mut self, device: &wgpu::Device, state: &StateBuffers) {
        if self.buffers.iter().any(|buffer| !matches!(buffer, BoundBuffer::Fixed(_))) {
            self.bindings = bind(device, &self.compiled, &self.buffers, state);
        }
    }

    pub fn encode(&self, pass: &mut ComputePass, slice: &Slice) {
        let [x, y, z] = slice.workgroups;
        pass.set_pipeline(&self.compiled.pipeline);
        pass.set_bind_group(0, &self.bindings, &[]);
        if self.launch.is_divisible {
            pass.set_immediates(0, &slice.first_across.to_ne_bytes());
        }
        pass.dispatch_workgroups(x, y, z);
    }
}

fn bind(
    device: &wgpu::Device,
    compiled: &Pipeline,
    buffers: &[BoundBuffer],
    state: &StateBuffers,
) -> wgpu::BindGroup {
    let mut entries = Vec::new();
    for (binding, bound) in (0..).zip(buffers) {
        let buffer = match *bound {
            BoundBuffer::Fixed(ref buffer) => buffer,
            BoundBuffer::KvCache { cache, side, piece } => state.kv_cache(cache, side, piece),
            BoundBuffer::Recurrent(id) => state.recurrent_state(id),
        };
        entries.push(wgpu::BindGroupEntry { binding, resource: buffer.as_entire_binding() });
    }
    device.create_bind_group(&wgpu::BindGroupDescriptor {
        label: None,
        layout: &compiled.layout,
        entries: &entries,
    })
}
