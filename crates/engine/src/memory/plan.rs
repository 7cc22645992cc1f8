//! How a model's memory is divided, which is settled before anything is allocated.

use std::fmt;

use crate::Size;

/// The room for state beyond what running requests need, in which the prefix cache lives.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Cache {
    /// Only what running requests leave unused.
    #[default]
    Leftover,
    /// Several contexts, within a quarter of the memory that is spare, so that other programs keep the rest.
    Modest,
    /// As many, within all that is spare.
    Ample,
    /// All state together takes this much.
    Within(Size),
}

/// Sizes are in bytes. Displays as a line for the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemoryPlan {
    pub ceiling: u64,
    pub weights: u64,
    /// The share of `weights` that caches experts whose home is elsewhere.
    pub expert_cache: u64,
    /// A step's values, and where the device's memory is the host's, the rest of the process.
    pub buffers: u64,
    pub state: u64,
    /// The share of `state` without which one whole context could not run.
    pub least_state: u64,
    pub context: usize,
    /// What all conversations may hold together.
    pub tokens: usize,
    /// Points that can be kept in a model with windows or recurrent layers.
    pub snapshots: usize,
}

impl MemoryPlan {
    pub fn total(&self) -> u64 {
        self.weights + self.buffers + self.state
    }

    /// The lowest ceiling that gives the same context.
    pub fn least(&self) -> u64 {
        self.weights + self.buffers + self.least_state
    }
}

impl fmt::Display for MemoryPlan {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let [total, ceiling, weights, buffers, state] =
            [self.total(), self.ceiling, self.weights, self.buffers, self.state].map(Size);
        write!(
            f,
            "memory: at most {total} of {ceiling}, in {weights} of weights, {buffers} of buffers and "
        )?;
        write!(f, "{state} of state for {} tokens", self.tokens)?;
        if self.snapshots > 0 { write!(f, " and {} snapshots", self.snapshots) } else { Ok(()) }
    }
}
