//! MLX's affine quantization: each group of a row is `scale · code + bias`.
//!
//! Invariant: the codes, scales and biases are those of MLX's own quantizer on the CPU.

use std::iter::zip;

use crate::lanes::{self, Kernel, LANES, Lanes};
use crate::{BlockType, Isa};

const LEAST_SCALE: f32 = 1e-7;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Affine {
    bits: usize,
    group: usize,
}

/// Whole groups. The codes are one little-endian stream of bits.
#[derive(Debug, Default)]
pub struct Groups {
    pub codes: Vec<u8>,
    /// These two have yet to be rounded to the model's float type.
    pub scales: Vec<f32>,
    pub biases: Vec<f32>,
}

impl Affine {
    /// `None` unless MLX has such codes and such groups.
    pub fn new(bits: usize, group: usize) -> Option<Affine> {
        (matches!(bits, 2..=6 | 8) && matches!(group, 32 | 64 | 128)).then_some(Affine { bits, group })
    }

    pub fn bits(self) -> usize {
        self.bits
    }

    pub fn group(self) -> usize {
        self.group
    }

    /// A block type with codes as wide, whose limits on distortion suit this too.
    pub fn counterpart(self) -> BlockType {
        match self.bits {
            2 => BlockType::Q2K,
            3 => BlockType::Q3K,
            4 => BlockType::Q4_1,
            5 => BlockType::Q5_1,
            6 => BlockType::Q6K,
            _ => BlockType::Q8_0,
        }
    }

    /// Encodes finite values, with no vectors wider than `cap`'s. The result is the same with any.
    ///
    /// # Panics
    /// If they are not whole groups.
    pub fn encode(self, cap: Option<Isa>, values: &[f32], out: &mut Groups) {
        assert!(values.len().is_multiple_of(self.group), "{} values are not whole groups", values.len());
        out.codes.resize(values.len() / 8 * self.bits, 0);
        out.scales.resize(values.len() / self.group, 0.0);
        out.biases.resize(values.len() / self.group, 0.0);
        lanes::run(Isa::best(cap), Encode { ty: self, values, out });
    }

    /// Decodes as many values from the start as `values` has room for.
    pub fn decode(self, groups: &Groups, values: &mut [f32]) {
        for (index, value) in values.iter_mut().enumerate() {
            let bit = index * self.bits;
            let group = index / self.group;
            let pair = [groups.codes[bit / 8], groups.codes[(bit + self.bits - 1) / 8]];
            let code = u16::from_le_bytes(pair) >> (bit % 8) & ((1 << self.bits) - 1);
            *value = groups.scales[group] * f32::from(code) + groups.biases[group];
        }
    }
}

struct Encode<'a> {
    ty: Affine,
    values: &'a [f32],
    out: &'a mut Groups,
}

impl Kernel for Encode<'_> {
    type Output = ();

    #[inline(always)]
    fn run<V: Lanes>(self) {
        let Encode { ty: Affine { bits, group }, values, out } = self;
        // Each group's fit is a long chain of dependent steps. In a loop of their own, several overlap.
        for (values, (scale, bias)) in zip(values.chunks_exact(group), zip(&mut out.scales, &mut out.biases))
        {
            (*scale, *bias) = fit(range::<V>(values), bits);
        }
        match bits {
            2 => round::<V, 2>(values, group, out),
            3 => round::<V, 3>(values, group, out),
            4 => round::<V, 4>(values, group, out),
            5 => round::<V, 5>(values, group, out),
            6 => round::<V, 6>(values, group, out),
            _ => round::<V, 8>(values, group, out),
        }
    }
}

/// The least and the greatest value.
#[inline(always)]
fn range<V: Lanes>(values: &[f32]) -> (f32, f32) {
    let mut low = V::splat(values[0]);
    let mut high = V::splat(values[0]);
    for vector in values.as_chunks().0 {
        let x = V::load(vector);
        low = V::select(low.above(x), x, low);
        high = V::select(x.above(high), x, high);
    }
    let mut low = *low.as_array();
    let mut high = *high.as_array();
    for half in [8, 4, 2, 1] {
        for lane in 0..half {
            low[lane] = if low[lane] < low[lane + half] { low[lane] } else { low[lane + half] };
            high[lane] = if high[lane] > high[lane + half] { high[lane] } else { high[lane + half] };
        }
    }
    (low[0], high[0])
}

/// A scale and a bias with which the value of the greatest magnitude, and zero, are both exact.
#[inline(always)]
fn fit((low, high): (f32, f32), bits: usize) -> (f32, f32) {
    let step = ((high - low) / ((1 << bits) - 1) as f32).max(LEAST_SCALE);
    let (edge, scale) = if low.abs() > high.abs() { (low, step) } else { (high, -step) };
    match (edge / scale).round_ties_even() {
        0.0 => (scale, 0.0),
        steps => (edge / steps, edge),
    }
}

#[inline(always)]
fn round<V: Lanes, const BITS: usize>(values: &[f32], group: usize, out: &mut Groups) {
    let groups = zip(values.chunks_exact(group), out.codes.chunks_exact_mut(group / 8 * BITS));
    for ((values, codes), (scale, bias)) in zip(groups, zip(&out.scales, &out.biases)) {
        let scale = V::splat(*scale);
        let bias = V::splat(*bias);
        for (vector, codes) in zip(values.as_chunks().0, codes.chunks_exact_mut(LANES / 8 * BITS)) {
            let levels =
                ((V::load(vector) - bias) / scale).level(-0.0, ((1 << BITS) - 1) as f32).to_codes(0, u8::MAX);
            for (levels, codes) in zip(levels.as_chunks().0, codes.as_chunks_mut::<BITS>().0) {
                codes.copy_from_slice(&squeeze::<BITS>(u64::from_le_bytes(*levels)).to_le_bytes()[..BITS]);
            }
        }
    }
}

/// Closes the gaps between eight codes of a byte each: first within pairs, then fours, then all.
#[inline(always)]
fn squeeze<const BITS: usize>(bytes: u64) -> u64 {
    let close = |word: u64, kept: u64, gap: usize| word & kept | (word & !kept) >> gap;
    let pairs = close(bytes, 0x00ff_00ff_00ff_00ff, 8 - BITS);
    close(close(pairs, 0x0000_ffff_0000_ffff, 2 * (8 - BITS)), 0xffff_ffff, 4 * (8 - BITS))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_value_gets_its_nearest_code_on_every_instruction_set() {
        let noise = |index: u32| {
            index.wrapping_mul(0x9e37_79b9).rotate_left(13).wrapping_mul(0x85eb_ca6b) as i32 as f32 / 2e9
        };
        let kinds: [&dyn Fn(u32) -> f32; 5] =
            [&noise, &|i| noise(i) + 3.0, &|i| noise(i).powi(9), &|_| -2.5, &|_| 0.0];
        let values: Vec<_> = kinds.iter().flat_map(|kind| (0..256).map(kind)).collect();
        for (bits, group) in
            [2, 3, 4, 5, 6, 8].into_iter().flat_map(|bits| [32, 64, 128].map(|group| (bits, group)))
        {
            for isa in Isa::ALL {
                let ty = Affine::new(bits, group).unwrap();
                let mut out = Groups::default();
                let mut decoded = values.clone();
                ty.encode(Some(isa), &values, &mut out);
                ty.decode(&out, &mut decoded);
                for (index, (value, decoded)) in zip(&values, &decoded).enumerate() {
                    let scale = out.scales[index / group];
                    let bias = out.biases[index / group];
                    let code =
                        ((value - bias) / scale).round_ties_even().clamp(0.0, ((1 << bits) - 1) as f32);
                    assert_eq!(*decoded, scale * code + bias, "{ty:?} {isa} {index}");
                    assert!((value - decoded).abs() <= scale.abs(), "{ty:?} {isa} {index}");
                }
            }
        }
    }

    #[test]
    fn the_larger_end_is_the_bias_and_zero_is_a_code() {
        assert_eq!(fit((-1.0, 0.5), 2), (0.5, -1.0));
        assert_eq!(fit((-0.25, 3.0), 2), (-1.0, 3.0));
        assert_eq!(fit((0.0, 0.0), 4), (-LEAST_SCALE, 0.0));
    }
}
