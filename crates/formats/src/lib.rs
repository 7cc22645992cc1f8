//! GGUF and npy files, and checkpoints: safetensors or PyTorch's, plain, quantized or with an adapter.
//!
//! Invariant: every length and offset in a file is checked against the file's size before it is
//! used, so a damaged file gives an [`Error`], never a panic or a large allocation.

pub mod atomic;
pub mod checkpoint;
mod error;
pub mod folders;
pub mod gguf;
pub mod imatrix;
pub mod json;
mod mapped;
pub mod npy;
pub mod safetensors;
pub mod text;
pub mod xdg;

pub use error::Error;
pub use mapped::FileChanged;

/// The unsigned number in up to eight bytes.
fn little_endian(bytes: &[u8]) -> u64 {
    bytes.iter().rfold(0, |sum, byte| sum << 8 | u64::from(*byte))
}
