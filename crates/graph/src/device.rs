//! What the engine asks of a processor or a GPU.

use std::fmt::Display;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::{
    Batch, Drawn, Draws, Error, ExpertCacheSize, Graph, KvCacheShape, KvType, Rows, State, StateLayout, Tap,
};

/// Displays as a short description, such as `cpu (avx2, 8 threads)`.
pub trait Device: Display + Send + Sync {
    /// The bytes that weights, state and plans may take together.
    fn memory(&self) -> u64;

    /// What a plan may take where the user allows `ceiling` of each device.
    fn memory_within(&self, ceiling: u64) -> u64 {
        ceiling
    }

    /// The most pages that one state can have, for a reason other than memory, at full speed.
    fn max_pages(&self, _kv_caches: &[KvCacheShape], _kv_type: KvType) -> usize {
        usize::MAX
    }

    /// The most pages for a context that needs more than [`Device::max_pages`]. Attention may then be slower.
    fn max_context_pages(&self, kv_caches: &[KvCacheShape], kv_type: KvType) -> usize {
        self.max_pages(kv_caches, kv_type)
    }

    /// What a graph's weights take once it is planned.
    fn weight_bytes(&self, graph: &Graph) -> u64 {
        graph.weight_bytes()
    }

    /// The same device, holding only the experts of `graph` that recent tokens chose. It brings in the others when they
    /// are chosen, from a slower home, which may take `host_bytes` of the host's memory. The cache has `spare` bytes
    /// more than the least that works. `None` if it can leave none of them out.
    fn caching_experts(&self, _graph: &Graph, _spare: u64, _host_bytes: u64) -> Option<Arc<dyn Device>> {
        None
    }

    /// That of [`Device::caching_experts`]. [`Device::weight_bytes`] leaves out the weights that it serves.
    fn expert_cache(&self) -> Option<ExpertCacheSize> {
        None
    }

    /// What a state takes of [`Device::memory`].
    fn state_bytes(&self, layout: &StateLayout) -> u64 {
        layout.bytes()
    }

    /// What the values of a step, which are this large, take of [`Device::memory`].
    fn buffer_bytes(&self, bytes: u64) -> u64 {
        bytes
    }

    /// Whether it has stopped for good, so that it must be opened again.
    fn is_lost(&self) -> bool {
        false
    }

    /// Whether [`Device::memory`] also has to hold the rest of the process.
    fn uses_host_memory(&self) -> bool {
        true
    }

    /// Whether the host's cores are free for other work, as they are beside a GPU.
    fn leaves_cores_idle(&self) -> bool {
        false
    }

    /// The most rows in a step that gives each row the bits that it would have alone.
    fn exact_rows(&self) -> usize {
        usize::MAX
    }

    /// The rows of a prompt that a step needs to keep the device busy. `None` if a few hundred do.
    fn prefill_rows(&self, _graph: &Graph) -> Option<usize> {
        None
    }

    fn state(&self, layout: &StateLayout) -> Result<Arc<dyn State>, Error>;

    /// Fuses neighbours, picks kernels, assigns buffers and repacks weights, once.
    fn plan(&self, graph: &Graph, state: &Arc<dyn State>, limits: PlanLimits)
    -> Result<Box<dyn Plan>, Error>;

    /// Plans graphs that take turns, so that they can share buffers. A plan's output and taps must be read,
    /// and its turn [ended](Plan::end_turn), before another of them runs.
    fn plan_in_turns(
        &self,
        graphs: &[&Graph],
        state: &Arc<dyn State>,
        limits: PlanLimits,
    ) -> Result<Vec<Box<dyn Plan>>, Error> {
        graphs.iter().map(|graph| self.plan(graph, state, limits)).collect()
    }
}

pub trait Plan: Send {
    /// Runs one step and returns the graph's output, row after row.
    ///
    /// It writes only its own rows' entries and its spare recurrent slots, so a step that failed can be run again.
    fn run(&mut self, batch: &Batch) -> Result<&[f32], Error>;

    /// Runs one step, and gives a token for each output row that the device can decide, and logits for the others.
    fn run_drawing(&mut self, batch: &Batch, _draws: Draws) -> Result<Drawn<'_>, Error> {
        let output = self.run(batch)?;
        Ok(Drawn::new(&[], output, output.len() / batch.outputs().len().max(1)))
    }

    /// Runs one step, and returns the time that each kind of operation or kernel took in it.
    fn profile(&mut self, batch: &Batch) -> Result<Vec<(String, Duration)>, Error> {
        let start = Instant::now();
        self.run(batch)?;
        Ok(vec![("the whole step".to_owned(), start.elapsed())])
    }

    /// Says that the last step's output and taps have been read, so that another plan may have their buffers.
    fn end_turn(&mut self) {}

    /// The tapped value in the last step, row after row.
    fn tap(&mut self, tap: Tap) -> Result<&[f32], Error>;
}

/// The largest step that a plan must take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PlanLimits {
    pub rows: usize,
    pub outputs: usize,
    pub sequences: usize,
}

impl PlanLimits {
    pub fn row_count(self, rows: Rows) -> usize {
        match rows {
            Rows::All => self.rows,
            Rows::Output => self.outputs,
        }
    }
}

/// The machine's memory, or the container's limit where that is lower.
pub fn host_memory() -> u64 {
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    let limit = system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory);
    system.total_memory().min(limit)
}
