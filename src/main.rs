//! The command line: parse, call, print.

mod answer_args;
mod commands;
mod config;
mod failure;
mod input;
mod library_args;
mod llama_flags;
mod logging;
mod model_args;
mod output;
mod partner;
mod progress;
mod sampling_args;
mod server_args;
mod server_client;
mod server_partner;

use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::config::ConfigArgs;
use crate::failure::{CommandError, CommandResult};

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
    #[command(visible_alias = "run")]
    Chat(commands::chat::Args),
    Convert(commands::convert::Args),
    Publish(commands::publish::Args),
    Serve(commands::serve::Args),
    Launch(commands::launch::Args),
    Generate(commands::generate::Args),
    Pull(commands::pull::Args),
    List(commands::cache::ListArgs),
    Rm(commands::cache::RemoveArgs),
    Ps(commands::loaded::PsArgs),
    Stop(commands::loaded::StopArgs),
    #[command(visible_alias = "show")]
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
    let words = llama_flags::translate(&Cli::command(), std::env::args_os().collect())?;
    let arguments = config::parse(Cli::command(), words.clone())?;
    let Cli { command, config } = Cli::from_arg_matches(&arguments).map_err(CommandError::usage)?;
    match command {
        Command::Chat(args) => commands::chat::run(args, &Cli::command(), &words),
        Command::Convert(args) => commands::convert::run(&args),
        Command::Publish(args) => commands::publish::run(&args),
        Command::Serve(args) => commands::serve::run(&args),
        Command::Launch(args) => commands::launch::run(&args),
        Command::Generate(args) => commands::generate::run(&args),
        Command::Pull(args) => commands::pull::run(&args),
        Command::List(args) => commands::cache::list(&args),
        Command::Rm(args) => commands::cache::remove(&args),
        Command::Ps(args) => commands::loaded::ps(&args),
        Command::Stop(args) => commands::loaded::stop(&args),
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
    let status = run().unwrap_or_else(CommandError::report);
    // A server's pull may still be converting on another thread.
    hf2q_formats::atomic::remove_unfinished();
    status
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

    #[test]
    fn llama_cpps_flags_become_ours() {
        let translated = |line: &str| {
            let words = format!("hf2q {line}").split(' ').map(Into::into).collect();
            let words =
                llama_flags::translate(&Cli::command(), words).map_err(|error| error.message().to_owned())?;
            assert!(Cli::try_parse_from(&words).is_ok(), "{words:?}");
            Ok::<_, String>(words[1..].join(" ".as_ref()).into_string().unwrap())
        };
        for (theirs, ours) in [
            ("serve -m a.gguf -c 4096 -ngl 99 --api-key k", "serve --model=a.gguf --ctx=4096 --auth-token=k"),
            (
                "serve -hf o/m:Q4_0 --ctx-size=0 -ngl 0 --jinja -fa off",
                "serve --model=hf.co/o/m:Q4_0 --device=cpu",
            ),
            ("--config serve run -m a --temp 0", "--config serve run --model=a --temperature=0"),
            ("generate a -p -c --system -ngl", "generate a -p -c --system -ngl"),
            ("launch codex a -- -c x=1 -m y", "launch codex a -- -c x=1 -m y"),
        ] {
            assert_eq!(translated(theirs).as_deref(), Ok(ours));
        }
        for (theirs, words) in
            [("serve -ctk q8_0", "--kv-type"), ("serve -m", "needs a value"), ("serve -ngl x", "--device")]
        {
            assert!(translated(theirs).is_err_and(|message| message.contains(words)), "{theirs}");
        }
    }
}
