//! Rounds the tensors of one layer, each matrix by the Hessian of its input.

use std::collections::BTreeMap;
use std::iter::zip;

use hf2q_formats::gguf;

use crate::balance::{self, Balance};
use crate::factor::RoundingGuide;
use crate::hessian::Hessian;
use crate::layers::{Carried, SharedInput};
use crate::round::Rounder;
use crate::{Result, TargetFormat, TargetFormats, TokenChunk, Tuner};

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

pub struct RoundedLayer {
    pub tensors: BTreeMap<String, Vec<u8>>,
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

impl Tuner {
    /// Moves the text through a layer, and rounds the tensors that `formats` names.
    pub(crate) fn round_layer(
        &self,
        layer: usize,
        formats: &TargetFormats,
        chunks: &[TokenChunk],
        carried: &mut [Carried],
    ) -> Result<RoundedLayer> {
        let inputs = &self.layers.all[layer].inputs;
        let mut hessians = self.gather(layer, chunks, carried)?;
        let balance = self.balance_inputs(inputs, &mut hessians, formats);
        let mut pending = BTreeMap::new();
        for (name, &format) in formats {
            if let Some(source) = self.file.tensor(name) {
                pending.insert(name.as_str(), PendingTensor::new(source, format));
            }
        }
        let mut sparse = Vec::new();
        for (input, of_experts) in zip(inputs, hessians) {
            sparse.extend(self.round_matrices(input, of_experts, &balance, &mut pending));
        }
        let mut tensors = BTreeMap::new();
        for (name, tensor) in pending {
            tensors.insert(name.to_owned(), self.round_remaining_rows(tensor)?);
        }
        Ok(RoundedLayer { tensors, balance, sparse })
    }

    /// Evens out the inputs that allow it, and changes their Hessians to match.
    fn balance_inputs(
        &self,
        inputs: &[SharedInput],
        hessians: &mut [Vec<Hessian>],
        formats: &TargetFormats,
    ) -> Balance {
        // MLX does not round its inputs, and keeps gains in too few bits.
        let is_free =
            |name: &str| self.options.feedback && matches!(formats.get(name), Some(TargetFormat::Block(_)));
        let mut balance = Balance::new();
        for (input, of_experts) in zip(inputs, hessians) {
            if let Some(scales) = balance::scales_of(input, &of_experts[0], is_free) {
                of_experts[0].divide(&scales, self.vectors());
                balance::add(&mut balance, input, &scales);
            }
        }
        balance
    }

    /// Rounds the matrices that multiply one input, an expert at a time. Returns those that saw too few rows.
    fn round_matrices(
        &self,
        input: &SharedInput,
        of_experts: Vec<Hessian>,
        balance: &Balance,
        pending: &mut BTreeMap<&str, PendingTensor>,
    ) -> Vec<Sparse> {
        let matrices: Vec<_> =
            input.matrices.iter().filter(|matrix| pending.contains_key(matrix.name())).collect();
        if matrices.is_empty() {
            return Vec::new();
        }
        let width = input.width();
        let mut unreached = Vec::new();
        let mut few = 0;
        for (expert, hessian) in of_experts.into_iter().enumerate() {
            let guide = RoundingGuide::new(hessian, self.vectors());
            if guide.importance.is_none() {
                unreached.push(expert);
            } else if self.options.feedback && guide.factors.is_empty() {
                few += 1;
            }
            for matrix in &matrices {
                let Some(tensor) = pending.get_mut(matrix.name()) else { continue };
                let height = matrix.rows.len() / input.experts;
                let first = expert * height;
                let scales = balance.get(matrix.name());
                let read = |row: usize, values: &mut [f32]| {
                    matrix.weight.decode_row(first + row, values);
                    if let Some(scales) = scales {
                        scales.apply(row, width, values);
                    }
                };
                let first_in_tensor = matrix.rows.start + first;
                let row_bytes = tensor.format.row_bytes(width);
                let out = &mut tensor.bytes[first_in_tensor * row_bytes..][..height * row_bytes];
                Rounder::new(tensor.format, &guide, self.options.isa).round(width, &read, out);
                matrix.weight.release_rows(first..first + height);
                tensor.is_done[first_in_tensor..][..height].fill(true);
            }
        }
        if few == 0 && unreached.is_empty() {
            return Vec::new();
        }
        let names = matrices.iter().map(|matrix| matrix.name().to_owned());
        names.map(|tensor| Sparse { tensor, of: input.experts, unreached: unreached.clone(), few }).collect()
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
