//! Splits each row of an input into what 8 bits hold and what they leave, so that two products have about 15 bits of it.
//!
//! This is for an output head in q8_0, whose input alone would be a quarter of all that rounding inputs costs such a model.

use std::iter::zip;

use hf2q_quant::BlockType;

pub const TYPE: BlockType = BlockType::Q8_0;

/// `pairs` gets two rows for each of `x`'s, whose sum is that row.
pub fn split(x: &[f32], columns: usize, pairs: &mut [f32]) {
    for (row, pair) in zip(x.chunks_exact(columns), pairs.chunks_exact_mut(2 * columns)) {
        let (rounded, left) = pair.split_at_mut(columns);
        for (values, rounded) in zip(row.chunks(TYPE.block_len()), rounded.chunks_mut(TYPE.block_len())) {
            let step = values.iter().fold(1e-30, |largest: f32, x| largest.max(x.abs())) / 127.0;
            zip(values, rounded).for_each(|(x, rounded)| *rounded = (x / step).round_ties_even() * step);
        }
        zip(row, zip(rounded, left)).for_each(|(x, (rounded, left))| *left = x - *rounded);
    }
}
