//! The size at which a tower sees an image. transformers' processors are the reference.

use crate::ImageSize;

/// An image's cells. Each becomes one token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CellGrid {
    pub rows: usize,
    pub columns: usize,
}

impl CellGrid {
    pub fn cells(self) -> usize {
        self.rows * self.columns
    }
}

/// Areas are in pixels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ResizeRule {
    /// An image keeps its size, to the nearest cell, unless its area is outside these.
    Within { least: usize, most: usize },
    /// An image is scaled, up or down, to as much of this area as whole cells can fill.
    Filling(usize),
    /// An image is scaled down until no side is longer than this, and then up to whole cells.
    LongestSide(usize),
    /// Every image becomes a square of this many cells a side.
    Square(usize),
}

impl ResizeRule {
    /// The most cells of an image, where a cell is `side` pixels wide.
    pub fn most_cells(self, side: usize) -> usize {
        match self {
            Self::Within { most: area, .. } | Self::Filling(area) => (area / (side * side)).max(1),
            Self::LongestSide(length) => length.div_ceil(side).pow(2),
            Self::Square(cells) => cells.pow(2),
        }
    }

    /// The same rule, with room for this many cells. A square has only one size.
    pub fn with_cells(self, cells: usize, side: usize) -> Self {
        let area = cells.saturating_mul(side * side);
        match self {
            Self::Within { least, .. } => Self::Within { least: least.min(area), most: area },
            Self::Filling(_) => Self::Filling(area),
            Self::LongestSide(_) => Self::LongestSide(cells.isqrt() * side),
            Self::Square(_) => self,
        }
    }

    /// It has from one cell to [`ResizeRule::most_cells`], however thin the image is.
    pub fn grid(self, size: ImageSize, side: usize) -> CellGrid {
        let sides = [size.height as f64, size.width as f64];
        let area = size.area() as f64;
        let cell = side as f64;
        let [rows, columns] = match self {
            Self::Square(cells) => [cells as f64; 2],
            Self::LongestSide(length) => {
                let ratio = (sides[0].max(sides[1]) / length as f64).max(1.0);
                sides.map(|length| ((length / ratio).floor() / cell).ceil())
            }
            Self::Filling(budget) => {
                sides.map(|length| ((budget as f64 / area).sqrt() * length / cell).floor())
            }
            Self::Within { least, most } => {
                let nearest = sides.map(|length| (length / cell).round_ties_even());
                match (nearest[0] * nearest[1]) as usize * side * side {
                    rounded if rounded > most => {
                        sides.map(|length| (length / (area / most as f64).sqrt() / cell).floor())
                    }
                    rounded if rounded < least => {
                        sides.map(|length| (length * (least as f64 / area).sqrt() / cell).ceil())
                    }
                    _ => nearest,
                }
            }
        };
        let most = self.most_cells(side);
        let [rows, columns] = [rows, columns].map(|count| (count as usize).clamp(1, most));
        if rows > columns {
            CellGrid { rows: rows.min(most / columns).max(1), columns }
        } else {
            CellGrid { rows, columns: columns.min(most / rows).max(1) }
        }
    }
}
