//! Messages in every order, through every published template: none is refused, and no text is lost.

use std::path::{Path, PathBuf};

use hf2q_text::{ChatTemplate, Conversation, Dialect, Message, Role, Tokenizer, Tool, ToolCall};
use serde_json::json;

use super::CheckContext;
use super::context::templates_in;
use super::dialects::small_tokenizer;
use crate::Result;

pub const CHECKS: super::Checks = &[("text-conversations", conversations)];

/// By a part of their names: templates for speech or translation, and one that fails in transformers too without
/// variables of its own.
const NOT_FOR_CHAT: [&str; 4] = ["-tts", "-ASR", "translategemma", "firefunction"];

#[derive(Clone, Copy, Debug)]
enum MessageKind {
    System,
    User,
    Assistant,
    /// Two calls, with a remark.
    Calls,
    /// For the last call that has none.
    Result,
}

fn conversations(context: &CheckContext) -> Result<()> {
    let tokenizer = small_tokenizer(context)?;
    let mut folders = vec![context.peers.llama_source().join("models/templates")];
    folders.extend(context.outside_data("templates"));
    let mut files: Vec<PathBuf> = Vec::new();
    for folder in folders {
        files.extend(templates_in(&folder)?);
    }
    files.retain(|path| !NOT_FOR_CHAT.iter().any(|part| path.to_string_lossy().contains(part)));
    println!("  templates that are not for chat are exempt: {}", NOT_FOR_CHAT.join(", "));

    let orders = orders(if context.thorough { 5 } else { 3 });
    let mut faults = 0;
    for path in &files {
        if let Err(fault) = check(path, &tokenizer, &orders) {
            faults += 1;
            println!("  {}: {fault}", path.file_name().unwrap_or_default().display());
        }
    }
    println!(
        "  {} of {} templates take {} orders, with tools and without",
        files.len() - faults,
        files.len(),
        orders.len()
    );
    if faults == 0 { Ok(()) } else { Err("some templates do not".into()) }
}

fn orders(longest: usize) -> Vec<Vec<MessageKind>> {
    let turns = [
        MessageKind::System,
        MessageKind::User,
        MessageKind::Assistant,
        MessageKind::Calls,
        MessageKind::Result,
    ];
    let mut orders: Vec<Vec<MessageKind>> = turns.map(|turn| vec![turn]).into();
    let mut next = 0;
    while let Some(order) = orders.get(next).filter(|order| order.len() < longest).cloned() {
        orders.extend(turns.map(|turn| [&order[..], &[turn]].concat()));
        next += 1;
    }
    orders
}

fn messages(order: &[MessageKind]) -> Vec<Message> {
    let mut unanswered = Vec::new();
    let message = |(nth, turn): (usize, &MessageKind)| {
        let text = format!("word{nth}");
        match turn {
            MessageKind::System => Message::new(Role::System, text),
            MessageKind::User => Message::new(Role::User, text),
            MessageKind::Assistant => Message::new(Role::Assistant, text),
            MessageKind::Calls => {
                let ids = ["a", "b"].map(|letter| format!("call_{nth}{letter}"));
                unanswered.extend(ids.clone());
                let call = |id| ToolCall { id, name: "weather".to_owned(), arguments: json!({"days": 2}) };
                Message { calls: ids.map(call).into(), ..Message::new(Role::Assistant, text) }
            }
            MessageKind::Result => Message::result(unanswered.pop().unwrap_or_default(), text),
        }
    };
    order.iter().enumerate().map(message).collect()
}

fn check(path: &Path, tokenizer: &Tokenizer, orders: &[Vec<MessageKind>]) -> Result<()> {
    let dialect = Dialect::new(ChatTemplate::from_file(path)?, tokenizer);
    // As pydantic writes a function with no docstring.
    let properties = json!({"days": {"anyOf": [{"type": "integer"}, {"type": "null"}]}, "at": {"type": "array", "items": {}}});
    let tool = Tool::new("weather", None, Some(json!({"type": "object", "properties": properties})), false);
    for order in orders {
        for tools in [vec![], vec![tool.clone()]] {
            let case = format!("{order:?} with {} tools", tools.len());
            let conversation = Conversation { tools, ..Conversation::new(messages(order)) };
            let prompted =
                dialect.prompt(tokenizer, conversation, false).map_err(|error| format!("{case}: {error}"))?;
            let bytes = prompted.tokens.iter().flat_map(|&id| tokenizer.spelling(id)).copied().collect();
            let text = String::from_utf8(bytes)?;
            if let Some(lost) = (0..order.len()).find(|nth| !text.contains(&format!("word{nth}"))) {
                return Err(format!("{case} loses message {lost}").into());
            }
        }
    }
    Ok(())
}
