//! Times prefill and decoding as `llama-bench` does: arbitrary tokens, no sampling, and each test starting
//! from the same depth. A test first warms up until its speed is steady.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use hf2q_cpu::Cpu;
use hf2q_engine::{Compute, Feed, Model, Runner, Sequence, Workload};
use hf2q_graph::{Op, Rows};
use serde::Serialize;

use crate::Error;

/// A GPU that was idle takes about a second to reach its full clock. Runs are steady once they have gained less
/// than `STEADY_GAIN` for `STEADY_TIME`.
const STEADY_GAIN: f64 = 1.02;
const STEADY_TIME: Duration = Duration::from_millis(400);
/// No run of a warm-up starts after this.
const LONGEST_WARM_UP: Duration = Duration::from_secs(2);

/// Lengths are for each sequence. A test of length 0 is left out.
#[derive(Clone, Copy, Debug)]
pub struct BenchOptions {
    pub prompt: usize,
    pub generate: usize,
    /// Tokens that are already in the state.
    pub depth: usize,
    pub sequences: usize,
    pub repeats: usize,
}

/// Speeds are tokens a second, summed over the sequences.
#[derive(Clone, Debug, Serialize)]
pub struct BenchReport {
    pub device: String,
    /// The median of `prefill_samples`.
    pub prefill_tps: Option<f64>,
    pub decode_tps: Option<f64>,
    pub prefill_samples: Vec<f64>,
    pub decode_samples: Vec<f64>,
    /// On the CPU, the bytes a second that its threads can read.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bandwidth: Option<f64>,
    /// The share of that at which decoding read weights and state.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bandwidth_share: Option<f64>,
    /// On the CPU, the int8 multiply-adds a second that its threads can do.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub int8_peak: Option<f64>,
    /// The share of that at which prefill multiplied by quantized weights.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub int8_share: Option<f64>,
    /// The slowest first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub prefill_profile: Vec<Operation>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub decode_profile: Vec<Operation>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub steps: Vec<StepCost>,
}

/// What to measure beside the two speeds.
#[derive(Clone, Debug, Default)]
pub struct Extras {
    /// Runs each test once more, and times its operations.
    pub profile: bool,
    /// Times steps of one sequence with this many rows, up to [`STEP_ROWS`](hf2q_engine::STEP_ROWS), each of which gets logits.
    pub step_rows: Vec<usize>,
}

/// The time that one kind of operation took in a run of a test.
#[derive(Clone, Debug, Serialize)]
pub struct Operation {
    pub name: String,
    pub seconds: f64,
}

#[derive(Clone, Debug, Serialize)]
pub struct StepCost {
    pub rows: usize,
    pub seconds: f64,
    /// As a multiple of a step of one row.
    pub cost: f64,
}

pub fn run(model: &Model, compute: &Compute, options: BenchOptions) -> Result<BenchReport, Error> {
    run_with(model, compute, options, &Extras::default())
}

pub fn run_with(
    model: &Model,
    compute: &Compute,
    options: BenchOptions,
    extras: &Extras,
) -> Result<BenchReport, Error> {
    let BenchOptions { prompt, generate, depth, sequences, repeats } = options;
    let most_rows = extras.step_rows.iter().copied().max().unwrap_or(0);
    let length = Some(depth.saturating_add(prompt.max(generate).max(most_rows)));
    let workload = Workload { length, outputs: sequences.max(most_rows), ..Workload::generation(sequences) };
    let runner = Runner::new(model, compute, &workload)?;
    let sequences = (0..sequences).map(|_| runner.pool().sequence()).collect();
    let mut bench = Bench { runner, sequences, depth };
    bench.advance(depth, None)?;
    for sequence in &mut bench.sequences {
        sequence.mark();
    }

    let prefill_samples = bench.speeds(1, prompt, repeats)?;
    let decode_samples = bench.speeds(generate, 1, repeats)?;
    let prefill_profile = bench.profile(usize::from(extras.profile), prompt)?;
    let decode_profile = bench.profile(if extras.profile { generate } else { 0 }, 1)?;
    let steps = bench.step_costs(&extras.step_rows, repeats)?;
    let device = bench.runner.device().to_string();
    let step_bytes = step_bytes(model, &bench.runner, options);
    drop(bench);

    let prefill_tps = median(&prefill_samples);
    let decode_tps = median(&decode_samples);
    let cpu = Some(Cpu::new(compute.settings().isa, compute.settings().threads))
        .filter(|cpu| cpu.to_string() == device);
    let bandwidth =
        decode_tps.and(cpu.as_ref()).map(|cpu| cpu.read_bandwidth(step_bytes as usize)).transpose()?;
    let int8_peak = prefill_tps.and(cpu.as_ref()).map(Cpu::int8_peak);
    let share = |tps: Option<f64>, each: f64, limit: Option<f64>| Some((tps? * each / limit?).min(1.0));
    Ok(BenchReport {
        device,
        prefill_tps,
        decode_tps,
        prefill_samples,
        decode_samples,
        bandwidth,
        bandwidth_share: share(decode_tps, step_bytes / options.sequences as f64, bandwidth),
        int8_peak,
        int8_share: share(prefill_tps, token_multiply_adds(model), int8_peak),
        prefill_profile,
        decode_profile,
        steps,
    })
}

/// Each test leaves the sequences at `depth`.
struct Bench {
    runner: Runner,
    sequences: Vec<Sequence>,
    depth: usize,
}

impl Bench {
    fn speeds(&mut self, steps: usize, tokens: usize, repeats: usize) -> Result<Vec<f64>, Error> {
        if steps * tokens == 0 {
            return Ok(Vec::new());
        }
        warm_up(|| {
            let start = Instant::now();
            self.advance(tokens, None)?;
            self.rewind();
            Ok(start.elapsed())
        })?;
        let run = |_| {
            let start = Instant::now();
            for _ in 0..steps {
                self.advance(tokens, None)?;
            }
            let speed = (steps * tokens * self.sequences.len()) as f64 / start.elapsed().as_secs_f64();
            self.rewind();
            Ok(speed)
        };
        (0..repeats).map(run).collect()
    }

    fn profile(&mut self, steps: usize, tokens: usize) -> Result<Vec<Operation>, Error> {
        let mut times = BTreeMap::new();
        for _ in 0..steps {
            self.advance(tokens, Some(&mut times))?;
        }
        self.rewind();
        let mut operations: Vec<_> =
            times.into_iter().map(|(name, seconds)| Operation { name, seconds }).collect();
        operations.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
        Ok(operations)
    }

    /// The sizes take turns with a step of one row, so that a change in the machine's speed spares the ratios.
    fn step_costs(&mut self, sizes: &[usize], repeats: usize) -> Result<Vec<StepCost>, Error> {
        let mut time = |rows: usize| {
            let tokens = self.tokens(rows);
            let start = Instant::now();
            self.runner.step(&mut [Feed {
                sequence: &mut self.sequences[0],
                tokens: &tokens,
                outputs: rows,
            }])?;
            let seconds = start.elapsed().as_secs_f64();
            self.rewind();
            Ok::<_, Error>(seconds)
        };
        let measure = |&rows: &usize| {
            time(rows)?;
            let mut seconds = Vec::new();
            let mut costs = Vec::new();
            for _ in 0..repeats {
                let one = time(1)?;
                let many = time(rows)?;
                seconds.push(many);
                costs.push(many / one);
            }
            let Some(seconds) = median(&seconds) else { return Ok(None) };
            Ok(median(&costs).map(|cost| StepCost { rows, seconds, cost }))
        };
        sizes.iter().map(measure).filter_map(Result::transpose).collect()
    }

    /// Adds `count` tokens to each sequence, and computes logits for the last.
    fn advance(&mut self, count: usize, mut times: Option<&mut BTreeMap<String, f64>>) -> Result<(), Error> {
        let each = (self.runner.limits().rows / self.sequences.len()).max(1);
        for done in (0..count).step_by(each) {
            let rows = each.min(count - done);
            let tokens = self.tokens(rows * self.sequences.len());
            let outputs = usize::from(done + rows == count);
            let feed = |(sequence, tokens)| Feed { sequence, tokens, outputs };
            let mut feeds: Vec<_> = self.sequences.iter_mut().zip(tokens.chunks(rows)).map(feed).collect();
            let Some(times) = &mut times else {
                self.runner.step(&mut feeds)?;
                continue;
            };
            for (name, time) in self.runner.profile(&mut feeds)? {
                *times.entry(name).or_default() += time.as_secs_f64();
            }
        }
        Ok(())
    }

    /// Arbitrary tokens, which change as the sequences grow.
    fn tokens(&self, count: usize) -> Vec<u32> {
        let first = self.sequences[0].len() * self.sequences.len();
        let token = |row: usize| (row.wrapping_mul(2_654_435_761) % self.runner.vocab_size()) as u32;
        (first..first + count).map(token).collect()
    }

    fn rewind(&mut self) {
        for sequence in &mut self.sequences {
            sequence.truncate(self.depth);
        }
    }
}

/// Repeats `run`, which returns its time, until it no longer gets faster.
fn warm_up(mut run: impl FnMut() -> Result<Duration, Error>) -> Result<(), Error> {
    let mut best = run()?;
    let mut spent = best;
    let mut steady_for = Duration::ZERO;
    while steady_for < STEADY_TIME && spent < LONGEST_WARM_UP {
        let took = run()?;
        spent += took;
        steady_for += took;
        if took.mul_f64(STEADY_GAIN) < best {
            best = took;
            steady_for = Duration::ZERO;
        }
    }
    Ok(())
}

/// The multiply-adds with quantized weights that each token of a prompt takes.
fn token_multiply_adds(model: &Model) -> f64 {
    let graph = model.graph().with_taps(&[]);
    let matmuls =
        graph.nodes().iter().filter(|node| node.rows == Rows::All).filter_map(|node| match &node.op {
            Op::Matmul { weight, .. } => Some((weight, 1.0)),
            Op::RoutedMatmul { route, weight, experts, .. } => {
                Some((weight, (graph.node(*route).width / 2) as f64 / *experts as f64))
            }
            _ => None,
        });
    let quantized = matmuls.filter(|(weight, _)| !weight.ty().is_float());
    quantized.fold(0.0, |sum, (weight, share)| sum + share * (weight.rows() * weight.columns()) as f64)
}

/// What the average decoding step must read: each multiplied weight, and the sequences' state.
fn step_bytes(model: &Model, runner: &Runner, options: BenchOptions) -> f64 {
    let graph = model.graph();
    let layout = runner.layout();
    let multiplied = graph.nodes().iter().map(|node| match &node.op {
        Op::Matmul { weight, .. } => weight.bytes().len() as f64,
        Op::RoutedMatmul { route, weight, experts, .. } => {
            // Each sequence is taken to choose its experts at random.
            let passed_over = 1.0 - (graph.node(*route).width / 2) as f64 / *experts as f64;
            weight.bytes().len() as f64 * (1.0 - passed_over.powi(options.sequences as i32))
        }
        _ => 0.0,
    });
    let length = options.depth + options.generate / 2;
    let kv_bytes = layout.kv_caches.iter().map(|cache| {
        cache.window.unwrap_or(length).min(length) / cache.stride * cache.entry_bytes(layout.kv_type)
    });
    let state = kv_bytes.sum::<usize>() + 4 * layout.recurrent_states.iter().sum::<usize>();
    multiplied.sum::<f64>() + (options.sequences * state) as f64
}

fn median(samples: &[f64]) -> Option<f64> {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    Some((sorted.get(sorted.len().checked_sub(1)? / 2)? + sorted[sorted.len() / 2]) / 2.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_warm_up_lasts_until_runs_stop_gaining_and_no_longer() {
        let cases: [(&str, &[u64], usize); 4] = [
            ("steady at once", &[100], 5),
            ("a clock that rises", &[300, 200, 200, 150, 100], 9),
            ("a slow run among steady ones", &[100, 300, 100], 3),
            ("a run too long to repeat", &[5000], 1),
        ];
        for (why, milliseconds, want) in cases {
            let mut runs = 0;
            let run = || {
                runs += 1;
                Ok(Duration::from_millis(milliseconds[runs.min(milliseconds.len()) - 1]))
            };
            warm_up(run).unwrap();
            assert_eq!(runs, want, "{why}");
        }
    }

    #[test]
    fn the_median_of_an_even_count_is_between_the_middle_two() {
        assert_eq!(
            [median(&[]), median(&[3.0, 9.0, 1.0]), median(&[4.0, 1.0, 9.0, 2.0])],
            [None, Some(3.0), Some(3.0)]
        );
    }
}
