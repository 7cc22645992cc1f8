//! A response's items, and its events.
//! Invariant: an item is added before its content, and done before the next is added.

use hf2q_engine::{Event, Piece, Summary};
use serde::Serialize;
use serde_json::{Value, json};

use super::builtin;
use crate::body::JsonBody;
use crate::error::ApiError;
use crate::reply::{Frames, ReplyWriter, new_id};
use crate::service::unix_time;
use crate::toolbox::{ToolKind, Toolbox, custom_input};

/// The fields of a request that its response repeats.
const ECHOED: [&str; 11] = [
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "reasoning",
    "temperature",
    "text",
    "tool_choice",
    "tools",
    "top_p",
    "truncation",
];

#[derive(Clone, Copy, PartialEq)]
enum OutputKind {
    Reasoning,
    Message,
    Function,
    Custom,
}

impl OutputKind {
    /// The name of its events, and the field for its whole text in the last.
    fn names(self) -> [&'static str; 2] {
        match self {
            Self::Reasoning => ["reasoning_text", "text"],
            Self::Message => ["output_text", "text"],
            Self::Function => ["function_call_arguments", "arguments"],
            Self::Custom => ["custom_tool_call_input", "input"],
        }
    }

    /// The one part of its content, if it has content.
    fn part(self, text: &str) -> Option<Value> {
        match self {
            Self::Reasoning => Some(json!({"type": "reasoning_text", "text": text})),
            Self::Message => {
                Some(json!({"type": "output_text", "text": text, "annotations": [], "logprobs": []}))
            }
            Self::Function | Self::Custom => None,
        }
    }
}

struct OpenItem {
    kind: OutputKind,
    item: Value,
    text: String,
}

pub(super) struct ResponseWriter {
    response: Value,
    toolbox: Toolbox,
    items: Vec<Value>,
    open: Option<OpenItem>,
    /// A call to a tool that OpenAI defines, and its arguments so far. Its item has no form for a part of them.
    builtin: Option<(ToolKind, String)>,
    events: usize,
}

impl ResponseWriter {
    pub fn new(model: &str, request: JsonBody, toolbox: Toolbox) -> Self {
        let mut response = json!({
            "id": new_id("resp_"), "object": "response", "created_at": unix_time(), "status": "in_progress",
            "model": model, "output": [], "error": null, "incomplete_details": null, "usage": null, "store": false,
            "parallel_tool_calls": true, "tool_choice": "auto", "tools": [],
        });
        for (name, value) in ECHOED.into_iter().filter_map(|name| Some((name, request.get(name)?))) {
            response[name] = value.clone();
        }
        Self { response, toolbox, items: Vec::new(), open: None, builtin: None, events: 0 }
    }

    fn send(&mut self, name: &str, mut event: Value, frames: &mut Frames) {
        event["type"] = format!("response.{name}").into();
        event["sequence_number"] = self.events.into();
        self.events += 1;
        frames.typed(&event);
    }

    /// An event about the content of `open`.
    fn send_content(&mut self, open: &OpenItem, name: &str, mut event: Value, frames: &mut Frames) {
        event["item_id"] = open.item["id"].clone();
        event["output_index"] = self.items.len().into();
        if open.kind.part("").is_some() {
            event["content_index"] = 0.into();
        }
        if name.starts_with("output_text") {
            event["logprobs"] = json!([]);
        }
        self.send(name, event, frames);
    }

    fn begin(&mut self, kind: OutputKind, mut item: Value, frames: &mut Frames) {
        self.end("completed", frames);
        item["status"] = "in_progress".into();
        self.send("output_item.added", json!({"output_index": self.items.len(), "item": item}), frames);
        let open = OpenItem { kind, item, text: String::new() };
        if let Some(part) = kind.part("") {
            self.send_content(&open, "content_part.added", json!({"part": part}), frames);
        }
        self.open = Some(open);
    }

    fn begin_call(&mut self, name: String, frames: &mut Frames) {
        let (origin, tool) = self.toolbox.origin(&name);
        let (kind, name, prefix) = match tool {
            ToolKind::Function => (OutputKind::Function, "function_call", "fc_"),
            ToolKind::Custom => (OutputKind::Custom, "custom_tool_call", "ctc_"),
            _ => {
                self.end("completed", frames);
                self.builtin = Some((tool, String::new()));
                return;
            }
        };
        let mut item = json!({"type": name, "id": new_id(prefix), "call_id": new_id("call_"), "name": origin.name, kind.names()[1]: ""});
        if let Some(namespace) = origin.namespace {
            item["namespace"] = namespace.into();
        }
        self.begin(kind, item, frames);
    }

    /// A custom tool's text is still inside JSON, so it waits for its end.
    fn add(&mut self, text: &str, frames: &mut Frames) {
        if let Some((_, arguments)) = &mut self.builtin {
            *arguments += text;
        }
        let Some(mut open) = self.open.take() else { return };
        open.text += text;
        if open.kind != OutputKind::Custom {
            self.send_content(
                &open,
                &format!("{}.delta", open.kind.names()[0]),
                json!({"delta": text}),
                frames,
            );
        }
        self.open = Some(open);
    }

    /// One that a limit has cut never gets here, so the client cannot run half of it.
    fn end_builtin(&mut self, frames: &mut Frames) {
        let Some(mut item) =
            self.builtin.take().and_then(|(kind, arguments)| builtin::item(kind, &arguments))
        else {
            return;
        };
        item["id"] = new_id("tc_").into();
        item["call_id"] = new_id("call_").into();
        for (name, status) in [("output_item.added", "in_progress"), ("output_item.done", "completed")] {
            item["status"] = status.into();
            self.send(name, json!({"output_index": self.items.len(), "item": item}), frames);
        }
        self.items.push(item);
    }

    fn end(&mut self, status: &str, frames: &mut Frames) {
        let Some(mut open) = self.open.take() else { return };
        let [name, field] = open.kind.names();
        if open.kind == OutputKind::Custom {
            open.text = custom_input(&open.text);
            self.send_content(&open, &format!("{name}.delta"), json!({"delta": open.text}), frames);
        }
        let mut done = json!({field: open.text});
        if open.kind == OutputKind::Function {
            done["name"] = open.item["name"].clone();
        }
        self.send_content(&open, &format!("{name}.done"), done, frames);
        match open.kind.part(&open.text) {
            Some(part) => {
                self.send_content(&open, "content_part.done", json!({"part": part}), frames);
                open.item["content"] = json!([part]);
            }
            None => open.item[field] = open.text.into(),
        }
        open.item["status"] = status.into();
        self.send("output_item.done", json!({"output_index": self.items.len(), "item": open.item}), frames);
        self.items.push(open.item);
    }

    fn finish(&mut self, summary: &Summary, frames: &mut Frames) {
        let status = if summary.reason.is_whole() { "completed" } else { "incomplete" };
        self.end(status, frames);
        self.response["status"] = status.into();
        self.response["output"] = std::mem::take(&mut self.items).into();
        if !summary.reason.is_whole() {
            self.response["incomplete_details"] = json!({"reason": "max_output_tokens"});
        }
        self.response["usage"] = json!({
            "input_tokens": summary.prompt,
            "input_tokens_details": {"cached_tokens": summary.cached, "cache_write_tokens": 0},
            "output_tokens": summary.generated,
            "output_tokens_details": {
                "reasoning_tokens": summary.reasoned, "drafted_tokens": summary.drafted, "accepted_tokens": summary.accepted,
            },
            "total_tokens": summary.prompt + summary.generated,
        });
    }
}

impl ReplyWriter for ResponseWriter {
    fn open(&mut self, frames: &mut Frames) {
        self.send("created", json!({"response": self.response}), frames);
        self.pulse(frames);
    }

    fn take(&mut self, _choice: usize, event: Event, frames: &mut Frames) {
        let open = self.open.as_ref().map(|open| open.kind);
        match event {
            Event::Piece(Piece::Reasoning(text)) => {
                if open != Some(OutputKind::Reasoning) {
                    self.begin(
                        OutputKind::Reasoning,
                        json!({"type": "reasoning", "id": new_id("rs_"), "summary": [], "content": []}),
                        frames,
                    );
                }
                self.add(&text, frames);
            }
            Event::Piece(Piece::Text(text)) => {
                if open != Some(OutputKind::Message) {
                    self.begin(
                        OutputKind::Message,
                        json!({"type": "message", "id": new_id("msg_"), "role": "assistant", "content": []}),
                        frames,
                    );
                }
                self.add(&text, frames);
            }
            Event::Piece(Piece::Call(name)) => self.begin_call(name, frames),
            Event::Piece(Piece::Arguments(text)) => self.add(&text, frames),
            Event::Piece(Piece::CallEnd) if self.builtin.is_some() => self.end_builtin(frames),
            Event::Piece(Piece::CallEnd) => self.end("completed", frames),
            Event::Finished(summary) => self.finish(&summary, frames),
            _ => {}
        }
    }

    /// Codex counts only events, and not comments.
    fn pulse(&mut self, frames: &mut Frames) {
        self.send("in_progress", json!({"response": self.response}), frames);
    }

    fn close(&mut self, failure: Option<ApiError>, frames: &mut Frames) {
        if let Some(ApiError { code, message, .. }) = failure {
            self.response["status"] = "failed".into();
            self.response["error"] = json!({"code": code, "message": message});
        }
        let status = self.response["status"].as_str().unwrap_or_default().to_owned();
        self.send(&status, json!({"response": self.response}), frames);
    }

    fn whole(self) -> impl Serialize {
        self.response
    }
}
