//! The context that the jobs of one step share.

use hf2q_graph::Batch;

use crate::Machine;
use crate::memory::Region;

/// What each job of a step is given.
pub struct StepContext<'a> {
    pub machine: &'a Machine,
    pub batch: &'a Batch,
    /// For each thread, as many vectors as any job needs.
    pub scratch: &'a mut [Region],
}
