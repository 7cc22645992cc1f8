//! The tools that OpenAI defines and the client runs. Its models know them by heart, and others must be told.

use hf2q_engine::Tool;
use serde_json::{Map, Value, json};

use crate::toolbox::{ToolKind, description};

pub(super) const APPLY_PATCH: &str = "apply_patch";
pub(super) const SHELL: &str = "shell";
pub(super) const LOCAL_SHELL: &str = "local_shell";
pub(super) const TOOL_SEARCH: &str = "tool_search";

/// They are strict, since the client's types have no room for other arguments.
fn tool(name: &str, description: Option<String>, properties: Value, required: &[&str]) -> Tool {
    let parameters = json!({"type": "object", "properties": properties, "required": required});
    Tool::new(name, description, Some(parameters), true)
}

pub(super) fn apply_patch() -> Tool {
    let diff = "For create_file, every line of the file after a +. For update_file, hunks that each begin with a line \
                of @@, and have lines that begin with a space (kept), - (removed) or + (added).";
    let properties = json!({
        "operation": {"type": "string", "enum": ["create_file", "update_file", "delete_file"]},
        "path": {"type": "string"},
        "diff": {"type": "string", "description": diff},
    });
    tool(
        APPLY_PATCH,
        Some("Creates, changes or deletes one file.".to_owned()),
        properties,
        &["operation", "path"],
    )
}

pub(super) fn shell(environment: &Value) -> Tool {
    let properties = json!({
        "commands": {"type": "array", "items": {"type": "string"}, "minItems": 1},
        "timeout_ms": {"type": "integer"},
        "max_output_length": {"type": "integer"},
    });
    let skills = environment["skills"].as_array().filter(|skills| !skills.is_empty());
    let skills =
        skills.map(|skills| format!("Each of these folders has a skill, in its SKILL.md: {}", json!(skills)));
    let purpose = "Runs shell commands in order, and returns their output.".to_owned();
    tool(SHELL, description([Some(purpose), skills]), properties, &["commands"])
}

pub(super) fn local_shell() -> Tool {
    let properties = json!({
        "command": {"type": "array", "items": {"type": "string"}, "minItems": 1, "description": "The program and its arguments."},
        "working_directory": {"type": "string"},
        "timeout_ms": {"type": "integer"},
        "env": {"type": "object", "additionalProperties": {"type": "string"}},
    });
    tool(LOCAL_SHELL, Some("Runs a program, and returns its output.".to_owned()), properties, &["command"])
}

pub(super) fn tool_search(description: Option<String>, parameters: Option<Value>) -> Tool {
    let description = description.unwrap_or_else(|| "Finds more tools, which can then be called.".to_owned());
    let query =
        || json!({"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]});
    Tool::new(TOOL_SEARCH, Some(description), Some(parameters.unwrap_or_else(query)), false)
}

/// A call as its item, without its ids and status. `None` for a function or a custom tool.
pub(super) fn item(kind: ToolKind, arguments: &str) -> Option<Value> {
    let mut arguments: Map<String, Value> = serde_json::from_str(arguments).unwrap_or_default();
    Some(match kind {
        ToolKind::Function | ToolKind::Custom => return None,
        ToolKind::ApplyPatch => {
            let mut operation = json!({"type": arguments.get("operation"), "path": arguments.get("path")});
            if operation["type"] != "delete_file" {
                operation["diff"] = arguments.shift_remove("diff").unwrap_or("".into());
            }
            json!({"type": "apply_patch_call", "operation": operation})
        }
        ToolKind::Shell => {
            json!({"type": "shell_call", "action": arguments, "environment": {"type": "local"}})
        }
        ToolKind::LocalShell => {
            arguments.insert("type".to_owned(), "exec".into());
            arguments.entry("env").or_insert(json!({}));
            json!({"type": "local_shell_call", "action": arguments})
        }
        ToolKind::ToolSearch => {
            json!({"type": "tool_search_call", "execution": "client", "arguments": arguments})
        }
    })
}

/// The reverse of [`item`] for an `operation`.
pub(super) fn patch_arguments(mut operation: Map<String, Value>) -> Value {
    let kind = operation.shift_remove("type").unwrap_or_default();
    operation.shift_insert(0, "operation".to_owned(), kind);
    operation.into()
}

/// The reverse of [`item`] for an `action`.
pub(super) fn shell_arguments(mut action: Map<String, Value>) -> Value {
    action.retain(|key, value| key != "type" && !value.is_null() && *value != json!({}));
    action.into()
}

/// What the commands of one call gave.
pub(super) fn shell_output(outputs: &[Value]) -> String {
    let describe = |output: &Value| {
        let outcome = match &output["outcome"]["exit_code"] {
            Value::Null => "The command timed out.".to_owned(),
            code => format!("Exit code: {code}"),
        };
        let streams = ["stdout", "stderr"].into_iter().filter_map(|name| output[name].as_str());
        let lines: Vec<_> = streams.filter(|text| !text.is_empty()).chain([outcome.as_str()]).collect();
        lines.join("\n")
    };
    outputs.iter().map(describe).collect::<Vec<_>>().join("\n\n")
}
