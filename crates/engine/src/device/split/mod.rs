//! Divides a model among GPUs and the CPU: a device made of several, which take turns within a step.
//! Its memory is the GPUs', so a memory plan counts only what stays there, unless that memory is the CPU's too.

mod plan;
mod share;
mod state;
#[cfg(test)]
mod tests;

use std::fmt;
use std::iter::zip;
use std::sync::Arc;

use hf2q_graph::{
    Buffers, Device, Error, ExpertCacheSize, Graph, KvCacheShape, KvType, Plan, PlanLimits, Stage, State,
    StateLayout, UnitKind, own_state,
};

use self::plan::Relay;
pub(crate) use self::share::Shares;
use self::state::SplitState;
use crate::memory::budget::Placement;

/// The sides, which are places among the devices. The first GPU has the output head, and any others follow the CPU.
const GPU: usize = 0;
const CPU: usize = 1;

#[derive(Clone)]
pub(crate) struct Split {
    devices: Vec<Arc<dyn Device>>,
    share: Arc<Shares>,
    graph: Graph,
    /// What the CPU may take, or `None` if its memory is counted with the GPU's.
    host_bytes: Option<u64>,
}

impl Split {
    /// The CPU makes so many [`moves`](Shares::new), and the `gpus` divide the rest.
    pub fn new(
        gpus: &[Arc<dyn Device>],
        cpu: &Arc<dyn Device>,
        graph: &Graph,
        moves: usize,
        host_bytes: Option<u64>,
        ceiling: Option<u64>,
    ) -> Self {
        let mut devices = gpus.to_vec();
        devices.insert(CPU, cpu.clone());
        let sizes: Vec<u64> =
            devices.iter().map(|device| device.memory().min(ceiling.unwrap_or(u64::MAX))).collect();
        Self { share: Arc::new(Shares::new(graph, moves, &sizes)), devices, graph: graph.clone(), host_bytes }
    }

    /// The same, with a CPU that has an expert cache of `spare` bytes more than the least.
    pub fn streaming(&self, spare: u64) -> Option<Self> {
        let mut streaming = self.clone();
        streaming.devices[CPU] = self.devices[CPU].caching_experts(&self.graph, spare, 0)?;
        Some(streaming)
    }

    /// The same, of which the CPU may take this much.
    pub fn with_host(&self, host_bytes: u64) -> Self {
        Self { host_bytes: Some(host_bytes), ..self.clone() }
    }

    /// What the CPU needs for its weights and buffers, and then for its state.
    pub fn host_needs(&self, placed: &Placement) -> [u64; 2] {
        let buffers = |graph: &Graph| Buffers::unfused_bytes(graph, placed.limits);
        // Its stages share their buffers. As much again is for what passes between the devices.
        let most = self.stages_on(CPU, &placed.graph).map(|stage| buffers(&stage.graph)).max().unwrap_or(0);
        [self.held_on(CPU) + 2 * most, self.share.layouts(&placed.layout)[CPU].bytes()]
    }

    /// Whether the first GPU can hold its part.
    pub fn gpu_holds(&self, placed: &Placement) -> bool {
        let own = self.weights_on(GPU, &placed.graph) + Buffers::unfused_bytes(&placed.graph, placed.limits);
        own + self.share.layouts(&placed.layout)[GPU].bytes() <= self.devices[GPU].memory()
    }

    fn gpus(&self) -> impl Iterator<Item = usize> + use<> {
        (0..self.devices.len()).filter(|&side| side != CPU)
    }

    /// The sides whose memory a plan counts.
    fn counted(&self) -> impl Iterator<Item = usize> {
        (0..self.devices.len()).filter(|&side| side != CPU || self.host_bytes.is_none())
    }

    fn stages_on(&self, side: usize, graph: &Graph) -> impl Iterator<Item = Stage> {
        self.share.stages(graph, true).into_iter().filter(move |stage| stage.side == side)
    }

    fn weights_on(&self, side: usize, graph: &Graph) -> u64 {
        self.stages_on(side, graph).map(|stage| self.devices[side].weight_bytes(&stage.graph)).sum()
    }

    /// The model's weights there, and any expert cache.
    fn held_on(&self, side: usize) -> u64 {
        self.weights_on(side, &self.graph) + self.devices[side].expert_cache().map_or(0, |size| size.bytes)
    }

    /// A GPU's part of whatever is on the GPUs beside the weights. It is no less than its part of any unit of state.
    fn fraction(&self, side: usize) -> f64 {
        let layouts = self.share.layouts(&StateLayout::empty(&self.graph, KvType::F16));
        let of_unit = |kind| {
            let all: u64 = self.gpus().map(|side| layouts[side].unit_bytes(kind)).sum();
            layouts[side].unit_bytes(kind) as f64 / all.max(1) as f64
        };
        UnitKind::ALL.into_iter().map(of_unit).fold(self.share.part_of(side), f64::max)
    }

    /// The most that a plan may take, so that no GPU needs more than its own `ceiling`.
    fn memory_with(&self, ceiling: impl Fn(&dyn Device) -> u64) -> u64 {
        if self.host_bytes.is_none() {
            return ceiling(&*self.devices[CPU]);
        }
        let room = |side: usize| {
            (ceiling(&*self.devices[side]) as f64 - self.held_on(side) as f64) / self.fraction(side)
        };
        let least = self.gpus().map(room).fold(f64::INFINITY, f64::min);
        (self.gpus().map(|side| self.held_on(side)).sum::<u64>() as f64 + least) as u64
    }

    /// The least of each side's `most` pages, and of those that the host has room for.
    fn pages(
        &self,
        kv_caches: &[KvCacheShape],
        kv_type: KvType,
        most: impl Fn(&dyn Device, &[KvCacheShape]) -> usize,
    ) -> usize {
        let layouts = self.share.layouts(&StateLayout {
            kv_caches: kv_caches.to_vec(),
            kv_type,
            pages: 0,
            window_pages: 0,
            recurrent_states: vec![],
            recurrent_slots: 0,
        });
        // Half is left for the CPU's buffers, windows and recurrent states.
        let room = self.host_bytes.map(|bytes| bytes.saturating_sub(self.held_on(CPU)) / 2);
        let on_host = room.and_then(|room| room.checked_div(layouts[CPU].unit_bytes(UnitKind::Page)));
        let on_devices = zip(&self.devices, &layouts).map(|(device, own)| most(&**device, &own.kv_caches));
        on_devices.fold(on_host.map_or(usize::MAX, |pages| pages as usize), usize::min)
    }
}

impl fmt::Display for Split {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}", self.devices[GPU])?;
        for (side, device) in self.devices.iter().enumerate().skip(CPU).rev() {
            if let Some(part) = self.share.describe(side) {
                write!(f, ", and {device} for {part}")?;
            }
        }
        Ok(())
    }
}

impl Device for Split {
    fn memory(&self) -> u64 {
        self.memory_with(|device| device.memory())
    }

    fn memory_within(&self, ceiling: u64) -> u64 {
        // One ceiling may be above some of several cards.
        let is_one = self.gpus().count() == 1;
        self.memory_with(|device| {
            device.memory_within(ceiling).min(if is_one { u64::MAX } else { device.memory() })
        })
    }

    fn max_pages(&self, kv_caches: &[KvCacheShape], kv_type: KvType) -> usize {
        self.pages(kv_caches, kv_type, |device, own| device.max_pages(own, kv_type))
    }

    fn max_context_pages(&self, kv_caches: &[KvCacheShape], kv_type: KvType) -> usize {
        self.pages(kv_caches, kv_type, |device, own| device.max_context_pages(own, kv_type))
    }

    fn weight_bytes(&self, graph: &Graph) -> u64 {
        self.counted().map(|side| self.weights_on(side, graph)).sum()
    }

    /// Where the memory is one, the CPU caches. Otherwise each GPU does, for its own layers.
    fn caching_experts(&self, graph: &Graph, spare: u64, host_bytes: u64) -> Option<Arc<dyn Device>> {
        if self.host_bytes.is_none() {
            return Some(Arc::new(self.streaming(spare)?));
        }
        let mut cached = self.clone();
        for side in self.gpus() {
            let part = |bytes: u64| (bytes as f64 * self.share.part_of(side)) as u64;
            let own = self.stages_on(side, graph).max_by_key(|stage| stage.graph.nodes().len());
            let device = own.and_then(|own| {
                self.devices[side].caching_experts(&own.graph, part(spare), part(host_bytes))
            });
            cached.devices[side] = device.unwrap_or_else(|| self.devices[side].clone());
        }
        cached.expert_cache().map(|_| Arc::new(cached) as _)
    }

    fn expert_cache(&self) -> Option<ExpertCacheSize> {
        let size: ExpertCacheSize = self.counted().filter_map(|side| self.devices[side].expert_cache()).sum();
        (size.bytes > 0).then_some(size)
    }

    fn state_bytes(&self, layout: &StateLayout) -> u64 {
        let layouts = self.share.layouts(layout);
        self.counted().map(|side| layouts[side].bytes()).sum()
    }

    /// Every device has buffers of its own, however few layers it has.
    fn buffer_bytes(&self, bytes: u64) -> u64 {
        let times = self.gpus().map(|side| 1.0 / self.fraction(side)).fold(1.0, f64::max);
        (bytes as f64 * if self.host_bytes.is_none() { 2.0 } else { times }) as u64
    }

    fn is_lost(&self) -> bool {
        self.devices.iter().any(|device| device.is_lost())
    }

    fn uses_host_memory(&self) -> bool {
        self.devices[GPU].uses_host_memory()
    }

    fn leaves_cores_idle(&self) -> bool {
        self.share.describe(CPU).is_none()
    }

    fn exact_rows(&self) -> usize {
        self.devices.iter().map(|device| device.exact_rows()).fold(usize::MAX, usize::min)
    }

    fn prefill_rows(&self, graph: &Graph) -> Option<usize> {
        if self.share.describe(CPU).is_some() {
            return self.devices[CPU].prefill_rows(graph);
        }
        self.gpus().map(|side| self.devices[side].prefill_rows(graph)).min().flatten()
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
        let mut plans: Vec<_> = (0..self.devices.len()).map(plans_on).collect::<Result<_, _>>()?;
        let paired = stages.into_iter().filter_map(|stage| Some((plans[stage.side].next()?, stage)));
        Ok(Box::new(Relay::new(graph, paired.collect())))
    }
}
