//! The tools of a Responses request, and its choice among them.

use hf2q_engine::{Tool, ToolChoice};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use super::builtin::{self, APPLY_PATCH, LOCAL_SHELL, SHELL, TOOL_SEARCH};
use crate::error::ApiError;
use crate::toolbox::{ToolKind, ToolMode, ToolName, Toolbox, custom_tool, description};
use crate::unsupported::has;

/// OpenAI's servers would run these, by the start of their types. Clients offer them unasked, so they are left out.
const HOSTED: [&str; 7] = [
    "clock",
    "code_interpreter",
    "file_search",
    "image_generation",
    "mcp",
    "programmatic_tool_calling",
    "web_search",
];

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object with a `type`")]
pub(super) struct ResponsesTool {
    /// `function`, `custom`, `namespace`, `apply_patch`, `shell`, `local_shell` or `tool_search`.
    #[serde(rename = "type")]
    kind: String,
    name: Option<String>,
    description: Option<String>,
    parameters: Option<Value>,
    output_schema: Option<Value>,
    strict: Option<bool>,
    /// A custom tool's grammar.
    #[serde(default)]
    format: Value,
    tools: Option<Vec<ResponsesTool>>,
    execution: Option<String>,
    #[serde(default)]
    environment: Value,
    #[serde(default)]
    allowed_callers: Value,
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected none, auto, required, or an object that names a tool")]
pub(super) enum ResponsesToolChoice {
    Mode(ToolMode),
    Allowed { mode: ToolMode, tools: Vec<ToolReference> },
    Named(ToolReference),
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct ToolReference {
    #[serde(rename = "type")]
    kind: Option<String>,
    name: Option<String>,
    namespace: Option<String>,
}

struct Namespace {
    name: Option<String>,
    description: Option<String>,
}

/// Adds the tools that the client runs, and returns their names as the model knows them.
pub(super) fn offer(
    toolbox: &mut Toolbox,
    tools: Vec<ResponsesTool>,
    path: &str,
) -> Result<Vec<String>, ApiError> {
    offer_in(toolbox, tools, path, &mut Namespace { name: None, description: None })
}

fn offer_in(
    toolbox: &mut Toolbox,
    tools: Vec<ResponsesTool>,
    path: &str,
    namespace: &mut Namespace,
) -> Result<Vec<String>, ApiError> {
    let mut names = Vec::new();
    for (index, offered) in tools.into_iter().enumerate() {
        let path = format!("{path}[{index}]");
        if offered.kind == "namespace" {
            let mut inner = Namespace { name: offered.name, description: offered.description };
            names.extend(offer_in(
                toolbox,
                offered.tools.unwrap_or_default(),
                &format!("{path}.tools"),
                &mut inner,
            )?);
        } else if !offered.is_hosted() {
            let (tool, name, kind) = offered.read(&path, namespace)?;
            names.push(tool.name().to_owned());
            toolbox.add(tool, name, kind)?;
        }
    }
    Ok(names)
}

impl ResponsesTool {
    fn is_hosted(&self) -> bool {
        match self.kind.as_str() {
            SHELL => self.environment["type"].as_str().is_some_and(|place| place.starts_with("container")),
            // Every tool is shown, deferred or not, so the server has nothing to search for.
            TOOL_SEARCH => self.execution.as_deref() != Some("client"),
            "video_read" => self.execution.as_deref() == Some("server"),
            kind => HOSTED.iter().any(|hosted| kind.starts_with(hosted)),
        }
    }

    fn read(self, path: &str, namespace: &mut Namespace) -> Result<(Tool, ToolName, ToolKind), ApiError> {
        if self.allowed_callers.is_array() && !has(&self.allowed_callers, "direct") {
            return Err(ApiError::unsupported(
                &format!("{path}.allowed_callers"),
                "calls from a hosted program",
            ));
        }
        let name = ToolName { name: self.name.unwrap_or_default(), namespace: namespace.name.clone() };
        let output =
            self.output_schema.map(|schema| format!("Its result is JSON that fits this schema: {schema}"));
        // A namespace's description can be long, so only its first tool has it.
        let shared = namespace.description.take().filter(|text| !text.is_empty());
        let description = description([shared, self.description, output]);
        let (tool, kind) = match self.kind.as_str() {
            "function" => {
                let is_strict = self.strict == Some(true);
                (Tool::new(&name.joined(), description, self.parameters, is_strict), ToolKind::Function)
            }
            "custom" => (custom_tool(&name.joined(), description, &self.format), ToolKind::Custom),
            APPLY_PATCH => (builtin::apply_patch(), ToolKind::ApplyPatch),
            SHELL => (builtin::shell(&self.environment), ToolKind::Shell),
            LOCAL_SHELL => (builtin::local_shell(), ToolKind::LocalShell),
            TOOL_SEARCH => (builtin::tool_search(description, self.parameters), ToolKind::ToolSearch),
            other => return Err(ApiError::unsupported(path, &format!("a tool of type `{other}`"))),
        };
        Ok((tool, name, kind))
    }
}

impl ToolReference {
    /// A tool that OpenAI defines goes by its type.
    fn joined(&self) -> String {
        match (self.kind.as_deref(), &self.name) {
            (None | Some("function" | "custom"), Some(name)) => {
                ToolName { name: name.clone(), namespace: self.namespace.clone() }.joined()
            }
            (kind, _) => kind.unwrap_or_default().to_owned(),
        }
    }

    fn includes(&self, tool: &str) -> bool {
        if self.kind.as_deref() == Some("namespace") {
            return tool
                .starts_with(&ToolName { name: String::new(), namespace: self.name.clone() }.joined());
        }
        tool == self.joined()
    }
}

pub(super) fn choose(toolbox: &mut Toolbox, choice: Option<ResponsesToolChoice>) -> ToolChoice {
    match choice {
        None => ToolChoice::Auto,
        Some(ResponsesToolChoice::Mode(mode)) => mode.into(),
        Some(ResponsesToolChoice::Named(tool)) => ToolChoice::Named(tool.joined()),
        Some(ResponsesToolChoice::Allowed { mode, tools }) => {
            toolbox.retain(|name| tools.iter().any(|allowed| allowed.includes(name)));
            mode.into()
        }
    }
}
