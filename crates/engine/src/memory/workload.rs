//! What a memory plan must have room for.

use hf2q_graph::Tap;

use super::plan::Cache;

/// What a runner will be asked to do.
#[derive(Clone, Debug)]
pub struct Workload {
    /// The most sequences that are alive at once, up to `STEP_ROWS`.
    pub sequences: usize,
    /// The most rows of logits from a step.
    pub outputs: usize,
    /// How long every sequence will grow, where that is known. It takes the place of the settings' context,
    /// and leaves room for a [mark](hf2q_state::Sequence::mark) in each.
    pub length: Option<usize>,
    pub taps: Vec<Tap>,
    pub cache: Cache,
    /// Units of state that the host may hold beside the device.
    pub spare_units: usize,
}

impl Workload {
    /// Generating from this many sequences at once.
    pub fn generation(sequences: usize) -> Self {
        Self {
            sequences,
            outputs: sequences,
            length: None,
            taps: Vec::new(),
            cache: Cache::Leftover,
            spare_units: 0,
        }
    }
}
