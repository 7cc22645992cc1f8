//! One side of the Hessian of a matrix's error: `Σ x·xᵀ` over the rows that it multiplies, as in GPTQ, or over the
//! gradients of its results.
//! Invariant: only columns within one window are paired, so memory and time grow with the width, not its square.

use std::ops::Range;

use rayon::prelude::*;

use crate::tile::{LANES, Square, Vector, VectorUnit, ZERO, dot, lanes};

pub const INPUT_WINDOW: usize = 4096;
pub const OUTPUT_WINDOW: usize = 2048;
/// A window is whole blocks of every type.
const BLOCK: usize = 256;
/// Rows wait until there are this many. Most experts see fewer, and so take less room than their sums would.
const WAITING_ROWS: usize = 1024;
/// The rows of one pass over the sums, and the strips of sums that share what they read in it.
const PASS_ROWS: usize = 512;
const STRIPS: usize = 4;

#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    Inputs,
    Outputs,
}

pub struct Hessian {
    pub side: Side,
    pub rows: usize,
    /// It is the importance matrix.
    pub diagonal: Vec<f32>,
    /// The same for rows of length one, so that the few that are far longer do not decide it.
    pub shares: Vec<f32>,
    /// There are none if only the diagonal is wanted.
    windows: Vec<HessianWindow>,
}

pub struct HessianWindow {
    pub columns: Range<usize>,
    /// For each 16 columns, the rows that are not yet summed.
    waiting: Vec<Vec<Vector>>,
    /// The lower triangle.
    sums: Vec<Vec<Square>>,
}

impl Hessian {
    pub fn of_inputs(width: usize, pairs: bool) -> Self {
        Self::new(Side::Inputs, width, INPUT_WINDOW, pairs)
    }

    pub fn of_outputs(height: usize) -> Self {
        Self::new(Side::Outputs, height, OUTPUT_WINDOW, true)
    }

    fn new(side: Side, width: usize, widest: usize, pairs: bool) -> Self {
        let step = width.div_ceil(width.div_ceil(widest)).next_multiple_of(BLOCK);
        let window = |start: usize| {
            let columns = start..width.min(start + step);
            HessianWindow { waiting: vec![Vec::new(); columns.len() / LANES], sums: Vec::new(), columns }
        };
        let has_windows = pairs && width.is_multiple_of(2 * LANES);
        Self {
            side,
            rows: 0,
            diagonal: vec![0.0; width],
            shares: vec![0.0; width],
            windows: if has_windows { (0..width).step_by(step).map(window).collect() } else { Vec::new() },
        }
    }

    /// Adds `row` times `gain`.
    pub fn add(&mut self, row: &[f32], gain: f32, vectors: VectorUnit) {
        self.rows += 1;
        for (sum, x) in self.diagonal.iter_mut().zip(row) {
            *sum += (gain * x) * (gain * x);
        }
        if self.side == Side::Inputs {
            let shrink = dot(row, row).max(1e-30).recip();
            for (sum, x) in self.shares.iter_mut().zip(row) {
                *sum += x * x * shrink;
            }
        }
        for window in &mut self.windows {
            let vectors_of_row: &[Vector] = row[window.columns.clone()].as_chunks().0;
            for (waiting, part) in window.waiting.iter_mut().zip(vectors_of_row) {
                waiting.push(lanes(|lane| gain * part[lane]));
            }
            if window.waiting[0].len() >= WAITING_ROWS {
                window.sum(vectors);
            }
        }
    }

    /// Makes the sums those of rows whose columns were divided by `scales`.
    pub fn divide(&mut self, scales: &[f32], vectors: VectorUnit) {
        for (sum, scale) in self.diagonal.iter_mut().zip(scales) {
            *sum /= scale * scale;
        }
        for window in &mut self.windows {
            window.sum(vectors);
            let scales: &[Vector] = scales[window.columns.clone()].as_chunks().0;
            for (strip, of_rows) in window.sums.iter_mut().zip(scales) {
                for (tile, of_columns) in strip.iter_mut().zip(scales) {
                    *tile = std::array::from_fn(|i| lanes(|j| tile[i][j] / (of_rows[i] * of_columns[j])));
                }
            }
        }
    }

    pub fn into_windows(self, vectors: VectorUnit) -> impl Iterator<Item = HessianWindow> {
        self.windows.into_iter().map(move |mut window| {
            window.sum(vectors);
            window
        })
    }
}

impl HessianWindow {
    fn sum(&mut self, vectors: VectorUnit) {
        let Self { waiting, sums, .. } = self;
        if sums.is_empty() {
            *sums = (1..=waiting.len()).map(|count| vec![ZERO; count]).collect();
        }
        for first in (0..waiting[0].len()).step_by(PASS_ROWS) {
            let rows = |part: usize| &waiting[part][first..waiting[part].len().min(first + PASS_ROWS)];
            sums.par_chunks_mut(STRIPS).enumerate().with_max_len(1).for_each(|(nth, strips)| {
                for other in 0..nth * STRIPS + strips.len() {
                    for (own, strip) in (nth * STRIPS..).zip(&mut *strips).filter(|(own, _)| other <= *own) {
                        vectors.add_matmul(rows(own), rows(other), &mut strip[other]);
                    }
                }
            });
        }
        for rows in waiting {
            rows.clear();
        }
    }

    /// The sum for two columns, counted from the window's start.
    pub fn at(&self, a: usize, b: usize) -> f32 {
        let row = a.max(b);
        let column = a.min(b);
        self.sums[row / LANES][column / LANES][row % LANES][column % LANES]
    }
}
