//! `/v1/completions`.

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use hf2q_engine::{Event, MAX_CHOICES, Piece, Prompt, Prompter, Scored, Scores};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::ChoiceFields;
use super::choices::{ChoiceWriter, Choices, PerPrompt, check_logprobs};
use crate::body::JsonBody;
use crate::error::ApiError;
use crate::options::{GenerationOptions, Limit};
use crate::reply::{self, LazyList};
use crate::service::{PromptReader, Service};
use crate::{cost, exchange};

/// OpenAI's default.
const COMPLETION_TOKENS: Limit = Limit::new(16);

#[derive(Deserialize, JsonSchema)]
pub(crate) struct CompletionFields {
    prompt: Prompts,
    /// The text after the completion, for a model that fills in the middle.
    suffix: Option<String>,
    /// Puts the prompt before the completion. With `logprobs`, its tokens are scored too.
    #[serde(default)]
    echo: bool,
    logprobs: Option<Logprobs>,
    /// Makes this many, and returns the `n` likeliest.
    best_of: Option<usize>,
    /// False puts no start token before a text.
    add_special_tokens: Option<bool>,
}

/// Some clients send Chat Completions' flag.
#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected an integer from 0 up")]
enum Logprobs {
    Count(usize),
    Flag(bool),
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged)]
enum OnePrompt {
    Text(String),
    Tokens(Vec<u32>),
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a string, an array of token ids, or an array of those")]
enum Prompts {
    One(OnePrompt),
    Batch(Vec<OnePrompt>),
}

pub(super) async fn answer(
    State(service): State<Arc<Service>>,
    body: JsonBody,
) -> Result<Response, ApiError> {
    let CompletionFields { prompt, suffix, echo, logprobs, best_of, add_special_tokens } = body.parse()?;
    let mut options = GenerationOptions::read(&body)?;
    let mut common: ChoiceFields = body.parse()?;
    drop(body);
    let logprobs = match logprobs {
        Some(Logprobs::Count(top)) => check_logprobs(Some(top), "logprobs")?,
        Some(Logprobs::Flag(true)) => Some(0),
        _ => None,
    };
    let shown = common.n.unwrap_or(1);
    let prompts = read_prompts(prompt, suffix).await?;
    let candidates = best_of.unwrap_or(shown);
    if shown == 0 || candidates.saturating_mul(prompts.len()) > MAX_CHOICES {
        return Err(ApiError::invalid(
            "n",
            format!("all prompts together take from 1 to {MAX_CHOICES} completions"),
        ));
    } else if candidates < shown || (candidates > shown && options.stream) {
        return Err(ApiError::invalid("best_of", "it must be at least `n`, and equal to it in a stream"));
    }
    let format = common.response_format.take();
    let mut shared =
        options.request(Prompt::default(), common.limit().or(Some(COMPLETION_TOKENS)), format)?;
    shared.logprobs = logprobs.or((candidates > shown).then_some(0));
    shared.scores_prompt = echo && logprobs.is_some();

    let generator = service.generator(options.model.as_deref()).await?;
    let echoed = if echo { prompts.clone() } else { vec![Prompt::default(); prompts.len()] };
    let spell = |prompter: &Prompter| {
        let text = |prompt| match prompt {
            Prompt::Text(text) | Prompt::Infill { prefix: text, .. } => Ok(text),
            other => prompter.detokenize(&prompter.tokenize(other)?),
        };
        echoed.into_iter().map(text).collect::<Result<Vec<_>, _>>()
    };
    let echoed = generator.ask("prompt", spell).await?;
    let echoed_bytes: usize = echoed.iter().map(String::len).sum();
    exchange::current().draw(cost::of_reply_text(echoed_bytes * candidates)).await?;
    let completion = |echo: String| Completion {
        echo: echo.into(),
        is_scored: logprobs.is_some(),
        ..Completion::default()
    };
    let choices = echoed.into_iter().flat_map(|echo| vec![completion(echo); candidates]);
    let writer = Choices::new(
        &generator.id,
        choices.collect(),
        PerPrompt { made: candidates, shown },
        common.streams_usage(),
    );
    let prompts = with_or_without_start(&generator, prompts, add_special_tokens).await?;
    let accepted = generator.submit_batch(shared, prompts, candidates, "prompt").await?;
    reply::answer(writer, accepted.events, options.stream).await
}

pub(crate) async fn prompts_of(reader: &PromptReader, body: &JsonBody) -> Result<Vec<Prompt>, ApiError> {
    let CompletionFields { prompt, suffix, add_special_tokens, .. } = body.parse()?;
    with_or_without_start(reader, read_prompts(prompt, suffix).await?, add_special_tokens).await
}

async fn with_or_without_start(
    reader: &PromptReader,
    prompts: Vec<Prompt>,
    add_special_tokens: Option<bool>,
) -> Result<Vec<Prompt>, ApiError> {
    if add_special_tokens != Some(false) {
        return Ok(prompts);
    }
    let bare = |prompter: &Prompter, prompt| match prompt {
        Prompt::Text(text) => Ok(Prompt::Tokens(prompter.tokenizer().encode_bare(&text)?)),
        other => Ok(other),
    };
    reader
        .ask("prompt", move |prompter| prompts.into_iter().map(|prompt| bare(prompter, prompt)).collect())
        .await
}

async fn read_prompts(prompts: Prompts, suffix: Option<String>) -> Result<Vec<Prompt>, ApiError> {
    let read = |prompt| match (prompt, suffix.clone().filter(|text| !text.is_empty())) {
        (OnePrompt::Text(text), None) => Ok(Prompt::Text(text)),
        (OnePrompt::Text(prefix), Some(suffix)) => Ok(Prompt::Infill { prefix, suffix }),
        (OnePrompt::Tokens(ids), None) => Ok(Prompt::Tokens(ids)),
        (OnePrompt::Tokens(_), Some(_)) => Err(ApiError::invalid("suffix", "it needs a prompt of text")),
    };
    match prompts {
        Prompts::One(prompt) => Ok(vec![read(prompt)?]),
        Prompts::Batch(prompts) if prompts.len() > MAX_CHOICES => {
            Err(ApiError::invalid("prompt", format!("it has more than {MAX_CHOICES} prompts. Send fewer")))
        }
        Prompts::Batch(prompts) => {
            exchange::current().draw(suffix.as_ref().map_or(0, String::len) * prompts.len()).await?;
            prompts.into_iter().map(read).collect()
        }
    }
}

#[derive(Clone, Default)]
struct Completion {
    /// What comes before the text, which a prompt's choices share.
    echo: Arc<str>,
    text: String,
    is_scored: bool,
    /// Those that no stream has carried.
    scores: Vec<PlacedScores>,
    characters: usize,
    scored_in_prompt: usize,
}

#[derive(Clone)]
struct PlacedScores {
    scores: Scores,
    /// The characters before the token.
    offset: usize,
}

#[derive(Serialize)]
struct CompletionChoice {
    text: String,
    logprobs: Option<CompletionLogprobs>,
}

#[derive(Serialize)]
struct CompletionLogprobs {
    tokens: LazyList<PlacedScores>,
    token_logprobs: LazyList<PlacedScores>,
    top_logprobs: LazyList<PlacedScores>,
    text_offset: LazyList<PlacedScores>,
}

/// Tokens are keys here, so those that hold a part of a character must differ. This is how OpenAI spells them.
fn spelled(scored: &Scored) -> String {
    match str::from_utf8(&scored.bytes) {
        Ok(text) => text.to_owned(),
        Err(_) => scored.bytes.iter().fold("bytes:".to_owned(), |text, byte| format!("{text}\\x{byte:02x}")),
    }
}

fn by_token(PlacedScores { scores, .. }: &PlacedScores) -> Value {
    let mut by_token = Map::new();
    for scored in scores.top.iter().chain([&scores.token]) {
        by_token.entry(spelled(scored)).or_insert(scored.logprob.into());
    }
    if scores.token.logprob.is_nan() { Value::Null } else { by_token.into() }
}

impl Completion {
    fn fields(&self, text: String, scores: Vec<PlacedScores>) -> CompletionChoice {
        let scores = Arc::new(scores);
        let logprobs = self.is_scored.then(|| CompletionLogprobs {
            tokens: LazyList(scores.clone(), |placed| spelled(&placed.scores.token).into()),
            token_logprobs: LazyList(scores.clone(), |placed| placed.scores.token.logprob.into()),
            top_logprobs: LazyList(scores.clone(), by_token),
            text_offset: LazyList(scores, |placed| placed.offset.into()),
        });
        CompletionChoice { text, logprobs }
    }

    fn add_scores(&mut self, scores: Scores) {
        let offset = self.characters;
        self.characters += scores.token.bytes.iter().filter(|&&byte| byte & 0xc0 != 0x80).count();
        self.scores.push(PlacedScores { scores, offset });
    }

    fn add_text(&mut self, text: String, is_streamed: bool) -> Option<CompletionChoice> {
        if !is_streamed {
            self.text += &text;
            return None;
        }
        let scores = std::mem::take(&mut self.scores);
        Some(self.fields(text, scores))
    }
}

impl ChoiceWriter for Completion {
    const ID_PREFIX: &str = "cmpl-";
    const OBJECTS: [&str; 2] = ["text_completion"; 2];

    type Fields = CompletionChoice;

    fn opening(&self) -> Option<CompletionChoice> {
        (!self.echo.is_empty()).then(|| self.fields(self.echo.to_string(), Vec::new()))
    }

    fn take(&mut self, event: Event, is_streamed: bool) -> Option<CompletionChoice> {
        match event {
            Event::PromptToken(scores) => {
                self.scored_in_prompt += 1;
                self.add_scores(scores);
            }
            Event::Token { scores: Some(scores), .. } => self.add_scores(scores),
            Event::Piece(Piece::Text(text)) => return self.add_text(text, is_streamed),
            Event::Finished(_) => return self.add_text(String::new(), is_streamed),
            _ => {}
        }
        None
    }

    fn whole(mut self) -> CompletionChoice {
        let scores = std::mem::take(&mut self.scores);
        self.fields(format!("{}{}", self.echo, self.text), scores)
    }

    fn merit(&self) -> f64 {
        let generated = &self.scores[self.scored_in_prompt..];
        let sum: f64 = generated.iter().map(|placed| f64::from(placed.scores.token.logprob)).sum();
        if generated.is_empty() { f64::NEG_INFINITY } else { sum / generated.len() as f64 }
    }
}
