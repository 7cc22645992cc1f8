//! The command line: parse, call, print.

mod commands;
mod failure;
mod input;
mod logging;
mod model_args;
mod output;
mod progress;
mod server_args;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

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
    Launch(commands::launch::Args),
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
        Command::Launch(args) => commands::launch::run(&args),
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
    logging::start();
    run(cli.command).unwrap_or_else(failure::Failure::report)
}
