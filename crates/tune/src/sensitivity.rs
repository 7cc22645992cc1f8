//! Estimates the divergence that each tensor would add in each type.
//!
//! [`Probes`] gives it for one coarse type. For the others, a sample of the tensor's rows is rounded as the
//! conversion would round it, and its output error, on text that did not guide it, is set against the coarse type's.
//! That error includes what an engine adds when it rounds the rows to 8 bits, in blocks as long as the type's.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::iter::zip;

use hf2q_graph::Weight;
use hf2q_quant::BlockType;

use crate::balance;
use crate::factor::RoundingGuide;
use crate::hessian::Hessian;
use crate::layers::{Carried, SharedInput};
use crate::probes::{Coarse, Probes};
use crate::sample::{COARSE, InputStatistics, RowSample, SampleErrors, spread, strips_of};
use crate::weight_rows::{WeightRows, encoded};
use crate::{LayerProgress, Result, TokenChunk, Tuner};

/// The text is costly here, since it runs about twenty times. The rest of these chunks only guides the samples.
const PROBE_TOKENS: usize = 1024;
const PROBE_CHUNKS: usize = 8;
const GUIDE_TOKENS: usize = 3072;
/// Of a stack, the busiest are sampled.
const SAMPLE_EXPERTS: usize = 2;
/// For each tensor, the mean KL divergence that it adds in each type, by the type's name.
pub type Losses = BTreeMap<String, BTreeMap<String, f64>>;

/// The types to measure, by the tensor's name.
type Candidates = BTreeMap<String, Vec<BlockType>>;

/// For each tensor, the errors of all its samples: in the coarse type, and then in each of its candidates.
#[derive(Default)]
struct ErrorSums(BTreeMap<String, Vec<SampleErrors>>);

impl ErrorSums {
    fn add(&mut self, tensor: &str, found: Vec<SampleErrors>) {
        let sums = self.0.entry(tensor.to_owned()).or_default();
        sums.resize(found.len(), SampleErrors::default());
        for (sum, errors) in zip(sums, found) {
            sum.of_output += errors.of_output;
            sum.of_weights += errors.of_weights;
        }
    }
}

/// What the text has sent to one expert's matrices. A dense matrix is one expert.
struct ExpertInput {
    expert: usize,
    /// Of the guiding text.
    hessian: Hessian,
    /// Of the probed text.
    rows: Vec<f32>,
}

impl Tuner {
    /// Measures those of the tensors that the model computes with, each in its own list of types.
    pub fn measure(
        &self,
        types: &BTreeMap<String, Vec<BlockType>>,
        chunks: &[TokenChunk],
        progress: LayerProgress,
    ) -> Result<Losses> {
        self.store_for(chunks, types)
            .or_make("losses", || self.pool.install(|| self.measure_anew(types, chunks, progress)))
    }

    fn measure_anew(
        &self,
        types: &Candidates,
        chunks: &[TokenChunk],
        progress: LayerProgress,
    ) -> Result<Losses> {
        // Each chosen chunk gives its end to the probes, and its start to the guides.
        let cut = |nth: usize| chunks[nth].len() - (PROBE_TOKENS / PROBE_CHUNKS).min(chunks[nth].len() / 2);
        let ending = |nth: usize| [&chunks[nth][..1], &chunks[nth][cut(nth)..]].concat();
        let probed: Vec<TokenChunk> = spread(chunks.len(), PROBE_CHUNKS).map(ending).collect();
        let starts = spread(chunks.len(), 2 * PROBE_CHUNKS);
        let guiding: Vec<TokenChunk> =
            starts.map(|nth| chunks[nth][..cut(nth).min(GUIDE_TOKENS / PROBE_CHUNKS / 2)].to_vec()).collect();

        let mut probes = Probes::new(self, &probed);
        let mut carried = vec![Carried::new(); guiding.len()];
        let mut errors = ErrorSums::default();
        for (nth, layer) in self.layers.all.iter().enumerate() {
            progress(nth, self.layers.all.len());
            let hessians = self.gather_inputs(nth, &guiding, &mut carried)?;
            let mut seen: Vec<_> = layer.inputs.iter().map(|input| vec![Vec::new(); input.experts]).collect();
            probes.listen(nth, &mut |input, expert, row| seen[input][expert].extend_from_slice(row))?;
            let mut coarse = Coarse::new();
            for (input, (of_experts, rows)) in zip(&layer.inputs, zip(hessians, seen)) {
                let experts = zip(of_experts, rows).enumerate();
                let experts = experts.map(|(expert, (hessian, rows))| ExpertInput { expert, hessian, rows });
                self.sample_matrices(input, experts.collect(), types, &mut coarse, &mut errors);
            }
            for table in layer.tables.iter().filter(|table| types.contains_key(table.name())) {
                coarse.insert(table.weight.identity(), self.coarsened(&table.weight, None));
                if !self.is_multiplied(table) {
                    let sample = RowSample::of(&table.weight, 0, table.rows.len());
                    let scales = vec![1.0; table.weight.columns()];
                    let unknown = InputStatistics { scales, ..InputStatistics::default() };
                    errors.add(table.name(), sample.errors(&types[table.name()], &unknown, self.options.isa));
                }
            }
            probes.disturb(nth, &coarse)?;
        }
        progress(self.layers.all.len(), self.layers.all.len());
        Ok(self.scale_divergences(probes, &errors, types))
    }

    fn is_multiplied(&self, table: &WeightRows) -> bool {
        let inputs = self.layers.all.iter().flat_map(|layer| &layer.inputs);
        inputs.flat_map(|input| &input.matrices).any(|matrix| matrix.name() == table.name())
    }

    /// Coarsens the matrices that multiply one input, and measures samples of their busiest experts.
    fn sample_matrices(
        &self,
        input: &SharedInput,
        mut experts: Vec<ExpertInput>,
        types: &Candidates,
        coarse: &mut Coarse,
        errors: &mut ErrorSums,
    ) {
        let matrices: Vec<_> =
            input.matrices.iter().filter(|matrix| types.contains_key(matrix.name())).collect();
        if matrices.is_empty() {
            return;
        }
        let sum = |column: usize| experts.iter().map(|each| each.hessian.diagonal[column]).sum::<f32>();
        let importance: Vec<f32> = (0..input.width()).map(|column| sum(column) + f32::EPSILON).collect();
        for matrix in &matrices {
            coarse.insert(matrix.weight.identity(), self.coarsened(&matrix.weight, Some(&importance)));
        }

        let is_free = |name: &str| self.options.feedback && types.contains_key(name);
        experts.sort_by_key(|each| Reverse(each.rows.len()));
        for ExpertInput { expert, mut hessian, rows } in experts.into_iter().take(SAMPLE_EXPERTS) {
            let scales = balance::scales_of(input, &hessian, is_free);
            if let Some(scales) = &scales {
                hessian.divide(scales, self.vectors());
            }
            let statistics = InputStatistics {
                importance: Some(&importance),
                guide: RoundingGuide::new(hessian, self.vectors()),
                scales: scales.unwrap_or_else(|| vec![1.0; input.width()]),
                strips: strips_of(rows, input.width()),
            };
            for matrix in &matrices {
                let height = matrix.rows.len() / input.experts;
                let sample = RowSample::of(&matrix.weight, expert * height, height);
                errors
                    .add(matrix.name(), sample.errors(&types[matrix.name()], &statistics, self.options.isa));
            }
        }
    }

    /// Scales each tensor's divergence in the coarse type by the ratio of each candidate's error to that type's.
    fn scale_divergences(&self, probes: Probes, errors: &ErrorSums, types: &Candidates) -> Losses {
        let mut losses = Losses::new();
        for ((name, layer), divergence) in probes.divergences() {
            let is_table = self.layers.all[layer].tables.iter().any(|table| table.name() == name);
            let error = |sample: &SampleErrors| if is_table { sample.of_weights } else { sample.of_output };
            let samples = &errors.0[&name];
            let coarse_error = error(&samples[0]).max(1e-30);
            for (ty, sample) in zip(&types[&name], &samples[1..]) {
                let loss = losses.entry(name.clone()).or_default().entry(ty.to_string()).or_default();
                *loss += divergence * error(sample) / coarse_error;
            }
        }
        losses
    }

    /// It is kept in floats, since the rounding of a quantized matmul's input would drown a small error.
    fn coarsened(&self, weight: &Weight, importance: Option<&[f32]>) -> Weight {
        let coarse = encoded(weight, BlockType::F16, &|row, values| {
            let mut bytes = vec![0; COARSE.row_bytes(values.len())];
            weight.decode_row(row, values);
            COARSE.encode_weighted(self.options.isa, values, importance, &mut bytes);
            COARSE.decode(&bytes, values);
        });
        weight.release_rows(0..weight.rows());
        coarse
    }
}
