//! `hf2q generate`.

use std::io::{IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use hf2q_engine::{
    ChatTemplate, Conversation, Engine, EngineOptions, Event, FinishReason, Generation, Message, Piece,
    Prompt, Request, Role, Sampling, Summary,
};
use serde_json::json;

use crate::failure::{Failure, Outcome};
use crate::model_args::{ModelArgs, count};
use crate::{input, output};

/// Answer one prompt
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  hf2q generate HuggingFaceTB/SmolLM2-135M-Instruct --prompt 'Why is the sky blue?'"
)]
pub struct Args {
    /// The prompt [default: standard input]
    #[arg(long, short, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,

    /// A PNG, JPEG, WebP or GIF file to put before the prompt; may be given several times
    #[arg(long, value_name = "FILE", conflicts_with = "text_only")]
    image: Vec<PathBuf>,

    /// A system message to put before the prompt
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,

    /// Continue the prompt as it is, with no chat template
    #[arg(long, conflicts_with_all = ["system", "chat_template"])]
    raw: bool,

    /// A Jinja chat template to use in place of the model's own
    #[arg(long, value_name = "FILE")]
    chat_template: Option<PathBuf>,

    /// The most tokens to generate [default: until the model ends or the context is full]
    #[arg(long, short = 'n', value_name = "N", value_parser = count(1..=u32::MAX as usize))]
    max_tokens: Option<usize>,

    /// Stop before this text; may be given several times
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,

    /// Print one JSON value
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    model: ModelArgs,

    #[command(flatten)]
    sampling: SamplingArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Sampling (by default, as the model recommends)")]
struct SamplingArgs {
    /// 0 always takes the likeliest token, and higher values take more chances
    #[arg(long, value_name = "T", allow_negative_numbers = true)]
    temperature: Option<f32>,

    /// Draw from the K likeliest tokens; 0 for all
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,

    /// Draw from the likeliest tokens that together hold this share of the probability
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    top_p: Option<f32>,

    /// Draw from the tokens that have at least this share of the likeliest one's probability
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    min_p: Option<f32>,

    /// Above 1, discourages the tokens of the prompt and the output
    #[arg(long, alias = "repeat-penalty", value_name = "X", allow_negative_numbers = true)]
    repetition_penalty: Option<f32>,

    /// Taken from the logit of each token in the output, from -2 to 2
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    presence_penalty: Option<f32>,

    /// Taken from a token's logit for each time that it is in the output, from -2 to 2
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    frequency_penalty: Option<f32>,

    /// The same seed gives the same text [default: random]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
}

impl SamplingArgs {
    fn checked(&self) -> Result<Sampling, Failure> {
        let sampling = Sampling {
            temperature: self.temperature,
            top_k: self.top_k,
            top_p: self.top_p,
            min_p: self.min_p,
            repetition_penalty: self.repetition_penalty,
            presence_penalty: self.presence_penalty,
            frequency_penalty: self.frequency_penalty,
            seed: self.seed,
        };
        sampling.check().map(|()| sampling).map_err(|error| {
            Failure::usage(format!(
                "--{} is {}, but must be {}",
                error.name.replace('_', "-"),
                error.value,
                error.range
            ))
        })
    }
}

impl Args {
    /// Reasoning is progress and not the result, so it goes to standard error.
    fn show_aside(&self, text: &str) {
        if !self.json {
            drop(std::io::stderr().write_all(text.as_bytes()));
        }
    }

    fn prompt(&self) -> Result<Prompt, Failure> {
        let text = match &self.prompt {
            Some(text) => text.clone(),
            None if std::io::stdin().is_terminal() => String::new(),
            None => input::read_text(std::io::stdin(), "standard input")?,
        };
        if self.prompt.is_none() && text.is_empty() && self.image.is_empty() {
            return Err(Failure::usage(
                "there is no prompt: give --prompt TEXT, or pipe it to standard input",
            ));
        }
        if self.raw {
            return Ok(Prompt::Text(text));
        }
        // The line break that `echo` or an editor adds is not part of the question.
        let content = if self.prompt.is_none() { text.trim_end_matches('\n').to_owned() } else { text };
        let system = self.system.as_ref().map(|text| Message::new(Role::System, text));
        Ok(Prompt::Chat(Conversation::new(
            system.into_iter().chain([Message::new(Role::User, content)]).collect(),
        )))
    }
}

pub fn run(args: &Args) -> Outcome {
    let sampling = args.sampling.checked()?;
    let (prompt, max_tokens, stop) = (args.prompt()?, args.max_tokens, args.stop.clone());
    let images = input::image_files(&args.image)?;
    let request = Request { prompt, images, max_tokens, sampling, stop, ..Request::default() };
    let template = args.chat_template.as_deref().map(ChatTemplate::from_file).transpose()?;
    let opened = args.model.open_for(!args.image.is_empty())?;
    if !args.image.is_empty() {
        opened.model.projector()?;
    }
    let engine = Engine::start(
        &opened.model,
        &opened.compute,
        EngineOptions {
            slots: 1,
            template,
            speculation: args.model.speculation(),
            ..EngineOptions::default()
        },
    )?;

    let Generation { prompt, mut events, .. } = engine.submit(request)?;
    let (mut reasoning, mut text, mut tokens) = (String::new(), String::new(), Vec::new());
    let summary = loop {
        match events.next().unwrap_or(Event::Failed(hf2q_engine::Failure::Stopped)) {
            Event::Token { id, .. } => tokens.push(id),
            Event::Piece(Piece::Reasoning(more)) => {
                args.show_aside(&more);
                reasoning += &more;
            }
            Event::Piece(Piece::Text(more)) => {
                args.show_aside(if text.is_empty() && !reasoning.is_empty() { "\n\n" } else { "" });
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
