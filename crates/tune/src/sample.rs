//! Rounds a sample of a matrix's rows to each type, and measures its error.

use std::collections::BTreeMap;
use std::iter::zip;

use hf2q_graph::Weight;
use hf2q_quant::{BlockType, Isa};
use rayon::prelude::*;

use crate::TargetFormat;
use crate::factor::RoundingGuide;
use crate::round::Rounder;
use crate::tile::{LANES, Vector, VectorUnit, columns_of, lanes};

/// It is quick to encode, and divides every row that can be quantized.
pub const COARSE: BlockType = BlockType::Q4_0;
const SAMPLE_ROWS: usize = 32;
/// A few tokens have inputs far larger than the rest, and count as this many typical ones.
const MOST_WEIGHT: f32 = 10.0;

/// The squared errors of a sample in one type.
#[derive(Clone, Copy, Default)]
pub struct SampleErrors {
    pub of_output: f64,
    pub of_weights: f64,
}

/// What the text has shown of a matrix's input.
#[derive(Default)]
pub struct InputStatistics<'a> {
    /// It guides the coarse type.
    pub importance: Option<&'a [f32]>,
    /// It guides the others, whose columns are first multiplied by `scales`.
    pub guide: RoundingGuide,
    pub scales: Vec<f32>,
    pub strips: Vec<Vec<Vector>>,
}

/// One way to round a sample.
struct RoundingTrial<'a> {
    ty: BlockType,
    guide: &'a RoundingGuide,
    scales: &'a [f32],
    /// The output error that rounding the input adds.
    input_error: f64,
}

/// The probed rows, 16 at a time.
pub fn strips_of(mut rows: Vec<f32>, width: usize) -> Vec<Vec<Vector>> {
    let size = |row: &[f32]| row.iter().map(|x| x * x).sum::<f32>();
    let mut sizes: Vec<f32> = rows.chunks(width).map(size).collect();
    sizes.sort_by(f32::total_cmp);
    for row in rows.chunks_mut(width) {
        let gain = (MOST_WEIGHT * sizes[sizes.len() / 2] / size(row)).sqrt().min(1.0);
        for x in row.iter_mut() {
            *x *= gain;
        }
    }
    rows.chunks(LANES * width).map(|rows| columns_of(rows, width)).collect()
}

/// What a strip gains if it is divided by `scales` and rounded to 8 bits, with a step for each `block` columns.
fn input_noise(strip: &[Vector], scales: &[f32], block: usize) -> Vec<Vector> {
    let of_block = |(columns, scales): (&[Vector], &[f32])| {
        let each = || columns.iter().zip(scales);
        let steps =
            lanes(|lane| each().map(|(x, scale)| x[lane].abs() / scale).fold(1e-30, f32::max) / 127.0);
        let miss = |x: f32, step: f32| (x / step).round() * step - x;
        each().map(|(x, scale)| lanes(|lane| miss(x[lane], steps[lane] * scale))).collect::<Vec<_>>()
    };
    strip.chunks(block).zip(scales.chunks(block)).flat_map(of_block).collect()
}

/// `count` of the items, evenly spread.
pub fn spread(items: usize, count: usize) -> impl Iterator<Item = usize> {
    let count = count.min(items);
    (0..count).map(move |nth| (2 * nth + 1) * items / (2 * count))
}

fn sum_of_squares(values: &[f32]) -> f64 {
    values.iter().map(|x| f64::from(x * x)).sum()
}

/// The sum of the squares of the matmul of `matrix` with the rows in `strips`.
fn squared_output(vectors: VectorUnit, matrix: &[f32], width: usize, strips: &[Vec<Vector>]) -> f64 {
    let of_rows = |rows: &[f32]| {
        let columns = columns_of(rows, width);
        strips.iter().map(|strip| sum_of_squares(vectors.matmul(&columns, strip).as_flattened())).sum::<f64>()
    };
    matrix.chunks(LANES * width).map(of_rows).sum()
}

/// Some of a matrix's rows.
pub struct RowSample {
    values: Vec<f32>,
    width: usize,
}

impl RowSample {
    pub fn of(weight: &Weight, first: usize, height: usize) -> Self {
        let width = weight.columns();
        let mut values = vec![0.0; SAMPLE_ROWS.min(height) * weight.columns()];
        for (nth, (values, row)) in values.chunks_mut(width).zip(spread(height, SAMPLE_ROWS)).enumerate() {
            // An even stride would take the same channel of every head.
            weight.decode_row(first + (row + nth * 7 % (height / SAMPLE_ROWS).max(1)) % height, values);
        }
        Self { values, width }
    }

    /// Of the coarse type, and then of each of `types`.
    pub fn errors(
        &self,
        types: &[BlockType],
        input: &InputStatistics,
        isa: Option<Isa>,
    ) -> Vec<SampleErrors> {
        let plain = RoundingGuide { importance: input.importance.map(<[f32]>::to_vec), factors: Vec::new() };
        let ones = vec![1.0; self.width];
        let mut trials = vec![RoundingTrial { ty: COARSE, guide: &plain, scales: &ones, input_error: 0.0 }];
        let mut input_errors = BTreeMap::new();
        for &ty in types {
            let block = ty.block_len();
            let input_error =
                *input_errors.entry(block).or_insert_with(|| self.input_error(input, block, isa));
            trials.push(RoundingTrial { ty, guide: &input.guide, scales: &input.scales, input_error });
        }
        trials.par_iter().map(|trial| self.measure(trial, &input.strips, isa)).collect()
    }

    fn input_error(&self, input: &InputStatistics, block: usize, isa: Option<Isa>) -> f64 {
        let noise: Vec<_> =
            input.strips.iter().map(|strip| input_noise(strip, &input.scales, block)).collect();
        squared_output(VectorUnit::within(isa), &self.values, self.width, &noise)
    }

    fn measure(&self, trial: &RoundingTrial, strips: &[Vec<Vector>], isa: Option<Isa>) -> SampleErrors {
        let RoundingTrial { ty, guide, scales, input_error } = *trial;
        let read = |row: usize, out: &mut [f32]| {
            let values = &self.values[row * self.width..];
            for (out, (value, scale)) in zip(out, zip(values, scales)) {
                *out = value * scale;
            }
        };
        let mut bytes = vec![0; ty.row_bytes(self.values.len())];
        Rounder::new(TargetFormat::Block(ty), guide, isa).round(self.width, &read, &mut bytes);
        let mut misses = vec![0.0; self.values.len()];
        ty.decode(&bytes, &mut misses);
        for (miss, (value, scale)) in zip(&mut misses, zip(&self.values, scales.iter().cycle())) {
            *miss = *miss / scale - value;
        }
        SampleErrors {
            of_output: squared_output(VectorUnit::within(isa), &misses, self.width, strips) + input_error,
            of_weights: sum_of_squares(&misses),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_input_costs_the_small_ones_of_its_own_block() {
        let mut strip = vec![[0.25; LANES]; 256];
        strip[0][0] = 127.0;
        for block in [32, 256] {
            let noise = input_noise(&strip, &[1.0; 256], block);
            assert_eq!(noise.iter().filter(|column| column[0] == -0.25).count(), block - 1);
            assert!(noise.iter().all(|column| column[1].abs() < 1e-6), "another row has its own scales");
        }
        let mut scales = [1.0; 256];
        scales[0] = 4.0;
        assert!(input_noise(&strip, &scales, 256).iter().all(|column| column[0] == 0.0), "balanced");
    }
}
