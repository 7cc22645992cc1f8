pub const CHECKS: super::Checks = &[];
