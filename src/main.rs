//! The command line: parse, call, print.

mod commands;
mod failure;
mod input;
mod model_args;
mod output;
mod progress;

use std::io::IsTerminal;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use tracing_subscriber::EnvFilter;

use crate::failure::Outcome;

/// Converts Hugging Face checkpoints to quantized GGUF, and runs and serves them.
#[derive(Parser)]
#[command(version, after_help = "Example:\n  hf2q serve HuggingFaceTB/SmolLM2-135M-Instruct")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Convert(commands::convert::Args),
    Serve(commands::serve::Args),
    Generate(commands::generate::Args),
    Info(commands::info::Args),
    Diff(commands::diff::Args),
    GgufPatch(commands::patch::Args),
    Eval(commands::eval::Args),
    Parity(commands::parity::Args),
    Bench(commands::bench::Args),
}

fn run(command: Command) -> Outcome {
    match command {
        Command::Convert(args) => commands::convert::run(&args),
        Command::Serve(args) => commands::serve::run(&args),
        Command::Generate(args) => commands::generate::run(&args),
        Command::Info(args) => commands::info::run(&args),
        Command::Diff(args) => commands::diff::run(&args),
        Command::GgufPatch(args) => commands::patch::run(&args),
        Command::Eval(args) => commands::eval::run(&args),
        Command::Parity(args) => commands::parity::run(&args),
        Command::Bench(args) => commands::bench::run(&args),
    }
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    start_logging();
    run(cli.command).unwrap_or_else(failure::Failure::report)
}

/// Logs our own notices, and nothing from libraries, unless `RUST_LOG` says otherwise.
fn start_logging() {
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| EnvFilter::new("hf2q=info"));
    let colour =
        std::io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    let logger = tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr);
    logger.with_ansi(colour).with_target(false).without_time().init();
}
