//! Drafters, against their references.

pub const CHECKS: super::Checks = &[];
