//! Attention's sinks and relative bias, as the kernels read them.

use std::iter::repeat_n;

use hf2q_graph::{PAGE_ROWS, ScoreTerms, Weight};

#[derive(Clone, Copy)]
pub struct DecodedTerms<'a> {
    pub sinks: Option<&'a [f32]>,
    pub relative_bias: Option<PaddedBias<'a>>,
}

/// Each head's row, with a page's worth of either end's value beyond it. The biases of any page then lie together.
#[derive(Clone, Copy)]
pub struct PaddedBias<'a>(&'a [Vec<f32>]);

impl<'a> DecodedTerms<'a> {
    /// What the planner keeps: the sinks, which may be none, and then the rows of a [`PaddedBias`].
    pub fn constants(terms: &ScoreTerms) -> Vec<Vec<f32>> {
        let mut constants = vec![terms.sinks.as_ref().map(Weight::decode).unwrap_or_default()];
        if let Some(bias) = &terms.relative_bias {
            for row in bias.decode().chunks(bias.columns()) {
                let before = repeat_n(row[0], PAGE_ROWS);
                let after = repeat_n(row[row.len() - 1], PAGE_ROWS);
                constants.push(before.chain(row.iter().copied()).chain(after).collect());
            }
        }
        constants
    }

    pub fn of(constants: &'a [Vec<f32>]) -> Self {
        let sinks = &constants[0][..];
        let rows = &constants[1..];
        Self {
            sinks: (!sinks.is_empty()).then_some(sinks),
            relative_bias: (!rows.is_empty()).then_some(PaddedBias(rows)),
        }
    }
}

impl<'a> PaddedBias<'a> {
    /// For the query at `index` in its sequence.
    #[inline(always)]
    pub fn of_page(self, head: usize, index: usize, nth_page: usize) -> &'a [f32] {
        let row = &self.0[head];
        let first = (row.len() / 2 + nth_page * PAGE_ROWS).saturating_sub(index);
        &row[first.min(row.len() - PAGE_ROWS)..][..PAGE_ROWS]
    }
}
