//! The command line: parse, call, print.

mod answer_args;
mod commands;
mod config;
mod failure;
mod input;
mod logging;
mod model_args;
mod output;
mod progress;
mod sampling_args;
mod server_args;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use crate::config::ConfigArgs;
use crate::failure::CommandResult;

/// Converts Hugging Face checkpoints to quantized GGUF, and runs and serves them.
#[derive(Parser)]
#[command(version, after_help = "Example:\n  hf2q chat HuggingFaceTB/SmolLM2-135M-Instruct")]
struct Cli {
    #[command(subcommand)]
    command: Command,

    #[command(flatten)]
    config: ConfigArgs,
}

#[derive(Subcommand)]
enum Command {
    Chat(commands::chat::Args),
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
    Cache(commands::cache::Args),
    Doctor(commands::doctor::Args),
    Setup(commands::setup::Args),
    Completions(commands::manual::Completions),
    Man(commands::manual::Man),
}

fn run() -> CommandResult {
    let Cli { command, config } =
        Cli::parse_from(config::complete(Cli::command(), std::env::args_os().collect())?);
    match command {
        Command::Chat(args) => commands::chat::run(&args),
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
        Command::Cache(args) => commands::cache::run(&args),
        Command::Doctor(args) => commands::doctor::run(&args, &config, &Cli::command()),
        Command::Setup(args) => commands::setup::run(&args, &config, &Cli::command()),
        Command::Completions(args) => commands::manual::completions(&args, Cli::command()),
        Command::Man(args) => commands::manual::man(&args, Cli::command()),
    }
}

fn main() -> ExitCode {
    logging::start();
    run().unwrap_or_else(failure::CommandError::report)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_help_has_an_example_that_parses() {
        fn check(command: &clap::Command) {
            let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
            let examples: Vec<_> = help.lines().filter(|line| line.starts_with("  hf2q ")).collect();
            assert!(!examples.is_empty(), "{} has no example", command.get_name());
            for example in examples {
                // A quoted text is one word, and a redirection is the shell's.
                let line = example
                    .split(" > ")
                    .next()
                    .unwrap()
                    .split('\'')
                    .step_by(2)
                    .collect::<Vec<_>>()
                    .join("text");
                assert!(Cli::try_parse_from(line.split_whitespace()).is_ok(), "{example}");
            }
            command.get_subcommands().for_each(check);
        }
        check(&Cli::command());
    }
}
