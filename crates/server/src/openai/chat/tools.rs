//! The tools of a chat request, its choice among them, and the calls in its history.

use hf2q_engine::{Tool, ToolCall, ToolChoice};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::error::ApiError;
use crate::toolbox::{ToolKind, ToolMode, ToolName, Toolbox, custom_arguments, custom_tool};

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object with a `function`")]
pub(crate) struct ChatTool {
    #[serde(rename = "type")]
    kind: Option<String>,
    /// `name`, `description`, `parameters` and `strict`.
    function: Option<Map<String, Value>>,
    custom: Option<CustomTool>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object with a `name`")]
struct CustomTool {
    name: String,
    description: Option<String>,
    #[serde(default)]
    format: Value,
}

/// A call, or without its arguments, the name of a tool.
#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object with `id` and `function`")]
pub(crate) struct ChatCall {
    id: Option<String>,
    function: Option<Called>,
    custom: Option<Called>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object with a `name`")]
pub(super) struct Called {
    name: String,
    #[serde(default)]
    arguments: Value,
    /// A custom tool's text.
    input: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected none, auto, required, or an object that names a function")]
pub(super) enum ChatToolChoice {
    Mode(ToolMode),
    Function { function: Called },
    Custom { custom: Called },
    Allowed { allowed_tools: AllowedTools },
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct AllowedTools {
    mode: ToolMode,
    tools: Vec<ChatCall>,
}

impl ChatTool {
    pub fn offer(self, toolbox: &mut Toolbox, path: &str) -> Result<(), ApiError> {
        match (self.function, self.custom, self.kind.as_deref()) {
            (Some(function), ..) => toolbox.add_function(Tool::from_definition(function)),
            (_, Some(CustomTool { name, description, format }), _) => {
                let tool = custom_tool(&name, description, &format["grammar"]);
                toolbox.add(tool, ToolName::plain(&name), ToolKind::Custom)
            }
            (.., Some("custom")) => Err(ApiError::missing(&format!("{path}.custom"))),
            (.., None | Some("function")) => Err(ApiError::missing(&format!("{path}.function"))),
            (.., Some(kind)) => Err(ApiError::unsupported(path, &format!("a tool of type `{kind}`"))),
        }
    }
}

impl ChatCall {
    pub fn read(self, path: &str) -> Result<ToolCall, ApiError> {
        let id = self.id.unwrap_or_default();
        match (self.function, self.custom) {
            (Some(Called { name, arguments, .. }), _) => Ok(ToolCall { id, name, arguments }),
            (_, Some(Called { name, input, .. })) => {
                Ok(ToolCall { id, name, arguments: custom_arguments(input.unwrap_or_default()) })
            }
            (None, None) => Err(ApiError::missing(&format!("{path}.function"))),
        }
    }

    fn names(&self, tool: &str) -> bool {
        self.function.iter().chain(&self.custom).any(|called| called.name == tool)
    }
}

pub(super) fn choose(toolbox: &mut Toolbox, choice: Option<ChatToolChoice>) -> ToolChoice {
    match choice {
        None => ToolChoice::Auto,
        Some(ChatToolChoice::Mode(mode)) => mode.into(),
        Some(ChatToolChoice::Function { function: named } | ChatToolChoice::Custom { custom: named }) => {
            ToolChoice::Named(named.name)
        }
        Some(ChatToolChoice::Allowed { allowed_tools: allowed }) => {
            toolbox.retain(|tool| allowed.tools.iter().any(|named| named.names(tool)));
            allowed.mode.into()
        }
    }
}
