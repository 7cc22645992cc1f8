//! The tools of a Messages request. Those that Anthropic defines and the client runs get schemas here.

use hf2q_engine::Tool;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::error::ApiError;
use crate::toolbox::{Toolbox, description};
use crate::unsupported::has;

/// Anthropic's servers would run these, by the start of their types. Clients offer them unasked, so they are left out.
const HOSTED: [&str; 6] =
    ["advisor_", "code_execution_", "mcp_toolset", "tool_search_tool_", "web_fetch_", "web_search_"];
/// From this version on, the editor inserts `insert_text`, and before it `new_str`.
const INSERTS_TEXT: &str = "20250728";
const HAS_NO_UNDO: &str = "20250429";

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object with `name` and `input_schema`")]
pub(super) struct MessagesTool {
    /// None for the client's own, or one that begins `bash_`, `text_editor_` or `memory_`.
    #[serde(rename = "type")]
    kind: Option<String>,
    #[serde(default)]
    name: String,
    description: Option<String>,
    input_schema: Option<Value>,
    input_examples: Option<Vec<Value>>,
    strict: Option<bool>,
    #[serde(default)]
    allowed_callers: Value,
}

impl MessagesTool {
    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn offer(self, toolbox: &mut Toolbox, path: &str) -> Result<(), ApiError> {
        let kind = self.kind.as_deref().unwrap_or("custom");
        if HOSTED.iter().any(|hosted| kind.starts_with(hosted)) {
            return Ok(());
        } else if self.allowed_callers.is_array() && !has(&self.allowed_callers, "direct") {
            return Err(ApiError::unsupported(&format!("{path}.allowed_callers"), "calls from hosted code"));
        }
        let (purpose, schema) = match (self.input_schema, kind.rsplit_once('_')) {
            (Some(schema), _) => (None, schema),
            (None, Some(("bash", _))) => bash(),
            (None, Some(("text_editor", version))) => text_editor(version),
            (None, Some(("memory", _))) => memory(),
            (None, _) if kind == "custom" => return Err(ApiError::missing(&format!("{path}.input_schema"))),
            (None, _) => return Err(ApiError::unsupported(path, &format!("a tool of type `{kind}`"))),
        };
        let examples = self.input_examples.filter(|examples| !examples.is_empty());
        let examples =
            examples.map(|examples| format!("Examples of its arguments: {}", Value::from(examples)));
        let description = description([purpose.map(str::to_owned), self.description, examples]);
        toolbox.add_function(Tool::new(&self.name, description, Some(schema), self.strict == Some(true)))
    }
}

/// What a tool is for, and its parameters.
type Defined = (Option<&'static str>, Value);

fn text(description: &str) -> Value {
    json!({"type": "string", "description": description})
}

fn bash() -> Defined {
    let restart = json!({"type": "boolean", "description": "True starts a new shell, and takes no command."});
    let properties = json!({"command": text("The command to run."), "restart": restart});
    let purpose = "Runs a command in a bash shell, which keeps its state between calls.";
    (Some(purpose), json!({"type": "object", "properties": properties}))
}

/// The parameters that the editor and the memory share.
fn file_properties(commands: &[&str]) -> Value {
    json!({
        "command": {"type": "string", "enum": commands},
        "path": text("The absolute path of a file or a folder."),
        "view_range": {
            "type": "array", "items": {"type": "integer"}, "minItems": 2, "maxItems": 2,
            "description": "For view: the first and the last line, from 1. A last line of -1 is the end.",
        },
        "file_text": text("For create: the whole file."),
        "old_str": text("For str_replace: text that is in the file exactly once."),
        "new_str": text("For str_replace: the text that takes its place."),
        "insert_line": {"type": "integer", "description": "For insert: the line that the text follows, or 0."},
        "insert_text": text("For insert: the text."),
    })
}

fn text_editor(version: &str) -> Defined {
    let mut commands = vec!["view", "create", "str_replace", "insert"];
    if version < HAS_NO_UNDO {
        commands.push("undo_edit");
    }
    let mut properties = file_properties(&commands);
    if version < INSERTS_TEXT
        && let Some(properties) = properties.as_object_mut()
    {
        properties.shift_remove("insert_text");
        properties["new_str"] = text("For str_replace and insert: the new text.");
    }
    let schema = json!({"type": "object", "properties": properties, "required": ["command", "path"]});
    (Some("Views, creates and edits files."), schema)
}

fn memory() -> Defined {
    let mut properties = file_properties(&["view", "create", "str_replace", "insert", "delete", "rename"]);
    properties["old_path"] = text("For rename: the path now.");
    properties["new_path"] = text("For rename: the path to be.");
    let purpose = "Keeps notes between conversations, as files under /memories. View that folder before you begin a task.";
    (Some(purpose), json!({"type": "object", "properties": properties, "required": ["command"]}))
}
