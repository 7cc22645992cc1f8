//! Times prefill and decoding as `llama-bench` does: arbitrary tokens, no sampling, one run to warm
//! up, and each test starting from the same depth.

use std::time::Instant;

use hf2q_cpu::Cpu;
use hf2q_graph::Op;
use hf2q_state::Sequence;
use serde::Serialize;

use crate::{Compute, Error, Feed, Model, Runner, STEP_ROWS, Workload};

/// Lengths are for each sequence. A test of length 0 is left out.
#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub prompt: usize,
    pub generate: usize,
    /// Tokens that are already in the state.
    pub depth: usize,
    pub sequences: usize,
    pub repeats: usize,
}

/// Speeds are tokens a second, summed over the sequences.
#[derive(Clone, Debug, Serialize)]
pub struct Report {
    pub device: String,
    /// The median of `prefill_samples`.
    pub prefill_tps: Option<f64>,
    pub decode_tps: Option<f64>,
    pub prefill_samples: Vec<f64>,
    pub decode_samples: Vec<f64>,
    /// On the CPU, the share of the memory's measured speed at which decoding read weights and state.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bandwidth_share: Option<f64>,
}

pub fn run(model: &Model, compute: &Compute, options: Options) -> Result<Report, Error> {
    let Options { prompt, generate, depth, sequences, repeats } = options;
    let length = Some(depth.saturating_add(prompt.max(generate)));
    let mut runner = Runner::new(model, compute, &Workload { length, ..Workload::generation(sequences) })?;
    let mut sequences: Vec<Sequence> = (0..sequences).map(|_| runner.pool().sequence()).collect();
    advance(&mut runner, &mut sequences, depth)?;
    sequences.iter_mut().for_each(Sequence::mark);

    let mut test = |steps: usize, tokens: usize| -> Result<Vec<f64>, Error> {
        let mut speeds = Vec::new();
        let runs = if steps * tokens == 0 { 0 } else { repeats + 1 };
        for run in 0..runs {
            let is_warm_up = run == 0;
            let start = Instant::now();
            for _ in 0..if is_warm_up { 1 } else { steps } {
                advance(&mut runner, &mut sequences, tokens)?;
            }
            if !is_warm_up {
                speeds.push((steps * tokens * sequences.len()) as f64 / start.elapsed().as_secs_f64());
            }
            sequences.iter_mut().for_each(|sequence| sequence.truncate(depth));
        }
        Ok(speeds)
    };
    let (prefill_samples, decode_samples) = (test(1, prompt)?, test(generate, 1)?);

    let device = runner.device().to_string();
    let step_bytes = step_bytes(model, &runner, options);
    drop(runner);
    let cpu = Cpu::new(compute.settings.isa, compute.settings.threads);
    let decode_tps = median(&decode_samples);
    let share = |tps: f64| {
        Ok::<_, Error>(
            (tps / options.sequences as f64 * step_bytes / cpu.read_bandwidth(step_bytes as usize)?).min(1.0),
        )
    };
    let bandwidth_share = decode_tps.filter(|_| device == cpu.to_string()).map(share).transpose()?;
    let prefill_tps = median(&prefill_samples);
    Ok(Report { device, prefill_tps, decode_tps, prefill_samples, decode_samples, bandwidth_share })
}

/// Adds `count` tokens to each sequence, and computes logits for the last.
fn advance(runner: &mut Runner, sequences: &mut [Sequence], count: usize) -> Result<(), Error> {
    let each = (STEP_ROWS / sequences.len()).max(1);
    for done in (0..count).step_by(each) {
        let rows = each.min(count - done);
        let first = sequences[0].len() * sequences.len();
        let token = |row: usize| (row.wrapping_mul(2_654_435_761) % runner.vocab_size()) as u32;
        let tokens: Vec<u32> = (first..first + rows * sequences.len()).map(token).collect();
        let outputs = usize::from(done + rows == count);
        let feed = |(sequence, tokens)| Feed { sequence, tokens, outputs };
        runner.step(&mut sequences.iter_mut().zip(tokens.chunks(rows)).map(feed).collect::<Vec<_>>())?;
    }
    Ok(())
}

/// What the average decoding step must read: each multiplied weight, and the sequences' state.
fn step_bytes(model: &Model, runner: &Runner, options: Options) -> f64 {
    let (graph, layout) = (model.graph(), runner.layout());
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
    let logged = layout
        .logs
        .iter()
        .map(|log| log.window.unwrap_or(length).min(length) / log.stride * log.entry_bytes(layout.kv_type));
    let state = logged.sum::<usize>() + 4 * layout.folds.iter().sum::<usize>();
    multiplied.sum::<f64>() + (options.sequences * state) as f64
}

fn median(samples: &[f64]) -> Option<f64> {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    Some((sorted.get(sorted.len().checked_sub(1)? / 2)? + sorted[sorted.len() / 2]) / 2.0)
}

#[cfg(test)]
mod tests {
    use super::median;

    #[test]
    fn the_median_of_an_even_count_is_between_the_middle_two() {
        assert_eq!(
            [median(&[]), median(&[3.0, 9.0, 1.0]), median(&[4.0, 1.0, 9.0, 2.0])],
            [None, Some(3.0), Some(3.0)]
        );
    }
}
