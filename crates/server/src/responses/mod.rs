//! OpenAI's Responses API. Nothing is stored, so each request carries its whole history.

mod items;
mod reply;
mod tools;

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use hf2q_engine::{Conversation, Message, Prompt, Request, Role};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use self::reply::ResponseWriter;
use self::tools::{ResponsesTool, ResponsesToolChoice, Toolbox};
use crate::body::JsonBody;
use crate::error::{ApiError, OVERFLOW};
use crate::images::Gallery;
use crate::options::{self, Format, Options, Unsupported, is_empty};
use crate::routes::{Answer, Route};
use crate::service::Service;

const STORED: &str = "stored history, in place of the whole of it in `input`";
const UNSUPPORTED: &[Unsupported] = &[
    ("previous_response_id", STORED, is_empty),
    ("conversation", STORED, is_empty),
    ("prompt", "a stored prompt", is_empty),
    ("background", "a response that is fetched later", |wanted| wanted == false),
    ("top_logprobs", "log probabilities outside Chat Completions", |top| top == 0),
];

pub(crate) fn routes() -> Vec<Route> {
    let response = Answer::JsonOrStream(&[
        ("id", "string"),
        ("status", "string"),
        ("output", "array"),
        ("usage", "object"),
    ]);
    vec![
        Route::post("/v1/responses", "OpenAI's Responses", answer, response)
            .reading::<ResponsesFields>()
            .reading::<Options>(),
    ]
}

#[derive(Deserialize, JsonSchema)]
pub(crate) struct ResponsesFields {
    #[schemars(with = "items::Input")]
    input: Value,
    instructions: Option<String>,
    /// Cut to the room that the prompt leaves.
    max_output_tokens: Option<usize>,
    #[serde(default)]
    tools: Vec<ResponsesTool>,
    tool_choice: Option<ResponsesToolChoice>,
    parallel_tool_calls: Option<bool>,
    reasoning: Option<ReasoningConfig>,
    text: Option<TextConfig>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object")]
struct ReasoningConfig {
    effort: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object")]
struct TextConfig {
    format: Option<Format>,
}

pub(crate) fn read(body: &JsonBody, options: &mut Options) -> Result<(Request, Gallery, Toolbox), ApiError> {
    let fields: ResponsesFields = body.parse()?;
    let mut toolbox = Toolbox::new(fields.tools)?;
    let instructions =
        fields.instructions.filter(|text| !text.is_empty()).map(|text| Message::new(Role::System, text));
    let mut gallery = Gallery::default();
    let messages: Vec<_> =
        instructions.into_iter().chain(items::messages(fields.input, &mut gallery)?).collect();
    let conversation = Conversation {
        tool_choice: toolbox.choose(fields.tool_choice),
        tools: std::mem::take(&mut toolbox.tools),
        single_call: fields.parallel_tool_calls == Some(false),
        effort: options::effort(
            fields.reasoning.and_then(|config| config.effort).as_deref(),
            "reasoning.effort",
        )?,
        ..Conversation::new(messages)
    };
    let format = fields.text.and_then(|text| text.format?.constraint());
    Ok((options.request(Prompt::Chat(conversation), fields.max_output_tokens, format)?, gallery, toolbox))
}

async fn answer(State(service): State<Arc<Service>>, body: JsonBody) -> Result<Response, ApiError> {
    options::refuse(&body, UNSUPPORTED)?;
    let mut options: Options = body.parse()?;
    let (request, gallery, toolbox) = read(&body, &mut options)?;
    let generator = service.generator(options.model.as_deref()).await?;
    let request = generator.with_images(request, gallery).await?;
    let writer = ResponseWriter::new(&generator.id, body, toolbox);
    match generator.submit(vec![request], 1, "input").await {
        Ok(accepted) => crate::reply::answer(writer, accepted.events, options.stream).await,
        // Codex compacts only on this event, and takes a 400 for its own mistake.
        Err(error) if error.code == OVERFLOW && options.stream => {
            Ok(crate::reply::failed_stream(writer, error))
        }
        Err(error) => Err(error),
    }
}
