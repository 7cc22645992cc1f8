//! Runs a graph through wgpu: Vulkan or Metal.
//!
//! Each folder stands on those before it. `device` opens and checks an adapter, `weights` puts weights on it, and
//! `kernels` turns tasks into WGSL. `plan` fuses a graph's nodes into those tasks, and binds their kernels once. A
//! step then uploads its rows and replays the dispatches.
//!
//! Invariant: in a step of up to 16 rows, a row has the same bits as in a step of one.

mod device;
mod host_check;
mod kernels;
mod opening;
mod plan;
mod weights;

use std::fmt;
use std::sync::Arc;

use hf2q_graph::{
    Device, ExpertCacheSize, Graph, KvCacheShape, KvType, Plan, PlanLimits, State, StateLayout,
};

pub use device::adapter::{AdapterChoice, GpuOptions};
pub use device::speed::{Speed, SyntheticModel};
pub use opening::Examination;

use crate::device::adapter::Abilities;
use crate::device::context::Context;
use crate::device::model_checks::ModelChecks;
use crate::device::tiles;
use crate::kernels::pipelines::Pipelines;
use crate::kernels::{kv_cache, task};
use crate::plan::memory::{self, BufferPool};
use crate::plan::{GpuPlan, state};
use crate::weights::expert_cache::{CacheLayout, ExpertCache};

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
    #[error("there is no gpu:{number}: use {known}")]
    NoSuchAdapter { number: usize, known: String },
    #[error("{name} could not be opened ({cause}): update its driver, or use --device cpu")]
    Refused { name: String, cause: String },
    #[error("{name} computes wrong results ({cause}): update its driver, or use --device cpu")]
    Faulty { name: String, cause: String },
}

#[derive(Clone)]
pub struct Gpu {
    context: Arc<Context>,
    pipelines: Arc<Pipelines>,
    abilities: Abilities,
    /// `None` if plans are made without any check.
    model_checks: Option<Arc<ModelChecks>>,
    experts: Arc<ExpertCache>,
    host_threads: usize,
}

impl Gpu {
    /// The same device, on which so many threads compute a share of an expert cache's misses.
    pub fn with_host_threads(self, host_threads: usize) -> Self {
        Self { host_threads, ..self }
    }

    /// Whether it is a real GPU that has no memory but the CPU's.
    pub fn has_unified_memory(&self) -> bool {
        self.context.device.adapter_info().device_type == wgpu::DeviceType::IntegratedGpu
    }

    fn plan_with_pool(
        &self,
        graph: &Graph,
        state: &Arc<dyn State>,
        limits: PlanLimits,
        pool: &BufferPool,
    ) -> Result<Box<dyn Plan>, hf2q_graph::Error> {
        let plan = self.checked_plan(graph, state, limits, pool)?;
        self.experts.helpers.get_or_init(|| host_check::start_helpers(self));
        Ok(plan)
    }

    /// With the fastest kernels that compute this graph rightly.
    fn checked_plan(
        &self,
        graph: &Graph,
        state: &Arc<dyn State>,
        limits: PlanLimits,
        pool: &BufferPool,
    ) -> Result<Box<dyn Plan>, hf2q_graph::Error> {
        let plan = |abilities| GpuPlan::new(self, abilities, graph, state, limits, pool.clone());
        let Some(checks) = &self.model_checks else { return Ok(Box::new(plan(self.abilities)?)) };
        let abilities = checks.abilities_for(self, graph, state.layout().kv_type)?;
        match plan(abilities) {
            Err(hf2q_graph::Error::Unsupported(what)) if abilities.subgroup_varies => {
                let plain = plan(Abilities { matrix: None, ..abilities })?;
                tracing::warn!(
                    "this model will not use the GPU's matrix units, since the driver compiles {what}"
                );
                Ok(Box::new(plain))
            }
            planned => Ok(Box::new(planned?)),
        }
    }
}

impl fmt::Display for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let info = self.context.device.adapter_info();
        write!(f, "gpu ({}, {}", info.name, info.backend)?;
        if self.abilities.int8_dots {
            f.write_str(", int8 dot products")?;
        }
        if let Some(matrix) = self.abilities.matrix {
            write!(f, ", {0}x{0} matrices", matrix.size)?;
        }
        if self.abilities.tiles.in_place {
            f.write_str(", weights in place")?;
        }
        f.write_str(")")?;
        match self.expert_cache() {
            Some(size) => write!(
                f,
                ", caching {}% of {:.1} GB of experts that are in the host's memory",
                size.percent(),
                size.whole_bytes as f64 / 1e9
            ),
            None => Ok(()),
        }
    }
}

impl Device for Gpu {
    fn memory(&self) -> u64 {
        self.context.memory
    }

    /// An expert cache fills whatever it is given, so the driver's own memory must come out of a ceiling.
    fn memory_within(&self, ceiling: u64) -> u64 {
        const DRIVER_BYTES: u64 = 576 << 20;
        let fills_a_card = self.expert_cache().is_some() && !self.uses_host_memory();
        ceiling.saturating_sub(if fills_a_card { DRIVER_BYTES } else { 0 })
    }

    fn weight_bytes(&self, graph: &Graph) -> u64 {
        memory::weight_bytes(graph, &self.experts.layout)
    }

    fn caching_experts(&self, graph: &Graph, spare: u64, host_bytes: u64) -> Option<Arc<dyn Device>> {
        let host_bytes = host_bytes.min(self.context.pinned_memory);
        let layout = CacheLayout::new(graph, spare, host_bytes, self.abilities.binding_bytes);
        let cached = Self { experts: Arc::new(ExpertCache::new(layout)), ..self.clone() };
        cached.expert_cache().map(|_| Arc::new(cached) as _)
    }

    fn expert_cache(&self) -> Option<ExpertCacheSize> {
        Some(self.experts.layout.size()).filter(|size| size.bytes > 0)
    }

    fn is_lost(&self) -> bool {
        self.context.is_lost()
    }

    fn uses_host_memory(&self) -> bool {
        self.context.device.adapter_info().device_type != wgpu::DeviceType::DiscreteGpu
    }

    fn leaves_cores_idle(&self) -> bool {
        true
    }

    fn exact_rows(&self) -> usize {
        task::NARROW_ROWS
    }

    fn prefill_rows(&self, graph: &Graph) -> Option<usize> {
        self.abilities.is_large.then(|| tiles::prefill_rows(graph, self.abilities.binding_bytes))
    }

    fn max_pages(&self, kv_caches: &[KvCacheShape], kv_type: KvType) -> usize {
        state::max_pages(kv_caches, kv_type, |bytes| {
            kv_cache::piece_pages(self.abilities.binding_bytes, bytes)
        })
    }

    fn max_context_pages(&self, kv_caches: &[KvCacheShape], kv_type: KvType) -> usize {
        state::max_pages(kv_caches, kv_type, |bytes| {
            kv_cache::most_pages(self.abilities.binding_bytes, bytes)
        })
    }

    fn state(&self, layout: &StateLayout) -> Result<Arc<dyn State>, hf2q_graph::Error> {
        Ok(Arc::new(state::GpuState::new(&self.context, layout, self.abilities.first_state_bytes)?))
    }

    fn plan(
        &self,
        graph: &Graph,
        state: &Arc<dyn State>,
        limits: PlanLimits,
    ) -> Result<Box<dyn Plan>, hf2q_graph::Error> {
        self.plan_with_pool(graph, state, limits, &BufferPool::default())
    }

    fn plan_in_turns(
        &self,
        graphs: &[&Graph],
        state: &Arc<dyn State>,
        limits: PlanLimits,
    ) -> Result<Vec<Box<dyn Plan>>, hf2q_graph::Error> {
        let pool = BufferPool::default();
        graphs.iter().map(|graph| self.plan_with_pool(graph, state, limits, &pool)).collect()
    }
}
