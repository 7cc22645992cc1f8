//! Where models run.

pub(crate) mod compute;
mod offload;
