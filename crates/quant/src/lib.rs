//! Block types: layout, encoding and decoding.
//!
//! Invariant: an encoder's bytes depend on its input alone. They equal `llama-quantize`'s on every
//! processor, so the encoders never fuse a multiply with an add and never reorder a sum.

mod affine;
mod block_type;
mod distortion;
mod float;
mod isa;
mod lanes;
mod q6_k;
mod simple;

pub use affine::unpack_k_scales;
pub use block_type::{BlockType, UnknownBlockType};
pub use distortion::Distortion;
pub use isa::{Isa, UnknownIsa};
