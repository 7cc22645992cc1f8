//! Runs a graph through wgpu: Metal, Vulkan or DX12.
//!
//! `fuse` groups a graph's nodes into tasks, `kernel` turns each task into WGSL templates with their
//! arguments, and `program` binds those once. A step then uploads its rows and replays the dispatches.
//!
//! Invariant: in a step of up to 16 rows, a row has the same bits as in a step of one.

mod adapter;
mod context;
mod format;
mod fuse;
mod kernel;
mod plan;
mod program;
mod shaders;
mod state;
mod step;
mod task;
mod weights;

use std::fmt;
use std::sync::Arc;

use hf2q_graph::{Device, Graph, KvType, LogShape, Plan, PlanLimits, State, StateLayout};

pub use adapter::Options;

use crate::context::Context;

/// Why no GPU could be opened.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "no GPU was found: install the GPU's driver (on Linux, with the Vulkan loader, libvulkan), \
         or use --device cpu"
    )]
    NoAdapter,
    #[error(
        "the only GPU, {name}, is a software renderer: use --device cpu, which is faster, or --device gpu"
    )]
    OnlySoftware { name: String },
    #[error("{name} could not be opened ({cause}): update its driver, or use --device cpu")]
    Refused { name: String, cause: String },
}

pub struct Gpu {
    context: Arc<Context>,
}

impl Gpu {
    /// Opens the best adapter. A software renderer counts only if `allow_software`.
    pub fn open(allow_software: bool) -> Result<Self, Error> {
        Self::open_with(allow_software, Options::default())
    }

    /// [`Gpu::open`], using no more of the adapter than `options` allows.
    pub fn open_with(allow_software: bool, options: Options) -> Result<Self, Error> {
        let context = Context::open(&adapter::best(allow_software)?, options)?;
        Ok(Self { context: Arc::new(context) })
    }
}

impl fmt::Display for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let info = self.context.device.adapter_info();
        write!(f, "gpu ({}, {}", info.name, info.backend)?;
        if self.context.abilities.int8_dots {
            f.write_str(", int8 dot products")?;
        }
        if let Some(matrix) = self.context.abilities.matrix {
            write!(f, ", {0}x{0} matrices", matrix.size)?;
        }
        f.write_str(")")
    }
}

impl Device for Gpu {
    fn memory(&self) -> u64 {
        self.context.memory
    }

    fn is_lost(&self) -> bool {
        self.context.is_lost()
    }

    fn uses_host_memory(&self) -> bool {
        self.context.device.adapter_info().device_type != wgpu::DeviceType::DiscreteGpu
    }

    fn exact_rows(&self) -> usize {
        task::NARROW_ROWS
    }

    fn max_pages(&self, logs: &[LogShape], kv_type: KvType) -> usize {
        state::max_pages(self.context.abilities.binding_bytes, logs, kv_type)
    }

    fn state(&self, layout: &StateLayout) -> Result<Arc<dyn State>, hf2q_graph::Error> {
        Ok(Arc::new(state::Store::new(&self.context, layout)?))
    }

    fn plan(
        &self,
        graph: &Graph,
        state: &Arc<dyn State>,
        limits: PlanLimits,
    ) -> Result<Box<dyn Plan>, hf2q_graph::Error> {
        Ok(Box::new(plan::GpuPlan::new(&self.context, graph, state, limits)?))
    }
}
