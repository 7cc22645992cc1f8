//! How far an encoding strays from its source, and how far a sound one may.

use std::iter::zip;
use std::ops::AddAssign;

use crate::BlockType;
use crate::types::iq1;

const F16_EXPONENT: u16 = 0x7c00;

/// The squared error and the squared source of some rows. Those of several pieces add up.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Distortion {
    plain: Squares,
    weighted: Squares,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Squares {
    error: f64,
    signal: f64,
}

impl Squares {
    fn add(&mut self, weight: f64, other: Squares) {
        self.error += weight * other.error;
        self.signal += weight * other.signal;
    }

    /// None if nothing had any weight.
    fn relative(self) -> Option<f64> {
        (self != Squares::default()).then(|| (self.error / self.signal).sqrt())
    }
}

impl Distortion {
    /// The root of the squared error over the squared source: 0 if exact, 1 for a decoding of all
    /// zeros, about 1.4 for unrelated values, and infinite if a decoded value is not finite.
    ///
    /// It is the lesser of the figures with and without importances. An encoder may give up an
    /// unimportant outlier, or keep it and coarsen its block, but misplaced codes spoil both.
    pub fn relative(self) -> f64 {
        if !self.plain.error.is_finite() {
            return f64::INFINITY;
        }
        [self.plain, self.weighted].into_iter().filter_map(Squares::relative).reduce(f64::min).unwrap_or(0.0)
    }
}

impl AddAssign for Distortion {
    fn add_assign(&mut self, other: Distortion) {
        self.plain.add(1.0, other.plain);
        self.weighted.add(1.0, other.weighted);
    }
}

impl BlockType {
    /// Compares whole rows with their decoding, under the importances that the encoder was
    /// given. What is too small for the type's scales to express is forgiven.
    pub fn distortion(self, values: &[f32], decoded: &[f32], importance: Option<&[f32]>) -> Distortion {
        let importance = match importance {
            Some(importance) if self.uses_imatrix() => importance,
            _ => &[1.0],
        };
        let mut sums = Distortion::default();
        let resolution = self.resolution();
        for ((x, y), weight) in zip(zip(values, decoded), importance.iter().cycle()) {
            let miss = (x - y).abs();
            let miss = if miss < resolution { 0.0 } else { f64::from(miss - resolution) };
            let squares = Squares { error: miss * miss, signal: f64::from(*x) * f64::from(*x) };
            sums.plain.add(1.0, squares);
            sums.weighted.add(f64::from(*weight), squares);
        }
        sums
    }

    /// Whether no float or scale in these whole blocks is infinite or NaN. It decodes nothing.
    pub fn is_finite(self, bytes: &[u8]) -> bool {
        use BlockType::*;
        // Each test is of the exponent in a 16-bit word. Without an early exit, the loops vectorise.
        let words = |exponent: u16, bytes: &[u8]| {
            bytes
                .as_chunks()
                .0
                .iter()
                .fold(true, |all, word| all & (!u16::from_le_bytes(*word) & exponent != 0))
        };
        let blocks = || bytes.chunks_exact(self.block_bytes());
        let halves =
            |at: usize, count: usize| blocks().all(|block| words(F16_EXPONENT, &block[at..at + 2 * count]));
        let e4m3s = |bytes: &[u8]| bytes.iter().fold(true, |all, byte| all & (byte & 0x7f != 0x7f));
        match self {
            I32 => true,
            F32 => bytes.as_chunks().0.iter().fold(true, |all, x| all & f32::from_le_bytes(*x).is_finite()),
            F16 => words(F16_EXPONENT, bytes),
            BF16 => words(0x7f80, bytes),
            F8E4M3 => e4m3s(bytes),
            NVFP4 => blocks().all(|block| e4m3s(&block[..4])),
            MXFP4 => blocks().all(|block| block[0] != 0xff),
            Q4_1 | Q5_1 | Q4K | Q5K => halves(0, 2),
            Q2K => halves(self.block_bytes() - 4, 2),
            Q3K | Q6K | TQ1_0 | TQ2_0 => halves(self.block_bytes() - 2, 1),
            IQ1M => blocks().all(|block| iq1::m_unit(block).is_finite()),
            Q4_0 | Q5_0 | Q8_0 | Q1_0 | Q2_0 | IQ4NL | IQ4XS | IQ3S | IQ3XXS | IQ2S | IQ2XS | IQ2XXS
            | IQ1S => halves(0, 1),
        }
    }

    /// Half of the least scale that the type stores, times the greatest multiple of it.
    fn resolution(self) -> f32 {
        match self {
            Self::F32 | Self::I32 => 0.0,
            Self::F16 | Self::BF16 => 0.5 / (1 << 24) as f32,
            Self::F8E4M3 => 0.5 / 512.0,
            Self::NVFP4 => 6.0 * 0.5 / 512.0,
            _ => 4096.0 * 0.5 / (1 << 24) as f32,
        }
    }

    /// The greatest [`Distortion::relative`] that a sound encoding of a tensor has. It leaves room for
    /// heavy tails, outliers and lopsided importances, and is below what misplaced codes give.
    pub const fn max_error(self) -> f64 {
        use BlockType::*;
        match self {
            F32 | I32 => 0.0,
            F16 => 0.001,
            BF16 => 0.004,
            Q8_0 | F8E4M3 => 0.07,
            Q6K => 0.25,
            Q5_0 | Q5_1 | Q5K => 0.35,
            Q4_0 | Q4_1 | Q4K | IQ4NL | IQ4XS | MXFP4 | NVFP4 => 0.5,
            Q3K | IQ3S | IQ3XXS => 0.75,
            Q2K => 0.95,
            // With outliers, these can do a little worse than all zeros would.
            IQ2S | IQ2XS | IQ2XXS | IQ1M | IQ1S | TQ1_0 | TQ2_0 | Q1_0 | Q2_0 => 1.15,
        }
    }
}
