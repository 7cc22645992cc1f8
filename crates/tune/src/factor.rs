//! The Cholesky factor of a damped Hessian, so that an error in one column can be made up for in later ones.
//!
//! With `H = U·Uᵀ` and `U` upper triangular, the output error of a row whose weights miss by `Δ` is
//! `Σ pivot[j] · (Δ[j] + Σ Δ[k]·feedback[k][j])²` over `k < j`, where a column of `U` is the root of its pivot
//! times its feedback. So each column in turn is best rounded to its weight plus that inner sum.

use std::ops::Range;

use rayon::prelude::*;

use crate::hessian::{Hessian, HessianWindow, Side};
use crate::tile::{LANES, Vector, VectorUnit, lanes};

/// Fewer rows than this say too little of how columns go together.
pub const LEAST_ROWS: usize = 64;
/// The share of each correlation that is always given up, since other text has others.
const DAMPING: f32 = 0.05;
/// The same for outputs. Their gradients are random, and one Hessian for each side is not the whole truth.
const OUTPUT_DAMPING: f32 = 0.3;
/// The most columns, and the most rows, that take no account of each other's errors at first.
const COLUMN_SPAN: usize = 256;
const ROW_SPAN: usize = 64;
/// The further share that is given up when there are far fewer rows than columns.
const DAMPING_OF_FEW_ROWS: f32 = 0.6;
/// Every column counts as if it had seen this share of a typical one, and this many typical rows.
const FLOOR: f32 = 0.01;
const PRIOR_ROWS: f32 = 8.0;

/// What is known of the rows that a matrix multiplies.
#[derive(Default)]
pub struct RoundingGuide {
    /// `None` if there were no rows.
    pub importance: Option<Vec<f32>>,
    /// One for each window, or none if the columns are to be rounded apart.
    pub factors: Vec<CholeskyFactor>,
}

pub struct CholeskyFactor {
    pub columns: Range<usize>,
    /// The window's columns in the order of their rounding. Of inputs, an aligned group of a power of two stays together.
    pub order: Vec<usize>,
    /// The most columns that stay together.
    pub span: usize,
    pub pivots: Vec<f32>,
    /// For each 16 places in the order, the share of each earlier place's error that they take.
    pub feedback: Vec<Vec<Vector>>,
}

impl RoundingGuide {
    pub fn new(hessian: Hessian, vectors: VectorUnit) -> Self {
        // A few columns can be millions of times the others, so the mean is not typical.
        let mut sorted: Vec<f32> = hessian.diagonal.iter().copied().filter(|sum| *sum > 0.0).collect();
        sorted.sort_by(f32::total_cmp);
        let Some(&typical) = sorted.get(sorted.len() / 2) else { return Self::default() };
        let Hessian { rows, side, .. } = hessian;
        let damping = if side == Side::Inputs { DAMPING } else { OUTPUT_DAMPING };
        let floor = FLOOR + PRIOR_ROWS / rows as f32;
        let importance: Vec<f32> = hessian.diagonal.iter().map(|sum| sum / typical + floor).collect();
        let factor = |window: HessianWindow| {
            let width = window.columns.len() as f32;
            let kept_share = 1.0 - damping - DAMPING_OF_FEW_ROWS * width / (width + rows as f32);
            CholeskyFactor::new(
                &window,
                side,
                &importance[window.columns.clone()],
                kept_share / typical,
                vectors,
            )
        };
        let factors =
            if rows < LEAST_ROWS { Vec::new() } else { hessian.into_windows(vectors).map(factor).collect() };
        Self { importance: Some(importance), factors }
    }
}

/// Heavy columns go first, since they then have the most others to make up for them.
fn order_by_weight(diagonal: &[f32], span: usize) -> Vec<usize> {
    let mut order: Vec<usize> = (0..diagonal.len()).collect();
    sort_runs(&mut order, diagonal, span);
    for size in [128, 64, 32, 16, 8].into_iter().filter(|&size| size < span) {
        for halves in order.chunks_mut(2 * size) {
            sort_runs(halves, diagonal, size);
        }
    }
    for group in order.chunks_mut(span.min(8)) {
        sort_runs(group, diagonal, 1);
    }
    order
}

/// Sorts the runs of `size` columns, the heaviest first.
fn sort_runs(columns: &mut [usize], diagonal: &[f32], size: usize) {
    let weigh = |run: &[usize]| run.iter().map(|&column| diagonal[column]).sum::<f32>();
    let mut runs: Vec<(f32, &[usize])> = columns.chunks(size).map(|run| (weigh(run), run)).collect();
    runs.sort_by(|a, b| b.0.total_cmp(&a.0));
    let sorted: Vec<usize> = runs.into_iter().flat_map(|(_, run)| run).copied().collect();
    columns.copy_from_slice(&sorted);
}

/// Replaces a symmetric matrix by the `L` of `L·Lᵀ`. A strip is 16 rows, up to the diagonal.
fn cholesky(strips: &mut [Vec<Vector>], vectors: VectorUnit) {
    for nth in 0..strips.len() {
        let first = nth * LANES;
        let (done, rest) = strips.split_at_mut(nth + 1);
        let head = &mut done[nth];
        let earlier = vectors.matmul(&head[..first], &head[..first]);
        for j in 0..LANES {
            let mut column = lanes(|i| head[first + j][i] - earlier[j][i]);
            for solved in &head[first..first + j] {
                column = lanes(|i| column[i] - solved[i] * solved[j]);
            }
            let root = column[j].sqrt();
            head[first + j] = lanes(|i| if i < j { 0.0 } else { column[i] / root });
        }
        rest.par_iter_mut().for_each(|strip| {
            let earlier = vectors.matmul(&head[..first], &strip[..first]);
            for j in 0..LANES {
                let mut column = lanes(|i| strip[first + j][i] - earlier[j][i]);
                for at in first..first + j {
                    column = lanes(|i| column[i] - strip[at][i] * head[at][j]);
                }
                strip[first + j] = lanes(|i| column[i] / head[first + j][j]);
            }
        });
    }
}

impl CholeskyFactor {
    /// Of the matrix with this diagonal, and elsewhere the window's sums times `gain`.
    fn new(window: &HessianWindow, side: Side, diagonal: &[f32], gain: f32, vectors: VectorUnit) -> Self {
        let count = diagonal.len();
        let span =
            (1 << count.trailing_zeros()).min(if side == Side::Inputs { COLUMN_SPAN } else { ROW_SPAN });
        let order = order_by_weight(diagonal, if side == Side::Inputs { span } else { 1 });
        // Counted from the end, `U` is lower triangular.
        let back = |place: usize| count - 1 - place;
        let entry = |a: usize, b: usize| if a == b { diagonal[a] } else { gain * window.at(a, b) };
        let strip = |nth: usize| -> Vec<Vector> {
            let own: [usize; LANES] = std::array::from_fn(|i| order[back(nth * LANES + i)]);
            (0..(nth + 1) * LANES).map(|place| lanes(|i| entry(own[i], order[back(place)]))).collect()
        };
        let mut strips: Vec<_> = (0..count / LANES).into_par_iter().map(strip).collect();
        cholesky(&mut strips, vectors);

        let upper = |k: usize, j: usize| strips[back(k) / LANES][back(j)][back(k) % LANES];
        let shares = |nth: usize| -> Vec<Vector> {
            let first = nth * LANES;
            let gains = lanes(|j| upper(first + j, first + j).recip());
            let row = |k: usize| lanes(|j| if k < first + j { upper(k, first + j) * gains[j] } else { 0.0 });
            (0..first + LANES).map(row).collect()
        };
        Self {
            columns: window.columns.clone(),
            span,
            pivots: (0..count).map(|place| upper(place, place).powi(2)).collect(),
            feedback: (0..count / LANES).into_par_iter().map(shares).collect(),
            order,
        }
    }

    /// What an error at each place costs if only later runs of this length make up for it.
    pub fn weights_in_runs(&self, run: usize) -> Vec<f32> {
        let cost = |k: usize| {
            let later = k + 1..(k + 1).next_multiple_of(run);
            let spilled = later.map(|j| self.feedback[j / LANES][k][j % LANES].powi(2) * self.pivots[j]);
            self.pivots[k] + spilled.sum::<f32>()
        };
        (0..self.order.len()).map(cost).collect()
    }
}
