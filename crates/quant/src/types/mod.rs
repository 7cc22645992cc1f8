//! The layout of each family of block types: how it is read, and how the searches fill it.

pub mod affine;
pub mod float;
pub mod fp4;
pub mod iq1;
pub mod iq2_iq3;
pub mod iq4;
pub mod signed_k;
pub mod simple;
pub mod ternary;

/// The values in a block of a K, IQ or TQ type.
const LEN: usize = 256;
