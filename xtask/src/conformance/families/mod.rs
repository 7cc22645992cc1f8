//! Each decoder family's tiny checkpoints, against transformers and against llama.cpp.

mod devices;
mod folded;
mod peer;

pub const CHECKS: super::Checks = &[
    ("families-cpu", devices::cpu),
    ("families-gpu", devices::gpu),
    ("families-bytes", peer::same_bytes),
    ("families-exchange", peer::exchange),
    ("families-folded", folded::folded),
];
