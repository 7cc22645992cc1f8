//! Rounds a matrix with error feedback, 16 rows at a time.
//!
//! Each span of columns goes to its type's own encoder, as the values that would best make up for the errors
//! so far. On a [`BlockGrid`] that is only a start: each group then gets a new line, and each column its own turn.
//! Invariant: the error that is fed back is that of the bytes as they are stored.

use std::ops::Range;

use hf2q_quant::Isa;
use rayon::prelude::*;

use crate::TargetFormat;
use crate::factor::{CholeskyFactor, RoundingGuide};
use crate::grid::BlockGrid;
use crate::search::Lines;
use crate::tile::{Kernel, LANES, Square, Vector, VectorUnit, ZERO, lanes};

/// Writes the values of the row with this number. It is not generic, so that the parallel loops are compiled once.
pub type ReadRow<'a> = &'a (dyn Fn(usize, &mut [f32]) + Sync);

pub struct Rounder<'a> {
    format: TargetFormat,
    grid: Option<BlockGrid>,
    guide: &'a RoundingGuide,
    /// For each factor, the importances for the type's encoder, by column.
    importances: Vec<Vec<f32>>,
    cap: Option<Isa>,
}

impl<'a> Rounder<'a> {
    pub fn new(format: TargetFormat, guide: &'a RoundingGuide, cap: Option<Isa>) -> Self {
        let grid = BlockGrid::of(format);
        let by_column = |factor: &CholeskyFactor| {
            let mut weights = vec![0.0; factor.order.len()];
            let by_place = if grid.is_some() { factor.pivots.clone() } else { factor.weights_in_spans() };
            for (column, weight) in factor.order.iter().zip(by_place) {
                weights[*column] = weight;
            }
            weights
        };
        Self { format, importances: guide.factors.iter().map(by_column).collect(), grid, guide, cap }
    }

    /// Fills `out` with rows of this width.
    pub fn round(&self, width: usize, read: ReadRow, out: &mut [u8]) {
        let row_bytes = self.format.row_bytes(width);
        out.par_chunks_mut(LANES * row_bytes).enumerate().for_each(|(nth, out)| {
            let mut rows = vec![0.0; LANES * width];
            let count = out.len() / row_bytes;
            for (i, row) in rows.chunks_exact_mut(width).take(count).enumerate() {
                read(nth * LANES + i, row);
            }
            if self.guide.factors.is_empty() {
                return self.format.encode(
                    self.cap,
                    &rows[..count * width],
                    self.guide.importance.as_deref(),
                    out,
                );
            }
            for (factor, importance) in self.guide.factors.iter().zip(&self.importances) {
                let column = |at: &usize| lanes(|lane| rows[lane * width + factor.columns.start + at]);
                let feedback = Feedback {
                    factor,
                    vectors: VectorUnit::within(self.cap),
                    weights: factor.order.iter().map(column).collect(),
                    misses: vec![[0.0; LANES]; factor.order.len()],
                    carried: Vec::new(),
                    start: 0,
                };
                feedback.vectors.run(Strip { rounder: self, feedback, importance, row_bytes, out });
            }
        });
    }
}

/// The errors of 16 rows, by place in a factor's order.
struct Feedback<'a> {
    factor: &'a CholeskyFactor,
    vectors: VectorUnit,
    weights: Vec<Vector>,
    misses: Vec<Vector>,
    /// What the span that begins at `start` takes from earlier spans.
    carried: Vec<Square>,
    start: usize,
}

impl Feedback<'_> {
    fn begin_span(&mut self, start: usize) {
        self.start = start;
        self.carried.clear();
        self.carried.resize(self.factor.span / LANES, ZERO);
        for (sums, shares) in self.carried.iter_mut().zip(&self.factor.feedback[start / LANES..]) {
            self.vectors.add_matmul(&shares[..start], &self.misses[..start], sums);
        }
    }

    /// Takes these places of the span in turn. `choose` is told the best value, and gives the one that is taken.
    #[inline(always)]
    fn advance(&mut self, places: Range<usize>, mut choose: impl FnMut(usize, Vector) -> Vector) {
        for first in places.step_by(LANES) {
            let shares = &self.factor.feedback[first / LANES];
            let mut sums = self.carried[(first - self.start) / LANES];
            self.vectors.add_matmul(&shares[self.start..first], &self.misses[self.start..first], &mut sums);
            for (j, sum) in sums.into_iter().enumerate() {
                let weight = self.weights[first + j];
                let mut best = lanes(|lane| weight[lane] + sum[lane]);
                for (miss, shares) in self.misses[first..first + j].iter().zip(&shares[first..]) {
                    best = lanes(|lane| best[lane] + miss[lane] * shares[j]);
                }
                let taken = choose(first + j, best);
                self.misses[first + j] = lanes(|lane| weight[lane] - taken[lane]);
            }
        }
    }

    /// The values with which these places would add no error.
    #[inline(always)]
    fn ideal(&mut self, places: Range<usize>, values: &mut Vec<Vector>) {
        values.clear();
        self.advance(places, |_, best| {
            values.push(best);
            best
        });
    }
}

/// One window of 16 rows.
struct Strip<'a> {
    rounder: &'a Rounder<'a>,
    feedback: Feedback<'a>,
    importance: &'a [f32],
    row_bytes: usize,
    out: &'a mut [u8],
}

impl Kernel for Strip<'_> {
    #[inline(always)]
    fn run(self) {
        let Strip { rounder: Rounder { format, grid, cap, .. }, mut feedback, importance, row_bytes, out } =
            self;
        let CholeskyFactor { order, span, columns, .. } = feedback.factor;
        let span = *span;
        let span_bytes = format.row_bytes(span);
        let mut ideal = Vec::new();
        let mut values = vec![0.0; LANES * span];
        let mut bytes = vec![0; LANES * span_bytes];
        for start in (0..order.len()).step_by(span) {
            let places = start..start + span;
            let first_column = order[start] / span * span;
            feedback.begin_span(start);
            feedback.ideal(places.clone(), &mut ideal);
            for (column, ideal) in order[places.clone()].iter().zip(&ideal) {
                for lane in 0..LANES {
                    values[lane * span + column - first_column] = ideal[lane];
                }
            }
            format.encode(*cap, &values, Some(&importance[first_column..][..span]), &mut bytes);
            if let Some(grid) = grid {
                for first in places.step_by(grid.group) {
                    let block = grid.codes.len();
                    let within = order[first] - first_column;
                    let block_start = order[first] / block * block;
                    let at = format.row_bytes(within);
                    let at = at - at % format.row_bytes(block);
                    let mut rows = bytes.chunks_exact_mut(span_bytes);
                    let mut blocks =
                        std::array::from_fn(|_| &mut rows.next().expect("a row for each lane")[at..]);
                    let group = first..first + grid.group;
                    let numbers = grid.lines[within % block / grid.group];
                    feedback.ideal(group.clone(), &mut ideal);
                    let lines =
                        Lines::refit(grid, numbers, &mut blocks, &ideal, &feedback.factor.pivots[first..]);
                    feedback.advance(
                        group,
                        #[inline(always)]
                        |place, best| {
                            let (near, codes) = lines.nearest(grid.levels, &best);
                            let field = grid.codes[order[place] - block_start];
                            for (block, code) in blocks.iter_mut().zip(codes) {
                                field.set(block, code as u8);
                            }
                            near
                        },
                    );
                }
            } else {
                format.decode(&bytes, &mut values);
                for place in places {
                    let stored = |lane: usize| values[lane * span + order[place] - first_column];
                    feedback.misses[place] = lanes(|lane| feedback.weights[place][lane] - stored(lane));
                }
            }
            let at = format.row_bytes(columns.start + first_column);
            for (row, bytes) in out.chunks_exact_mut(row_bytes).zip(bytes.chunks_exact(span_bytes)) {
                row[at..at + span_bytes].copy_from_slice(bytes);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use hf2q_quant::BlockType;
    use hf2q_quant::mlx::Affine;

    use super::*;
    use crate::hessian::Hessian;

    /// Sums of four uniform numbers, which are nearly a bell.
    fn noise(seed: u64, count: usize) -> Vec<f32> {
        let mut state = seed;
        let mut next = || {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
            (state >> 40) as f32 / (1 << 24) as f32 - 0.5
        };
        (0..count).map(|_| next() + next() + next() + next()).collect()
    }

    /// Rows that lie mostly along eight directions, in columns of unequal size.
    fn inputs(seed: u64, count: usize, width: usize) -> Vec<f32> {
        let directions = noise(1, 8 * width);
        let amounts = noise(seed, 8 * count);
        let mut rows = noise(!seed, count * width);
        for (at, x) in rows.iter_mut().enumerate() {
            let shared: f32 =
                (0..8).map(|k| amounts[at / width * 8 + k] * directions[k * width + at % width]).sum();
            *x = (0.5 * *x + shared) * (1 + at % width % 3) as f32;
        }
        rows
    }

    fn guide(rows: &[f32], width: usize, pairs: bool, cap: Option<Isa>) -> RoundingGuide {
        let mut hessian = Hessian::new(width, pairs);
        for row in rows.chunks(width) {
            hessian.add(row, VectorUnit::within(cap));
        }
        RoundingGuide::new(hessian, VectorUnit::within(cap))
    }

    fn rounded(
        format: TargetFormat,
        guide: &RoundingGuide,
        weights: &[f32],
        width: usize,
        cap: Option<Isa>,
    ) -> Vec<f32> {
        let mut bytes = vec![0; format.row_bytes(weights.len())];
        let mut values = weights.to_vec();
        let read = |row: usize, out: &mut [f32]| out.copy_from_slice(&weights[row * width..][..width]);
        Rounder::new(format, guide, cap).round(width, &read, &mut bytes);
        assert!(format.is_finite(&bytes), "{format:?}");
        format.decode(&bytes, &mut values);
        values
    }

    fn output_error(weights: &[f32], rounded: &[f32], inputs: &[f32], width: usize) -> f32 {
        let misses: Vec<f32> = weights.iter().zip(rounded).map(|(a, b)| a - b).collect();
        let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
        misses.chunks(width).flat_map(|miss| inputs.chunks(width).map(move |x| dot(miss, x).powi(2))).sum()
    }

    #[test]
    fn every_format_errs_less_on_other_rows_than_with_importances_alone() {
        use BlockType::*;
        let affine = |bits, group, float| TargetFormat::Affine(Affine::new(bits, group).unwrap(), float);
        let grids = [Q4_0, Q4_1, Q5_0, Q5_1, IQ4NL, IQ4XS, Q2K, Q3K, Q4K, Q5K, Q6K].map(TargetFormat::Block);
        let mlx = [
            affine(2, 32, F16),
            affine(3, 64, BF16),
            affine(4, 64, BF16),
            affine(6, 128, F32),
            affine(8, 64, F16),
        ];
        let lattices = [IQ3S, IQ2XS].map(TargetFormat::Block);
        let cases = [
            ("whole blocks", 512, None, [&grids[..], &mlx].concat(), 0.5),
            ("feedback only between spans", 1024, None, lattices.to_vec(), 0.8),
            ("a width that 64 does not divide", 96, Some(Isa::Portable), grids[..5].to_vec(), 0.7),
        ];
        for (why, width, cap, formats, most) in cases {
            let seen = inputs(2, 1500, width);
            let unseen = inputs(3, 64, width);
            let mut weights = noise(4, 21 * width);
            weights[..width].fill(0.0);
            let [plain, tuned] = [false, true].map(|pairs| guide(&seen, width, pairs, cap));
            for format in formats {
                let [before, after] =
                    [&plain, &tuned].map(|guide| rounded(format, guide, &weights, width, cap));
                assert!(after[..width].iter().all(|x| x.abs() < 1e-4), "{why}, {format:?}: zeros stay");
                let [before, after] =
                    [before, after].map(|values| output_error(&weights, &values, &unseen, width));
                assert!(after < most * before, "{why}, {format:?}: {after} against {before}");
            }
        }
    }

    #[test]
    fn too_few_rows_give_importances_and_none_give_the_plain_bytes() {
        let few = guide(&inputs(2, 20, 256), 256, true, None);
        assert!(few.factors.is_empty() && few.importance.is_some());
        let weights = noise(4, 3 * 256);
        let mut plain = vec![0.0; 3 * 256];
        let ty = BlockType::Q4K;
        let mut bytes = vec![0; ty.row_bytes(weights.len())];
        ty.encode(&weights, &mut bytes);
        ty.decode(&bytes, &mut plain);
        assert_eq!(
            rounded(TargetFormat::Block(ty), &guide(&[], 256, true, None), &weights, 256, None),
            plain
        );
    }
}
