//! A request's turns and their blocks, as messages.

use hf2q_engine::{Message, Role, ToolCall};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use crate::error::ApiError;
use crate::images::{Gallery, Source};

/// Claude Code's first line differs between requests, and would leave them no prefix in common.
const BILLING_LINE: &str = "x-anthropic-billing-header:";
/// Claude Code's own notes, which it sends as the user's.
const REMINDER: &str = "<system-reminder>";

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object with `role` and `content`")]
pub(super) struct Turn {
    role: TurnRole,
    content: Blocks,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum TurnRole {
    User,
    Assistant,
    System,
}

#[derive(Deserialize, JsonSchema)]
#[serde(
    untagged,
    expecting = "expected a string, or an array of blocks such as {\"type\": \"text\", \"text\": \"Hello\"}"
)]
pub(super) enum Blocks {
    Text(String),
    List(Vec<Block>),
}

#[derive(Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub(super) enum Block {
    Text {
        text: String,
    },
    Thinking {
        thinking: String,
    },
    ToolUse {
        id: String,
        name: String,
        #[serde(default)]
        input: Value,
    },
    ToolResult {
        tool_use_id: String,
        content: Option<Blocks>,
    },
    ToolReference {
        tool_name: String,
    },
    Document {
        source: Value,
    },
    SearchResult {
        content: Blocks,
    },
    Image {
        source: ImageSource,
    },
    /// What only Anthropic's models can read, such as redacted thinking.
    #[serde(other)]
    Other,
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct ImageSource {
    /// In base64.
    data: Option<String>,
    /// On a host that the server may fetch from.
    url: Option<String>,
}

impl Blocks {
    fn list(self) -> Vec<Block> {
        match self {
            Self::Text(text) => vec![Block::Text { text }],
            Self::List(blocks) => blocks,
        }
    }

    fn text(self, path: &str, mut gallery: Option<&mut Gallery>) -> Result<String, ApiError> {
        let mut whole = Message::default();
        for block in self.list() {
            whole.append(&block.text(path, gallery.as_deref_mut())?);
        }
        Ok(whole.content)
    }

    pub fn system_text(self) -> Result<String, ApiError> {
        let text = self.text("system", None)?;
        Ok(match text.strip_prefix(BILLING_LINE) {
            Some(rest) => rest.split_once('\n').map_or("", |(_, rest)| rest.trim_start()).to_owned(),
            None => text,
        })
    }
}

impl Block {
    /// Without a gallery it may have no image.
    fn text(self, path: &str, gallery: Option<&mut Gallery>) -> Result<String, ApiError> {
        match self {
            Self::Text { text } | Self::ToolReference { tool_name: text } => Ok(text),
            Self::SearchResult { content } => content.text(path, gallery),
            Self::Document { source } => match source["data"].as_str().filter(|_| source["type"] == "text") {
                Some(text) => Ok(text.to_owned()),
                None => Err(ApiError::unsupported(path, "a document that is not plain text")),
            },
            Self::Image { source: ImageSource { data, url } } => {
                match (gallery, data.map(Source::Base64).or(url.map(Source::Url))) {
                    (Some(gallery), Some(source)) => gallery.add(path.to_owned(), source),
                    (Some(_), None) => {
                        Err(ApiError::image(path, "its `source` needs `data` in base64, or a `url`"))
                    }
                    (None, _) => Err(ApiError::unsupported(path, "an `image` outside a user's turn")),
                }
            }
            _ => Ok(String::new()),
        }
    }
}

impl Turn {
    /// Results become messages of their own, before the text beside them.
    pub fn add_to(
        self,
        messages: &mut Vec<Message>,
        path: &str,
        gallery: &mut Gallery,
    ) -> Result<(), ApiError> {
        let role = match self.role {
            TurnRole::User => Role::User,
            TurnRole::Assistant => Role::Assistant,
            TurnRole::System => Role::System,
        };
        // Turns of one role in a row are one turn.
        let earlier = messages.pop_if(|last| last.role == role && role == Role::Assistant);
        let (mut message, mut results) = (earlier.unwrap_or_else(|| Message::new(role, "")), Vec::new());
        for block in self.content.list() {
            match block {
                Block::Thinking { thinking } => message.reasoning += &thinking,
                Block::ToolUse { id, name, input } if role == Role::Assistant => {
                    message.calls.push(ToolCall { id, name, arguments: input })
                }
                Block::ToolResult { tool_use_id, content } => {
                    let text = content.map(|blocks| blocks.text(path, Some(gallery))).transpose()?;
                    results.push(Message::result(tool_use_id, text.unwrap_or_default()));
                }
                block => {
                    let text = block.text(path, (role != Role::Assistant).then_some(&mut *gallery))?;
                    // As a user's turn, a reminder would end the tool loop, and the template would drop its reasoning.
                    let result = results.last_mut().filter(|_| text.trim_start().starts_with(REMINDER));
                    result.unwrap_or(&mut message).append(&text);
                }
            }
        }
        let stands_alone = results.is_empty() || !message.content.is_empty();
        messages.extend(results.into_iter().chain(stands_alone.then_some(message)));
        Ok(())
    }
}
