//! Tools for a model whose template knows none: they, their calls and their results become plain messages.

use crate::template::spaced_json;
use crate::{Message, Role, Tool};

const INTRODUCTION: &str = "You can call these tools. Each line describes one, in JSON.";
const INSTRUCTIONS: &str = "To call a tool, write exactly this, and then wait for its result:\n\
    <tool_call>\n{\"name\": \"THE NAME\", \"arguments\": {\"A PARAMETER\": \"ITS VALUE\"}}\n</tool_call>\n\
    If you need no tool, answer as usual.";

pub fn spell_out(messages: Vec<Message>, tools: &[Tool]) -> Vec<Message> {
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
    if !tools.is_empty() {
        if plain.first().is_none_or(|first| first.role != Role::System) {
            plain.insert(0, Message::new(Role::System, ""));
        }
        let lines: Vec<_> = tools.iter().map(|tool| spaced_json(&tool.to_json()["function"])).collect();
        plain[0].append(&format!("{INTRODUCTION}\n{}\n\n{INSTRUCTIONS}", lines.join("\n")));
    }
    plain
}
