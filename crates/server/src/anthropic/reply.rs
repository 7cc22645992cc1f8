//! The assistant's message as blocks, and its events.

use hf2q_engine::{Event, FinishReason, Piece};
use serde::Serialize;
use serde_json::{Value, json};

use super::signature;
use crate::error::ApiError;
use crate::reply::{Frames, ReplyWriter, new_id};

pub(super) struct MessageWriter {
    message: Value,
    blocks: Vec<Value>,
    /// The block that is being written, and its text so far.
    open: Option<(Value, String)>,
    hides_reasoning: bool,
}

/// The three counts of the prompt add up to it, since clients compact by their sum.
fn usage(prompt: usize, cached: usize, generated: usize) -> Value {
    json!({
        "input_tokens": prompt - cached,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": cached,
        "output_tokens": generated,
    })
}

impl MessageWriter {
    pub fn new(model: &str, prompt: usize, hides_reasoning: bool) -> Self {
        let message = json!({
            "id": new_id("msg_"), "type": "message", "role": "assistant", "model": model, "content": [],
            "stop_reason": null, "stop_sequence": null, "usage": usage(prompt, 0, 0),
        });
        Self { message, blocks: Vec::new(), open: None, hides_reasoning }
    }

    fn begin(&mut self, block: Value, frames: &mut Frames) {
        self.end(frames);
        frames.typed(
            &json!({"type": "content_block_start", "index": self.blocks.len(), "content_block": block}),
        );
        self.open = Some((block, String::new()));
    }

    /// Adds to a block of text or of thinking, which is begun if it must be.
    fn write(&mut self, kind: &str, text: &str, frames: &mut Frames) {
        if self.open.as_ref().is_none_or(|(block, _)| block["type"] != kind) {
            let mut block = json!({"type": kind, kind: ""});
            if kind == "thinking" {
                block["signature"] = "".into();
            }
            self.begin(block, frames);
        }
        // An empty delta still tells the client that the model is at work.
        let shown = if kind == "thinking" && self.hides_reasoning { "" } else { text };
        self.add(text, json!({"type": format!("{kind}_delta"), kind: shown}), frames);
    }

    fn add(&mut self, text: &str, delta: Value, frames: &mut Frames) {
        if let Some((_, whole)) = &mut self.open {
            whole.push_str(text);
        }
        frames.typed(&json!({"type": "content_block_delta", "index": self.blocks.len(), "delta": delta}));
    }

    fn end(&mut self, frames: &mut Frames) {
        let Some((mut block, text)) = self.open.take() else { return };
        match block["type"].as_str() {
            Some("text") => block["text"] = text.into(),
            Some("thinking") => {
                let (shown, signature) = if self.hides_reasoning {
                    (String::new(), signature::carrying(&text))
                } else {
                    (text, signature::PLAIN.to_owned())
                };
                self.add("", json!({"type": "signature_delta", "signature": signature}), frames);
                block["thinking"] = shown.into();
                block["signature"] = signature.into();
            }
            _ => block["input"] = serde_json::from_str(&text).unwrap_or_else(|_| json!({})),
        }
        frames.typed(&json!({"type": "content_block_stop", "index": self.blocks.len()}));
        self.blocks.push(block);
    }
}

impl ReplyWriter for MessageWriter {
    fn open(&mut self, frames: &mut Frames) {
        frames.typed(&json!({"type": "message_start", "message": self.message}));
    }

    fn take(&mut self, _choice: usize, event: Event, frames: &mut Frames) {
        match event {
            Event::Piece(Piece::Reasoning(text)) => self.write("thinking", &text, frames),
            Event::Piece(Piece::Text(text)) => self.write("text", &text, frames),
            Event::Piece(Piece::Call(name)) => self.begin(
                json!({"type": "tool_use", "id": new_id("toolu_"), "name": name, "input": {}}),
                frames,
            ),
            Event::Piece(Piece::Arguments(text)) => {
                self.add(&text, json!({"type": "input_json_delta", "partial_json": text}), frames)
            }
            Event::Piece(Piece::CallEnd) => self.end(frames),
            Event::Finished(summary) => {
                self.end(frames);
                let (reason, sequence) = match summary.reason {
                    FinishReason::End => ("end_turn", None),
                    FinishReason::Calls => ("tool_use", None),
                    FinishReason::Stop(text) => ("stop_sequence", Some(text)),
                    FinishReason::MaxTokens => ("max_tokens", None),
                    FinishReason::ContextFull => ("model_context_window_exceeded", None),
                };
                self.message["stop_reason"] = reason.into();
                self.message["stop_sequence"] = sequence.into();
                self.message["usage"] = usage(summary.prompt, summary.cached, summary.generated);
                self.message["usage"]["drafted_tokens"] = summary.drafted.into();
                self.message["usage"]["accepted_tokens"] = summary.accepted.into();
            }
            _ => {}
        }
    }

    fn pulse(&mut self, frames: &mut Frames) {
        frames.typed(&json!({"type": "ping"}));
    }

    fn close(&mut self, failure: Option<ApiError>, frames: &mut Frames) {
        if let Some(error) = failure {
            return frames.typed(&error.anthropic_body());
        }
        let delta = json!({"stop_reason": self.message["stop_reason"], "stop_sequence": self.message["stop_sequence"]});
        frames.typed(&json!({"type": "message_delta", "delta": delta, "usage": self.message["usage"]}));
        frames.typed(&json!({"type": "message_stop"}));
    }

    fn whole(mut self) -> impl Serialize {
        self.message["content"] = self.blocks.into();
        self.message
    }
}
