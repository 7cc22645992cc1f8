//! The sampler's noise: a fixed function of seed, position and token.
//! Invariant: it never changes between releases, and needs only 32-bit integers and floats, so
//! that a shader can repeat it and a token does not depend on what was sampled before.
//!
//! ```text
//! mix(x) = x ^= x >> 16;  x *= 0x7feb352d;  x ^= x >> 15;  x *= 0x846ca68b;  x ^ x >> 16
//! key    = mix(mix(mix(seed_low + 0x9e3779b9) ^ seed_high) ^ position)
//! bits   = mix(key + token * 0x9e3779b9)
//! u      = ((bits >> 9) + 0.5) / 2^23
//! noise  = -ln(-ln(u))
//! ```

const GOLDEN: u32 = 0x9e37_79b9;

/// The noise lies between -2.82 and 16.64, so a score this far below the best can never win.
pub(super) const RANGE: f32 = 19.5;

fn mix(mut x: u32) -> u32 {
    x = (x ^ x >> 16).wrapping_mul(0x7feb_352d);
    x = (x ^ x >> 15).wrapping_mul(0x846c_a68b);
    x ^ x >> 16
}

/// The noise of every token at one position.
#[derive(Clone, Copy)]
pub(super) struct Noise(u32);

impl Noise {
    pub fn new(seed: u64, position: u32) -> Self {
        Self(mix(mix(mix((seed as u32).wrapping_add(GOLDEN)) ^ (seed >> 32) as u32) ^ position))
    }

    pub fn key(self) -> u32 {
        self.0
    }

    pub fn bits(self, token: u32) -> u32 {
        mix(self.0.wrapping_add(token.wrapping_mul(GOLDEN)))
    }
}

pub(super) fn gumbel(bits: u32) -> f32 {
    let uniform = ((bits >> 9) as f32 + 0.5) / (1 << 23) as f32;
    -(-uniform.ln()).ln()
}

/// More than `gumbel(bits)`, and far cheaper: the noise is at most `-ln(1 - u)`, and each leading
/// one of `bits` halves `1 - u`.
pub(super) fn ceiling(bits: u32) -> f32 {
    (bits.leading_ones() + 1) as f32 * 0.7
}
