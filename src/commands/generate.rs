//! `hf2q generate`.

use std::io::Write;
use std::process::ExitCode;

use hf2q_engine::{
    Conversation, EngineOptions, Event, FinishReason, Generation, Message, Piece, Prompt, Request, Role,
    Summary,
};
use hf2q_library::InputKind;
use serde_json::json;

use crate::answer_args::AnswerArgs;
use crate::failure::{CommandError, CommandResult};
use crate::{input, output};

/// Answer one prompt
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  hf2q generate HuggingFaceTB/SmolLM2-135M-Instruct --prompt 'Why is the sky blue?'"
)]
pub struct Args {
    #[command(flatten)]
    answer: AnswerArgs,
}

impl AnswerArgs {
    /// Reasoning is progress and not the result, so it goes to standard error.
    fn show_aside(&self, text: &str) {
        if !self.json {
            drop(std::io::stderr().write_all(text.as_bytes()));
        }
    }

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

pub fn run(Args { answer: args }: &Args) -> CommandResult {
    let shared = args.request()?;
    let request = Request { prompt: args.prompt()?, images: input::image_files(&args.image)?, ..shared };
    let input = if args.image.is_empty() { InputKind::Text } else { InputKind::Images };
    let engine = args.start(input, EngineOptions::default())?.model;
    let Generation { prompt, mut events, .. } = engine.submit(request)?;
    let mut reasoning = String::new();
    let mut text = String::new();
    let mut tokens = Vec::new();
    let summary = loop {
        match events.next().unwrap_or(Event::Failed(hf2q_engine::Failure::Stopped)) {
            Event::Token { id, .. } => tokens.push(id),
            Event::Piece(Piece::Reasoning(more)) => {
                args.show_aside(&more);
                reasoning += &more;
            }
            Event::Piece(Piece::Text(more)) => {
                if text.is_empty() && !reasoning.is_empty() {
                    args.show_aside("\n\n");
                }
                if !args.json {
                    output::text(&more)?;
                }
                text += &more;
            }
            Event::Finished(summary) => break summary,
            Event::Failed(failure) => return Err(failure.into()),
            _ => {}
        }
    };
    if args.json {
        output::json(&report(&text, &reasoning, &tokens, &prompt, &summary))?;
    } else {
        output::text(if text.ends_with('\n') { "" } else { "\n" })?;
        tracing::info!("{}", summary.describe());
    }
    if summary.reason == FinishReason::ContextFull {
        tracing::warn!(
            "the answer was cut where the context of {} tokens is full: raise --ctx",
            engine.context()
        );
    }
    Ok(ExitCode::SUCCESS)
}

fn report(
    text: &str,
    reasoning: &str,
    tokens: &[u32],
    prompt: &[u32],
    summary: &Summary,
) -> serde_json::Value {
    json!({
        "text": text,
        "reasoning": reasoning,
        "tokens": tokens,
        "prompt_tokens": prompt,
        "finish_reason": summary.reason.name(),
        "prefill_tps": prompt.len() as f64 / summary.time_to_first.as_secs_f64(),
        "decode_tps": summary.decode_rate(),
        "drafted": summary.drafted,
        "accepted": summary.accepted,
    })
}
