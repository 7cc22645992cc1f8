//! How a model's memory is divided.

pub(crate) mod budget;
pub(crate) mod plan;
pub(crate) mod workload;
