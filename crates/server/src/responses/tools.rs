//! Namespaces and free-text tools, as the plain functions that models know, and back.

use std::collections::HashMap;

use hf2q_engine::{Tool, ToolChoice};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::error::ApiError;
use crate::openai::chat::ToolMode;
use crate::options;

/// The one parameter of a custom tool.
pub(super) const CUSTOM_INPUT: &str = "input";

/// One of a type other than `function`, `custom` and `namespace` is run by OpenAI's servers, and is left out.
#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object with a `type`")]
pub(super) struct ResponsesTool {
    #[serde(rename = "type")]
    kind: String,
    name: Option<String>,
    description: Option<String>,
    parameters: Option<Value>,
    strict: Option<bool>,
    /// A custom tool's grammar, which the model is shown.
    #[serde(default)]
    format: Value,
    tools: Option<Vec<ResponsesTool>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected none, auto, required, or an object that names a function")]
pub(super) enum ResponsesToolChoice {
    Mode(ToolMode),
    Named(ToolName),
    Allowed { mode: ToolMode, tools: Vec<ToolName> },
}

#[derive(Clone, Deserialize, JsonSchema)]
pub(super) struct ToolName {
    pub name: String,
    pub namespace: Option<String>,
}

impl ToolName {
    /// As the model knows it.
    pub fn joined(&self) -> String {
        match self.namespace.as_deref().filter(|namespace| !namespace.is_empty()) {
            Some(namespace) => format!("{}__{}", namespace.trim_end_matches('_'), self.name),
            None => self.name.clone(),
        }
    }
}

#[derive(Default)]
pub(crate) struct Toolbox {
    pub tools: Vec<Tool>,
    /// By the name that the model knows: the client's, and whether the tool is custom.
    origins: HashMap<String, (ToolName, bool)>,
}

impl Toolbox {
    pub(super) fn new(offered: Vec<ResponsesTool>) -> Result<Self, ApiError> {
        let mut toolbox = Self::default();
        offered.into_iter().for_each(|tool| toolbox.add(tool, None));
        options::check_tools(&toolbox.tools).map(|()| toolbox)
    }

    fn add(&mut self, mut tool: ResponsesTool, namespace: Option<String>) {
        match tool.kind.as_str() {
            "function" => {}
            "custom" => {
                let grammar = tool.format["definition"]
                    .as_str()
                    .map(|text| format!(" It must match this grammar:\n{text}"));
                let input = json!({"type": "string", "description": format!("The tool's text.{}", grammar.unwrap_or_default())});
                tool.parameters = Some(
                    json!({"type": "object", "properties": {CUSTOM_INPUT: input}, "required": [CUSTOM_INPUT]}),
                );
            }
            "namespace" => {
                return tool.tools.into_iter().flatten().for_each(|inner| self.add(inner, tool.name.clone()));
            }
            _ => return,
        }
        let name = ToolName { name: tool.name.unwrap_or_default(), namespace };
        self.tools.push(Tool::new(
            &name.joined(),
            tool.description,
            tool.parameters,
            tool.strict == Some(true),
        ));
        self.origins.insert(name.joined(), (name, tool.kind == "custom"));
    }

    pub(super) fn choose(&mut self, choice: Option<ResponsesToolChoice>) -> ToolChoice {
        match choice {
            None => ToolChoice::Auto,
            Some(ResponsesToolChoice::Mode(mode)) => mode.into(),
            Some(ResponsesToolChoice::Named(name)) => ToolChoice::Named(name.joined()),
            Some(ResponsesToolChoice::Allowed { mode, tools }) => {
                self.tools.retain(|tool| tools.iter().any(|name| name.joined() == tool.name()));
                mode.into()
            }
        }
    }

    pub(super) fn origin(&self, name: String) -> (ToolName, bool) {
        self.origins.get(&name).cloned().unwrap_or((ToolName { name, namespace: None }, false))
    }
}
