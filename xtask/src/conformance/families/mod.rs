//! Each decoder family's tiny checkpoints, against transformers and against llama.cpp.

mod devices;
mod peer;
mod tiny;

pub(super) use peer::{differing_keys, differing_tensors};
pub(super) use tiny::{fingerprint, tiny};

pub const CHECKS: super::Checks = &[
    ("families-cpu", devices::processor),
    ("families-gpu", devices::gpu),
    ("families-bytes", peer::same_bytes),
    ("families-exchange", peer::exchange),
];
