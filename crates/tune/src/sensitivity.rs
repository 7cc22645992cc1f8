//! Estimates the divergence that each tensor would add in each type.
//!
//! [`Probes`] gives it for one coarse type. For the others, a sample of the tensor's rows is rounded as the
//! conversion would round it, and its output error, on text that did not guide it, is set against the coarse type's.
//! That error includes what an engine adds when it rounds the rows to 8 bits, in blocks as long as the type's.

use std::collections::BTreeMap;

use hf2q_graph::Weight;
use hf2q_quant::BlockType;
use rayon::prelude::*;

use crate::balance;
use crate::factor::Guide;
use crate::layers::Carried;
use crate::probes::{Coarse, Probes};
use crate::round::Rounder;
use crate::score::in_halves;
use crate::tile::{LANES, Lanes, columns_of, lanes};
use crate::weight_rows::Part;
use crate::{Chunk, Format, Progress, Result, Tuner};

/// It is quick to encode, and divides every row that can be quantized.
const COARSE: BlockType = BlockType::Q4_0;
/// The text is costly here, since it runs about twenty times. The rest of these chunks only guides the samples.
const PROBE_TOKENS: usize = 512;
const PROBE_CHUNKS: usize = 4;
const GUIDE_TOKENS: usize = 2048;
const SAMPLE_ROWS: usize = 32;
/// Of a stack, the busiest are sampled.
const SAMPLE_EXPERTS: usize = 2;
/// A few tokens have inputs far larger than the rest, and count as this many typical ones.
const MOST_WEIGHT: f32 = 10.0;

/// For each tensor, the mean KL divergence that it adds in each type, by the type's name.
pub type Losses = BTreeMap<String, BTreeMap<String, f64>>;

/// Squared errors of a sample: of its products, and of its weights themselves.
type Errors = [f64; 2];

/// The probed rows, 16 at a time.
fn strips_of(mut rows: Vec<f32>, width: usize) -> Vec<Vec<Lanes>> {
    let size = |row: &[f32]| row.iter().map(|x| x * x).sum::<f32>();
    let mut sizes: Vec<f32> = rows.chunks(width).map(size).collect();
    sizes.sort_by(f32::total_cmp);
    for row in rows.chunks_mut(width) {
        let gain = (MOST_WEIGHT * sizes[sizes.len() / 2] / size(row)).sqrt().min(1.0);
        row.iter_mut().for_each(|x| *x *= gain);
    }
    rows.chunks(LANES * width).map(|rows| columns_of(rows, width)).collect()
}

/// What a strip gains if it is divided by `scales` and rounded to 8 bits, with a step for each `block` columns.
fn input_noise(strip: &[Lanes], scales: &[f32], block: usize) -> Vec<Lanes> {
    let of_block = |(columns, scales): (&[Lanes], &[f32])| {
        let each = || columns.iter().zip(scales);
        let steps =
            lanes(|lane| each().map(|(x, scale)| x[lane].abs() / scale).fold(1e-30, f32::max) / 127.0);
        let miss = |x: f32, step: f32| (x / step).round() * step - x;
        each().map(|(x, scale)| lanes(|lane| miss(x[lane], steps[lane] * scale))).collect::<Vec<_>>()
    };
    strip.chunks(block).zip(scales.chunks(block)).flat_map(of_block).collect()
}

/// `count` of the items, evenly spread.
fn spread(items: usize, count: usize) -> impl Iterator<Item = usize> {
    let count = count.min(items);
    (0..count).map(move |nth| (2 * nth + 1) * items / (2 * count))
}

impl Tuner {
    /// Measures those of the tensors that the model computes with, each in its own list of types.
    pub fn measure(
        &self,
        types: &BTreeMap<String, Vec<BlockType>>,
        chunks: &[Chunk],
        progress: Progress,
    ) -> Result<Losses> {
        self.store_for(chunks, types)
            .or_make("losses", || self.pool.install(|| self.measure_anew(types, chunks, progress)))
    }

    fn measure_anew(
        &self,
        types: &BTreeMap<String, Vec<BlockType>>,
        chunks: &[Chunk],
        progress: Progress,
    ) -> Result<Losses> {
        // Each chosen chunk gives its end to the probes, and its start to the guides.
        let cut = |nth: usize| chunks[nth].len() - (PROBE_TOKENS / PROBE_CHUNKS).min(chunks[nth].len() / 2);
        let ending = |nth: usize| [&chunks[nth][..1], &chunks[nth][cut(nth)..]].concat();
        let probed: Vec<Chunk> = spread(chunks.len(), PROBE_CHUNKS).map(ending).collect();
        let starts = spread(chunks.len(), 2 * PROBE_CHUNKS);
        let guiding: Vec<Chunk> =
            starts.map(|nth| chunks[nth][..cut(nth).min(GUIDE_TOKENS / PROBE_CHUNKS / 2)].to_vec()).collect();

        let (mut probes, mut carried) = (Probes::new(self, &probed), vec![Carried::new(); guiding.len()]);
        // The coarse type's come first.
        let mut errors = BTreeMap::<String, Vec<Errors>>::new();
        let mut note = |name: &str, found: Vec<Errors>| {
            let sums = errors.entry(name.to_owned()).or_insert_with(|| vec![[0.0; 2]; found.len()]);
            sums.iter_mut().zip(found).for_each(|(sum, own)| *sum = [sum[0] + own[0], sum[1] + own[1]]);
        };
        let is_wanted = |part: &&Part| types.contains_key(part.name());
        let is_multiplied = |name: &str| {
            let mut parts =
                self.layers.all.iter().flat_map(|layer| &layer.inputs).flat_map(|input| &input.parts);
            parts.any(|part| part.name() == name)
        };
        for (nth, layer) in self.layers.all.iter().enumerate() {
            progress(nth, self.layers.all.len());
            let moments = self.gather(nth, &guiding, &mut carried)?;
            let mut seen: Vec<_> = layer.inputs.iter().map(|input| vec![Vec::new(); input.experts]).collect();
            probes.listen(nth, &mut |input, expert, row| seen[input][expert].extend_from_slice(row))?;
            let mut coarse = Coarse::new();
            for ((input, moments), seen) in layer.inputs.iter().zip(moments).zip(seen) {
                let parts: Vec<&Part> = input.parts.iter().filter(is_wanted).collect();
                let sum = |column: usize| moments.iter().map(|each| each.squares[column]).sum::<f32>();
                let importance: Vec<f32> =
                    (0..input.width()).map(|column| sum(column) + f32::EPSILON).collect();
                coarse.extend(parts.iter().map(|part| self.coarsened(&part.weight, Some(&importance))));

                let mut experts: Vec<_> =
                    moments.into_iter().zip(seen).enumerate().filter(|_| !parts.is_empty()).collect();
                experts.sort_by_key(|(_, (_, rows))| std::cmp::Reverse(rows.len()));
                for (expert, (mut moments, rows)) in experts.into_iter().take(SAMPLE_EXPERTS) {
                    let is_free = |name: &str| self.options.feedback && types.contains_key(name);
                    let scales = balance::scales_of(input, &moments, is_free);
                    scales.iter().for_each(|scales| moments.divide(scales, self.vectors()));
                    let known = Known {
                        importance: Some(&importance),
                        guide: Guide::new(moments, self.vectors()),
                        scales: scales.unwrap_or_else(|| vec![1.0; input.width()]),
                        strips: strips_of(rows, input.width()),
                    };
                    for part in &parts {
                        let height = part.rows.len() / input.experts;
                        let sample = Sample::of(&part.weight, expert * height, height);
                        note(part.name(), self.errors(&sample, &types[part.name()], &known));
                    }
                }
            }
            for part in layer.tables.iter().filter(is_wanted) {
                coarse.extend([self.coarsened(&part.weight, None)]);
                if !is_multiplied(part.name()) {
                    let sample = Sample::of(&part.weight, 0, part.rows.len());
                    let known = Known { scales: vec![1.0; sample.width], ..Known::default() };
                    note(part.name(), self.errors(&sample, &types[part.name()], &known));
                }
            }
            probes.disturb(nth, &coarse)?;
        }
        progress(self.layers.all.len(), self.layers.all.len());

        let mut losses = Losses::new();
        for ((name, layer), divergence) in probes.divergences() {
            let kind = usize::from(self.layers.all[layer].tables.iter().any(|table| table.name() == name));
            for (ty, own) in types[&name].iter().zip(&errors[&name][1..]) {
                let loss = losses.entry(name.clone()).or_default().entry(ty.to_string()).or_default();
                *loss += divergence * own[kind] / errors[&name][0][kind].max(1e-30);
            }
        }
        Ok(losses)
    }

    /// It is kept in floats, since the rounding of a quantized product's input would drown a small error.
    fn coarsened(&self, weight: &Weight, importance: Option<&[f32]>) -> (u64, Weight) {
        let coarse = in_halves(weight, |row, values| {
            let mut bytes = vec![0; COARSE.row_bytes(values.len())];
            weight.decode_row(row, values);
            COARSE.encode_weighted(self.options.isa, values, importance, &mut bytes);
            COARSE.decode(&bytes, values);
        });
        weight.release_rows(0..weight.rows());
        (weight.identity(), coarse)
    }

    /// Of the coarse type, and then of each of `types`.
    fn errors(&self, Sample { values, width }: &Sample, types: &[BlockType], known: &Known) -> Vec<Errors> {
        let (Known { importance, guide, scales, strips }, ones) = (known, vec![1.0; *width]);
        let plain = Guide { importance: importance.map(<[f32]>::to_vec), factors: Vec::new() };
        let (isa, vectors) = (self.options.isa, self.vectors());
        let squares = |values: &[f32]| values.iter().map(|x| f64::from(x * x)).sum::<f64>();
        let products = |matrix: &[f32], strips: &[Vec<Lanes>]| {
            let of_rows = |rows: &[f32]| {
                let columns = columns_of(rows, *width);
                let each =
                    strips.iter().map(|strip| squares(vectors.product(&columns, strip).as_flattened()));
                each.sum::<f64>()
            };
            matrix.chunks(LANES * width).map(of_rows).sum::<f64>()
        };
        let mut noises = BTreeMap::new();
        let mut noise = |block: usize| {
            *noises.entry(block).or_insert_with(|| {
                let noise: Vec<_> = strips.iter().map(|strip| input_noise(strip, scales, block)).collect();
                products(values, &noise)
            })
        };
        let guided = types.iter().map(|ty| (*ty, guide, scales, noise(ty.block_len())));
        let ways: Vec<_> = [(COARSE, &plain, &ones, 0.0)].into_iter().chain(guided).collect();
        let measure = |(ty, guide, scales, noise): (BlockType, &Guide, &Vec<f32>, f64)| {
            let (mut bytes, mut misses) = (vec![0; ty.row_bytes(values.len())], values.clone());
            let read = |row: usize, out: &mut [f32]| {
                let scaled = values[row * width..].iter().zip(scales).map(|(value, scale)| value * scale);
                out.iter_mut().zip(scaled).for_each(|(out, value)| *out = value);
            };
            Rounder::new(Format::Block(ty), guide, isa).round(*width, read, &mut bytes);
            ty.decode(&bytes, &mut misses);
            for ((miss, value), scale) in misses.iter_mut().zip(values).zip(scales.iter().cycle()) {
                *miss = *miss / scale - value;
            }
            [products(&misses, strips) + noise, squares(&misses)]
        };
        ways.into_par_iter().map(measure).collect()
    }
}

/// What the text has shown of a matrix's input.
#[derive(Default)]
struct Known<'a> {
    /// It guides the coarse type.
    importance: Option<&'a [f32]>,
    /// It guides the others, whose columns are first multiplied by `scales`.
    guide: Guide,
    scales: Vec<f32>,
    strips: Vec<Vec<Lanes>>,
}

/// Some of a matrix's rows.
struct Sample {
    values: Vec<f32>,
    width: usize,
}

impl Sample {
    fn of(weight: &Weight, first: usize, height: usize) -> Self {
        let (width, mut values) = (weight.columns(), vec![0.0; SAMPLE_ROWS.min(height) * weight.columns()]);
        for (nth, (values, row)) in values.chunks_mut(width).zip(spread(height, SAMPLE_ROWS)).enumerate() {
            // An even stride would take the same channel of every head.
            weight.decode_row(first + (row + nth * 7 % (height / SAMPLE_ROWS).max(1)) % height, values);
        }
        Self { values, width }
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
