//! `hf2q convert`.

use std::path::PathBuf;
use std::process::ExitCode;

use hf2q_convert::{ConvertOptions, ModelName, Preset, Workers};
use hf2q_engine::{Isa, MAX_THREADS};
use indicatif::HumanBytes;
use serde_json::json;

use super::info::{Listed, tensor_table};
use crate::failure::{Failure, Outcome};
use crate::model_args::count;
use crate::{output, progress};

/// The status of a process that Ctrl-C has ended.
const INTERRUPTED: i32 = 130;

/// Convert a checkpoint to a GGUF file
///
/// The tensors are byte for byte those of llama.cpp's converter and llama-quantize.
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  hf2q convert HuggingFaceTB/SmolLM2-135M-Instruct --quant q4_k_m -o models/"
)]
#[command(group = clap::ArgGroup::new("source").required(true))]
pub struct Args {
    /// A checkpoint folder or a Hub name, with an optional preset (owner/name:q4_k_m)
    #[arg(group = "source")]
    model: Option<String>,

    /// The same as MODEL
    #[arg(long = "model", value_name = "MODEL", group = "source")]
    model_flag: Option<String>,

    /// A Hub name, even if a folder has the same name
    #[arg(long, value_name = "NAME", group = "source")]
    repo: Option<String>,

    /// f32, f16, bf16, q8_0, q6_k, q5_k_m, q4_k_m or q4_0 [default: q8_0]
    #[arg(long, short, value_name = "PRESET")]
    quant: Option<Preset>,

    /// The file to write, or a folder for it [default: NAME-PRESET.gguf]
    #[arg(long, short, value_name = "PATH")]
    output: Option<PathBuf>,

    /// A branch, tag or commit on the Hub [default: main]
    #[arg(long)]
    revision: Option<String>,

    /// Fill the model with seeded noise, to measure speed; MODEL may then be a config.json alone
    #[arg(long)]
    random_weights: bool,

    /// The number of layers, with --random-weights
    #[arg(long, value_name = "N", requires = "random_weights", value_parser = count(1..=1024))]
    layers: Option<usize>,

    /// Print each tensor's type and the file's size, without writing it or downloading weights
    #[arg(long)]
    dry_run: bool,

    /// Fail if the output exists
    #[arg(long)]
    no_clobber: bool,

    /// Threads to encode with [default: every core that the process may use]
    #[arg(long, short, value_name = "N", value_parser = count(1..=MAX_THREADS))]
    threads: Option<usize>,

    /// Caps the instruction set: portable, avx2, avx2-vnni, avx512 or avx512-vnni
    #[arg(long, value_name = "NAME")]
    isa: Option<Isa>,

    /// Print one JSON value
    #[arg(long)]
    json: bool,
}

/// Gives a fault in the command line its own status.
pub fn failure(error: hf2q_convert::Error) -> Failure {
    if error.is_usage() { Failure::usage(error) } else { Failure::new(error) }
}

pub fn run(args: &Args) -> Outcome {
    let model = match args.model.as_ref().or(args.model_flag.as_ref()) {
        Some(model) => ModelName::parse(model),
        None => ModelName::on_hub(args.repo.as_deref().unwrap_or_default()),
    };
    let options = ConvertOptions {
        preset: args.quant,
        output: args.output.clone(),
        revision: args.revision.clone(),
        random_weights: args.random_weights,
        layers: args.layers,
        dry_run: args.dry_run,
        no_clobber: args.no_clobber,
        workers: Workers { threads: args.threads, isa: args.isa },
    };
    // This fails only where Ctrl-C is ignored, as in a script's background job, and then it must stay so.
    let _ = ctrlc::try_set_handler(|| {
        hf2q_formats::atomic::remove_unfinished();
        std::process::exit(INTERRUPTED);
    });
    let made = progress::shown(|report| hf2q_convert::convert(&model?, &options, report)).map_err(failure)?;

    let tensors: Vec<_> = made.tensors.iter().map(Listed::from).collect();
    let path = made.path.display();
    if args.json {
        let (path, preset) = (path.to_string(), made.preset.name());
        output::json(
            &json!({ "path": path, "written": !args.dry_run, "preset": preset, "bytes": made.bytes, "tensors": tensors }),
        )?;
    } else if args.dry_run {
        output::text(tensor_table(&tensors))?;
        output::line(format!("\nwould write {path}: {} bytes ({})", made.bytes, HumanBytes(made.bytes)))?;
    } else {
        tracing::info!("wrote {} tensors in {}, {}", tensors.len(), made.preset, HumanBytes(made.bytes));
        output::line(path)?;
    }
    Ok(ExitCode::SUCCESS)
}
