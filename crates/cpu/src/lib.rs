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
    Device, Error, Graph, Op, PackedWeights, Plan, PlanLimits, State, StateLayout, host_memory, own_state,
};
pub use hf2q_quant::Isa;

use crate::matmul::Panels;
use crate::pool::ThreadPool;
use crate::program::Program;
use crate::simd::IsaDispatch;
use crate::store::Store;

const _: () = assert!(cfg!(target_endian = "little"), "panels are read as little-endian words");

pub const MAX_THREADS: usize = 1024;

pub struct Cpu {
    dispatch: IsaDispatch,
    threads: usize,
    /// Started by the first plan, since a CPU may be opened only as a fallback.
    machine: OnceLock<Arc<Machine>>,
    panels: PackedWeights<Panels>,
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
            machine: OnceLock::new(),
            panels: PackedWeights::default(),
        }
    }

    /// Measures the bytes a second that these threads can read from memory of this size.
    pub fn read_bandwidth(&self, bytes: usize) -> Result<f64, Error> {
        limits::bandwidth(self.machine(), bytes)
    }

    /// Measures the int8 multiply-adds a second that these threads can do on values in registers.
    pub fn int8_peak(&self) -> f64 {
        limits::int8_peak(self.machine())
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
        write!(f, "cpu ({}, {} thread{plural})", self.dispatch.isa(), self.threads)
    }
}

impl Device for Cpu {
    /// An eighth is left to the system and other programs.
    fn memory(&self) -> u64 {
        host_memory() / 8 * 7
    }

    /// A table that is also the output head is held twice: as it is, and in panels.
    fn weight_bytes(&self, graph: &Graph) -> u64 {
        let mut seen = HashSet::new();
        let mut bytes = 0;
        for node in graph.nodes() {
            let is_packed = matches!(node.op, Op::Matmul { .. } | Op::RoutedMatmul { .. });
            for weight in node.op.weights() {
                if seen.insert((weight.identity(), is_packed)) {
                    bytes += if is_packed { Panels::bytes(weight) } else { weight.bytes().len() };
                }
            }
        }
        bytes as u64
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
        let machine = self.machine();
        let tasks = planner::plan(graph, |weight, matrices| {
            let panels = self.panels.get_or_pack(weight, || Panels::pack(weight, matrices, &machine.pool))?;
            if panels.matrices != matrices {
                return Err(Error::Unsupported(format!("{weight:?}, cut into experts in two ways")));
            }
            Ok(panels)
        })?;
        Ok(Box::new(Program::new(machine.clone(), graph, tasks, own_state(state)?, limits)?))
    }
}
