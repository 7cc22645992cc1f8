//! A request's turns, as messages.

use std::collections::HashSet;

use hf2q_engine::{Message, Role, ToolCall};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use super::blocks::{Blocks, LocatedBlock, MessagesBlock};
use super::signature;
use super::tools::MessagesTool;
use crate::body::parse_at;
use crate::error::ApiError;
use crate::images::RequestImages;
use crate::toolbox::Toolbox;

/// Claude Code's own notes, which it sends as the user's.
const REMINDER: &str = "<system-reminder>";

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object with `role` and `content`")]
pub(super) struct MessagesTurn {
    role: TurnRole,
    /// Only a system turn may have none.
    content: Option<Blocks>,
    /// With `next_user_message`, a system turn is not shown once the user has spoken again.
    clear_at: Option<String>,
    output_config: Option<TurnConfig>,
}

#[derive(Clone, Copy, Deserialize, JsonSchema, PartialEq)]
#[serde(rename_all = "lowercase")]
enum TurnRole {
    User,
    Assistant,
    System,
}

#[derive(Deserialize, JsonSchema)]
struct TurnConfig {
    effort: Option<String>,
}

/// What the turns add up to. They can also change the request's tools and effort.
#[derive(Default)]
pub(super) struct TurnHistory {
    pub messages: Vec<Message>,
    pub images: RequestImages,
    pub toolbox: Toolbox,
    pub effort: Option<String>,
    withdrawn_tools: HashSet<String>,
}

impl TurnHistory {
    pub fn read(&mut self, turns: Vec<MessagesTurn>) -> Result<(), ApiError> {
        let last_user = turns.iter().rposition(|turn| turn.role == TurnRole::User);
        let mut read = Vec::new();
        for (index, turn) in turns.into_iter().enumerate() {
            let path = format!("messages[{index}].content");
            let mut blocks = match &turn.content {
                Some(blocks) => blocks.read(&path)?,
                None if turn.role == TurnRole::System => Vec::new(),
                None => return Err(ApiError::missing(&path)),
            };
            if turn.clear_at.as_deref() == Some("next_user_message") && Some(index) < last_user {
                blocks.retain(|located| !matches!(located.block, MessagesBlock::Text { .. }));
            }
            self.effort = turn.output_config.and_then(|config| config.effort).or(self.effort.take());
            let is_summary = |located: &LocatedBlock| {
                matches!(located.block, MessagesBlock::Compaction { content: Some(_), .. })
            };
            if let Some(summary) = blocks.iter().rposition(is_summary) {
                read.clear();
                blocks.drain(..summary);
            }
            read.push((turn.role, blocks));
        }
        for (role, blocks) in read {
            match role {
                TurnRole::Assistant => self.add_assistant(blocks)?,
                TurnRole::User => self.add_other(Role::User, blocks)?,
                TurnRole::System => self.add_other(Role::System, blocks)?,
            }
        }
        self.toolbox.retain(|name| !self.withdrawn_tools.contains(name));
        Ok(())
    }

    /// Turns of one role in a row are one turn.
    fn assistant(&mut self) -> &mut Message {
        if self.messages.last().is_none_or(|last| last.role != Role::Assistant) {
            self.messages.push(Message::new(Role::Assistant, ""));
        }
        self.messages.last_mut().expect("one was just added")
    }

    fn add_assistant(&mut self, blocks: Vec<LocatedBlock>) -> Result<(), ApiError> {
        if blocks.is_empty() {
            self.assistant();
        }
        for located in blocks {
            match located.block {
                MessagesBlock::Thinking { thinking, signature } => {
                    self.assistant().reasoning +=
                        &signature.as_deref().and_then(signature::carried).unwrap_or(thinking);
                }
                MessagesBlock::ToolUse { id, name, input } => {
                    self.assistant().calls.push(ToolCall { id, name, arguments: input })
                }
                _ => {
                    if let Some(located) = self.add_any(located)? {
                        let text = located.text(None)?;
                        self.assistant().append(&text);
                    }
                }
            }
        }
        Ok(())
    }

    /// Results become messages of their own, before the text beside them.
    fn add_other(&mut self, role: Role, blocks: Vec<LocatedBlock>) -> Result<(), ApiError> {
        let earlier = self.messages.len();
        let mut message = Message::new(role, "");
        for located in blocks {
            let Some(located) = self.add_any(located)? else { continue };
            let text = located.text(Some(&mut self.images))?;
            // As a user's turn, a reminder would end the tool loop, and the template would drop its reasoning.
            match self.messages[earlier..].last_mut() {
                Some(result) if text.trim_start().starts_with(REMINDER) => result.append(&text),
                _ => message.append(&text),
            }
        }
        let is_empty_question = role == Role::User && self.messages.len() == earlier;
        if is_empty_question || !message.content.is_empty() {
            self.messages.push(message);
        }
        Ok(())
    }

    /// Takes a block that means the same in every turn, and gives any other back.
    fn add_any(&mut self, located: LocatedBlock) -> Result<Option<LocatedBlock>, ApiError> {
        let field = |name: &str| format!("{}.{name}", located.path);
        match located.block {
            MessagesBlock::ToolResult { tool_use_id, content, is_error, status } => {
                let text = content
                    .map(|blocks| blocks.text(&field("content"), Some(&mut self.images)))
                    .transpose()?;
                let has_failed = is_error == Some(true) || status.as_deref() == Some("failed");
                let label = if has_failed { "Error: " } else { "" };
                self.messages
                    .push(Message::result(tool_use_id, format!("{label}{}", text.unwrap_or_default())));
            }
            MessagesBlock::WebSearchToolResult { tool_use_id, mut content } => {
                drop_unreadable(&mut content);
                self.messages.push(Message::result(tool_use_id, content.to_string()));
            }
            MessagesBlock::Compaction { content, encrypted_content, tool_changes } => {
                if let Some(summary) = content {
                    self.messages.push(Message::new(
                        Role::User,
                        format!("The conversation so far, in summary:\n{summary}"),
                    ));
                } else if encrypted_content.is_some() {
                    return Err(ApiError::unsupported(
                        &field("encrypted_content"),
                        "a summary that is not text",
                    ));
                }
                for change in Blocks::List(tool_changes.unwrap_or_default()).read(&field("tool_changes"))? {
                    self.add_any(change)?;
                }
            }
            MessagesBlock::ToolAddition { tool } if tool["type"] == "tool_definition" => {
                let path = field("tool.definition");
                let defined: MessagesTool = parse_at(&tool["definition"], &path)?;
                self.withdrawn_tools.remove(defined.name());
                defined.offer(&mut self.toolbox, &path)?;
            }
            // Every tool is shown from the start, deferred or not.
            MessagesBlock::ToolAddition { tool } => {
                self.withdrawn_tools.remove(referenced(&tool, &field("tool"))?);
            }
            MessagesBlock::ToolRemoval { tool } => {
                self.withdrawn_tools.insert(referenced(&tool, &field("tool"))?.to_owned());
            }
            _ => return Ok(Some(located)),
        }
        Ok(None)
    }
}

fn referenced<'a>(tool: &'a Value, path: &str) -> Result<&'a str, ApiError> {
    if tool["type"] != "tool_reference" {
        return Err(crate::unsupported::refused_type(tool, path, "a tool"));
    }
    tool["name"].as_str().ok_or_else(|| ApiError::missing(&format!("{path}.name")))
}

/// A hosted tool's result has encrypted text and files in base64, which would only fill the context.
fn drop_unreadable(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            let is_file = fields.get("type").is_some_and(|kind| kind == "base64");
            fields.retain(|key, _| !(key.starts_with("encrypted_") || (is_file && key == "data")));
            fields.values_mut().for_each(drop_unreadable);
        }
        Value::Array(items) => items.iter_mut().for_each(drop_unreadable),
        _ => {}
    }
}
