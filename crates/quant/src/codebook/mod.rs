//! The values that the codes of the IQ and FP4 types stand for, in the order of their indices.
//!
//! An IQ1, IQ2 or IQ3 code picks several weights at once: a point of a small lattice. A codebook is
//! a subset of the lattice, in ascending order.

pub(crate) mod members;

/// The entries of `iq4_nl` and `iq4_xs`.
pub const IQ4: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
/// Twice the E2M1 floats of `mxfp4` and `nvfp4`.
pub const FP4: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// Lists the members of a lattice, with each level replaced by its value.
macro_rules! points {
    ($members:expr, $values:expr, [[$element:ty; $len:literal]; $count:literal]) => {{
        let members: &[u64] = &$members;
        let values: &[$element] = &$values;
        let mut points = [[0; $len]; $count];
        let mut count = 0;
        let mut key = 0;
        while count < $count {
            if members[key / 64] >> (key % 64) & 1 == 1 {
                let mut digits = key;
                let mut i = 0;
                while i < $len {
                    points[count][i] = values[digits % values.len()];
                    digits = digits / values.len();
                    i = i + 1;
                }
                count += 1;
            }
            key += 1;
        }
        points
    }};
}

const IQ2_MAGNITUDES: [u8; 3] = [8, 25, 43];

/// The points of `iq1_s` and `iq1_m`, to which a block adds ±⅛.
pub static IQ1: [[i8; 8]; 2048] = points!(members::IQ1, [-1, 0, 1], [[i8; 8]; 2048]);
pub static IQ2_XXS: [[u8; 8]; 256] = points!(members::IQ2_XXS, IQ2_MAGNITUDES, [[u8; 8]; 256]);
pub static IQ2_XS: [[u8; 8]; 512] = points!(members::IQ2_XS, IQ2_MAGNITUDES, [[u8; 8]; 512]);
pub static IQ2_S: [[u8; 8]; 1024] = points!(members::IQ2_S, IQ2_MAGNITUDES, [[u8; 8]; 1024]);
pub static IQ3_XXS: [[u8; 4]; 256] =
    points!(members::IQ3_XXS, [4, 12, 20, 28, 36, 44, 52, 62], [[u8; 4]; 256]);
pub static IQ3_S: [[u8; 4]; 512] = points!(members::IQ3_S, [1, 3, 5, 7, 9, 11, 13, 15], [[u8; 4]; 512]);

/// The signs of eight weights from those of the first seven: an even number of them is negative.
/// Bit `i` is set if weight `i` is.
pub const fn signs(seven_bits: u8) -> u8 {
    let low = seven_bits & 0x7f;
    low | (low.count_ones() as u8 & 1) << 7
}
