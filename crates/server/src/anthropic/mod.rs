//! Anthropic's Messages API.

mod blocks;
mod edits;
mod reply;
mod signature;
mod tools;
mod turns;

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::Response;
use hf2q_engine::{Conversation, Message, Prompt, Role, ToolChoice};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use self::blocks::Blocks;
use self::edits::ContextManagement;
use self::reply::MessageWriter;
use self::tools::MessagesTool;
use self::turns::{MessagesTurn, TurnHistory};
use crate::body::JsonBody;
use crate::error::ApiError;
use crate::format::ResponseFormat;
use crate::options::{self, GenerationOptions, Limit};
use crate::reply::EVENT_STREAM;
use crate::route::{ApiRoute, ReplyShape};
use crate::service::{Asked, Service};
use crate::unsupported::{Unsupported, is_empty, never};

pub(crate) const PATH: &str = "/v1/messages";

const UNSUPPORTED: &[Unsupported] = &[
    ("compaction", "compaction by the server", never),
    ("container", "a hosted container", is_empty),
    ("mcp_servers", "tools that the server would call", is_empty),
    ("resumption", "a token that resumes the turn", |resumption| resumption["type"] == "disabled"),
    ("thread", "stored history, in place of the whole of it in `messages`", never),
];

pub(crate) fn routes() -> Vec<ApiRoute> {
    let message = ReplyShape::JsonOrStream(
        &[("id", "string"), ("content", "array"), ("stop_reason", "string"), ("usage", "object")],
        EVENT_STREAM,
    );
    let routes = [
        ApiRoute::post(PATH, "Anthropic's Messages", answer, message),
        ApiRoute::post(
            "/v1/messages/count_tokens",
            "The length of such a prompt",
            count,
            ReplyShape::Json(&[("input_tokens", "integer")]),
        ),
    ];
    routes.into_iter().map(|route| route.reading::<MessagesFields>().reading::<GenerationOptions>()).collect()
}

#[derive(Deserialize, JsonSchema)]
pub(crate) struct MessagesFields {
    messages: Vec<MessagesTurn>,
    system: Option<Blocks>,
    /// Cut to the room that the prompt leaves.
    max_tokens: Option<Limit>,
    #[serde(default)]
    tools: Vec<MessagesTool>,
    tool_choice: Option<MessagesToolChoice>,
    /// Without it, the model does not reason where its template has a switch.
    thinking: Option<Thinking>,
    output_config: Option<OutputConfig>,
    output_format: Option<ResponseFormat>,
    context_management: Option<ContextManagement>,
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
    budget_tokens: Option<Limit>,
    /// With `omitted`, a block's signature carries its reasoning, and its text is empty.
    display: Option<String>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(expecting = "an object")]
struct OutputConfig {
    effort: Option<String>,
    format: Option<ResponseFormat>,
    task_budget: Option<TaskBudget>,
}

/// The model is told of it, and nothing enforces it.
#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object with a `total`")]
struct TaskBudget {
    total: u64,
    remaining: Option<u64>,
}

async fn answer(State(service): State<Arc<Service>>, body: JsonBody) -> Result<Response, ApiError> {
    let mut options = GenerationOptions::read(&body)?;
    let (asked, hides_reasoning) = read(&body, &mut options)?;
    drop(body);
    let generator = service.generator(options.model.as_deref()).await?;
    let request = generator.prepare(asked, "messages").await?;
    let accepted = generator.submit(request, 1, "messages").await?;
    let writer = MessageWriter::new(&generator.id, accepted.prompt.len(), hides_reasoning);
    crate::reply::answer(writer, accepted.events, options.stream).await
}

async fn count(State(service): State<Arc<Service>>, body: JsonBody) -> Result<Json<Value>, ApiError> {
    let mut options = GenerationOptions::read(&body)?;
    let (asked, _) = read(&body, &mut options)?;
    let tokens = service.reader(options.model.as_deref()).await?.tokenize(asked, "messages").await?;
    Ok(Json(json!({"input_tokens": tokens.len()})))
}

/// Also says whether the reply is to hide its reasoning.
pub(crate) fn read(body: &JsonBody, options: &mut GenerationOptions) -> Result<(Asked, bool), ApiError> {
    body.refuse(UNSUPPORTED)?;
    let fields: MessagesFields = body.parse()?;
    if fields.messages.is_empty() {
        return Err(ApiError::invalid("messages", "it needs at least one message"));
    }
    let output = fields.output_config.unwrap_or_default();
    let thinking = fields.thinking.filter(|thinking| thinking.kind != "disabled");

    let mut history = TurnHistory::default();
    let system = fields.system.as_ref().map(Blocks::system_text).transpose()?;
    if let Some(system) = system.filter(|text| !text.is_empty()) {
        history.messages.push(Message::new(Role::System, system));
    }
    for (index, tool) in fields.tools.into_iter().enumerate() {
        tool.offer(&mut history.toolbox, &format!("tools[{index}]"))?;
    }
    history.read(fields.messages)?;
    let TurnHistory { messages, images, mut toolbox, effort, .. } = history;

    let choice = fields.tool_choice;
    let mut conversation = Conversation {
        tools: toolbox.take_tools(),
        single_call: choice.as_ref().is_some_and(|choice| choice.disable_parallel_tool_use == Some(true)),
        tool_choice: choice.map(MessagesToolChoice::read).transpose()?.unwrap_or_default(),
        thinking: Some(thinking.is_some()),
        effort: options::effort(effort.or(output.effort).as_deref(), "output_config.effort")?,
        continues: messages.last().is_some_and(|last| last.role == Role::Assistant && last.calls.is_empty()),
        ..Conversation::new(messages)
    };
    if let Some(TaskBudget { total, remaining }) = output.task_budget {
        conversation.instruct(&format!("Finish this task within {} tokens.", remaining.unwrap_or(total)));
    }
    let trims = fields.context_management.unwrap_or_default().apply(&mut conversation)?;

    let format = output.format.or(fields.output_format);
    let mut request = options.request(Prompt::Chat(conversation), fields.max_tokens, format)?;
    if let Some(budget) = thinking.as_ref().and_then(|thinking| thinking.budget_tokens) {
        request.reasoning_budget = Some(budget.tokens());
    }
    let hides_reasoning = thinking.is_some_and(|thinking| thinking.display.as_deref() == Some("omitted"));
    Ok((Asked { request, images, trims }, hides_reasoning))
}

impl MessagesToolChoice {
    fn read(self) -> Result<ToolChoice, ApiError> {
        Ok(match self.kind {
            ChoiceKind::Auto => ToolChoice::Auto,
            ChoiceKind::Any => ToolChoice::Required,
            ChoiceKind::Tool => {
                ToolChoice::Named(self.name.ok_or_else(|| ApiError::missing("tool_choice.name"))?)
            }
            ChoiceKind::None => ToolChoice::None,
        })
    }
}
