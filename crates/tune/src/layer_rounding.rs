//! Rounds the tensors of one layer, each matrix by the Hessians of its input and its output.

use std::collections::BTreeMap;
use std::iter::zip;

use hf2q_formats::gguf;
use rayon::prelude::*;

use crate::balance::{self, Balance, Scales};
use crate::factor::{CholeskyFactor, RoundingGuide};
use crate::layers::SharedInput;
use crate::round::Rounder;
use crate::statistics::InputHessians;
use crate::weight_rows::WeightRows;
use crate::{Result, TargetFormat, Tuner};

/// The rows of a table that are read before they are let go.
const TABLE_ROWS: usize = 4096;

/// The matrices of one tensor to which the text sent too few rows.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct Sparse {
    pub tensor: String,
    /// How many matrices it has.
    pub of: usize,
    /// Those that saw no row, and were rounded plainly.
    pub unreached: Vec<usize>,
    /// How many more were rounded by importances alone.
    pub few: usize,
}

/// The formats that are wanted of each tensor.
pub type DueFormats<'a> = BTreeMap<&'a str, Vec<TargetFormat>>;

pub struct RoundedLayer {
    pub tensors: Vec<(String, TargetFormat, Vec<u8>)>,
    pub balance: Balance,
    pub sparse: Vec<Sparse>,
}

/// A tensor whose rows are being rounded.
struct PendingTensor<'a> {
    source: &'a gguf::TensorInfo,
    format: TargetFormat,
    width: usize,
    bytes: Vec<u8>,
    /// For each row.
    is_done: Vec<bool>,
}

impl<'a> PendingTensor<'a> {
    fn new(source: &'a gguf::TensorInfo, format: TargetFormat) -> Self {
        let values: usize = source.shape.iter().product();
        let width = source.shape[source.shape.len() - 1];
        Self {
            source,
            format,
            width,
            bytes: vec![0; format.row_bytes(values)],
            is_done: vec![false; values / width],
        }
    }
}

/// One matrix, or stack of experts, to be rounded into one of the pending tensors.
struct Job<'a> {
    matrix: &'a WeightRows,
    tensor: usize,
    format: TargetFormat,
    scales: Option<&'a Scales>,
    row_factors: &'a [CholeskyFactor],
}

impl Tuner {
    pub(crate) fn round_layer(
        &self,
        layer: usize,
        due: &DueFormats,
        mut hessians: Vec<InputHessians>,
    ) -> Result<RoundedLayer> {
        let inputs = &self.layers.all[layer].inputs;
        let balance = self.balance_inputs(inputs, &mut hessians, due);
        let mut pending = Vec::new();
        for (name, formats) in due {
            if let Some(source) = self.file.tensor(name) {
                pending.extend(formats.iter().map(|&format| PendingTensor::new(source, format)));
            }
        }
        let mut sparse = Vec::new();
        for (input, hessians) in zip(inputs, hessians) {
            sparse.extend(self.round_matrices(input, hessians, &balance, &mut pending));
        }
        let mut tensors = Vec::new();
        for tensor in pending {
            tensors.push((tensor.source.name.clone(), tensor.format, self.round_remaining_rows(tensor)?));
        }
        Ok(RoundedLayer { tensors, balance, sparse })
    }

    /// Evens out the inputs that allow it, and changes the Hessians to match.
    fn balance_inputs(
        &self,
        inputs: &[SharedInput],
        hessians: &mut [InputHessians],
        due: &DueFormats,
    ) -> Balance {
        // MLX does not round its inputs, and keeps gains in too few bits.
        let is_free = |name: &str| {
            self.options.feedback && due.get(name).is_some_and(|all| matches!(all[0], TargetFormat::Block(_)))
        };
        let mut balance = Balance::new();
        for (input, InputHessians { experts, .. }) in zip(inputs, &mut *hessians) {
            if let Some(scales) = balance::scales_of(input, &experts[0], is_free) {
                experts[0].divide(&scales, self.vectors());
                balance::add(&mut balance, input, &scales);
            }
        }
        for (input, InputHessians { outputs, .. }) in zip(inputs, hessians) {
            for (matrix, output) in zip(&input.matrices, outputs) {
                let scales = balance.get(matrix.name()).filter(|scales| !scales.rows.is_empty());
                if let Some((hessian, scales)) = output.as_mut().zip(scales) {
                    hessian.divide(&scales.rows, self.vectors());
                }
            }
        }
        balance
    }

    /// Rounds the matrices that multiply one input. Returns those that saw too few rows.
    fn round_matrices(
        &self,
        input: &SharedInput,
        InputHessians { experts, outputs }: InputHessians,
        balance: &Balance,
        pending: &mut [PendingTensor],
    ) -> Vec<Sparse> {
        let is_pending =
            |matrix: &WeightRows| pending.iter().any(|tensor| tensor.source.name == matrix.name());
        let wanted = input.matrices.par_iter().zip(outputs).filter(|(matrix, _)| is_pending(matrix));
        let factors = |hessian| RoundingGuide::new(hessian, self.vectors()).factors;
        let matrices: Vec<_> =
            wanted.map(|(matrix, output)| (matrix, output.map_or(Vec::new(), factors))).collect();
        if matrices.is_empty() {
            return Vec::new();
        }
        let mut jobs = Vec::new();
        for (matrix, row_factors) in &matrices {
            let scales = balance.get(matrix.name());
            for (tensor, own) in
                pending.iter().enumerate().filter(|(_, own)| own.source.name == matrix.name())
            {
                jobs.push(Job { matrix, tensor, format: own.format, scales, row_factors });
            }
        }
        let round_expert = |(expert, hessian)| {
            let guide = RoundingGuide::new(hessian, self.vectors());
            let bytes: Vec<_> =
                jobs.par_iter().map(|job| self.round_expert(job, input, expert, &guide)).collect();
            (bytes, guide.importance.is_some(), !guide.factors.is_empty())
        };
        let rounded: Vec<_> = experts.into_par_iter().enumerate().map(round_expert).collect();

        let mut unreached = Vec::new();
        let mut few = 0;
        for (expert, (of_jobs, is_reached, has_feedback)) in rounded.into_iter().enumerate() {
            if !is_reached {
                unreached.push(expert);
            } else if self.options.feedback && !has_feedback {
                few += 1;
            }
            for (job, bytes) in zip(&jobs, of_jobs) {
                let tensor = &mut pending[job.tensor];
                let height = job.matrix.rows.len() / input.experts;
                let first = job.matrix.rows.start + expert * height;
                tensor.bytes[first * job.format.row_bytes(input.width())..][..bytes.len()]
                    .copy_from_slice(&bytes);
                tensor.is_done[first..][..height].fill(true);
            }
        }
        if few == 0 && unreached.is_empty() {
            return Vec::new();
        }
        let names = matrices.iter().map(|(matrix, _)| matrix.name().to_owned());
        names.map(|tensor| Sparse { tensor, of: input.experts, unreached: unreached.clone(), few }).collect()
    }

    fn round_expert(&self, job: &Job, input: &SharedInput, expert: usize, guide: &RoundingGuide) -> Vec<u8> {
        let width = input.width();
        let height = job.matrix.rows.len() / input.experts;
        let first = expert * height;
        let read = |row: usize, values: &mut [f32]| {
            job.matrix.weight.decode_row(first + row, values);
            if let Some(scales) = job.scales {
                scales.apply(row, width, values);
            }
        };
        let row_factors = if guide.factors.is_empty() { &[] } else { job.row_factors };
        let mut bytes = vec![0; height * job.format.row_bytes(width)];
        Rounder::new(job.format, guide, self.options.isa).round_along(row_factors, width, &read, &mut bytes);
        job.matrix.weight.release_rows(first..first + height);
        bytes
    }

    /// What is left multiplies nothing, as a table's rows do, so nothing guides its rounding.
    fn round_remaining_rows(&self, tensor: PendingTensor) -> Result<Vec<u8>> {
        let PendingTensor { source, format, width, mut bytes, is_done } = tensor;
        let source_type = source.block_type()?;
        let source_row_bytes = source_type.row_bytes(width);
        let row_bytes = format.row_bytes(width);
        let unguided = RoundingGuide::default();
        let rounder = Rounder::new(format, &unguided, self.options.isa);
        let mut first = 0;
        for run in is_done.chunk_by(|a, b| a == b).flat_map(|run| run.chunks(TABLE_ROWS)) {
            if !run[0] {
                let stored = first * source_row_bytes..(first + run.len()) * source_row_bytes;
                let data = &self.file.data(source)[stored.clone()];
                let read = |row: usize, values: &mut [f32]| {
                    source_type.decode(&data[row * source_row_bytes..][..source_row_bytes], values);
                };
                rounder.round(width, &read, &mut bytes[first * row_bytes..][..run.len() * row_bytes]);
                self.file.release(source, stored);
            }
            first += run.len();
        }
        Ok(bytes)
    }
}
