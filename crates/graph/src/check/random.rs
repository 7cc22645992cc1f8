//! Seeded inputs and weights, the same on every machine.

use hf2q_quant::BlockType;

use crate::Weight;

/// SplitMix64.
pub struct Random(u64);

impl Random {
    pub fn new(seed: u64) -> Self {
        Self(seed)
    }

    fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ (mixed >> 31)
    }

    pub fn below(&mut self, end: usize) -> usize {
        (self.next() % end as u64) as usize
    }

    /// Roughly normal values with this standard deviation.
    pub fn values(&mut self, count: usize, deviation: f32) -> Vec<f32> {
        let mut value = || {
            let bits = self.next();
            let sum: u64 = (0..4).map(|part| bits >> (16 * part) & 0xffff).sum();
            (sum as f32 / 65535.0 - 2.0) * 3f32.sqrt() * deviation
        };
        (0..count).map(|_| value()).collect()
    }

    /// A matrix that keeps its input's size. Each run of 16 has its own spread and centre, so that a
    /// kernel which mixes up a block's scales or minimums is far off.
    pub fn matrix(&mut self, ty: BlockType, shape: [usize; 2]) -> Weight {
        let deviation = (shape[1] as f32).powf(-0.5);
        let mut values = self.values(shape[0] * shape[1], deviation);
        for run in values.chunks_mut(16) {
            let spread = 0.2 + self.below(16) as f32 / 10.0;
            let centre = (self.below(9) as f32 - 4.0) * deviation / 8.0;
            for value in run.iter_mut() {
                *value = *value * spread + centre;
            }
        }
        Weight::encode("matrix", ty, shape, &values)
    }

    /// A vector near 1, for a norm's gain or a bias.
    pub fn vector(&mut self, length: usize) -> Weight {
        let values: Vec<f32> = self.values(length, 0.3).iter().map(|value| 1.0 + value).collect();
        Weight::encode("vector", BlockType::F32, [1, length], &values)
    }
}
