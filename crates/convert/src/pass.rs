//! The one pass over a model: each thread takes the next run of values, encodes it and writes it in its place.
//! The self-check goes with it. An [`Encoding`] says what is particular to GGUF or to MLX.
//!
//! Invariant: a few runs for each thread are in memory, whatever the model's size. The runs do not
//! depend on the thread count, so neither do the bytes.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};

use hf2q_formats::gguf::Metadata;
use hf2q_quant::Distortion;

use crate::options::Workers;
use crate::progress::{Activity, ProgressUpdate, Reporter};
use crate::{Error, Result};

/// About this many values are read, written and released at once, so that system calls cost little.
pub const RUN_VALUES: usize = 1 << 19;
/// A piece of about this many values stays in a core's cache from decoding to encoding.
/// It is whole MLX groups of any size.
pub const PIECE_VALUES: usize = 1 << 15;
/// Reading a mapped page maps its neighbours too, so a run is released only after this many more.
const RETAINED_RUNS: usize = 16;
/// The disk reads this many runs ahead of the threads, into the page cache.
const RUNS_AHEAD: usize = 32;

/// What one thread encodes at once. `part` and the unit of `range` are the encoding's own.
#[derive(Clone)]
pub struct TensorRun {
    pub tensor: usize,
    pub part: usize,
    pub range: Range<usize>,
}

/// A piece of a tensor that lies together in the source, and is cut into runs of `run_length`.
pub struct SourceStretch {
    pub whole: TensorRun,
    pub run_length: usize,
}

impl SourceStretch {
    fn runs(&self) -> impl Iterator<Item = TensorRun> {
        let Range { start, end } = self.whole.range;
        let starts = (start..end).step_by(self.run_length);
        starts.map(move |start| TensorRun { range: start..end.min(start + self.run_length), ..self.whole })
    }
}

/// Which values are decoded again, to measure the error.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Measure {
    /// A few hundred of each piece.
    Sample,
    All,
}

/// How a format's tensors are made from the source's. Any thread may take any run.
pub trait Encoding: Sync {
    /// One thread's buffers, which also hold the run that it has encoded last.
    type Buffers;
    /// What to do about a tensor whose error is over its limit.
    const REMEDY: &str;

    fn buffers(&self) -> Self::Buffers;

    fn tensor_count(&self) -> usize;

    /// In the order of the source's files, which a stream then fetches only once.
    fn stretches(&self) -> Vec<SourceStretch>;

    /// The tensors that are made of the same values as a stretch's, its own first. They have no other stretches.
    fn versions(&self, tensor: usize) -> Range<usize> {
        tensor..tensor + 1
    }

    /// Has the disk start on the run's values.
    fn read_ahead(&self, run: &TensorRun);

    fn encode(&self, run: &TensorRun, measure: Measure, buffers: &mut Self::Buffers) -> Result<Distortion>;

    /// Writes the run that has just been encoded, and counts its bytes.
    fn write(&self, run: &TensorRun, buffers: &Self::Buffers) -> Result<u64>;

    /// Says that the run's values need not stay in memory.
    fn release(&self, run: &TensorRun);

    /// The largest relative error that the tensor's bits explain.
    fn error_limit(&self, tensor: usize) -> f64;

    fn describe_error(&self, tensor: usize, error: f64) -> TensorError;
}

/// A tensor's relative error.
#[derive(Clone, Debug)]
pub struct TensorError {
    pub tensor: String,
    /// Its block type, or its bits in MLX.
    pub form: String,
    pub error: f64,
}

/// What the self-check saw of an output that passed it.
#[derive(Clone, Debug, Default)]
pub struct Checked {
    /// The largest error in the values that were sampled. There is none if all were exact.
    pub worst: Option<TensorError>,
    /// Whether there is a tokenizer, and it gave its test texts back.
    pub tokenizer: bool,
    /// Whether there is a chat template, and it rendered.
    pub template: bool,
}

/// The keys whose tokenizer and chat template are checked.
#[derive(Clone, Copy)]
pub enum TextCheck<'a> {
    None,
    Required(&'a Metadata),
    /// Keys that are copied as they are, and may suit the engine that they were made for. A failure is a warning.
    Advisory(&'a Metadata),
}

pub struct WeightPass<'a, E> {
    pub encoding: &'a E,
    /// What the progress calls the output.
    pub name: &'a str,
    /// The bytes of all its tensors.
    pub bytes: u64,
    pub text_check: TextCheck<'a>,
    pub workers: Workers,
    pub report: Reporter<'a>,
}

/// What the threads share.
struct PassState<Runs> {
    waiting: Runs,
    /// Those that the disk has not been asked for.
    unread: Runs,
    /// Written, and not yet released.
    retained: VecDeque<TensorRun>,
    distortions: Vec<Distortion>,
    written: u64,
    failure: Option<Error>,
}

/// The greatest of some tensors' errors, unless all are exact.
pub fn worst_error(
    encoding: &impl Encoding,
    errors: impl Iterator<Item = (usize, f64)>,
) -> Option<TensorError> {
    let (tensor, error) = errors.filter(|(_, error)| *error > 0.0).max_by(|a, b| a.1.total_cmp(&b.1))?;
    Some(encoding.describe_error(tensor, error))
}

fn locked<T>(shared: &Mutex<T>) -> MutexGuard<'_, T> {
    shared.lock().unwrap_or_else(PoisonError::into_inner)
}

impl<E: Encoding> WeightPass<'_, E> {
    /// Writes every byte of every tensor.
    pub fn run(&self) -> Result<Checked> {
        let (checked, errors) = self.run_with_errors()?;
        Ok(Checked { worst: worst_error(self.encoding, errors.into_iter().enumerate()), ..checked })
    }

    /// Gives each tensor's error in place of the worst.
    pub fn run_with_errors(&self) -> Result<(Checked, Vec<f64>)> {
        let stretches = self.encoding.stretches();
        let runs = || stretches.iter().flat_map(SourceStretch::runs);
        let mut unread = runs();
        for run in unread.by_ref().take(RUNS_AHEAD) {
            self.encoding.read_ahead(&run);
        }
        let state = Mutex::new(PassState {
            waiting: runs(),
            unread,
            retained: VecDeque::new(),
            distortions: vec![Distortion::default(); self.encoding.tensor_count()],
            written: 0,
            failure: None,
        });
        let fail = |error| _ = locked(&state).failure.get_or_insert(error);
        let work = || self.work(&state).unwrap_or_else(fail);
        let mut checked = Checked::default();
        self.show(0);
        std::thread::scope(|scope| {
            for _ in 1..self.workers.count() {
                // With fewer threads than were asked for, it only takes longer.
                _ = std::thread::Builder::new().spawn_scoped(scope, work);
            }
            self.check_text(&mut checked).unwrap_or_else(fail);
            work();
        });

        let state = state.into_inner().unwrap_or_else(PoisonError::into_inner);
        for run in &state.retained {
            self.encoding.release(run);
        }
        if let Some(error) = state.failure {
            return Err(error);
        }
        Ok((checked, self.check_errors(&stretches, &state.distortions)?))
    }

    fn work(&self, state: &Mutex<PassState<impl Iterator<Item = TensorRun>>>) -> Result<()> {
        let next_run = || {
            let mut state = locked(state);
            if state.failure.is_some() { None } else { Some((state.waiting.next()?, state.unread.next())) }
        };
        let most_retained = RETAINED_RUNS + self.workers.count();
        let mut buffers = self.encoding.buffers();
        while let Some((run, later)) = next_run() {
            if let Some(later) = later {
                self.encoding.read_ahead(&later);
            }
            for tensor in self.encoding.versions(run.tensor) {
                let run = TensorRun { tensor, ..run.clone() };
                let distortion = self.encoding.encode(&run, Measure::Sample, &mut buffers)?;
                let bytes = self.encoding.write(&run, &buffers)?;

                let mut state = locked(state);
                state.distortions[tensor] += distortion;
                state.written += bytes;
                self.show(state.written);
            }

            let mut state = locked(state);
            state.retained.push_back(run);
            if state.retained.len() > most_retained
                && let Some(oldest) = state.retained.pop_front()
            {
                drop(state);
                self.encoding.release(&oldest);
            }
        }
        Ok(())
    }

    fn show(&self, done: u64) {
        (self.report)(ProgressUpdate {
            activity: Activity::Convert,
            name: self.name,
            done,
            total: self.bytes,
        });
    }

    fn check_text(&self, checked: &mut Checked) -> Result<()> {
        let (TextCheck::Required(keys) | TextCheck::Advisory(keys)) = self.text_check else { return Ok(()) };
        if let Err(error) = hf2q_text::self_check(keys) {
            if matches!(self.text_check, TextCheck::Required(_)) {
                return Err(error.into());
            }
            tracing::warn!("hf2q could not chat with this file: {error}");
            return Ok(());
        }
        checked.tokenizer = keys.get("tokenizer.ggml.tokens").is_some();
        checked.template = checked.tokenizer && keys.get("tokenizer.chat_template").is_some();
        Ok(())
    }

    /// Gives each tensor's error. A sample can mislead, so a tensor fails only if all its values together do.
    fn check_errors(&self, stretches: &[SourceStretch], sampled: &[Distortion]) -> Result<Vec<f64>> {
        let mut errors = Vec::new();
        for (index, sampled) in sampled.iter().enumerate() {
            let limit = self.encoding.error_limit(index);
            let error = match sampled.relative() {
                error if error <= limit => error,
                _ => self.whole_distortion(stretches, index)?.relative(),
            };
            if error > limit {
                let TensorError { tensor, form, error } = self.encoding.describe_error(index, error);
                return Err(Error::Distorted { tensor, form, error, limit, remedy: E::REMEDY });
            }
            errors.push(error);
        }
        Ok(errors)
    }

    fn whole_distortion(&self, stretches: &[SourceStretch], tensor: usize) -> Result<Distortion> {
        let mut buffers = self.encoding.buffers();
        let mut whole = Distortion::default();
        let is_its_own =
            |stretch: &&SourceStretch| self.encoding.versions(stretch.whole.tensor).contains(&tensor);
        for run in stretches.iter().filter(is_its_own).flat_map(SourceStretch::runs) {
            let run = TensorRun { tensor, ..run };
            whole += self.encoding.encode(&run, Measure::All, &mut buffers)?;
            self.encoding.release(&run);
        }
        Ok(whole)
    }
}

#[cfg(test)]
mod tests {
    use hf2q_quant::BlockType;

    use super::*;

    const LENGTH: usize = 1000;

    /// Two tensors, of which the second decodes to these shares of its values.
    struct Lossy {
        sampled: f32,
        whole: f32,
        read_ahead: Mutex<Vec<usize>>,
        written: Mutex<Vec<usize>>,
        released: Mutex<Vec<usize>>,
    }

    fn places(run: &TensorRun) -> impl Iterator<Item = usize> {
        run.range.clone().map(|place| run.tensor * LENGTH + place)
    }

    impl Encoding for Lossy {
        type Buffers = ();
        const REMEDY: &str = "Use more bits";

        fn buffers(&self) {}

        fn tensor_count(&self) -> usize {
            2
        }

        fn stretches(&self) -> Vec<SourceStretch> {
            let stretch = |tensor| SourceStretch {
                whole: TensorRun { tensor, part: 0, range: 0..LENGTH },
                run_length: 7,
            };
            vec![stretch(1), stretch(0)]
        }

        fn encode(&self, run: &TensorRun, measure: Measure, (): &mut ()) -> Result<Distortion> {
            let decoded = match (run.tensor, measure) {
                (0, _) => 1.0,
                (_, Measure::Sample) => self.sampled,
                (_, Measure::All) => self.whole,
            };
            Ok(BlockType::F32.distortion(&[1.0; 32], &[decoded; 32], None))
        }

        fn write(&self, run: &TensorRun, (): &()) -> Result<u64> {
            locked(&self.written).extend(places(run));
            Ok(run.range.len() as u64)
        }

        fn read_ahead(&self, run: &TensorRun) {
            locked(&self.read_ahead).extend(places(run));
        }

        fn release(&self, run: &TensorRun) {
            locked(&self.released).extend(places(run));
        }

        fn error_limit(&self, _tensor: usize) -> f64 {
            0.3
        }

        fn describe_error(&self, tensor: usize, error: f64) -> TensorError {
            TensorError { tensor: tensor.to_string(), form: "lossy".into(), error }
        }
    }

    fn lossy(sampled: f32, whole: f32) -> Lossy {
        Lossy {
            sampled,
            whole,
            read_ahead: Mutex::default(),
            written: Mutex::default(),
            released: Mutex::default(),
        }
    }

    fn run(encoding: &Lossy) -> Result<Checked> {
        let workers = Workers { threads: Some(3), isa: None };
        let bytes = 2 * LENGTH as u64;
        WeightPass { encoding, name: "", bytes, text_check: TextCheck::None, workers, report: &|_| {} }.run()
    }

    #[test]
    fn every_value_is_read_ahead_written_and_released_once() {
        let encoding = lossy(1.0, 1.0);
        assert!(run(&encoding).unwrap().worst.is_none());
        for places in [encoding.read_ahead, encoding.written, encoding.released] {
            let mut places = places.into_inner().unwrap();
            places.sort_unstable();
            assert_eq!(places, Vec::from_iter(0..2 * LENGTH));
        }
    }

    #[test]
    fn a_tensor_fails_only_if_all_its_values_together_do() {
        let worst = run(&lossy(0.5, 0.75)).unwrap().worst.unwrap();
        assert_eq!((worst.tensor.as_str(), worst.error), ("1", 0.25));
        assert!(matches!(run(&lossy(0.5, 0.5)), Err(Error::Distorted { tensor, .. }) if tensor == "1"));
    }
}
