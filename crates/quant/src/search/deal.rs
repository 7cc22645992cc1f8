//! Deals consecutive groups of values out to the lanes, a group to each.

use std::iter::zip;

use crate::lanes::{LANES, Lanes};

/// Where the lanes' groups start, in eights of values. Lanes past the last group repeat it.
#[inline(always)]
pub fn starts(first_group: usize, groups: usize, len: usize) -> [usize; LANES] {
    let mut starts = [0; LANES];
    for (lane, start) in starts.iter_mut().enumerate() {
        *start = (first_group + lane).min(groups - 1) * (len / 8);
    }
    starts
}

/// The `nth` eight values of each lane's group.
#[inline(always)]
pub fn deal<V: Lanes>(values: &[f32], starts: &[usize; LANES], nth: usize) -> [V; 8] {
    let mut rows = [&[0.0; 8]; LANES];
    let eights = &values.as_chunks().0[nth..];
    for (row, start) in zip(&mut rows, starts) {
        *row = &eights[*start];
    }
    V::deal(&rows)
}
