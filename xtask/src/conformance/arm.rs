//! NEON kernels, and the Mac build.

pub const CHECKS: super::Checks = &[];
