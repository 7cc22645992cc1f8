//! The adapter, and the device that is opened on it: what it can do, its checks and tuning, and moving data to and
//! from it. Nothing here knows a kernel.

pub mod adapter;
pub mod checks;
pub mod context;
#[cfg(test)]
mod dropper;
pub mod model_checks;
pub mod native;
pub mod pace;
pub mod queue;
pub mod readback;
pub mod residency;
pub mod speed;
pub mod stored;
pub mod synthetic;
pub mod tiles;
pub mod tuning;
pub mod upload;
