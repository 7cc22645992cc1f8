//! `hf2q bench`.

mod sweep;

use std::process::ExitCode;

use hf2q_engine::bench::{self, Options};
use hf2q_engine::{MAX_CONTEXT, STEP_ROWS};

use crate::failure::{Failure, Outcome};
use crate::model_args::{ModelArgs, count};
use crate::output;

/// Measure prefill and decoding speed, as llama-bench does
#[derive(clap::Args)]
#[command(after_help = "Example:\n  hf2q bench model.gguf -p 512 -n 128")]
pub struct Args {
    /// Tokens of prompt; 0 leaves that test out
    #[arg(short, long, value_name = "N", default_value_t = 512, value_parser = count(0..=MAX_CONTEXT))]
    prompt_tokens: usize,

    /// Tokens to decode; 0 leaves that test out
    #[arg(short = 'n', long, value_name = "N", default_value_t = 128, value_parser = count(0..=MAX_CONTEXT))]
    decode_tokens: usize,

    /// Tokens already in the state when each test starts
    #[arg(short, long, default_value_t = 0, value_parser = count(0..=MAX_CONTEXT))]
    depth: usize,

    /// Sequences that run together; speeds are summed over them
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = count(1..=STEP_ROWS))]
    sequences: usize,

    /// Timed runs of each test, of which the median is reported
    #[arg(short, long, default_value_t = 5, value_parser = count(1..=10_000))]
    repeats: usize,

    /// Print one JSON value
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    sweep: sweep::Args,

    #[command(flatten)]
    model: ModelArgs,
}

pub fn run(args: &Args) -> Outcome {
    if args.sweep.is_asked() {
        return args.sweep.run(&args.model, args.decode_tokens, args.json);
    }
    let &Args { prompt_tokens: prompt, decode_tokens: generate, depth, sequences, repeats, .. } = args;
    if prompt == 0 && generate == 0 {
        return Err(Failure::usage("-p 0 and -n 0 leave nothing to measure: raise one of them"));
    }
    let opened = args.model.open()?;
    let report =
        bench::run(&opened.model, &opened.compute, Options { prompt, generate, depth, sequences, repeats })?;
    if args.json {
        output::json(&report)?;
        return Ok(ExitCode::SUCCESS);
    }
    output::line(format!("{} on {}", opened.id, report.device))?;
    let tests = [
        ("prefill", prompt, report.prefill_tps, &report.prefill_samples),
        ("decode", generate, report.decode_tps, &report.decode_samples),
    ];
    for (name, tokens, median, samples) in tests {
        let Some(median) = median else { continue };
        let [lowest, highest] = [f64::min, f64::max].map(|pick| samples.iter().copied().fold(median, pick));
        output::line(format!(
            "{name:<7} {tokens:>6}  {median:>10.2} tokens/s  ({lowest:.2} to {highest:.2})"
        ))?;
    }
    if let Some(share) = report.bandwidth_share {
        output::line(format!("decoding reads at {:.0}% of the memory's speed", 100.0 * share))?;
    }
    Ok(ExitCode::SUCCESS)
}
