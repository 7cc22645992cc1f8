//! Where models run.

pub(crate) mod offload;
pub(crate) mod settings;
