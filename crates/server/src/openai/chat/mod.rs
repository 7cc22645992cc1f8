//! `/v1/chat/completions`.

mod message;
mod tools;

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use hf2q_engine::{Conversation, Message, Prompt, Role};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use self::message::Written;
pub(crate) use self::message::spell_scores;
use self::tools::ChatToolChoice;
pub(crate) use self::tools::{ChatCall, ChatTool};
use super::ChoiceFields;
use super::choices::{Choices, PerPrompt, check_logprobs};
use crate::body::JsonBody;
use crate::content::Content;
use crate::error::ApiError;
use crate::format::Verbosity;
use crate::images::RequestImages;
use crate::options::{self, GenerationOptions};
use crate::progress::PromptProgress;
use crate::reply;
use crate::service::{Asked, Service};
use crate::toolbox::Toolbox;
use crate::unsupported::{Unsupported, has_only, is_empty, never};

const UNSUPPORTED: &[Unsupported] = &[
    ("functions", "the older form of `tools`", is_empty),
    ("function_call", "the older form of `tool_choice`", |choice| choice == "none" || choice == "auto"),
    ("modalities", "output other than text", |list| has_only(list, "text")),
    ("audio", "audio output", is_empty),
    ("moderation", "moderation", never),
    ("web_search_options", "web search", never),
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
    verbosity: Option<Verbosity>,
    #[serde(default)]
    logprobs: bool,
    top_logprobs: Option<usize>,
    add_generation_prompt: Option<bool>,
    /// Whether the reply goes on from a last message that is the assistant's. By default it does.
    continue_final_message: Option<bool>,
}

/// What other servers add to a reply on request.
#[derive(Deserialize, JsonSchema)]
pub(super) struct ReportFields {
    /// As in vLLM, the reply has `prompt_token_ids`, and each choice its `token_ids`.
    #[serde(default)]
    return_token_ids: bool,
    /// As in llama.cpp, a stream has chunks with `prompt_progress` during prefill.
    #[serde(default)]
    return_progress: bool,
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
    name: Option<String>,
    refusal: Option<String>,
    /// Refused, as `audio` is.
    function_call: Option<Value>,
    audio: Option<Value>,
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

pub(crate) fn read(body: &JsonBody, options: &mut GenerationOptions) -> Result<(Asked, Toolbox), ApiError> {
    body.refuse(UNSUPPORTED)?;
    let fields: ChatFields = body.parse()?;
    let mut common: ChoiceFields = body.parse()?;
    let top_logprobs = check_logprobs(fields.top_logprobs, "top_logprobs")?;
    let logprobs = top_logprobs.filter(|&top| top > 0).or(fields.logprobs.then_some(0));
    let mut images = RequestImages::default();
    let mut toolbox = Toolbox::default();
    let prompt = Prompt::Chat(fields.conversation(&mut images, &mut toolbox)?);
    let mut request = options.request(prompt, common.limit(), common.response_format.take())?;
    request.logprobs = logprobs;
    Ok((Asked { images, ..request.into() }, toolbox))
}

pub(super) async fn answer(
    State(service): State<Arc<Service>>,
    body: JsonBody,
) -> Result<Response, ApiError> {
    let mut options = GenerationOptions::read(&body)?;
    let (asked, toolbox) = read(&body, &mut options)?;
    let common: ChoiceFields = body.parse()?;
    let ReportFields { return_token_ids, return_progress } = body.parse()?;
    drop(body);

    let generator = service.generator(options.model.as_deref()).await?;
    let request = generator.prepare(asked, "messages").await?;
    let written = Written::new(request.logprobs.is_some(), return_token_ids, toolbox);
    let count = common.n.unwrap_or(1);
    let accepted = generator.submit(request, count, "messages").await?;
    let mut writer = Choices::new(
        &generator.id,
        vec![written; count],
        PerPrompt { made: count, shown: count },
        common.streams_usage(),
    );
    writer.prompt_token_ids = return_token_ids.then(|| accepted.prompt.to_vec());
    writer.progress = (return_progress && options.stream).then(|| PromptProgress::new(accepted.prompt.len()));
    reply::answer(writer, accepted.events, options.stream).await
}

impl ChatFields {
    fn conversation(
        self,
        images: &mut RequestImages,
        toolbox: &mut Toolbox,
    ) -> Result<Conversation, ApiError> {
        let mut messages = Vec::new();
        for (index, message) in self.messages.into_iter().enumerate() {
            messages.push(message.read(&format!("messages[{index}]"), images)?);
        }
        let last =
            messages.last().ok_or_else(|| ApiError::invalid("messages", "it needs at least one message"))?;
        let may_continue = self.continue_final_message.unwrap_or(self.add_generation_prompt.is_none());
        let continues = may_continue && last.role == Role::Assistant && last.calls.is_empty();
        for (index, tool) in self.tools.into_iter().enumerate() {
            tool.offer(toolbox, &format!("tools[{index}]"))?;
        }
        let mut conversation = Conversation {
            tool_choice: tools::choose(toolbox, self.tool_choice),
            tools: toolbox.take_tools(),
            single_call: self.parallel_tool_calls == Some(false),
            effort: options::effort(self.reasoning_effort.as_deref(), "reasoning_effort")?,
            continues,
            omits_header: self.add_generation_prompt == Some(false) && !continues,
            ..Conversation::new(messages)
        };
        if let Some(instruction) = self.verbosity.and_then(Verbosity::instruction) {
            conversation.instruct(instruction);
        }
        Ok(conversation)
    }
}

impl ChatMessage {
    fn read(self, path: &str, images: &mut RequestImages) -> Result<Message, ApiError> {
        let field = |name: &str| format!("{path}.{name}");
        if self.function_call.is_some() {
            return Err(ApiError::unsupported(&field("function_call"), "the older form of `tool_calls`"));
        } else if self.audio.is_some() {
            return Err(ApiError::unsupported(&field("audio"), "a stored audio reply"));
        }
        let role = Role::from(self.role);
        let content = match self.content {
            Some(content) => content.text(&field("content"), (role != Role::Assistant).then_some(images))?,
            None if matches!(role, Role::Assistant | Role::Tool) => String::new(),
            None => return Err(ApiError::missing(&field("content"))),
        };
        let mut message = Message {
            reasoning: self.reasoning_content.or(self.reasoning).unwrap_or_default(),
            call_id: self.tool_call_id.unwrap_or_default(),
            name: self.name.unwrap_or_default(),
            ..Message::new(role, content)
        };
        message.append(&self.refusal.unwrap_or_default());
        if role == Role::Assistant {
            for (index, call) in self.tool_calls.into_iter().flatten().enumerate() {
                message.calls.push(call.read(&field(&format!("tool_calls[{index}]")))?);
            }
        }
        Ok(message)
    }
}
