//! Rounds a matrix with error feedback, 16 rows at a time.
//!
//! Each span of columns is rounded as the values that would best make up for the errors so far. On a [`BlockGrid`]
//! the type's own encoder gives a start, and then each group gets a new line and each column its own turn.
//! A [`Codebook`] has a search of its own. Other types have only their encoders.
//! Invariant: the error that is fed back is that of the bytes as they are stored.

use std::iter::zip;
use std::ops::Range;

use hf2q_quant::Isa;
use rayon::prelude::*;

use crate::TargetFormat;
use crate::codebook::{self, Codebook, HalfCosts};
use crate::factor::{CholeskyFactor, RoundingGuide};
use crate::feedback::Feedback;
use crate::grid::BlockGrid;
use crate::search::Lines;
use crate::tile::{LANES, Vector, VectorUnit, lanes};
use crate::weight_rows::ReadRow;

enum Search {
    Grid(BlockGrid),
    Codebook(Codebook),
    Encoder,
}

pub struct Rounder<'a> {
    pub format: TargetFormat,
    search: Search,
    guide: &'a RoundingGuide,
    /// For each factor, what an error costs, by column.
    importances: Vec<Vec<f32>>,
    cap: Option<Isa>,
}

impl<'a> Rounder<'a> {
    pub fn new(format: TargetFormat, guide: &'a RoundingGuide, cap: Option<Isa>) -> Self {
        let search = match (BlockGrid::of(format), format) {
            (Some(grid), _) => Search::Grid(grid),
            (None, TargetFormat::Block(ty)) => Codebook::of(ty).map_or(Search::Encoder, Search::Codebook),
            _ => Search::Encoder,
        };
        let by_column = |factor: &CholeskyFactor| {
            let run = match search {
                Search::Grid(_) => 1,
                Search::Codebook(_) => codebook::RUN,
                Search::Encoder => factor.span,
            };
            let mut weights = vec![0.0; factor.order.len()];
            for (column, weight) in zip(&factor.order, factor.weights_in_runs(run)) {
                weights[*column] = weight;
            }
            weights
        };
        Self { format, importances: guide.factors.iter().map(by_column).collect(), search, guide, cap }
    }

    pub fn vectors(&self) -> VectorUnit {
        VectorUnit::within(self.cap)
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
            for (factor, importance) in zip(&self.guide.factors, &self.importances) {
                self.vectors().run(
                    #[inline(always)]
                    || self.round_strip(factor, importance, &rows, out),
                );
            }
        });
    }

    /// One window of 16 rows.
    #[inline(always)]
    fn round_strip(&self, factor: &CholeskyFactor, importance: &[f32], rows: &[f32], out: &mut [u8]) {
        let CholeskyFactor { order, span, columns, .. } = factor;
        let (format, span, width) = (self.format, *span, rows.len() / LANES);
        let span_bytes = format.row_bytes(span);
        let mut feedback = Feedback::new(factor, self.vectors());
        let mut ideal = Vec::new();
        let mut costs = HalfCosts::ZERO;
        let mut values = vec![0.0; LANES * span];
        let mut bytes = vec![0; LANES * span_bytes];
        for start in (0..order.len()).step_by(span) {
            let places = start..start + span;
            let first_column = order[start] / span * span;
            let importance = &importance[first_column..][..span];
            feedback
                .begin_span(start, |place| lanes(|lane| rows[lane * width + columns.start + order[place]]));
            feedback.ideal(places.clone(), &mut ideal);
            let mut encode = || {
                for (column, ideal) in zip(&order[places.clone()], &ideal) {
                    for lane in 0..LANES {
                        values[lane * span + column - first_column] = ideal[lane];
                    }
                }
                format.encode(self.cap, &values, Some(importance), &mut bytes);
            };
            match &self.search {
                Search::Grid(grid) => {
                    encode();
                    self.refine_on_grid(grid, &mut feedback, places, &mut ideal, &mut bytes);
                }
                Search::Codebook(codebook) => {
                    codebook.round_block(
                        &mut feedback,
                        places,
                        &mut ideal,
                        importance,
                        &mut costs,
                        &mut bytes,
                    );
                }
                Search::Encoder => {
                    encode();
                    format.decode(&bytes, &mut values);
                    for place in places {
                        feedback.take(place, lanes(|lane| values[lane * span + order[place] - first_column]));
                    }
                }
            }
            let at = format.row_bytes(columns.start + first_column);
            for (row, bytes) in
                zip(out.chunks_exact_mut(format.row_bytes(width)), bytes.chunks_exact(span_bytes))
            {
                row[at..at + span_bytes].copy_from_slice(bytes);
            }
        }
    }

    /// Rounds again the span that `bytes` holds for each row.
    #[inline(always)]
    fn refine_on_grid(
        &self,
        grid: &BlockGrid,
        feedback: &mut Feedback,
        places: Range<usize>,
        ideal: &mut Vec<Vector>,
        bytes: &mut [u8],
    ) {
        let CholeskyFactor { order, span, pivots, .. } = feedback.factor;
        let block = grid.codes.len();
        for first in places.step_by(grid.group) {
            let at = self.format.row_bytes(order[first] % span / block * block);
            let mut rows = bytes.chunks_exact_mut(bytes.len() / LANES);
            let mut blocks = std::array::from_fn(|_| &mut rows.next().expect("a row for each lane")[at..]);
            let group = first..first + grid.group;
            let numbers = grid.lines[order[first] % block / grid.group];
            let block_start = order[first] / block * block;
            feedback.ideal(group.clone(), ideal);
            let lines = Lines::refit(grid, numbers, &mut blocks, ideal, &pivots[first..]);
            feedback.advance(
                group,
                #[inline(always)]
                |place, [best]| {
                    let (near, codes) = lines.nearest(grid.levels, &best);
                    let field = grid.codes[order[place] - block_start];
                    for (block, code) in zip(&mut blocks, codes) {
                        field.set(block, code as u8);
                    }
                    [near]
                },
            );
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
        let mut hessian = Hessian::of_inputs(width, pairs);
        for row in rows.chunks(width) {
            hessian.add(row, 1.0, VectorUnit::within(cap));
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
        let lattices = [IQ3S, IQ3XXS, IQ2S, IQ2XS, IQ2XXS].map(TargetFormat::Block);
        let cases = [
            ("whole blocks", 512, None, [&grids[..], &mlx, &lattices].concat(), 0.5),
            ("feedback only between spans", 1024, None, vec![TargetFormat::Block(IQ1M)], 0.8),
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
    fn a_codebook_search_errs_less_than_the_encoder_where_feedback_has_nothing_to_gain() {
        use BlockType::*;
        let seen = noise(2, 4000 * 256);
        let [plain, tuned] = [false, true].map(|pairs| guide(&seen, 256, pairs, None));
        let bell = noise(4, 64 * 256);
        let tailed: Vec<f32> =
            zip(&bell, noise(5, bell.len())).map(|(x, size)| x * (0.8 * size).exp()).collect();
        let flat: Vec<f32> = bell.iter().map(|x| x.signum()).collect();
        for format in [IQ3S, IQ3XXS, IQ2S, IQ2XS, IQ2XXS].map(TargetFormat::Block) {
            for (why, weights, most) in
                [("a bell", &bell, 1.0), ("tails", &tailed, 0.97), ("one size", &flat, 1.1)]
            {
                let [before, after] = [&plain, &tuned].map(|guide| {
                    let values = rounded(format, guide, weights, 256, None);
                    zip(weights, values).map(|(a, b)| (a - b) * (a - b)).sum::<f32>() / weights.len() as f32
                });
                assert!(after < most * before, "{format:?}, {why}: {after} against {before}");
            }
        }
    }

    #[test]
    fn feedback_between_rows_moves_errors_away_from_the_outputs_that_matter() {
        let (height, width) = (96, 256);
        let columns = guide(&inputs(2, 1500, width), width, true, None);
        let mut hessian = Hessian::of_outputs(height);
        for row in inputs(5, 1500, height).chunks(height) {
            hessian.add(row, 1.0, VectorUnit::within(None));
        }
        let rows = RoundingGuide::new(hessian, VectorUnit::within(None));
        let weights = noise(4, height * width);
        let read = |row: usize, out: &mut [f32]| out.copy_from_slice(&weights[row * width..][..width]);
        let dot = crate::tile::dot;
        for format in [BlockType::Q3K, BlockType::IQ2S].map(TargetFormat::Block) {
            let [before, after] = [&[][..], &rows.factors].map(|factors| {
                let mut bytes = vec![0; format.row_bytes(weights.len())];
                let mut misses = weights.clone();
                Rounder::new(format, &columns, None).round_along(factors, width, &read, &mut bytes);
                format.decode(&bytes, &mut misses);
                zip(&mut misses, &weights).for_each(|(miss, weight)| *miss -= weight);
                let loss = |(x, gradient): (&[f32], &[f32])| {
                    zip(misses.chunks(width), gradient)
                        .map(|(miss, each)| dot(miss, x) * each)
                        .sum::<f32>()
                        .powi(2)
                };
                zip(inputs(3, 999, width).chunks(width), inputs(6, 999, height).chunks(height))
                    .map(loss)
                    .sum::<f32>()
            });
            assert!(after < 0.7 * before, "{format:?}: {after} against {before}");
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
