//! OpenAI's Responses API. Nothing is stored, so each request carries its whole history.

mod builtin;
mod items;
mod reply;
mod tools;

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use hf2q_engine::{Conversation, Message, Prompt, Role};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use self::items::ItemHistory;
use self::reply::ResponseWriter;
use self::tools::{ResponsesTool, ResponsesToolChoice};
use crate::body::JsonBody;
use crate::error::{ApiError, OVERFLOW};
use crate::format::{ResponseFormat, Verbosity};
use crate::options::{self, GenerationOptions, Limit};
use crate::reply::EVENT_STREAM;
use crate::route::{ApiRoute, ReplyShape};
use crate::service::{Asked, Service};
use crate::toolbox::Toolbox;
use crate::trim::Trim;
use crate::unsupported::{Unsupported, has, is_empty, is_false, is_zero, never};

const LATER: &str = "a response that is fetched later";
const LOGPROBS: &str = "log probabilities outside Chat Completions";
const STORED: &str = "stored history, in place of the whole of it in `input`";
const UNSUPPORTED: &[Unsupported] = &[
    ("previous_response_id", STORED, is_empty),
    ("conversation", STORED, is_empty),
    ("prompt", "a stored prompt", is_empty),
    ("background", LATER, is_false),
    ("background_options", LATER, is_empty),
    ("top_logprobs", LOGPROBS, is_zero),
    ("include", LOGPROBS, |list| !has(list, "message.output_text.logprobs")),
    ("context_management", "compaction by the server", is_empty),
    ("moderation", "moderation", never),
    ("reasoning.mode", "another mode of reasoning", |mode| mode == "standard"),
    ("reasoning.experimental", "reasoning that goes on in the background", never),
];

pub(crate) fn routes() -> Vec<ApiRoute> {
    let response = ReplyShape::JsonOrStream(
        &[("id", "string"), ("status", "string"), ("output", "array"), ("usage", "object")],
        EVENT_STREAM,
    );
    vec![
        ApiRoute::post("/v1/responses", "OpenAI's Responses", answer, response)
            .reading::<ResponsesFields>()
            .reading::<GenerationOptions>(),
    ]
}

#[derive(Deserialize, JsonSchema)]
pub(crate) struct ResponsesFields {
    #[schemars(with = "items::ResponsesInput")]
    input: Value,
    instructions: Option<String>,
    /// Cut to the room that the prompt leaves.
    max_output_tokens: Option<Limit>,
    #[serde(default)]
    tools: Vec<ResponsesTool>,
    tool_choice: Option<ResponsesToolChoice>,
    parallel_tool_calls: Option<bool>,
    reasoning: Option<ReasoningConfig>,
    text: Option<TextConfig>,
    truncation: Option<Truncation>,
    prompt_cache_options: Option<PromptCacheOptions>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(expecting = "an object")]
struct ReasoningConfig {
    effort: Option<String>,
    /// The turns whose reasoning the model is shown. By default, as its template has it.
    context: Option<ReasoningContext>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum ReasoningContext {
    Auto,
    CurrentTurn,
    AllTurns,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(expecting = "an object")]
struct TextConfig {
    format: Option<ResponseFormat>,
    verbosity: Option<Verbosity>,
}

#[derive(Deserialize, JsonSchema, PartialEq)]
#[serde(rename_all = "lowercase")]
enum Truncation {
    /// The oldest turns are dropped from a prompt that is too long.
    Auto,
    Disabled,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object")]
struct PromptCacheOptions {
    /// Caches the prompt, and generates nothing.
    prewarm: Option<bool>,
}

pub(crate) fn read(body: &JsonBody, options: &mut GenerationOptions) -> Result<(Asked, Toolbox), ApiError> {
    body.refuse(UNSUPPORTED)?;
    let fields: ResponsesFields = body.parse()?;
    let reasoning = fields.reasoning.unwrap_or_default();
    let text = fields.text.unwrap_or_default();

    let mut history = ItemHistory { effort: reasoning.effort, format: text.format, ..ItemHistory::default() };
    if let Some(instructions) = fields.instructions.filter(|text| !text.is_empty()) {
        history.messages.push(Message::new(Role::System, instructions));
    }
    tools::offer(&mut history.toolbox, fields.tools, "tools")?;
    history.read(&fields.input)?;
    let ItemHistory { messages, images, mut toolbox, effort, format } = history;

    let mut conversation = Conversation {
        tool_choice: tools::choose(&mut toolbox, fields.tool_choice),
        tools: toolbox.take_tools(),
        single_call: fields.parallel_tool_calls == Some(false),
        effort: options::effort(effort.as_deref(), "reasoning.effort")?,
        ..Conversation::new(messages)
    };
    match reasoning.context {
        Some(ReasoningContext::CurrentTurn) => conversation.keep_reasoning(Some(1)),
        Some(ReasoningContext::AllTurns) => conversation.keep_reasoning(None),
        Some(ReasoningContext::Auto) | None => {}
    }
    if let Some(instruction) = text.verbosity.and_then(Verbosity::instruction) {
        conversation.instruct(instruction);
    }
    let prewarms = fields.prompt_cache_options.is_some_and(|options| options.prewarm == Some(true));
    let limit = if prewarms { Some(Limit::new(0)) } else { fields.max_output_tokens };
    let request = options.request(Prompt::Chat(conversation), limit, format)?;
    let trims = if fields.truncation == Some(Truncation::Auto) {
        vec![Trim::DropOldest { window: None }]
    } else {
        Vec::new()
    };
    Ok((Asked { request, images, trims }, toolbox))
}

async fn answer(State(service): State<Arc<Service>>, body: JsonBody) -> Result<Response, ApiError> {
    let mut options = GenerationOptions::read(&body)?;
    let (asked, toolbox) = read(&body, &mut options)?;
    let generator = service.generator(options.model.as_deref()).await?;
    let request = generator.prepare(asked, "input").await?;
    let writer = ResponseWriter::new(&generator.id, body, toolbox);
    match generator.submit(request, 1, "input").await {
        Ok(accepted) => crate::reply::answer(writer, accepted.events, options.stream).await,
        // Codex compacts only on this event, and takes a 400 for its own mistake.
        Err(error) if error.code == OVERFLOW && options.stream => {
            Ok(crate::reply::failed_stream(writer, error))
        }
        Err(error) => Err(error),
    }
}
