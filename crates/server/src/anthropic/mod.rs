//! Anthropic's Messages API.

mod blocks;
mod reply;

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::Response;
use hf2q_engine::{Conversation, Message, Prompt, Request, Role, Tool, ToolChoice};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use self::blocks::{Blocks, Turn};
use self::reply::MessageWriter;
use crate::body::JsonBody;
use crate::error::ApiError;
use crate::images::Gallery;
use crate::options::{self, Format, Options};
use crate::routes::{Answer, Route};
use crate::service::Service;

pub(crate) const PATH: &str = "/v1/messages";

pub(crate) fn routes() -> Vec<Route> {
    let message = Answer::JsonOrStream(&[
        ("id", "string"),
        ("content", "array"),
        ("stop_reason", "string"),
        ("usage", "object"),
    ]);
    let routes = [
        Route::post(PATH, "Anthropic's Messages", answer, message),
        Route::post(
            "/v1/messages/count_tokens",
            "The length of such a prompt",
            count,
            Answer::Json(&[("input_tokens", "integer")]),
        ),
    ];
    routes.into_iter().map(|route| route.reading::<MessagesFields>().reading::<Options>()).collect()
}

#[derive(Deserialize, JsonSchema)]
struct MessagesFields {
    messages: Vec<Turn>,
    system: Option<Blocks>,
    /// Cut to the room that the prompt leaves.
    max_tokens: Option<usize>,
    #[serde(default)]
    tools: Vec<MessagesTool>,
    tool_choice: Option<MessagesToolChoice>,
    /// Without it, the model does not reason where its template has a switch.
    thinking: Option<Thinking>,
    output_config: Option<OutputConfig>,
    output_format: Option<Format>,
}

/// One without a schema is run by Anthropic's servers, and is left out.
#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object with `name` and `input_schema`")]
struct MessagesTool {
    #[serde(default)]
    name: String,
    description: Option<String>,
    input_schema: Option<Value>,
    strict: Option<bool>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object with a `type`")]
struct MessagesToolChoice {
    #[serde(rename = "type")]
    kind: ChoiceKind,
    name: Option<String>,
    disable_parallel_tool_use: Option<bool>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum ChoiceKind {
    Auto,
    Any,
    Tool,
    None,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object with a `type`")]
struct Thinking {
    /// Any but `disabled` turns it on.
    #[serde(rename = "type")]
    kind: String,
    budget_tokens: Option<usize>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(expecting = "an object")]
struct OutputConfig {
    effort: Option<String>,
    format: Option<Format>,
}

async fn answer(State(service): State<Arc<Service>>, body: JsonBody) -> Result<Response, ApiError> {
    let (options, request, gallery) = read(body)?;
    let generator = service.generator(options.model.as_deref()).await?;
    let request = generator.with_images(request, gallery).await?;
    let accepted = generator.submit(vec![request], 1, "messages").await?;
    crate::reply::answer(
        MessageWriter::new(&generator.id, accepted.prompts[0].len()),
        accepted.events,
        options.stream,
    )
    .await
}

async fn count(State(service): State<Arc<Service>>, body: JsonBody) -> Result<Json<Value>, ApiError> {
    let (options, request, gallery) = read(body)?;
    let generator = service.generator(options.model.as_deref()).await?;
    let request = generator.with_images(request, gallery).await?;
    let tokens = generator
        .ask("messages", move |engine| engine.tokenize_with_images(request.prompt, &request.images))
        .await?;
    Ok(Json(json!({"input_tokens": tokens.len()})))
}

fn read(body: JsonBody) -> Result<(Options, Request, Gallery), ApiError> {
    let (fields, mut options): (MessagesFields, Options) = (body.parse()?, body.parse()?);
    if fields.messages.is_empty() {
        return Err(ApiError::invalid("messages", "it needs at least one message"));
    }
    let system = fields.system.map(Blocks::system_text).transpose()?.filter(|text| !text.is_empty());
    let mut messages: Vec<_> = system.map(|text| Message::new(Role::System, text)).into_iter().collect();
    let mut gallery = Gallery::default();
    for (index, turn) in fields.messages.into_iter().enumerate() {
        turn.add_to(&mut messages, &format!("messages[{index}].content"), &mut gallery)?;
    }
    let own = fields.tools.into_iter().filter(|tool| tool.input_schema.is_some());
    let tools: Vec<_> = own
        .map(|tool| Tool::new(&tool.name, tool.description, tool.input_schema, tool.strict == Some(true)))
        .collect();
    options::check_tools(&tools)?;
    let single_call =
        fields.tool_choice.as_ref().is_some_and(|choice| choice.disable_parallel_tool_use == Some(true));
    let tool_choice = match fields.tool_choice.map(|choice| (choice.kind, choice.name)) {
        None | Some((ChoiceKind::Auto, _)) => ToolChoice::Auto,
        Some((ChoiceKind::Any, _)) => ToolChoice::Required,
        Some((ChoiceKind::Tool, name)) => {
            ToolChoice::Named(name.ok_or_else(|| ApiError::missing("tool_choice.name"))?)
        }
        Some((ChoiceKind::None, _)) => ToolChoice::None,
    };
    let (thinking, output) = (
        fields.thinking.filter(|thinking| thinking.kind != "disabled"),
        fields.output_config.unwrap_or_default(),
    );
    let conversation = Conversation {
        tools,
        tool_choice,
        single_call,
        thinking: Some(thinking.is_some()),
        effort: options::effort(output.effort.as_deref(), "output_config.effort")?,
        continues: messages.last().is_some_and(|last| last.role == Role::Assistant && last.calls.is_empty()),
        ..Conversation::new(messages)
    };
    let format = output.format.or(fields.output_format).and_then(Format::constraint);
    let mut request = options.request(Prompt::Chat(conversation), fields.max_tokens, format)?;
    request.reasoning_budget =
        thinking.and_then(|thinking| thinking.budget_tokens).or(request.reasoning_budget);
    Ok((options, request, gallery))
}
