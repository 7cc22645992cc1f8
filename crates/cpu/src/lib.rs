//! Runs a graph with SIMD kernels and threads.
//!
//! Invariant: a row's result does not depend on the rows beside it, on how a prompt is cut into
//! steps, or on the number of threads. Every float sum has a fixed order.

#![expect(unsafe_code, reason = "intrinsics, and threads that write parts of one buffer")]

mod attention;
mod cores;
mod float_tile;
mod limits;
mod matmul;
mod memory;
mod planner;
mod pool;
mod program;
mod recurrent;
mod rows;
mod simd;
mod step;
mod store;
mod values;

use std::collections::HashSet;
use std::fmt;
use std::sync::{Arc, OnceLock};

use hf2q_graph::{
    Device, Error, ExpertCacheSize, Graph, Op, PackedWeights, Plan, PlanLimits, State, StateLayout, Weight,
    host_memory, own_state,
};
pub use hf2q_quant::Isa;

use crate::matmul::{ExpertCache, Panels};
use crate::pool::ThreadPool;
use crate::program::{Program, SharedMemory};
use crate::simd::IsaDispatch;
use crate::store::Store;

const _: () = assert!(cfg!(target_endian = "little"), "panels are read as little-endian words");

pub const MAX_THREADS: usize = 1024;

#[derive(Clone)]
pub struct Cpu {
    dispatch: IsaDispatch,
    threads: usize,
    allows_int16: bool,
    /// Started by the first plan, since a CPU may be opened only as a fallback.
    machine: Arc<OnceLock<Arc<Machine>>>,
    panels: Arc<PackedWeights<Panels>>,
    experts: Option<Arc<ExpertCache>>,
}

/// What every job needs.
struct Machine {
    dispatch: IsaDispatch,
    pool: ThreadPool,
}

impl Cpu {
    /// Uses the best instruction set within `cap`, and by default every fast core that the process may use.
    pub fn new(cap: Option<Isa>, threads: Option<usize>) -> Self {
        let threads = threads.unwrap_or_else(cores::default_threads).clamp(1, MAX_THREADS);
        Self {
            dispatch: IsaDispatch::best(cap),
            threads,
            allows_int16: false,
            machine: Arc::default(),
            panels: Arc::default(),
            experts: None,
        }
    }

    /// Multiplies f16 and bf16 weights as 16-bit integers, and not in f32. That is faster, and errs less than
    /// rounding their inputs to f16 would.
    pub fn allowing_int16(self) -> Self {
        Self { allows_int16: true, panels: Arc::default(), experts: None, ..self }
    }

    pub fn threads(&self) -> usize {
        self.threads
    }

    /// Measures the bytes a second that these threads can read from memory of this size.
    pub fn read_bandwidth(&self, bytes: usize) -> Result<f64, Error> {
        limits::bandwidth(self.machine(), bytes)
    }

    /// Measures the int8 multiply-adds a second that these threads can do on values in registers.
    pub fn int8_peak(&self) -> f64 {
        limits::int8_peak(self.machine())
    }

    fn place_in_cache(&self, weight: &Weight) -> Option<(usize, usize)> {
        self.experts.as_ref()?.place_of(weight)
    }

    fn machine(&self) -> &Arc<Machine> {
        self.machine.get_or_init(|| {
            Arc::new(Machine { dispatch: self.dispatch, pool: ThreadPool::new(self.threads) })
        })
    }
}

impl fmt::Display for Cpu {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let plural = if self.threads == 1 { "" } else { "s" };
        write!(f, "cpu ({}, {} thread{plural})", self.dispatch.isa(), self.threads)?;
        let Some(size) = self.expert_cache() else { return Ok(()) };
        write!(
            f,
            ", caching {}% of {:.1} GB of experts that stay on disk",
            size.percent(),
            size.whole_bytes as f64 / 1e9
        )
    }
}

impl Device for Cpu {
    /// An eighth is left to the system and other programs.
    fn memory(&self) -> u64 {
        host_memory() / 8 * 7
    }

    /// A table that is also the output head is held twice: as it is, and in panels. Beside an expert cache,
    /// tables stay on disk too.
    fn weight_bytes(&self, graph: &Graph) -> u64 {
        let mut seen = HashSet::new();
        let mut bytes = 0;
        for node in graph.nodes() {
            if self.experts.is_some() && matches!(node.op, Op::Embed { .. }) {
                continue;
            }
            let is_packed = matches!(node.op, Op::Matmul { .. } | Op::RoutedMatmul { .. });
            for weight in node.op.weights() {
                if seen.insert((weight.identity(), is_packed)) && self.place_in_cache(weight).is_none() {
                    bytes += if is_packed {
                        Panels::bytes(weight, weight.rows(), self.allows_int16)
                    } else {
                        weight.bytes().len()
                    };
                }
            }
        }
        bytes as u64
    }

    fn caching_experts(&self, graph: &Graph, spare: u64, _host_bytes: u64) -> Option<Arc<dyn Device>> {
        let cache = ExpertCache::new(graph, spare, self.allows_int16);
        (cache.size().bytes > 0)
            .then(|| Arc::new(Self { experts: Some(Arc::new(cache)), ..self.clone() }) as _)
    }

    fn expert_cache(&self) -> Option<ExpertCacheSize> {
        self.experts.as_ref().map(|cache| cache.size())
    }

    /// A step of a prompt reads nearly every expert that is not in the cache, however short it is.
    fn prefill_rows(&self, _: &Graph) -> Option<usize> {
        self.experts.as_ref().map(|_| usize::MAX)
    }

    fn state(&self, layout: &StateLayout) -> Result<Arc<dyn State>, Error> {
        Ok(Arc::new(Store::new(layout, self.dispatch.isa())?))
    }

    fn plan(
        &self,
        graph: &Graph,
        state: &Arc<dyn State>,
        limits: PlanLimits,
    ) -> Result<Box<dyn Plan>, Error> {
        Ok(self.plan_in_turns(&[graph], state, limits)?.remove(0))
    }

    fn plan_in_turns(
        &self,
        graphs: &[&Graph],
        state: &Arc<dyn State>,
        limits: PlanLimits,
    ) -> Result<Vec<Box<dyn Plan>>, Error> {
        if graphs.is_empty() {
            return Ok(Vec::new());
        }
        let machine = self.machine();
        let pack = |weight: &Weight, matrices| {
            if let Some(place) = self.place_in_cache(weight) {
                return Ok(Arc::new(Panels::of_cached(weight, matrices, self.allows_int16, place)?));
            }
            let panels = self
                .panels
                .get_or_pack(weight, || Panels::pack(weight, matrices, self.allows_int16, &machine.pool))?;
            if panels.matrices != matrices {
                return Err(Error::Unsupported(format!("{weight:?}, cut into experts in two ways")));
            }
            Ok(panels)
        };
        let planned: Vec<_> =
            graphs.iter().map(|graph| planner::plan(graph, pack)).collect::<Result<_, _>>()?;
        let shared = SharedMemory::new(machine.pool.threads(), graphs, &planned, limits)?;
        let program = |(graph, tasks): (&&Graph, _)| {
            let experts = self.experts.clone();
            Ok(Box::new(Program::new(
                machine.clone(),
                experts,
                graph,
                tasks,
                own_state(state)?,
                limits,
                &shared,
            )?) as _)
        };
        graphs.iter().zip(planned).map(program).collect()
    }
}
