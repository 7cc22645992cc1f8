//! The blocks of a turn, and the text of those that are only to be read.
//! Invariant: a block reaches the model, or is refused by its type.

use hf2q_engine::Message;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use crate::body::parse_at;
use crate::error::ApiError;
use crate::images::{ImageSource, RequestImages};
use crate::unsupported::{Unsupported, is_false, never, refuse, refused_type};

/// Claude Code's first line differs between requests, and would leave them no prefix in common.
const BILLING_LINE: &str = "x-anthropic-billing-header:";

const UNSUPPORTED: &[Unsupported] = &[
    ("citations.enabled", "citations in the answer", is_false),
    ("transformations.oversized_image", "an error in place of scaling an image", |way| way == "downsize"),
    ("toolset_name", "a toolset", never),
    ("status", "a call that is still running", |status| status != "running"),
];

/// Blocks are read one at a time, so that an error can name its own.
#[derive(Deserialize, JsonSchema)]
#[serde(
    untagged,
    expecting = "expected a string, or an array of blocks such as {\"type\": \"text\", \"text\": \"Hello\"}"
)]
pub(super) enum Blocks {
    Text(String),
    List(#[schemars(with = "Vec<MessagesBlock>")] Vec<Value>),
}

#[derive(Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub(super) enum MessagesBlock {
    Text {
        text: String,
    },
    Image {
        source: BlockSource,
    },
    Document {
        source: BlockSource,
        title: Option<String>,
        context: Option<String>,
    },
    SearchResult {
        content: Blocks,
        title: Option<String>,
        source: Option<String>,
    },
    ToolReference {
        tool_name: String,
    },
    Thinking {
        thinking: String,
        signature: Option<String>,
    },
    /// The other two are calls that Anthropic's servers ran, in a conversation that began there.
    #[serde(alias = "server_tool_use", alias = "mcp_tool_use")]
    ToolUse {
        id: String,
        name: String,
        #[serde(default)]
        input: Value,
    },
    #[serde(alias = "mcp_tool_result")]
    ToolResult {
        tool_use_id: String,
        content: Option<Blocks>,
        is_error: Option<bool>,
        status: Option<String>,
    },
    #[serde(
        alias = "advisor_tool_result",
        alias = "bash_code_execution_tool_result",
        alias = "code_execution_tool_result",
        alias = "text_editor_code_execution_tool_result",
        alias = "tool_search_tool_result",
        alias = "web_fetch_tool_result"
    )]
    WebSearchToolResult {
        tool_use_id: String,
        content: Value,
    },
    /// Its summary takes the place of everything before it.
    Compaction {
        content: Option<String>,
        encrypted_content: Option<String>,
        #[schemars(with = "Option<Vec<MessagesBlock>>")]
        tool_changes: Option<Vec<Value>>,
    },
    ToolAddition {
        tool: Value,
    },
    ToolRemoval {
        tool: Value,
    },
    /// These hold nothing that another model can read.
    #[serde(alias = "fallback")]
    RedactedThinking {},
    #[serde(other)]
    Other,
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct BlockSource {
    #[serde(rename = "type")]
    kind: Option<String>,
    /// An image in base64, or a document's plain text.
    data: Option<String>,
    /// Of an image, on a host that the server may fetch from.
    url: Option<String>,
    /// A document's blocks.
    content: Option<Blocks>,
}

/// A block, with what an error must say of it.
pub(super) struct LocatedBlock {
    pub block: MessagesBlock,
    pub path: String,
    kind: Value,
}

impl Blocks {
    pub fn read(&self, path: &str) -> Result<Vec<LocatedBlock>, ApiError> {
        match self {
            Self::Text(text) => {
                let block = MessagesBlock::Text { text: text.clone() };
                Ok(vec![LocatedBlock { block, path: path.to_owned(), kind: "text".into() }])
            }
            Self::List(blocks) => blocks
                .iter()
                .enumerate()
                .map(|(index, block)| LocatedBlock::read(block, format!("{path}[{index}]")))
                .collect(),
        }
    }

    /// Without `images` they may have no image.
    pub fn text(&self, path: &str, mut images: Option<&mut RequestImages>) -> Result<String, ApiError> {
        let mut whole = Message::default();
        for located in self.read(path)? {
            whole.append(&located.text(images.as_deref_mut())?);
        }
        Ok(whole.content)
    }

    pub fn system_text(&self) -> Result<String, ApiError> {
        let text = self.text("system", None)?;
        Ok(match text.strip_prefix(BILLING_LINE) {
            Some(rest) => rest.split_once('\n').map_or("", |(_, rest)| rest.trim_start()).to_owned(),
            None => text,
        })
    }
}

impl LocatedBlock {
    fn read(value: &Value, path: String) -> Result<Self, ApiError> {
        let block = parse_at(value, &path)?;
        if matches!(block, MessagesBlock::Other) {
            return Err(refused_type(value, &path, "a block"));
        }
        refuse(value, &path, UNSUPPORTED)?;
        Ok(Self { block, path, kind: value["type"].clone() })
    }

    pub fn text(self, images: Option<&mut RequestImages>) -> Result<String, ApiError> {
        let path = self.path;
        match (self.block, images) {
            (MessagesBlock::Text { text } | MessagesBlock::ToolReference { tool_name: text }, _) => Ok(text),
            (MessagesBlock::RedactedThinking {}, _) => Ok(String::new()),
            (MessagesBlock::SearchResult { content, title, source }, images) => {
                let text = content.text(&format!("{path}.content"), images)?;
                Ok(labelled([("Title", title), ("Source", source)], &text))
            }
            (MessagesBlock::Document { source, title, context }, images) => {
                let text = source.document(&format!("{path}.source"), images)?;
                Ok(labelled([("Title", title), ("Context", context)], &text))
            }
            (MessagesBlock::Image { source }, Some(images)) => {
                let kind = source.kind.unwrap_or_default();
                let problem =
                    || format!("its `source` of type `{kind}` has neither `data` in base64 nor a `url`");
                match source.data.map(ImageSource::Base64).or(source.url.map(ImageSource::Url)) {
                    Some(source) => images.add(path, source),
                    None => Err(ApiError::image(&path, problem())),
                }
            }
            _ => {
                let kind = self.kind.as_str().unwrap_or_default();
                Err(ApiError::unsupported(&path, &format!("a block of type `{kind}` in this place")))
            }
        }
    }
}

impl BlockSource {
    fn document(self, path: &str, images: Option<&mut RequestImages>) -> Result<String, ApiError> {
        match (self.kind.as_deref().unwrap_or_default(), self.data, self.content) {
            ("text", Some(text), _) => Ok(text),
            ("content", _, Some(blocks)) => blocks.text(&format!("{path}.content"), images),
            (kind, ..) => {
                Err(ApiError::unsupported(path, &format!("a document of type `{kind}`, and not text")))
            }
        }
    }
}

fn labelled(labels: [(&str, Option<String>); 2], text: &str) -> String {
    let lines = labels.into_iter().filter_map(|(label, value)| Some(format!("{label}: {}\n", value?)));
    lines.collect::<String>() + text
}
