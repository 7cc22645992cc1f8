//! A request's items, as messages. The reasoning, text and calls of one turn become one message.

use hf2q_engine::{Message, Role, ToolCall};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use super::tools::{CUSTOM_INPUT, ToolName};
use crate::error::ApiError;
use crate::images::Gallery;
use crate::openai::chat::ChatRole;
use crate::options::Content;

/// Items are read one at a time, so that an error can name its own. This describes them together.
#[derive(JsonSchema)]
#[serde(untagged)]
#[schemars(rename = "ResponsesInput")]
#[expect(dead_code, reason = "it is only described")]
pub(super) enum Input {
    Text(String),
    Items(Vec<Item>),
}

#[derive(Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub(super) enum Item {
    /// Its `type` may be left out.
    Message {
        role: ChatRole,
        content: Content,
    },
    Reasoning {
        content: Option<Content>,
        summary: Option<Content>,
    },
    FunctionCall {
        call_id: String,
        #[serde(flatten)]
        name: ToolName,
        arguments: Value,
    },
    CustomToolCall {
        call_id: String,
        #[serde(flatten)]
        name: ToolName,
        input: String,
    },
    #[serde(alias = "custom_tool_call_output")]
    FunctionCallOutput {
        call_id: String,
        output: Content,
    },
    #[serde(rename = "item_reference")]
    Reference {},
    /// The work of a tool that OpenAI's servers ran.
    #[serde(other)]
    Other,
}

pub(super) fn messages(input: Value, gallery: &mut Gallery) -> Result<Vec<Message>, ApiError> {
    let items = match input {
        Value::String(text) => return Ok(vec![Message::new(Role::User, text)]),
        Value::Array(items) if !items.is_empty() => items,
        _ => return Err(ApiError::invalid("input", "expected a string, or an array of at least one item")),
    };
    let mut messages = Vec::new();
    for (index, mut item) in items.into_iter().enumerate() {
        let path = format!("input[{index}]");
        let fields = item.as_object_mut().ok_or_else(|| ApiError::invalid(&path, "expected an object"))?;
        fields.entry("type").or_insert("message".into());
        Item::deserialize(item).map_err(|error| ApiError::invalid(&path, error))?.add_to(
            &mut messages,
            &path,
            gallery,
        )?;
    }
    Ok(messages)
}

/// The assistant's message that is being put together.
fn turn(messages: &mut Vec<Message>) -> &mut Message {
    if messages.last().is_none_or(|last| last.role != Role::Assistant) {
        messages.push(Message::new(Role::Assistant, ""));
    }
    messages.last_mut().expect("one was just added")
}

impl Item {
    fn add_to(self, messages: &mut Vec<Message>, path: &str, gallery: &mut Gallery) -> Result<(), ApiError> {
        let text = |content: Content, field: &str| content.text(&format!("{path}.{field}"), None);
        let mut shown =
            |content: Content, field: &str| content.text(&format!("{path}.{field}"), Some(gallery));
        match self {
            Self::Message { role: ChatRole::Assistant, content } => {
                turn(messages).append(&text(content, "content")?)
            }
            Self::Message { role, content } => {
                messages.push(Message::new(role.into(), shown(content, "content")?))
            }
            Self::Reasoning { content, summary } => {
                let content = content
                    .map(|content| text(content, "content"))
                    .transpose()?
                    .filter(|text| !text.is_empty());
                let summary = summary.map(|summary| text(summary, "summary")).transpose()?;
                turn(messages).reasoning += &content.or(summary).unwrap_or_default();
            }
            Self::FunctionCall { call_id, name, arguments } => {
                turn(messages).calls.push(ToolCall { id: call_id, name: name.joined(), arguments })
            }
            Self::CustomToolCall { call_id, name, input } => turn(messages).calls.push(ToolCall {
                id: call_id,
                name: name.joined(),
                arguments: json!({CUSTOM_INPUT: input}),
            }),
            Self::FunctionCallOutput { call_id, output } => {
                messages.push(Message::result(call_id, shown(output, "output")?))
            }
            Self::Reference {} => return Err(ApiError::unsupported(path, "a stored item")),
            Self::Other => {}
        }
        Ok(())
    }
}
