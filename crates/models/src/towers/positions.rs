//! The learned vector that says where a patch is. It depends on the image's size, so the host looks it up.

use std::iter::zip;

use hf2q_graph::Weight;

pub struct PatchPositions {
    table: Weight,
    is_square: bool,
}

impl PatchPositions {
    /// A square of vectors, row by row, which is stretched over the image from corner to corner.
    pub(super) fn stretched(table: Weight) -> Self {
        Self { table, is_square: true }
    }

    /// A vector for each column, and then as many for the rows. A patch gets the sum of its two.
    pub(super) fn by_axis(table: Weight) -> Self {
        Self { table, is_square: false }
    }

    /// Adds the vector of the patch at `place` to `row`. Both it and `extent` count rows and columns of patches.
    pub fn add(&self, place: [usize; 2], extent: [usize; 2], row: &mut [f32]) {
        let mut entry = vec![0.0; row.len()];
        let mut add = |index: usize, share: f32| {
            self.table.decode_row(index, &mut entry);
            for (value, entry) in zip(&mut *row, &entry) {
                *value += share * entry;
            }
        };
        if !self.is_square {
            add(place[1], 1.0);
            return add(self.table.rows() / 2 + place[0], 1.0);
        }
        let side = self.table.rows().isqrt();
        let [rows, columns] = [0, 1].map(|axis| {
            let at = (place[axis] * (side - 1)) as f64 / (extent[axis] - 1).max(1) as f64;
            [(at as usize, 1.0 - at.fract() as f32), (at.ceil() as usize, at.fract() as f32)]
        });
        for (y, down) in rows {
            for (x, across) in columns {
                add(y * side + x, down * across);
            }
        }
    }
}
