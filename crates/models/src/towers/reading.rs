//! How a text model takes an image's rows: the tokens around them, their positions, and what they see.

use hf2q_graph::Mutual;
use hf2q_vision::CellGrid;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ImageTokens {
    pub open: Option<&'static str>,
    /// The first of these that the vocabulary has stands for each row.
    pub placeholders: &'static [&'static str],
    pub close: &'static str,
    /// It comes between the lines of cells.
    pub row_break: Option<&'static str>,
    /// Set if a chat template writes `open` alone for an image. It is the text that then goes on both sides.
    pub padding: Option<&'static str>,
    /// A row's positions are those of its cell, and the text goes on after the longer side.
    pub is_spatial: bool,
    pub mutual: Mutual,
}

impl ImageTokens {
    /// Rows that are taken as text is, between two markers.
    pub(super) fn between(
        open: &'static str,
        placeholders: &'static [&'static str],
        close: &'static str,
    ) -> Self {
        Self {
            open: Some(open),
            placeholders,
            close,
            row_break: None,
            padding: None,
            is_spatial: false,
            mutual: Mutual::Nowhere,
        }
    }

    /// The tokens of an image, between its markers.
    pub fn count(&self, grid: CellGrid) -> usize {
        grid.cells() + if self.row_break.is_some() { grid.rows - 1 } else { 0 }
    }

    /// The cell that the `nth` of those stands for. `None` for a row break.
    pub fn cell(&self, grid: CellGrid, nth: usize) -> Option<usize> {
        let line = grid.columns + usize::from(self.row_break.is_some());
        (nth % line < grid.columns).then(|| nth / line * grid.columns + nth % line)
    }
}
