//! Turns a checkpoint's values into MLX's arrays, for the one pass over the weights.
//!
//! Invariant: a group is encoded alone, so the bytes do not depend on how the values are cut into runs.

use hf2q_formats::atomic::AtomicFile;
use hf2q_formats::checkpoint::{Checkpoint, Tensor};
use hf2q_quant::mlx::Groups;
use hf2q_quant::{BlockType, Distortion, Isa};

use super::plan::MlxPlan;
use crate::pass::{Encoding, Measure, PIECE_VALUES, RUN_VALUES, SourceStretch, TensorError, TensorRun};
use crate::{Error, Result};

/// How many values at the start of each piece are decoded again, for the self-check.
const SAMPLE_VALUES: usize = 256;

/// A run's part is one of its tensor's view. Its range counts values, in whole rows of that part's source.
pub struct MlxEncoding<'a> {
    pub plan: &'a MlxPlan,
    pub checkpoint: &'a Checkpoint,
    /// A file for each of the plan's shards.
    pub shards: &'a [AtomicFile],
    pub isa: Option<Isa>,
}

#[derive(Default)]
pub struct MlxBuffers {
    values: Vec<f32>,
    narrow: Vec<u8>,
    groups: Groups,
    decoded: Vec<f32>,
    /// The run's bytes for each of its tensor's arrays.
    arrays: [Vec<u8>; 3],
}

impl Encoding for MlxEncoding<'_> {
    type Buffers = MlxBuffers;
    const REMEDY: &'static str = "Use more bits or smaller groups";

    fn buffers(&self) -> MlxBuffers {
        MlxBuffers::default()
    }

    fn tensor_count(&self) -> usize {
        self.plan.tensors.len()
    }

    fn stretches(&self) -> Vec<SourceStretch> {
        let mut stretches = Vec::new();
        for (index, tensor) in self.plan.tensors.iter().enumerate() {
            for (part, (_, values)) in tensor.view.parts.iter().enumerate() {
                let whole = TensorRun { tensor: index, part, range: values.clone() };
                let width = self.source(&whole).shape.last().map_or(1, |width| (*width).max(1));
                stretches.push(SourceStretch { whole, run_length: RUN_VALUES.next_multiple_of(width) });
            }
        }
        stretches.sort_by_cached_key(|SourceStretch { whole, .. }| {
            (self.source(whole).position(), whole.range.start)
        });
        stretches
    }

    fn encode(&self, run: &TensorRun, measure: Measure, buffers: &mut MlxBuffers) -> Result<Distortion> {
        let tensor = &self.plan.tensors[run.tensor];
        let source = self.source(run);
        let MlxBuffers { values, narrow, groups, decoded, arrays } = buffers;
        for bytes in arrays.iter_mut() {
            bytes.clear();
        }
        values.resize(run.range.len(), 0.0);
        source.read(run.range.start, values)?;
        let mut distortion = Distortion::default();
        for piece in values.chunks_mut(PIECE_VALUES) {
            if tensor.view.add != 0.0 {
                for value in piece.iter_mut() {
                    *value += tensor.view.add;
                }
            }
            narrow.clear();
            let floats = if tensor.affine.is_some() { &mut *narrow } else { &mut arrays[0] };
            if !self.append(tensor.float, piece, floats) {
                return Err(unfit(self.source_name(run), piece));
            }
            let Some(ty) = tensor.affine else { continue };
            // MLX quantizes the values that its float type holds.
            if source.float_type() != Some(tensor.float) {
                tensor.float.decode(narrow, piece);
            }
            ty.encode(self.isa, piece, groups);
            arrays[0].extend(&groups.codes);
            for (numbers, bytes) in [&mut groups.scales, &mut groups.biases].into_iter().zip(&mut arrays[1..])
            {
                let start = bytes.len();
                if !self.append(tensor.float, numbers, bytes) {
                    return Err(unfit(self.source_name(run), numbers));
                }
                tensor.float.decode(&bytes[start..], numbers);
            }
            let measured = if measure == Measure::All { piece.len() } else { piece.len().min(SAMPLE_VALUES) };
            decoded.resize(measured, 0.0);
            ty.decode(groups, decoded);
            distortion += ty.counterpart().distortion(&piece[..measured], decoded, None);
        }
        Ok(distortion)
    }

    fn write(&self, run: &TensorRun, buffers: &MlxBuffers) -> Result<u64> {
        let tensor = &self.plan.tensors[run.tensor];
        let parts = &tensor.view.parts;
        let in_earlier_parts: usize = parts[..run.part].iter().map(|(_, values)| values.len()).sum();
        let (_, own_values) = &parts[run.part];
        let values_before = in_earlier_parts + run.range.start - own_values.start;
        let mut written = 0;
        for (start, bytes) in tensor.starts.iter().zip(&buffers.arrays) {
            // Each array grows in step with the values.
            let before = values_before as u128 * bytes.len() as u128 / run.range.len() as u128;
            self.shards[tensor.shard].write_at(start + before as u64, bytes)?;
            written += bytes.len() as u64;
        }
        Ok(written)
    }

    fn read_ahead(&self, run: &TensorRun) {
        self.source(run).read_ahead(run.range.clone());
    }

    fn release(&self, run: &TensorRun) {
        self.source(run).release(run.range.clone());
    }

    fn error_limit(&self, tensor: usize) -> f64 {
        let tensor = &self.plan.tensors[tensor];
        tensor.affine.map_or(tensor.float, |ty| ty.counterpart()).max_error()
    }

    fn describe_error(&self, tensor: usize, error: f64) -> TensorError {
        let tensor = &self.plan.tensors[tensor];
        TensorError { tensor: tensor.view.name.clone(), form: tensor.form().to_string(), error }
    }
}

impl MlxEncoding<'_> {
    fn source_name(&self, run: &TensorRun) -> &str {
        let (name, _) = &self.plan.tensors[run.tensor].view.parts[run.part];
        name
    }

    fn source(&self, run: &TensorRun) -> &Tensor {
        &self.checkpoint.tensors()[self.source_name(run)]
    }

    /// Appends the values as this float type, and says whether they are all finite there.
    fn append(&self, ty: BlockType, values: &[f32], bytes: &mut Vec<u8>) -> bool {
        let start = bytes.len();
        bytes.resize(start + ty.row_bytes(values.len()), 0);
        ty.encode_capped(self.isa, values, &mut bytes[start..]);
        ty.is_finite(&bytes[start..])
    }
}

/// Why these values are not finite in their float type.
fn unfit(tensor: &str, values: &[f32]) -> Error {
    let tensor = tensor.to_owned();
    if !values.iter().all(|value| value.is_finite()) {
        return Error::NotFinite { tensor };
    }
    Error::TooLargeForF16 { tensor, magnitude: values.iter().fold(0.0, |most, x| x.abs().max(most)) }
}
