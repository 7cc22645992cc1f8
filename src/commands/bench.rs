//! `hf2q bench`.

mod sweep;

use std::process::ExitCode;

use hf2q_engine::{Compute, MAX_CONTEXT, STEP_ROWS, Settings};
use hf2q_library::InputKind;
use hf2q_measure::bench::{self, BenchOptions, BenchReport, Extras, Operation, StepCost};

use crate::failure::{CommandError, CommandResult};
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

    /// Also show the time that each kind of operation takes
    #[arg(long)]
    profile: bool,

    /// Also time steps of this many rows, each with its logits, against a step of one
    #[arg(long, value_name = "N,N", value_delimiter = ',', value_parser = count(1..=STEP_ROWS))]
    rows: Vec<usize>,

    /// On any GPU, take the kernels that a Mac decodes with: no int8 dot products, and weights in the file's layout
    #[arg(long, conflicts_with = "block_sizes")]
    mac_kernels: bool,

    /// Print one JSON value
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    sweep: sweep::Args,

    #[command(flatten)]
    model: ModelArgs,
}

pub fn run(args: &Args) -> CommandResult {
    if args.sweep.is_asked() {
        return args.sweep.run(&args.model, args.decode_tokens, args.json);
    }
    let &Args { prompt_tokens: prompt, decode_tokens: generate, depth, sequences, repeats, .. } = args;
    if prompt == 0 && generate == 0 && args.rows.is_empty() {
        return Err(CommandError::usage("-p 0 and -n 0 leave nothing to measure: raise one of them"));
    }
    let compute = Compute::open(Settings { mac_kernels: args.mac_kernels, ..args.model.compute_settings() })?;
    let opened = args.model.open_on(compute, InputKind::TokenIds)?;
    let options = BenchOptions { prompt, generate, depth, sequences, repeats };
    let extras = Extras { profile: args.profile, step_rows: args.rows.clone() };
    let report = bench::run_with(&opened.model, &opened.compute, options, &extras)?;
    if args.json {
        output::json(&report)?;
        return Ok(ExitCode::SUCCESS);
    }
    output::line(format!("{} on {}", opened.id, report.device))?;
    print(&report, options)
}

fn print(report: &BenchReport, BenchOptions { prompt, generate, .. }: BenchOptions) -> CommandResult {
    let tests = [
        ("prefill", prompt, report.prefill_tps, &report.prefill_samples, &report.prefill_profile),
        ("decode", generate, report.decode_tps, &report.decode_samples, &report.decode_profile),
    ];
    for (name, tokens, median, samples, profile) in tests {
        let Some(median) = median else { continue };
        let [lowest, highest] = [f64::min, f64::max].map(|pick| samples.iter().copied().fold(median, pick));
        output::line(format!(
            "{name:<7} {tokens:>6}  {median:>10.2} tokens/s  ({lowest:.2} to {highest:.2})"
        ))?;
        let whole: f64 = profile.iter().map(|operation| operation.seconds).sum();
        for Operation { name, seconds } in profile {
            output::line(format!("  {:>5.1}%  {:>10.2} ms  {name}", 100.0 * seconds / whole, 1e3 * seconds))?;
        }
    }
    for StepCost { rows, seconds, cost } in &report.steps {
        output::line(format!("a step of {rows:>4}  {:>10.2} ms  {cost:.2}× a step of one", 1e3 * seconds))?;
    }
    let limits = [
        ("prefill multiplies", report.int8_share, report.int8_peak, "G int8 multiply-adds a second"),
        ("decoding reads", report.bandwidth_share, report.bandwidth, "GB a second"),
    ];
    for (work, share, limit, unit) in limits {
        let Some((share, limit)) = share.zip(limit) else { continue };
        output::line(format!("{work} at {:.0}% of this machine's {:.1} {unit}", 100.0 * share, limit / 1e9))?;
    }
    Ok(ExitCode::SUCCESS)
}
