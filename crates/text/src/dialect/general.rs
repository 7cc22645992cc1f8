//! The general prompt: what a template does not know of tools, calls and results becomes plain messages.

use crate::template::spaced_json;
use crate::{Message, Role, Tool};

const INTRODUCTION: &str = "You can call these tools. Each line describes one, in JSON.";
pub const EXAMPLE: &str =
    "<tool_call>\n{\"name\": \"THE NAME\", \"arguments\": {\"A PARAMETER\": \"ITS VALUE\"}}\n</tool_call>";

pub fn spell_out_calls(messages: Vec<Message>) -> Vec<Message> {
    let mut plain = Vec::<Message>::new();
    let mut follows_result = false;
    for mut message in messages {
        for call in std::mem::take(&mut message.calls) {
            let separator = if message.content.is_empty() { "" } else { "\n" };
            message.content +=
                &format!("{separator}<tool_call>\n{}\n</tool_call>", spaced_json(&call.to_json()));
        }
        let is_result = message.role == Role::Tool;
        if is_result {
            message = Message::new(Role::User, format!("<tool_result>\n{}\n</tool_result>", message.content));
        }
        match plain.last_mut() {
            Some(last) if is_result && follows_result => last.append(&message.content),
            _ => plain.push(message),
        }
        follows_result = is_result;
    }
    plain
}

/// Adds the tools to the system prompt, with an `example` of a call.
pub fn describe_tools(messages: &mut Vec<Message>, tools: &[Tool], example: &str) {
    if tools.is_empty() {
        return;
    }
    if messages.first().is_none_or(|first| first.role != Role::System) {
        messages.insert(0, Message::new(Role::System, ""));
    }
    let lines: Vec<_> = tools.iter().map(|tool| spaced_json(&tool.to_json()["function"])).collect();
    messages[0].append(&format!(
        "{INTRODUCTION}\n{}\n\nTo call a tool, write exactly this, and then wait for its result:\n{example}\n\
         If you need no tool, answer as usual.",
        lines.join("\n")
    ));
}
