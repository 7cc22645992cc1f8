//! GGUF, safetensors and npy files.
//!
//! Invariant: every length and offset in a file is checked against the file's size before it is
//! used, so a damaged file gives an [`Error`], never a panic or a large allocation.

pub mod atomic;
pub mod checkpoint;
mod error;
pub mod gguf;
pub mod json;
mod mapped;
pub mod npy;
pub mod safetensors;

pub use error::Error;
