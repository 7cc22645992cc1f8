//! A request's tools as the plain functions that models know, and the way from a call back to its tool.

use std::collections::HashMap;

use hf2q_engine::{Tool, ToolChoice};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::error::ApiError;

const MAX_TOOLS: usize = 1024;
const MAX_NAME_BYTES: usize = 256;
/// The one parameter of a custom tool.
const CUSTOM_INPUT: &str = "input";

/// The form in which a client wants a tool's calls.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum ToolKind {
    #[default]
    Function,
    /// It takes free text.
    Custom,
    ApplyPatch,
    Shell,
    LocalShell,
    ToolSearch,
}

#[derive(Clone, Deserialize, JsonSchema)]
pub(crate) struct ToolName {
    pub name: String,
    pub namespace: Option<String>,
}

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum ToolMode {
    None,
    Auto,
    Required,
}

#[derive(Default)]
pub(crate) struct Toolbox {
    tools: Vec<Tool>,
    /// By the name that the model knows.
    origins: HashMap<String, (ToolName, ToolKind)>,
}

impl ToolName {
    pub fn plain(name: &str) -> Self {
        Self { name: name.to_owned(), namespace: None }
    }

    /// As the model knows it.
    pub fn joined(&self) -> String {
        match self.namespace.as_deref().filter(|namespace| !namespace.is_empty()) {
            Some(namespace) => format!("{}__{}", namespace.trim_end_matches('_'), self.name),
            None => self.name.clone(),
        }
    }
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

impl Toolbox {
    pub fn add_function(&mut self, tool: Tool) -> Result<(), ApiError> {
        let name = ToolName::plain(tool.name());
        self.add(tool, name, ToolKind::Function)
    }

    /// It takes the place of an earlier tool of its name.
    pub fn add(&mut self, tool: Tool, name: ToolName, kind: ToolKind) -> Result<(), ApiError> {
        check(&tool)?;
        if self.origins.insert(tool.name().to_owned(), (name, kind)).is_some()
            && let Some(earlier) = self.tools.iter_mut().find(|earlier| earlier.name() == tool.name())
        {
            *earlier = tool;
        } else if self.tools.len() < MAX_TOOLS {
            self.tools.push(tool);
        } else {
            return Err(ApiError::invalid("tools", format!("it has more than {MAX_TOOLS}. Offer fewer")));
        }
        Ok(())
    }

    pub fn retain(&mut self, is_kept: impl Fn(&str) -> bool) {
        self.tools.retain(|tool| is_kept(tool.name()));
    }

    /// The tools, for the prompt. What is left still finds the origin of a call.
    pub fn take_tools(&mut self) -> Vec<Tool> {
        std::mem::take(&mut self.tools)
    }

    /// A model can call a tool that was never offered.
    pub fn origin(&self, name: &str) -> (ToolName, ToolKind) {
        self.origins.get(name).cloned().unwrap_or_else(|| (ToolName::plain(name), ToolKind::Function))
    }
}

/// Refuses a tool that a model could not call by name, in any syntax.
fn check(tool: &Tool) -> Result<(), ApiError> {
    let name = tool.name();
    let is_odd = |c: char| c.is_control() || "\"\\<>{}".contains(c);
    let problem =
        if name.is_empty() || name.len() > MAX_NAME_BYTES || name.contains(is_odd) || name != name.trim() {
            format!(
                "needs a `name` of up to {MAX_NAME_BYTES} bytes, with no quotes, angle brackets or braces"
            )
        } else if !tool.parameters().is_object() {
            "needs a JSON Schema object for its parameters".to_owned()
        } else {
            return Ok(());
        };
    Err(ApiError::invalid("tools", format!("the tool `{name}` {problem}")))
}

/// One description of all the paragraphs that a tool has.
pub(crate) fn description(paragraphs: impl IntoIterator<Item = Option<String>>) -> Option<String> {
    paragraphs.into_iter().flatten().reduce(|first, next| format!("{first}\n\n{next}"))
}

/// A tool that takes free text, as a function of one string. `grammar` has its `syntax` and `definition`, if any.
pub(crate) fn custom_tool(name: &str, description: Option<String>, grammar: &Value) -> Tool {
    let mut input = json!({"type": "string", "description": "The tool's text."});
    let definition = grammar["definition"].as_str();
    let is_regex = grammar["syntax"] == "regex";
    match definition {
        Some(regex) if is_regex => input["pattern"] = format!("^(?:{regex})$").into(),
        Some(lark) => {
            input["description"] = format!("The tool's text. It must match this grammar:\n{lark}").into()
        }
        None => {}
    }
    let parameters =
        json!({"type": "object", "properties": {CUSTOM_INPUT: input}, "required": [CUSTOM_INPUT]});
    Tool::new(name, description, Some(parameters), is_regex)
}

pub(crate) fn custom_arguments(input: String) -> Value {
    json!({CUSTOM_INPUT: input})
}

/// The text in a call to a custom tool.
pub(crate) fn custom_input(arguments: &str) -> String {
    let arguments: Map<String, Value> = serde_json::from_str(arguments).unwrap_or_default();
    let input = arguments.get(CUSTOM_INPUT).or(arguments.values().next());
    input.and_then(Value::as_str).unwrap_or_default().to_owned()
}
