//! The one pass over the weights: each thread takes the next run of values, encodes it and writes it in its place.
//!
//! Invariant: each thread holds one run, whatever the model's size. A group is encoded alone, so the
//! bytes do not depend on the threads.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use hf2q_formats::Error as FileError;
use hf2q_formats::atomic::AtomicFile;
use hf2q_formats::checkpoint::{Checkpoint, Tensor};
use hf2q_quant::mlx::{Affine, Groups};
use hf2q_quant::{BlockType, Distortion};

use super::plan::{Plan, Planned};
use crate::{Error, Result, Workers};

/// About this many values are read and written at once, so that system calls cost little.
const RUN_VALUES: usize = 1 << 19;
/// This many of them stay in a core's cache through all the steps. It is whole groups of any size.
const PIECE_VALUES: usize = 1 << 15;
/// How many values at the start of each piece are decoded again, for the self-check.
const SAMPLE_VALUES: usize = 256;
/// Reading a mapped page maps its neighbours too, so a run is released only after this many more.
const RETAINED_RUNS: usize = 16;

/// Whole rows of a source tensor, and where among the values of a planned one they go.
#[derive(Clone)]
struct Run<'a> {
    tensor: usize,
    start: usize,
    name: &'a str,
    source: &'a Tensor,
    values: Range<usize>,
}

pub struct Pass<'a> {
    pub plan: &'a Plan,
    pub checkpoint: &'a Checkpoint,
    /// One for each of the plan's shards.
    pub files: &'a [AtomicFile],
    pub workers: Workers,
    /// Hears how many bytes of tensors have been written.
    pub progress: &'a (dyn Fn(u64) + Sync),
}

struct Shared<'a, Runs> {
    runs: Runs,
    finished: VecDeque<Run<'a>>,
    distortions: Vec<Distortion>,
    written: u64,
    failure: Option<Error>,
}

#[derive(Default)]
struct Buffers {
    values: Vec<f32>,
    narrow: Vec<u8>,
    groups: Groups,
    /// The run's bytes for each of its tensor's arrays.
    arrays: [Vec<u8>; 3],
}

impl<'a> Pass<'a> {
    /// Writes every tensor, and gives each one's relative error in the values that were sampled.
    pub fn run(&self) -> Result<Vec<f64>> {
        let distortions = vec![Distortion::default(); self.plan.tensors.len()];
        let shared = Mutex::new(Shared {
            runs: self.runs(),
            finished: VecDeque::new(),
            distortions,
            written: 0,
            failure: None,
        });
        let lock = || shared.lock().unwrap_or_else(PoisonError::into_inner);
        let next = || Some(&mut *lock()).filter(|shared| shared.failure.is_none())?.runs.next();
        let work = || {
            let mut buffers = Buffers::default();
            while let Some(run) = next() {
                let outcome = self.convert(&run, &mut buffers);
                let mut shared = lock();
                match outcome {
                    Ok(distortion) => shared.distortions[run.tensor] += distortion,
                    Err(error) => drop(shared.failure.get_or_insert(error)),
                }
                shared.written += buffers.arrays.iter().map(|bytes| bytes.len() as u64).sum::<u64>();
                (self.progress)(shared.written);
                shared.finished.push_back(run);
                let is_full = shared.finished.len() > RETAINED_RUNS + self.workers.count();
                let stale = shared.finished.pop_front_if(|_| is_full);
                drop(shared);
                stale.into_iter().for_each(|run| run.source.release(run.values));
            }
        };
        std::thread::scope(|scope| {
            // With fewer threads than were asked for, it only takes longer.
            (1..self.workers.count())
                .for_each(|_| drop(std::thread::Builder::new().spawn_scoped(scope, work)));
            work();
        });
        let Shared { failure, distortions, .. } = shared.into_inner().unwrap_or_else(PoisonError::into_inner);
        failure.map_or(Ok(distortions.into_iter().map(Distortion::relative).collect()), Err)
    }

    /// In the order of the source's files, which a stream then fetches only once.
    fn runs(&self) -> impl Iterator<Item = Run<'a>> + use<'a> {
        let mut parts = Vec::new();
        for (index, tensor) in self.plan.tensors.iter().enumerate() {
            let mut start = 0;
            for (name, values) in &tensor.view.parts {
                let source = &self.checkpoint.tensors()[name];
                parts.push(Run { tensor: index, start, name, source, values: values.clone() });
                start += values.len();
            }
        }
        parts.sort_by_key(|part| (part.source.position(), part.values.start));
        parts.into_iter().flat_map(|part| {
            let step =
                RUN_VALUES.next_multiple_of(part.source.shape.last().map_or(1, |width| (*width).max(1)));
            (0..part.values.len()).step_by(step).map(move |offset| {
                let values =
                    part.values.start + offset..part.values.end.min(part.values.start + offset + step);
                Run { start: part.start + offset, values, ..part }
            })
        })
    }

    fn convert(&self, run: &Run, buffers: &mut Buffers) -> Result<Distortion> {
        let tensor = &self.plan.tensors[run.tensor];
        let Buffers { values, narrow, groups, arrays } = buffers;
        arrays.iter_mut().for_each(Vec::clear);
        values.resize(run.values.len(), 0.0);
        run.source.read(run.values.start, values)?;
        let mut distortion = Distortion::default();
        for piece in values.chunks_mut(PIECE_VALUES) {
            if tensor.view.add != 0.0 {
                piece.iter_mut().for_each(|value| *value += tensor.view.add);
            }
            narrow.clear();
            let floats = if tensor.affine.is_some() { &mut *narrow } else { &mut arrays[0] };
            if !self.append(tensor.float, piece, floats) {
                return Err(unfit(run.name, piece));
            }
            let Some(ty) = tensor.affine else { continue };
            // MLX quantizes the values that its float type holds.
            if run.source.float_type() != Some(tensor.float) {
                tensor.float.decode(narrow, piece);
            }
            ty.encode(self.workers.isa, piece, groups);
            arrays[0].extend(&groups.codes);
            for (numbers, bytes) in [&mut groups.scales, &mut groups.biases].into_iter().zip(&mut arrays[1..])
            {
                let start = bytes.len();
                if !self.append(tensor.float, numbers, bytes) {
                    return Err(unfit(run.name, numbers));
                }
                tensor.float.decode(&bytes[start..], numbers);
            }
            distortion += sample(ty, piece, groups);
        }
        self.write(tensor, run, arrays).map(|()| distortion)
    }

    /// Appends the values as this float type, and says whether they are all finite there.
    fn append(&self, ty: BlockType, values: &[f32], bytes: &mut Vec<u8>) -> bool {
        let start = bytes.len();
        bytes.resize(start + ty.row_bytes(values.len()), 0);
        ty.encode_capped(self.workers.isa, values, &mut bytes[start..]);
        ty.is_finite(&bytes[start..])
    }

    fn write(&self, tensor: &Planned, run: &Run, arrays: &[Vec<u8>]) -> Result<()> {
        for (start, bytes) in tensor.starts.iter().zip(arrays) {
            // Each array grows in step with the values.
            let before = run.start as u128 * bytes.len() as u128 / run.values.len() as u128;
            self.files[tensor.shard].write_at(start + before as u64, bytes)?;
        }
        Ok(())
    }
}

fn sample(ty: Affine, values: &[f32], groups: &Groups) -> Distortion {
    let decoded = &mut [0.0; SAMPLE_VALUES][..values.len().min(SAMPLE_VALUES)];
    ty.decode(groups, decoded);
    ty.counterpart().distortion(&values[..decoded.len()], decoded, None)
}

/// Why these values are not finite in their float type.
fn unfit(tensor: &str, values: &[f32]) -> Error {
    let tensor = tensor.to_owned();
    match values.iter().all(|value| value.is_finite()) {
        true => {
            Error::TooLargeForF16 { tensor, magnitude: values.iter().fold(0.0, |most, x| x.abs().max(most)) }
        }
        false => Error::NotFinite { tensor },
    }
}

/// Fails if a tensor's error is beyond what its bits explain. Gives the worst tensor and its error.
pub fn check(plan: &Plan, errors: &[f64], path: &std::path::Path) -> Result<Option<(String, f64)>> {
    let quantized = || {
        plan.tensors.iter().zip(errors).filter_map(|(tensor, error)| Some((tensor, tensor.affine?, *error)))
    };
    if let Some((tensor, ty, error)) =
        quantized().find(|(_, ty, error)| *error > ty.counterpart().max_error())
    {
        let reason = format!(
            "the self-check failed: `{}` has a relative error of {error:.3} at {} bits. Use more bits or smaller groups",
            tensor.view.name,
            ty.bits()
        );
        return Err(FileError::writing(path)(std::io::Error::other(reason)).into());
    }
    Ok(quantized()
        .max_by(|a, b| a.2.total_cmp(&b.2))
        .map(|(tensor, _, error)| (tensor.view.name.clone(), error)))
}
