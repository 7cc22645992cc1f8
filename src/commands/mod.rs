//! One module for each command, with its `Args` and its `run`.

pub mod bench;
pub mod convert;
pub mod diff;
pub mod eval;
pub mod generate;
pub mod info;
pub mod launch;
pub mod parity;
pub mod patch;
pub mod serve;
