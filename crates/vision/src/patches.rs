//! Cuts an image into square patches. They are numbered cell by cell, and row by row within a cell, so
//! that the patches of one token are neighbours.

use crate::pixels::CHANNELS;
use crate::resize::resizing_bytes;
use crate::{CellGrid, Error, Image, ImageSize, Interpolation, Pixels, ResizeRule};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Patching {
    /// The pixels along a patch's side.
    pub patch: usize,
    /// The patches along a cell's side.
    pub merge: usize,
    pub sizing: ResizeRule,
    pub interpolation: Interpolation,
    /// A tower reads `(byte / 255 - mean) / deviation` of each channel.
    pub mean: [f32; CHANNELS],
    pub deviation: [f32; CHANNELS],
}

impl Patching {
    /// The pixels along a cell's side.
    pub fn side(&self) -> usize {
        self.patch * self.merge
    }

    pub fn cell_patches(&self) -> usize {
        self.merge * self.merge
    }

    /// The values of one patch.
    pub fn width(&self) -> usize {
        CHANNELS * self.patch * self.patch
    }

    pub fn most_cells(&self) -> usize {
        self.sizing.most_cells(self.side())
    }

    pub fn with_cells(self, cells: usize) -> Self {
        Self { sizing: self.sizing.with_cells(cells, self.side()), ..self }
    }

    pub fn grid(&self, size: ImageSize) -> CellGrid {
        self.sizing.grid(size, self.side())
    }

    /// The image, decoded and resized to a grid.
    pub fn pixels(&self, image: &Image, grid: CellGrid) -> Result<Pixels, Error> {
        Ok(image.decode()?.resized(self.size_of(grid), self.interpolation))
    }

    /// The most memory that [`Patching::pixels`] takes at any moment. It is known from the image's header.
    pub fn peak_bytes(&self, image: &Image, grid: CellGrid) -> usize {
        image.decoding_bytes().max(resizing_bytes(image.size(), self.size_of(grid)))
    }

    fn size_of(&self, grid: CellGrid) -> ImageSize {
        ImageSize { width: grid.columns * self.side(), height: grid.rows * self.side() }
    }

    /// The row and the column of a patch, counted in patches.
    pub fn place(&self, grid: CellGrid, patch: usize) -> [usize; 2] {
        let cell = patch / self.cell_patches();
        let inside = patch % self.cell_patches();
        [
            cell / grid.columns * self.merge + inside / self.merge,
            cell % grid.columns * self.merge + inside % self.merge,
        ]
    }

    /// Writes the patch at a place: each channel in turn, row by row.
    pub fn read(&self, pixels: &Pixels, [row, column]: [usize; 2], values: &mut [f32]) {
        let all = pixels.rgb.as_chunks::<CHANNELS>().0;
        let patch = self.patch;
        for (nth, line) in values.chunks_exact_mut(patch).enumerate() {
            let channel = nth / patch;
            let y = row * patch + nth % patch;
            for (value, pixel) in line.iter_mut().zip(&all[y * pixels.size.width + column * patch..]) {
                *value = (f32::from(pixel[channel]) / 255.0 - self.mean[channel]) / self.deviation[channel];
            }
        }
    }
}
