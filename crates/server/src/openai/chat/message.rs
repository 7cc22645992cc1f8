//! The assistant's message, and its deltas.

use hf2q_engine::{Event, Piece, Scored};
use serde_json::{Value, json};

use crate::openai::choices::Choice;
use crate::reply::new_id;

#[derive(Clone, Default)]
pub(super) struct Written {
    reasoning: String,
    content: String,
    /// Each one's id, name and arguments.
    calls: Vec<[String; 3]>,
    scores: Option<Vec<Value>>,
    /// How many of the scores a stream has carried.
    sent: usize,
}

fn call([id, name, arguments]: &[String; 3]) -> Value {
    json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}})
}

fn scored(scored: &Scored) -> Value {
    // JSON has no infinity.
    json!({"token": String::from_utf8_lossy(&scored.bytes), "logprob": scored.logprob.max(-9999.0), "bytes": scored.bytes})
}

impl Written {
    pub fn new(is_scored: bool) -> Self {
        Self { scores: is_scored.then(Vec::new), ..Self::default() }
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
                self.calls.push([new_id("call_"), name.clone(), String::new()]);
                let mut begun = call(self.calls.last()?);
                begun["index"] = (self.calls.len() - 1).into();
                json!({"tool_calls": [begun]})
            }
            Piece::Arguments(text) => {
                self.calls.last_mut()?[2] += text;
                json!({"tool_calls": [{"index": self.calls.len() - 1, "function": {"arguments": text}}]})
            }
            Piece::CallEnd => return None,
        })
    }
}

impl Choice for Written {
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
            message["tool_calls"] = self.calls.iter().map(call).collect();
        }
        json!({"message": message, "logprobs": self.logprobs(0)})
    }
}
