//! A request's items, as messages. The reasoning, text and calls of one turn become one message.
//! Invariant: an item reaches the model, or is refused by its type.

use hf2q_engine::{Message, Role, ToolCall};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::builtin::{self, APPLY_PATCH, LOCAL_SHELL, SHELL, TOOL_SEARCH};
use super::tools::{self, ResponsesTool};
use crate::body::parse_at;
use crate::content::Content;
use crate::error::ApiError;
use crate::format::ResponseFormat;
use crate::images::RequestImages;
use crate::openai::chat::ChatRole;
use crate::toolbox::{ToolName, Toolbox, custom_arguments};
use crate::unsupported::{Unsupported, is_empty, never, refuse, refused_type};

const UNSUPPORTED_UPDATES: &[Unsupported] = &[
    ("tools", "a change of tools inside `input`, in place of a new `tools`", is_empty),
    ("reasoning.experimental", "reasoning that goes on in the background", never),
];

/// Items are read one at a time, so that an error can name its own. This describes them together.
#[derive(JsonSchema)]
#[serde(untagged)]
#[expect(dead_code, reason = "it is only described")]
pub(super) enum ResponsesInput {
    Text(String),
    Items(Vec<ResponsesItem>),
}

#[derive(Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub(super) enum ResponsesItem {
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
        call_id: Option<String>,
        name: Option<String>,
        namespace: Option<String>,
        output: Content,
    },
    ApplyPatchCall {
        call_id: String,
        operation: Map<String, Value>,
    },
    ApplyPatchCallOutput {
        call_id: String,
        status: String,
        output: Option<String>,
    },
    ShellCall {
        call_id: String,
        action: Map<String, Value>,
    },
    ShellCallOutput {
        call_id: String,
        output: Vec<Value>,
    },
    LocalShellCall {
        call_id: String,
        action: Map<String, Value>,
    },
    LocalShellCallOutput {
        id: Option<String>,
        call_id: Option<String>,
        output: String,
    },
    ToolSearchCall {
        call_id: Option<String>,
        arguments: Value,
    },
    ToolSearchOutput {
        call_id: Option<String>,
        tools: Vec<ResponsesTool>,
    },
    AdditionalTools {
        tools: Vec<ResponsesTool>,
    },
    ConfigurationUpdate {
        reasoning: Option<EffortUpdate>,
        text: Option<FormatUpdate>,
    },
    CurrentTimeReminder {
        current_time: String,
    },
    /// The work of a tool that OpenAI's servers ran, in a conversation that began there.
    #[serde(alias = "code_interpreter_call", alias = "file_search_call", alias = "mcp_call")]
    WebSearchCall {},
    #[serde(other)]
    Other,
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct EffortUpdate {
    effort: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct FormatUpdate {
    format: Option<ResponseFormat>,
}

/// What the items add up to. They can also change the request's tools, effort and format.
#[derive(Default)]
pub(super) struct ItemHistory {
    pub messages: Vec<Message>,
    pub images: RequestImages,
    pub toolbox: Toolbox,
    pub effort: Option<String>,
    pub format: Option<ResponseFormat>,
}

impl ItemHistory {
    pub fn read(&mut self, input: &Value) -> Result<(), ApiError> {
        let items = match input {
            Value::String(text) => {
                self.messages.push(Message::new(Role::User, text));
                return Ok(());
            }
            Value::Array(items) if !items.is_empty() => items,
            _ => {
                return Err(ApiError::invalid(
                    "input",
                    "expected a string, or an array of at least one item",
                ));
            }
        };
        for (index, item) in items.iter().enumerate() {
            let path = format!("input[{index}]");
            if !item.is_object() {
                return Err(ApiError::invalid(&path, "expected an object"));
            } else if item["type"].is_null() {
                let is_reference = item["role"].is_null() && !item["id"].is_null();
                let mut typed = item.clone();
                typed["type"] = if is_reference { "item_reference" } else { "message" }.into();
                self.add(&typed, &path)?;
            } else {
                self.add(item, &path)?;
            }
        }
        Ok(())
    }

    fn add(&mut self, item: &Value, path: &str) -> Result<(), ApiError> {
        let field = |name: &str| format!("{path}.{name}");
        match parse_at(item, path)? {
            ResponsesItem::Message { role: ChatRole::Assistant, content } => {
                let text = content.text(&field("content"), None)?;
                self.turn().append(&text);
            }
            ResponsesItem::Message { role, content } => {
                let text = content.text(&field("content"), Some(&mut self.images))?;
                self.messages.push(Message::new(role.into(), text));
            }
            ResponsesItem::Reasoning { content, summary } => {
                let content = content.map(|content| content.text(&field("content"), None)).transpose()?;
                let summary = summary.map(|summary| summary.text(&field("summary"), None)).transpose()?;
                if let Some(text) = content.into_iter().chain(summary).find(|text| !text.is_empty()) {
                    self.turn().reasoning += &text;
                }
            }
            ResponsesItem::FunctionCall { call_id, name, arguments } => {
                self.call(call_id, &name.joined(), arguments)
            }
            ResponsesItem::CustomToolCall { call_id, name, input } => {
                self.call(call_id, &name.joined(), custom_arguments(input))
            }
            ResponsesItem::FunctionCallOutput { call_id, name, namespace, output } => {
                let text = output.text(&field("output"), Some(&mut self.images))?;
                let name = name.map(|name| ToolName { name, namespace }.joined()).unwrap_or_default();
                self.messages.push(Message { name, ..Message::result(call_id.unwrap_or_default(), text) });
            }
            ResponsesItem::ApplyPatchCall { call_id, operation } => {
                self.call(call_id, APPLY_PATCH, builtin::patch_arguments(operation));
            }
            ResponsesItem::ApplyPatchCallOutput { call_id, status, output } => {
                let mut result = Message::result(call_id, format!("Status: {status}"));
                result.append(&output.unwrap_or_default());
                self.messages.push(result);
            }
            ResponsesItem::ShellCall { call_id, action } => {
                self.call(call_id, SHELL, builtin::shell_arguments(action))
            }
            ResponsesItem::ShellCallOutput { call_id, output } => {
                self.result(Some(call_id), builtin::shell_output(&output))
            }
            ResponsesItem::LocalShellCall { call_id, action } => {
                self.call(call_id, LOCAL_SHELL, builtin::shell_arguments(action))
            }
            ResponsesItem::LocalShellCallOutput { id, call_id, output } => {
                self.result(call_id.or(id), output)
            }
            ResponsesItem::ToolSearchCall { call_id, arguments } => {
                self.call(call_id.unwrap_or_default(), TOOL_SEARCH, arguments)
            }
            ResponsesItem::ToolSearchOutput { call_id, tools } => {
                let names = tools::offer(&mut self.toolbox, tools, &field("tools"))?;
                let found = if names.is_empty() { "none".to_owned() } else { names.join(", ") };
                self.result(call_id, format!("Tools that can now be called: {found}"));
            }
            ResponsesItem::AdditionalTools { tools } => {
                drop(tools::offer(&mut self.toolbox, tools, &field("tools"))?)
            }
            ResponsesItem::ConfigurationUpdate { reasoning, text } => {
                refuse(item, path, UNSUPPORTED_UPDATES)?;
                self.effort = reasoning.and_then(|update| update.effort).or(self.effort.take());
                self.format = text.and_then(|update| update.format).or(self.format.take());
            }
            ResponsesItem::CurrentTimeReminder { current_time } => {
                self.messages.push(Message::new(Role::System, format!("The time is now {current_time}.")));
            }
            ResponsesItem::WebSearchCall {} => self.hosted_call(item),
            ResponsesItem::Other => return Err(refused_type(item, path, "an item")),
        }
        Ok(())
    }

    /// The assistant's message that is being put together.
    fn turn(&mut self) -> &mut Message {
        if self.messages.last().is_none_or(|last| last.role != Role::Assistant) {
            self.messages.push(Message::new(Role::Assistant, ""));
        }
        self.messages.last_mut().expect("one was just added")
    }

    fn call(&mut self, id: String, name: &str, arguments: Value) {
        self.turn().calls.push(ToolCall { id, name: name.to_owned(), arguments });
    }

    fn result(&mut self, call_id: Option<String>, text: String) {
        self.messages.push(Message::result(call_id.unwrap_or_default(), text));
    }

    /// One item holds both the call and its result.
    fn hosted_call(&mut self, item: &Value) {
        const LABELS: [&str; 2] = ["type", "id"];
        const OUTCOMES: [&str; 5] = ["status", "results", "output", "outputs", "error"];
        let fields = item.as_object().into_iter().flatten();
        let fields = fields.filter(|(key, value)| !LABELS.contains(&key.as_str()) && !value.is_null());
        let (outcome, arguments): (Map<_, _>, Map<_, _>) = fields
            .map(|(key, value)| (key.clone(), value.clone()))
            .partition(|(key, _)| OUTCOMES.contains(&key.as_str()));
        let [kind, id] = LABELS.map(|label| item[label].as_str().unwrap_or_default());
        self.call(id.to_owned(), kind.trim_end_matches("_call"), arguments.into());
        self.result(Some(id.to_owned()), Value::from(outcome).to_string());
    }
}
