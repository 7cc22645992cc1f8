//! The `messages` of a chat request.

use hf2q_text::{Chat, Message, Role};
use serde::Deserialize;
use serde_json::Value;

use super::options::is_empty;
use crate::body::JsonBody;
use crate::error::ApiError;

#[derive(Deserialize)]
struct ChatFields {
    messages: Option<Vec<WireMessage>>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object with `role` and `content`")]
struct WireMessage {
    role: String,
    content: Option<Content>,
    #[serde(default)]
    tool_calls: Value,
    #[serde(default)]
    function_call: Value,
}

#[derive(Deserialize)]
#[serde(
    untagged,
    expecting = "expected a string, or an array of parts such as {\"type\": \"text\", \"text\": \"Hello\"}"
)]
enum Content {
    Text(String),
    Parts(Vec<Part>),
}

#[derive(Deserialize)]
struct Part {
    #[serde(rename = "type")]
    kind: String,
    #[serde(alias = "refusal")]
    text: Option<String>,
}

pub(super) fn read(body: &JsonBody) -> Result<Chat, ApiError> {
    let messages = body.parse::<ChatFields>()?.messages.ok_or_else(|| ApiError::missing("messages"))?;
    if messages.is_empty() {
        return Err(ApiError::invalid("messages", "it needs at least one message"));
    }
    let messages = messages.into_iter().enumerate().map(|(index, message)| message.read(index));
    Ok(Chat::new(messages.collect::<Result<_, _>>()?))
}

impl WireMessage {
    fn read(self, index: usize) -> Result<Message, ApiError> {
        let path = |field: &str| format!("messages[{index}].{field}");
        let role = match self.role.as_str() {
            "system" | "developer" => Role::System,
            "user" => Role::User,
            "assistant" => Role::Assistant,
            "tool" | "function" => return Err(ApiError::unsupported(&path("role"), "a tool's result")),
            _ => {
                return Err(ApiError::invalid(
                    &path("role"),
                    "expected system, developer, user or assistant",
                ));
            }
        };
        for (field, calls) in [("tool_calls", &self.tool_calls), ("function_call", &self.function_call)] {
            if !is_empty(calls) {
                return Err(ApiError::unsupported(&path(field), "tool calls"));
            }
        }
        let content = match self.content {
            None if role == Role::Assistant => String::new(),
            None => return Err(ApiError::missing(&path("content"))),
            Some(Content::Text(text)) => text,
            Some(Content::Parts(parts)) => {
                let texts = parts.into_iter().enumerate().map(|(i, part)| match part.kind.as_str() {
                    "text" | "refusal" => {
                        part.text.ok_or_else(|| ApiError::missing(&path(&format!("content[{i}].text"))))
                    }
                    kind => Err(ApiError::unsupported(
                        &path(&format!("content[{i}]")),
                        &format!("`{kind}` input"),
                    )),
                });
                texts.collect::<Result<Vec<_>, _>>()?.join("\n")
            }
        };
        Ok(Message { role, content })
    }
}
