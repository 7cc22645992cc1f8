//! The assistant's message, and its deltas.

use std::sync::Arc;

use hf2q_engine::{Event, Piece, Scored};
use serde_json::{Value, json};

use crate::openai::choices::ChoiceWriter;
use crate::reply::new_id;
use crate::toolbox::{ToolKind, Toolbox, custom_input};

#[derive(Clone, Default)]
pub(super) struct Written {
    toolbox: Arc<Toolbox>,
    reasoning: String,
    content: String,
    calls: Vec<Call>,
    scores: Option<Vec<Value>>,
    /// How many of the scores a stream has carried.
    sent: usize,
}

#[derive(Clone)]
struct Call {
    id: String,
    name: String,
    arguments: String,
    is_custom: bool,
}

impl Call {
    fn to_json(&self) -> Value {
        let Self { id, name, arguments, .. } = self;
        if self.is_custom {
            json!({"id": id, "type": "custom", "custom": {"name": name, "input": custom_input(arguments)}})
        } else {
            json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}})
        }
    }
}

fn scored(scored: &Scored) -> Value {
    // JSON has no infinity.
    json!({"token": String::from_utf8_lossy(&scored.bytes), "logprob": scored.logprob.max(-9999.0), "bytes": scored.bytes})
}

impl Written {
    pub fn new(is_scored: bool, toolbox: Toolbox) -> Self {
        Self { toolbox: Arc::new(toolbox), scores: is_scored.then(Vec::new), ..Self::default() }
    }

    fn logprobs(&self, first: usize) -> Value {
        self.scores.as_ref().map(|scores| json!({"content": scores[first..], "refusal": null})).into()
    }

    fn delta(&mut self, piece: &Piece) -> Option<Value> {
        Some(match piece {
            Piece::Reasoning(text) => {
                self.reasoning += text;
                json!({"reasoning_content": text})
            }
            Piece::Text(text) => {
                self.content += text;
                json!({"content": text})
            }
            Piece::Call(name) => {
                let is_custom = self.toolbox.origin(name).1 == ToolKind::Custom;
                self.calls.push(Call {
                    id: new_id("call_"),
                    name: name.clone(),
                    arguments: String::new(),
                    is_custom,
                });
                // A custom tool's text is still inside JSON, so it waits for its end.
                if is_custom {
                    return None;
                }
                self.call_delta(self.calls.last()?.to_json())
            }
            Piece::Arguments(text) => {
                let call = self.calls.last_mut()?;
                call.arguments += text;
                if call.is_custom {
                    return None;
                }
                self.call_delta(json!({"function": {"arguments": text}}))
            }
            Piece::CallEnd => self.call_delta(self.calls.last().filter(|call| call.is_custom)?.to_json()),
        })
    }

    fn call_delta(&self, mut call: Value) -> Value {
        call["index"] = (self.calls.len() - 1).into();
        json!({"tool_calls": [call]})
    }
}

impl ChoiceWriter for Written {
    const ID_PREFIX: &str = "chatcmpl-";
    const OBJECTS: [&str; 2] = ["chat.completion", "chat.completion.chunk"];

    fn opening(&self) -> Option<Value> {
        Some(json!({"delta": {"role": "assistant", "content": ""}, "logprobs": null}))
    }

    fn take(&mut self, event: &Event) -> Option<Value> {
        let delta = match event {
            Event::Token { scores: Some(scores), .. } => {
                let mut entry = scored(&scores.token);
                entry["top_logprobs"] = scores.top.iter().map(scored).collect();
                self.scores.as_mut()?.push(entry);
                return None;
            }
            Event::Piece(piece) => self.delta(piece)?,
            Event::Finished(_) => json!({}),
            _ => return None,
        };
        let first = std::mem::replace(&mut self.sent, self.scores.as_ref().map_or(0, Vec::len));
        Some(json!({"delta": delta, "logprobs": self.logprobs(first)}))
    }

    fn whole(self) -> Value {
        let content = (!self.content.is_empty() || self.calls.is_empty()).then_some(&self.content);
        let mut message = json!({"role": "assistant", "content": content, "refusal": null});
        if !self.reasoning.is_empty() {
            message["reasoning_content"] = self.reasoning.as_str().into();
        }
        if !self.calls.is_empty() {
            message["tool_calls"] = self.calls.iter().map(Call::to_json).collect();
        }
        json!({"message": message, "logprobs": self.logprobs(0)})
    }
}
