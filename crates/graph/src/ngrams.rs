//! A table whose rows are found by hashing a token with those before it. It is too large for memory, so the host
//! reads each step's rows from the mapped file, and no device counts it among its weights.

use std::iter::zip;
use std::ops::Range;

use crate::Weight;

/// For a token `t[0]` that follows `t[1]`, `t[2]` and so on, a head of `n` tokens takes the row
/// `(t[0]·multipliers[0] ^ … ^ t[n - 1]·multipliers[n - 1]) mod its rows`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NgramHash {
    /// One for each token of the longest n-gram.
    pub multipliers: Vec<u64>,
    /// Each head's rows of the table. There are as many for each length, from 2 up.
    pub heads: Vec<Range<usize>>,
    /// It stands for the tokens before a sequence's start, and for those before an earlier one of itself.
    pub boundary: u32,
}

impl NgramHash {
    pub const MAX_TOKENS: usize = 8;

    /// Each head's row. `earlier` goes backwards from the token before.
    fn rows(&self, token: u32, earlier: impl Iterator<Item = u32>) -> impl Iterator<Item = usize> + Clone {
        let mut earlier = earlier.take_while(|&token| token != self.boundary).fuse();
        let mut hashes = [0; Self::MAX_TOKENS];
        let mut hash = u64::from(token).wrapping_mul(self.multipliers[0]);
        for (of_length, multiplier) in zip(&mut hashes, &self.multipliers[1..]) {
            hash ^= u64::from(earlier.next().unwrap_or(self.boundary)).wrapping_mul(*multiplier);
            *of_length = hash;
        }
        let lengths = self.heads.chunks(self.heads.len() / (self.multipliers.len() - 1));
        zip(lengths, hashes).flat_map(|(heads, hash)| {
            heads.iter().map(move |rows| rows.start + (hash % rows.len() as u64) as usize)
        })
    }

    /// Writes the heads' rows side by side.
    pub(crate) fn look_up(
        &self,
        table: &Weight,
        token: u32,
        earlier: impl Iterator<Item = u32>,
        values: &mut [f32],
    ) {
        let rows = self.rows(token, earlier);
        // The disk then fetches them together, and nothing around them.
        for row in rows.clone() {
            table.read_ahead(row..row + 1);
        }
        for (row, values) in zip(rows, values.chunks_exact_mut(table.columns())) {
            table.decode_row(row, values);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_boundary_hides_the_tokens_before_it() {
        let hash = NgramHash { multipliers: vec![3, 5, 7], heads: vec![0..101, 101..204], boundary: 9 };
        let cases = [
            ("inside a text", 20, vec![4, 6, 1], [60 ^ 20, 101 + (60 ^ 20 ^ 42)]),
            ("at the start", 20, vec![], [60 ^ 45, 101 + (60 ^ 45 ^ 63)]),
            ("after a boundary", 20, vec![9, 6], [60 ^ 45, 101 + (60 ^ 45 ^ 63)]),
            ("a boundary sees its own past", 9, vec![4, 6], [27 ^ 20, 101 + (27 ^ 20 ^ 42)]),
        ];
        for (why, token, earlier, rows) in cases {
            assert_eq!(hash.rows(token, earlier.into_iter()).collect::<Vec<_>>(), rows, "{why}");
        }
    }
}
