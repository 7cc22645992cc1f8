//! Sorts a matmul's rows by the matrix that each is multiplied with, so that an expert is read once a step.
//!
//! A *slot* is one pairing of a row with a matrix, numbered as its result is in the output. A *place* is
//! where the kernels find its input. Each matrix's places start on a new tile.

use std::ops::Range;

use super::inputs::{NO_ROW, TILE_ROWS};

/// A bundle's rows of one slab stay in the second-level cache while panels pass over them.
pub const BUNDLE_ROWS: usize = 256;

/// Places with one matrix.
pub struct Bundle {
    pub matrix: usize,
    pub places: Range<usize>,
}

pub struct SortedRows {
    pub bundles: Vec<Bundle>,
    /// For each place, its slot.
    pub slots: Vec<u32>,
    /// For each place, its row of the input.
    pub sources: Vec<u32>,
    next_place: Vec<usize>,
}

impl SortedRows {
    pub fn most_places(slots: usize, matrices: usize) -> usize {
        (slots + matrices.min(slots) * (TILE_ROWS - 1)) / TILE_ROWS * TILE_ROWS
    }

    /// With room enough that sorting never allocates.
    pub fn new(places: usize, matrices: usize) -> Self {
        Self {
            bundles: Vec::with_capacity(places / TILE_ROWS),
            slots: Vec::with_capacity(places),
            sources: Vec::with_capacity(places),
            next_place: Vec::with_capacity(matrices),
        }
    }

    /// `choices` has each slot's matrix. Each input row serves `fan_out` slots in turn.
    pub fn sort(&mut self, matrices: usize, choices: impl Iterator<Item = usize> + Clone, fan_out: usize) {
        self.next_place.clear();
        self.next_place.resize(matrices, 0);
        for matrix in choices.clone() {
            self.next_place[matrix] += 1;
        }

        self.bundles.clear();
        let mut places = 0;
        for (matrix, next_place) in self.next_place.iter_mut().enumerate() {
            let end = places + std::mem::replace(next_place, places);
            let bundle = |first: usize| Bundle { matrix, places: first..end.min(first + BUNDLE_ROWS) };
            self.bundles.extend((places..end).step_by(BUNDLE_ROWS).map(bundle));
            places = end.next_multiple_of(TILE_ROWS);
        }

        for list in [&mut self.slots, &mut self.sources] {
            list.clear();
            list.resize(places, NO_ROW);
        }
        for (slot, matrix) in choices.enumerate() {
            let place = self.next_place[matrix];
            self.slots[place] = slot as u32;
            self.sources[place] = (slot / fan_out) as u32;
            self.next_place[matrix] += 1;
        }
    }
}
