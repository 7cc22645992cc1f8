//! The few kinds of arithmetic that all quantized types come down to. Types of one shape share its tiles.
//!
//! A block is cut into groups of quads, four columns each. Its product is
//! `scale · Σ multiplier · (start + codes · inputs) + min_scale · Σ min · input sum`, with each sum in integers.

use crate::matmul::inputs;
use crate::simd::{LANES, SIGNED_CODES, Simd};

/// A block's factors are vectors, at these places. Any minimums follow the multipliers: as pairs of i16,
/// or where codes are signed as bytes.
pub const SCALE: usize = 0;
pub const MIN_SCALE: usize = 1;
pub const MULTIPLIERS: usize = 2;
pub const MAX_FACTORS: usize = MULTIPLIERS + 16 + 8;

pub type IntVectors = [[u32; LANES]];

pub trait BlockShape {
    const COLUMNS: usize;
    /// The quads of a group.
    const QUADS: usize;
    /// The quads that a narrow partial sum can take whatever the inputs. Their product with the largest weight may be
    /// 129. A block of several groups takes whole groups all the same, unless its inputs are too loud.
    const NARROW_QUADS: usize = Self::QUADS;
    /// Otherwise codes have an offset, and each group's sum has a start.
    const HAS_MINS: bool = false;
    /// Codes take whole bytes. They would overflow a narrow dot product, which takes them without their offset.
    const HAS_BYTES: bool = false;
    /// The largest magnitude of a code less any offset.
    const LARGEST: u32 = if Self::HAS_BYTES { 128 } else { 32 };

    const GROUPS: usize = Self::COLUMNS / 4 / Self::QUADS;
    /// Formats deal in runs of 32 columns, or the whole block where that is shorter.
    const RUNS: usize = Self::COLUMNS.div_ceil(32);
    const RUN_GROUPS: usize = Self::GROUPS / Self::RUNS;
    const MINS: usize = MULTIPLIERS + if Self::GROUPS > 1 { Self::GROUPS } else { 0 };
    /// The words of input sums that the minimums are multiplied with.
    const SUM_WORDS: usize = if Self::HAS_MINS { Self::GROUPS / 2 } else { 0 };
    const MIN_VECTORS: usize = if SIGNED_CODES { Self::SUM_WORDS / 2 } else { Self::SUM_WORDS };
    const FACTORS: usize = Self::MINS + Self::MIN_VECTORS;
    /// An unpacked block is its factors, and then a vector of codes for each quad.
    const UNPACKED_VECTORS: usize = Self::FACTORS + Self::COLUMNS / 4;
    const INPUT_WORDS: usize = inputs::block_words(Self::COLUMNS, Self::GROUPS, Self::HAS_MINS);
}

/// Whether codes are signed bytes, each quad of which fills a narrow partial sum.
pub const fn widens_each_quad<S: Simd, H: BlockShape>() -> bool {
    H::HAS_BYTES && !S::WIDE_DOT
}

macro_rules! shapes {
    ($($name:ident { $($constant:ident: $ty:ty = $value:expr),+ })+) => {$(
        pub struct $name;

        impl BlockShape for $name {
            $(const $constant: $ty = $value;)+
        }
    )+};
}

shapes! {
    Centred16     { COLUMNS: usize = 16,  QUADS: usize = 4 }
    Centred32     { COLUMNS: usize = 32,  QUADS: usize = 8 }
    Bytes32       { COLUMNS: usize = 32,  QUADS: usize = 8, HAS_BYTES: bool = true }
    Affine32      { COLUMNS: usize = 32,  QUADS: usize = 8, HAS_MINS: bool = true, NARROW_QUADS: usize = 4 }
    Centred16x16  { COLUMNS: usize = 256, QUADS: usize = 4 }
    Centred16x16Big { COLUMNS: usize = 256, QUADS: usize = 4, LARGEST: u32 = 43, NARROW_QUADS: usize = 2 }
    Centred8x32   { COLUMNS: usize = 256, QUADS: usize = 8, LARGEST: u32 = 15 }
    Bytes8x32     { COLUMNS: usize = 256, QUADS: usize = 8, HAS_BYTES: bool = true }
    Affine16x16   { COLUMNS: usize = 256, QUADS: usize = 4, HAS_MINS: bool = true, LARGEST: u32 = 3 }
    Affine8x32    { COLUMNS: usize = 256, QUADS: usize = 8, HAS_MINS: bool = true, LARGEST: u32 = 15 }
    Affine8x32Big { COLUMNS: usize = 256, QUADS: usize = 8, HAS_MINS: bool = true, LARGEST: u32 = 31, NARROW_QUADS: usize = 4 }
}
