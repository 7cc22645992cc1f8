//! One module for each command, with its `Args` and its `run`.

pub mod bench;
pub mod cache;
pub mod chat;
pub mod convert;
pub mod diff;
pub mod doctor;
pub mod eval;
pub mod generate;
pub mod info;
pub mod launch;
pub mod loaded;
pub mod manual;
pub mod parity;
pub mod patch;
pub mod publish;
pub mod pull;
pub mod serve;
pub mod setup;
