//! Block types: layout, encoding and decoding.
//!
//! Invariant: an encoder's bytes depend on its input alone. They equal `llama-quantize`'s on every
//! processor, so the encoders never fuse a multiply with an add and never reorder a sum.
//! An estimate may do both, but it decides only where rounding cannot change the outcome.
//!
//! `types` has the layouts, `search` the searches for scales that they share, and `lanes` the vectors
//! that those are written over.

mod bits;
mod block_type;
pub mod codebook;
mod codec;
mod distortion;
mod isa;
mod lanes;
pub mod mlx;
mod search;
mod types;

pub use block_type::{BlockType, UnknownBlockType};
pub use distortion::Distortion;
pub use isa::{Isa, UnknownIsa};
pub use types::affine::unpack_k_scales;
pub use types::float::e4m3;
pub use types::fp4::{e2m1, e8m0, pack_mxfp4, pack_nvfp4};
pub use types::iq2_iq3::{LatticeFields, LatticeType};
