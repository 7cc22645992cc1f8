//! The sizes that hold on every device.

/// The rows that a step may have on any device. On a large GPU, a runner's limits allow more.
pub const STEP_ROWS: usize = 512;
/// The most rows of one sequence in a decode step: its last token, and its drafts. A GPU is exact up to here.
pub const MAX_BLOCK: usize = 16;
/// The longest context that can be asked for. Positions and slots stay far inside 32 bits.
pub const MAX_CONTEXT: usize = 1 << 24;
