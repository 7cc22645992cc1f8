//! Measures a model on a device: its speed, its perplexity, its agreement with a reference, and the importance of
//! its weights. It uses only what the engine offers to any program.

pub mod bench;
pub mod doctor;
mod error;
pub mod eval;
pub mod imatrix;
pub mod parity;
pub mod plot;
pub mod sweep;

pub use error::Error;
