//! `hf2q generate`.

use std::io::Write;
use std::process::ExitCode;

use hf2q_engine::{
    Conversation, EngineOptions, Event, FinishReason, Generation, Message, Piece, Prompt, Request, Role,
};
use hf2q_library::InputKind;
use serde_json::json;

use crate::answer_args::AnswerArgs;
use crate::failure::{CommandError, CommandResult};
use crate::model_args::optional_model;
use crate::partner::{ChatTurn, Ending, Figures, GLANCE, Partner, ReplyPart};
use crate::server_partner::ServerPartner;
use crate::{input, output};

/// Answer one prompt
#[derive(clap::Args)]
#[command(after_help = "Examples:
  hf2q generate HuggingFaceTB/SmolLM2-135M-Instruct --prompt 'Why is the sky blue?'
  hf2q generate --url http://127.0.0.1:8080 --prompt 'Why is the sky blue?'")]
#[command(mut_args(|arg| optional_model(arg, Some("url"))))]
pub struct Args {
    #[command(flatten)]
    answer: AnswerArgs,
}

/// An answer so far. Unless JSON is wanted, it is shown as it comes.
#[derive(Default)]
struct ShownAnswer {
    is_quiet: bool,
    reasoning: String,
    text: String,
}

impl ShownAnswer {
    /// Reasoning is progress and not the result, so it goes to standard error.
    fn show_aside(&self, text: &str) {
        if !self.is_quiet {
            drop(std::io::stderr().write_all(text.as_bytes()));
        }
    }

    fn add_reasoning(&mut self, more: &str) {
        self.show_aside(more);
        self.reasoning += more;
    }

    fn add_text(&mut self, more: &str) -> Result<(), CommandError> {
        if self.text.is_empty() && !more.is_empty() && !self.reasoning.is_empty() {
            self.show_aside("\n\n");
        }
        self.text += more;
        if self.is_quiet { Ok(()) } else { output::text(more) }
    }

    /// `summary` is the line for the log.
    fn end(&self, figures: &Figures, summary: &str) -> Result<(), CommandError> {
        if !self.is_quiet {
            output::text(if self.text.ends_with('\n') { "" } else { "\n" })?;
            tracing::info!("{summary}");
            return Ok(());
        }
        output::json(&json!({
            "text": self.text,
            "reasoning": self.reasoning,
            "tokens": figures.ids,
            "prompt_tokens": figures.prompt_ids,
            "finish_reason": if figures.was_cut { "length" } else { "stop" },
            "prefill_tps": figures.prompt as f64 / figures.seconds_to_first,
            "decode_tps": figures.speed,
            "drafted": figures.drafted,
            "accepted": figures.accepted,
        }))
    }
}

impl AnswerArgs {
    fn prompt(&self) -> Result<Prompt, CommandError> {
        let piped = input::piped_text()?;
        if self.prompt.is_none() && piped.is_empty() && self.image.is_empty() {
            return Err(CommandError::usage(
                "there is no prompt: give --prompt TEXT, or pipe it to standard input",
            ));
        }
        let given = self.prompt.as_deref().unwrap_or_default();
        if self.raw {
            return Ok(Prompt::Text(piped + given));
        }
        // The line break that `echo` or an editor adds is not part of the question.
        let mut question = Message::new(Role::User, piped.trim_end_matches('\n'));
        question.append(given);
        let system = self.system.as_ref().map(|text| Message::new(Role::System, text));
        Ok(Prompt::Chat(Conversation::new(system.into_iter().chain([question]).collect())))
    }
}

pub fn run(args: &Args) -> CommandResult {
    answer(&args.answer)
}

pub fn answer(args: &AnswerArgs) -> CommandResult {
    let shared = args.request()?;
    let request = Request { prompt: args.prompt()?, images: input::image_files(&args.image)?, ..shared };
    let shown = ShownAnswer { is_quiet: args.json, ..ShownAnswer::default() };
    match args.server()? {
        Some(mut server) => {
            server.wants_ids = args.json;
            ask_server(&server, &request, shown)?;
        }
        None => ask_model(args, request, shown)?,
    }
    Ok(ExitCode::SUCCESS)
}

fn ask_model(args: &AnswerArgs, request: Request, mut shown: ShownAnswer) -> Result<(), CommandError> {
    let input = if args.image.is_empty() { InputKind::Text } else { InputKind::Images };
    let engine = args.start(input, EngineOptions::default())?.model;
    let Generation { prompt, mut events, .. } = engine.submit(request)?;
    let mut ids = Vec::new();
    let summary = loop {
        match events.next().unwrap_or(Event::Failed(hf2q_engine::Failure::Stopped)) {
            Event::Token { id, .. } => ids.push(id),
            Event::Piece(Piece::Reasoning(more)) => shown.add_reasoning(&more),
            Event::Piece(Piece::Text(more)) => shown.add_text(&more)?,
            Event::Finished(summary) => break summary,
            Event::Failed(failure) => return Err(failure.into()),
            _ => {}
        }
    };
    shown.end(&Figures { ids, prompt_ids: prompt.to_vec(), ..Figures::of(&summary) }, &summary.describe())?;
    if summary.reason == FinishReason::ContextFull {
        tracing::warn!(
            "the answer was cut where the context of {} tokens is full: raise --ctx",
            engine.context()
        );
    }
    Ok(())
}

fn ask_server(server: &ServerPartner, request: &Request, mut shown: ShownAnswer) -> Result<(), CommandError> {
    let Prompt::Chat(conversation) = &request.prompt else {
        return Err(CommandError::usage("--raw cannot be used with --url"));
    };
    let mut turns: Vec<_> = conversation
        .messages
        .iter()
        .map(|message| ChatTurn::new(message.role, message.content.clone()))
        .collect();
    if let Some(question) = turns.last_mut() {
        question.images.clone_from(&request.images);
    }
    let mut reply = server.ask(&turns.iter().collect::<Vec<_>>(), request);
    loop {
        match reply() {
            None => std::thread::sleep(GLANCE),
            Some(ReplyPart::Reasoning(more)) => shown.add_reasoning(&more),
            Some(ReplyPart::Text(more)) => shown.add_text(&more)?,
            Some(ReplyPart::End(Ending::Whole(figures))) => return shown.end(&figures, &figures.to_string()),
            Some(ReplyPart::End(Ending::TooLong(message) | Ending::Failed(message))) => {
                return Err(CommandError::new(output::printable(&message)));
            }
            Some(ReplyPart::End(Ending::Stopped)) => return Err(CommandError::new("the answer was stopped")),
        }
    }
}
