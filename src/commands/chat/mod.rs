//! `hf2q chat`.

mod editor;
mod interrupt;
mod local;
mod markdown;
mod redraw;
mod saved;
mod screen;
mod session;
mod settings;
mod slash;
mod switch;
mod wrap;

use std::ffi::OsString;
use std::process::ExitCode;

use clap::FromArgMatches;
use serde_json::json;

use self::editor::{Editor, TypedEntry};
use self::session::ChatSession;
use crate::answer_args::AnswerArgs;
use crate::commands::generate;
use crate::failure::{CommandError, CommandResult};
use crate::model_args::optional_model;
use crate::partner::ChatTurn;
use crate::{config, output};

/// Talk with a model in the terminal
#[derive(clap::Args)]
#[command(after_help = "Examples:
  hf2q chat HuggingFaceTB/SmolLM2-135M-Instruct
  hf2q chat --url http://127.0.0.1:8080")]
#[command(mut_args(|arg| optional_model(arg, Some("url"))))]
pub struct Args {
    /// Do not keep what is typed [default: it is kept in ~/.local/state/hf2q/history]
    #[arg(long)]
    no_history: bool,

    #[command(flatten)]
    answer: AnswerArgs,

    /// Answer this and leave, as `generate` does
    #[arg(value_name = "PROMPT", conflicts_with = "prompt")]
    question: Vec<String>,
}

/// `words` are the command line that `cli` has read.
pub fn run(mut args: Args, cli: &clap::Command, words: &[OsString]) -> CommandResult {
    if !args.question.is_empty() {
        args.answer.prompt = Some(args.question.join(" "));
        return generate::answer(&args.answer);
    }
    let first_model = args.answer.model.name().map(str::to_owned);
    let args_for = |model: &str| {
        let matches = config::parse(cli.clone(), switch::words_for(words, first_model.as_deref(), model))?;
        let own = matches.subcommand().map_or(&matches, |(_, own)| own);
        AnswerArgs::from_arg_matches(own).map_err(CommandError::usage)
    };
    let mut first = args.answer.prompt.clone().map(TypedEntry::Message);
    let mut chat = ChatSession::start(args.answer)?;
    let mut editor = Editor::new(!args.no_history)?;
    if editor.is_typed() {
        interrupt::listen();
        chat.screen.note(&format!("Talking with {}. /? lists the commands.", chat.partner()?.name()));
    }
    let mut status = ExitCode::SUCCESS;
    loop {
        let done = match first.take().map_or_else(|| editor.read(), Ok)? {
            TypedEntry::End => break,
            TypedEntry::Message(text) => chat.say(text),
            TypedEntry::Command(name, _) if ["bye", "exit", "quit"].contains(&name.as_str()) => break,
            TypedEntry::Command(name, rest) => chat.obey(&name, &rest, &args_for),
        };
        match done {
            Err(failure) if failure.is_reader_leaving() => return Err(failure),
            // A person sees the fault and goes on. A script must learn of it.
            Err(failure) if editor.is_typed() => drop(failure.report()),
            Err(failure) => status = failure.report(),
            Ok(()) => {}
        }
    }
    if chat.args.json {
        let message =
            |turn: &ChatTurn| json!({"role": turn.role, "content": turn.text, "reasoning": turn.reasoning});
        output::json(
            &json!({"messages": chat.turns[chat.dropped..].iter().map(message).collect::<Vec<_>>()}),
        )?;
    }
    Ok(status)
}
