//! `hf2q eval`.

use std::path::PathBuf;
use std::process::ExitCode;

use hf2q_engine::eval;
use indicatif::ProgressBar;

use crate::failure::Outcome;
use crate::model_args::{ModelArgs, count};
use crate::{input, output};

/// Measure perplexity on a text, and divergence from a base model
///
/// As in llama-perplexity, the text is cut into chunks of --ctx tokens (512 by default), and the
/// second half of each chunk is scored.
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  hf2q eval model-q4_k_m.gguf --text wiki.txt --base model-f16.gguf --chunks 20"
)]
pub struct Args {
    /// The text to score
    #[arg(long, value_name = "FILE")]
    text: PathBuf,

    /// A wider form of the same model, to measure KL divergence and top-1 agreement against
    #[arg(long, value_name = "MODEL")]
    base: Option<String>,

    /// How the base stores keys and values [default: as --kv-type]
    #[arg(long, value_name = "TYPE", requires = "base")]
    base_kv_type: Option<hf2q_engine::KvType>,

    /// Score only the first N chunks
    #[arg(long, value_name = "N", value_parser = count(1..=u32::MAX as usize))]
    chunks: Option<usize>,

    /// Print one JSON value
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    model: ModelArgs,
}

pub fn run(args: &Args) -> Outcome {
    let text = input::text_file(&args.text)?;
    let opened = args.model.open()?;
    let base = args.base.as_ref().map(|base| args.model.open_named(base, &opened.compute)).transpose()?;
    let base_compute = args.base_kv_type.map(|kv_type| opened.compute.storing(kv_type));
    let base = base.as_ref().map(|(model, _)| (model, base_compute.as_ref().unwrap_or(&opened.compute)));

    let bar = ProgressBar::no_length();
    let report = eval::run(
        &opened.model,
        base,
        &opened.compute,
        &text,
        args.chunks.unwrap_or(usize::MAX),
        |done, total| {
            bar.set_length(total as u64);
            bar.set_position(done as u64);
        },
    );
    bar.finish_and_clear();
    let report = report?;

    if args.json {
        output::json(&report)?;
        return Ok(ExitCode::SUCCESS);
    }
    output::line(format!("scored           {} tokens in {} chunks", report.scored_tokens, report.chunks))?;
    output::line(format!("perplexity       {:.4}", report.perplexity))?;
    if let Some(divergence) = report.divergence {
        output::line(format!("base perplexity  {:.4}", divergence.base_perplexity))?;
        output::line(format!(
            "KL divergence    {:.6} mean, {:.6} at the 99th percentile",
            divergence.kl_mean, divergence.kl_p99
        ))?;
        output::line(format!("top-1 agreement  {:.2}%", 100.0 * divergence.top1_agreement))?;
    }
    Ok(ExitCode::SUCCESS)
}
