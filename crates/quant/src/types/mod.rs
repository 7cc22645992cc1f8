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

use std::iter::zip;

use crate::lanes::nearest;
use crate::search::greatest_of;

/// The values in a block of a K, IQ or TQ type.
const LEN: usize = 256;

/// Expresses scales as `unit·(2·multiple + 1)`, with multiples up to `top`, and returns the unit. If
/// every scale is zero there is none, and `multiples` stays as it is.
fn to_odd_multiples(scales: &[f32], top: i32, multiples: &mut [u8]) -> Option<f32> {
    let greatest = greatest_of(scales.iter().copied());
    if greatest == 0.0 {
        return None;
    }
    let unit = greatest / (2 * top + 1) as f32;
    for (multiple, scale) in zip(multiples, scales) {
        *multiple = nearest(0.5 * (1.0 / unit * scale - 1.0)).clamp(0, top) as u8;
    }
    Some(unit)
}
