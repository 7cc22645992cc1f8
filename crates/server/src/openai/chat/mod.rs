//! `/v1/chat/completions`.

mod message;

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use hf2q_engine::{Conversation, Message, Prompt, Role, Tool, ToolCall, ToolChoice};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

use self::message::Written;
use super::ChoiceFields;
use super::choices::{Choices, check_logprobs};
use crate::body::JsonBody;
use crate::error::ApiError;
use crate::images::Gallery;
use crate::options::{self, Content, Format, Options, Unsupported, is_empty};
use crate::reply;
use crate::service::Service;

const UNSUPPORTED: &[Unsupported] = &[
    ("functions", "the older form of `tools`", is_empty),
    ("function_call", "the older form of `tool_choice`", |choice| choice == "none" || choice == "auto"),
    ("modalities", "output other than text", |list| {
        list.as_array().is_some_and(|list| list.iter().all(|m| m == "text"))
    }),
    ("audio", "audio output", is_empty),
    ("web_search_options", "web search", |_| false),
];

#[derive(Deserialize, JsonSchema)]
pub(crate) struct ChatFields {
    messages: Vec<ChatMessage>,
    #[serde(default)]
    tools: Vec<ChatTool>,
    tool_choice: Option<ChatToolChoice>,
    parallel_tool_calls: Option<bool>,
    /// none, minimal, low, medium, high, xhigh or max.
    reasoning_effort: Option<String>,
    #[serde(default)]
    logprobs: bool,
    top_logprobs: Option<usize>,
    add_generation_prompt: Option<bool>,
    /// Whether the reply goes on from a last message that is the assistant's. By default it does.
    continue_final_message: Option<bool>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object with `role` and `content`")]
struct ChatMessage {
    role: ChatRole,
    content: Option<Content>,
    reasoning_content: Option<String>,
    reasoning: Option<String>,
    tool_calls: Option<Vec<ChatCall>>,
    tool_call_id: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum ChatRole {
    System,
    Developer,
    User,
    Assistant,
    Tool,
}

impl From<ChatRole> for Role {
    fn from(role: ChatRole) -> Self {
        match role {
            ChatRole::System | ChatRole::Developer => Self::System,
            ChatRole::User => Self::User,
            ChatRole::Assistant => Self::Assistant,
            ChatRole::Tool => Self::Tool,
        }
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object with `id` and `function`")]
struct ChatCall {
    id: Option<String>,
    function: Called,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object with a `name`")]
struct Called {
    name: String,
    #[serde(default)]
    arguments: Value,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object with a `function`")]
struct ChatTool {
    /// `name`, `description`, `parameters` and `strict`.
    function: Map<String, Value>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected none, auto, required, or an object that names a function")]
enum ChatToolChoice {
    Mode(ToolMode),
    Named { function: Called },
    Allowed { allowed_tools: AllowedTools },
}

#[derive(Deserialize, JsonSchema)]
struct AllowedTools {
    mode: ToolMode,
    tools: Vec<ChatCall>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum ToolMode {
    None,
    Auto,
    Required,
}

impl From<ToolMode> for ToolChoice {
    fn from(mode: ToolMode) -> Self {
        match mode {
            ToolMode::None => Self::None,
            ToolMode::Auto => Self::Auto,
            ToolMode::Required => Self::Required,
        }
    }
}

pub(super) async fn answer(
    State(service): State<Arc<Service>>,
    body: JsonBody,
) -> Result<Response, ApiError> {
    options::refuse(&body, UNSUPPORTED)?;
    let (fields, mut options, mut common): (ChatFields, Options, ChoiceFields) =
        (body.parse()?, body.parse()?, body.parse()?);
    drop(body);
    let logprobs = check_logprobs(fields.top_logprobs, "top_logprobs")?
        .filter(|&top| top > 0)
        .or(fields.logprobs.then_some(0));
    let format = common.response_format.take().and_then(Format::constraint);
    let mut gallery = Gallery::default();
    let mut request =
        options.request(Prompt::Chat(fields.conversation(&mut gallery)?), common.limit(), format)?;
    request.logprobs = logprobs;

    let (generator, count) = (service.generator(options.model.as_deref()).await?, common.n.unwrap_or(1));
    let request = generator.with_images(request, gallery).await?;
    let accepted = generator.submit(vec![request], count, "messages").await?;
    let writer = Choices::new(
        &generator.id,
        vec![Written::new(logprobs.is_some()); count],
        [count; 2],
        common.streams_usage(),
    );
    reply::answer(writer, accepted.events, options.stream).await
}

impl ChatFields {
    pub fn conversation(self, gallery: &mut Gallery) -> Result<Conversation, ApiError> {
        let messages =
            self.messages.into_iter().enumerate().map(|(index, message)| message.read(index, gallery));
        let messages = messages.collect::<Result<Vec<_>, _>>()?;
        let last =
            messages.last().ok_or_else(|| ApiError::invalid("messages", "it needs at least one message"))?;
        let may_continue = self.continue_final_message.unwrap_or(self.add_generation_prompt.is_none());
        let continues = may_continue && last.role == Role::Assistant && last.calls.is_empty();
        let mut tools: Vec<_> =
            self.tools.into_iter().map(|tool| Tool::from_definition(tool.function)).collect();
        options::check_tools(&tools)?;
        let tool_choice = match self.tool_choice {
            None => ToolChoice::Auto,
            Some(ChatToolChoice::Mode(mode)) => mode.into(),
            Some(ChatToolChoice::Named { function }) => ToolChoice::Named(function.name),
            Some(ChatToolChoice::Allowed { allowed_tools: allowed }) => {
                tools.retain(|tool| allowed.tools.iter().any(|named| named.function.name == tool.name()));
                allowed.mode.into()
            }
        };
        Ok(Conversation {
            tools,
            tool_choice,
            single_call: self.parallel_tool_calls == Some(false),
            effort: options::effort(self.reasoning_effort.as_deref(), "reasoning_effort")?,
            continues,
            omits_header: self.add_generation_prompt == Some(false) && !continues,
            ..Conversation::new(messages)
        })
    }
}

impl ChatMessage {
    fn read(self, index: usize, gallery: &mut Gallery) -> Result<Message, ApiError> {
        let (role, path) = (Role::from(self.role), format!("messages[{index}].content"));
        let content = match self.content {
            Some(content) => content.text(&path, (role != Role::Assistant).then_some(gallery))?,
            None if matches!(role, Role::Assistant | Role::Tool) => String::new(),
            None => return Err(ApiError::missing(&path)),
        };
        let call = |ChatCall { id, function }| ToolCall {
            id: id.unwrap_or_default(),
            name: function.name,
            arguments: function.arguments,
        };
        Ok(Message {
            role,
            content,
            reasoning: self.reasoning_content.or(self.reasoning).unwrap_or_default(),
            calls: self
                .tool_calls
                .into_iter()
                .flatten()
                .filter(|_| role == Role::Assistant)
                .map(call)
                .collect(),
            call_id: self.tool_call_id.unwrap_or_default(),
        })
    }
}
