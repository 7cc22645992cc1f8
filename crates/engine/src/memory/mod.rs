//! How a model's memory is divided.

pub(crate) mod budget;
pub(crate) mod plan;
mod sizing;
pub(crate) mod workload;
