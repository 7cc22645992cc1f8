//! The assistant's message, and its deltas.

use std::sync::Arc;

use hf2q_engine::{Event, Piece, Scored, Scores};
use serde::Serialize;
use serde_json::{Value, json};

use crate::openai::choices::ChoiceWriter;
use crate::reply::{LazyList, new_id};
use crate::toolbox::{ToolKind, Toolbox, custom_input};

#[derive(Clone, Default)]
pub(super) struct Written {
    toolbox: Arc<Toolbox>,
    reasoning: String,
    content: String,
    calls: Vec<Call>,
    /// Those that no stream has carried.
    scores: Option<Vec<Scores>>,
    token_ids: Option<Vec<u32>>,
}

#[derive(Serialize)]
pub(super) struct ChatChoice {
    #[serde(flatten)]
    said: Value,
    logprobs: Option<ChatLogprobs>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<Vec<u32>>,
}

#[derive(Serialize)]
struct ChatLogprobs {
    content: LazyList<Scores>,
    refusal: (),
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

/// A token with its likeliest alternatives. Ollama spells them the same way.
pub(crate) fn spell_scores(scores: &Scores) -> Value {
    let mut entry = scored(&scores.token);
    entry["top_logprobs"] = scores.top.iter().map(scored).collect();
    entry
}

impl Written {
    pub fn new(is_scored: bool, has_ids: bool, toolbox: Toolbox) -> Self {
        Self {
            toolbox: Arc::new(toolbox),
            scores: is_scored.then(Vec::new),
            token_ids: has_ids.then(Vec::new),
            ..Self::default()
        }
    }

    fn with_scores(&mut self, said: Value) -> ChatChoice {
        let scores = self.scores.as_mut().map(std::mem::take);
        let logprobs = scores
            .map(|scores| ChatLogprobs { content: LazyList(Arc::new(scores), spell_scores), refusal: () });
        ChatChoice { said, logprobs, token_ids: self.token_ids.as_mut().map(std::mem::take) }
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

    type Fields = ChatChoice;

    fn opening(&self) -> Option<ChatChoice> {
        Some(ChatChoice {
            said: json!({"delta": {"role": "assistant", "content": ""}}),
            logprobs: None,
            token_ids: None,
        })
    }

    fn take(&mut self, event: Event, is_streamed: bool) -> Option<ChatChoice> {
        let delta = match event {
            Event::Token { id, scores, .. } => {
                if let Some(ids) = &mut self.token_ids {
                    ids.push(id);
                }
                self.scores.as_mut()?.extend(scores);
                return None;
            }
            Event::Piece(piece) => self.delta(&piece)?,
            Event::Finished(_) => json!({}),
            _ => return None,
        };
        is_streamed.then(|| self.with_scores(json!({"delta": delta})))
    }

    fn whole(mut self) -> ChatChoice {
        let content = (!self.content.is_empty() || self.calls.is_empty()).then_some(&self.content);
        let mut message = json!({"role": "assistant", "content": content, "refusal": null});
        if !self.reasoning.is_empty() {
            message["reasoning_content"] = self.reasoning.as_str().into();
        }
        if !self.calls.is_empty() {
            message["tool_calls"] = self.calls.iter().map(Call::to_json).collect();
        }
        self.with_scores(json!({"message": message}))
    }
}
