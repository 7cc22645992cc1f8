//! Images, against transformers and llama.cpp.

pub const CHECKS: super::Checks = &[];
