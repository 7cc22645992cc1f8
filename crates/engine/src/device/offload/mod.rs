//! Keeps part of a model on the CPU: a device made of a GPU and the CPU, which take turns within a step.
//! Its memory is the GPU's, so a memory plan counts only what stays there.

mod plan;
mod share;
mod state;
#[cfg(test)]
mod tests;

use std::fmt;
use std::sync::Arc;

use hf2q_graph::{
    Buffers, Device, Error, Graph, KvCacheShape, KvType, Plan, PlanLimits, Stage, State, StateLayout,
    UnitKind, own_state,
};

use self::plan::Relay;
use self::share::CpuShare;
use self::state::SplitState;
use crate::memory::budget::Placement;
use crate::{Model, Settings, Workload};

const GPU: usize = 0;
const CPU: usize = 1;
/// Unless a context is asked for, enough leaves the GPU to make room for this one, which an agent's prompt needs.
const USEFUL_CONTEXT: usize = 32_768;

pub(crate) struct Offload {
    devices: [Arc<dyn Device>; 2],
    share: CpuShare,
    /// What the CPU's weights leave of the host's memory.
    host_room: u64,
}

impl Offload {
    /// The one that keeps the most on the GPU, if any lets the model fit. The CPU may take `host_bytes`.
    pub fn fitting(
        devices: &[Arc<dyn Device>; 2],
        host_bytes: u64,
        model: &Model,
        settings: &Settings,
        workload: &Workload,
    ) -> Option<Self> {
        let offload =
            |moves: usize| Self::new(devices, CpuShare::new(model.graph(), moves), host_bytes, model.graph());
        let place = |offload: &Self| Placement::new(offload, model, settings, workload).ok();
        let moves: Vec<usize> = (1..=CpuShare::most_moves(model.graph())).collect();
        let useful =
            workload.length.or(settings.context).unwrap_or(model.trained_context().min(USEFUL_CONTEXT));
        [useful, 1].into_iter().find_map(|context| {
            // The host's limit is left out of the search, since it tightens as the GPU's eases.
            let is_too_few = |&moves: &usize| {
                place(&Self { host_room: u64::MAX, ..offload(moves) })
                    .is_none_or(|placed| placed.plan.context < context)
            };
            let found = offload(*moves.get(moves.partition_point(is_too_few))?);
            place(&found).is_some_and(|placed| found.host_needs(&placed) < found.host_room).then_some(found)
        })
    }

    fn new(devices: &[Arc<dyn Device>; 2], share: CpuShare, host_bytes: u64, graph: &Graph) -> Self {
        let mut offload = Self { devices: devices.clone(), share, host_room: 0 };
        offload.host_room = host_bytes.saturating_sub(offload.weights_on(CPU, graph));
        offload
    }

    fn stages_on(&self, side: usize, graph: &Graph) -> impl Iterator<Item = Stage> {
        self.share.stages(graph, true).into_iter().filter(move |stage| stage.side == side)
    }

    fn weights_on(&self, side: usize, graph: &Graph) -> u64 {
        self.stages_on(side, graph).map(|stage| self.devices[side].weight_bytes(&stage.graph)).sum()
    }

    /// Each side's KV caches, with no pages.
    fn divide(&self, kv_caches: &[KvCacheShape], kv_type: KvType) -> [StateLayout; 2] {
        self.share.layouts(&StateLayout {
            kv_caches: kv_caches.to_vec(),
            kv_type,
            pages: 0,
            window_pages: 0,
            recurrent_states: vec![],
            recurrent_slots: 0,
        })
    }

    fn host_pages(&self, cpu: &StateLayout) -> usize {
        // Half is left for the CPU's buffers, windows and recurrent states.
        let pages = (self.host_room / 2).checked_div(cpu.unit_bytes(UnitKind::Page));
        pages.map_or(usize::MAX, |pages| pages as usize)
    }

    /// The CPU's state and buffers.
    fn host_needs(&self, placed: &Placement) -> u64 {
        let buffers = self
            .stages_on(CPU, &placed.graph)
            .map(|stage| Buffers::unfused_bytes(&stage.graph, placed.limits));
        self.share.layouts(&placed.layout)[CPU].bytes() + buffers.sum::<u64>()
    }
}

impl fmt::Display for Offload {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}, and {} for {}", self.devices[GPU], self.devices[CPU], self.share)
    }
}

impl Device for Offload {
    fn memory(&self) -> u64 {
        self.devices[GPU].memory()
    }

    fn max_pages(&self, kv_caches: &[KvCacheShape], kv_type: KvType) -> usize {
        let [gpu, cpu] = self.divide(kv_caches, kv_type);
        self.devices[GPU].max_pages(&gpu.kv_caches, kv_type).min(self.host_pages(&cpu))
    }

    fn max_context_pages(&self, kv_caches: &[KvCacheShape], kv_type: KvType) -> usize {
        let [gpu, cpu] = self.divide(kv_caches, kv_type);
        self.devices[GPU].max_context_pages(&gpu.kv_caches, kv_type).min(self.host_pages(&cpu))
    }

    fn weight_bytes(&self, graph: &Graph) -> u64 {
        self.weights_on(GPU, graph)
    }

    fn state_bytes(&self, layout: &StateLayout) -> u64 {
        self.share.layouts(layout)[GPU].bytes()
    }

    fn is_lost(&self) -> bool {
        self.devices[GPU].is_lost()
    }

    fn uses_host_memory(&self) -> bool {
        self.devices[GPU].uses_host_memory()
    }

    fn exact_rows(&self) -> usize {
        self.devices[GPU].exact_rows().min(self.devices[CPU].exact_rows())
    }

    fn state(&self, layout: &StateLayout) -> Result<Arc<dyn State>, Error> {
        Ok(Arc::new(SplitState::new(&self.devices, &self.share, layout)?))
    }

    fn plan(
        &self,
        graph: &Graph,
        state: &Arc<dyn State>,
        limits: PlanLimits,
    ) -> Result<Box<dyn Plan>, Error> {
        let split: Arc<SplitState> = own_state(state)?;
        let layout = state.layout();
        if !layout.kv_caches.starts_with(graph.kv_caches())
            || !layout.recurrent_states.starts_with(graph.recurrent_states())
        {
            return Err(Error::ForeignState);
        }
        let stages = self.share.stages(graph, self.share.divides(layout));
        let plans_on = |side: usize| {
            let own: Vec<&Graph> =
                stages.iter().filter(|stage| stage.side == side).map(|stage| &stage.graph).collect();
            self.devices[side].plan_in_turns(&own, split.side(side), limits).map(Vec::into_iter)
        };
        let mut plans = [plans_on(GPU)?, plans_on(CPU)?];
        let paired = stages.into_iter().filter_map(|stage| Some((plans[stage.side].next()?, stage)));
        Ok(Box::new(Relay::new(graph, paired.collect())))
    }
}
