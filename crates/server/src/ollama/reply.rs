//! The reply of `/api/chat` and `/api/generate`, whole or as lines of JSON.

use std::mem::take;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hf2q_engine::{Event, Piece, Scores, Summary};
use jiff::Timestamp;
use serde::Serialize;
use serde_json::{Value, json};

use crate::error::ApiError;
use crate::exchange;
use crate::openai::chat::spell_scores;
use crate::reply::{Frames, JSON_LINES, LazyList, ReplyWriter, new_id};

/// Where a reply has its text.
#[derive(Clone, Copy)]
pub(super) enum TextPlace {
    Message,
    Response,
}

/// Its text, calls and scores are those that no line has carried.
pub(super) struct OllamaWriter {
    model: String,
    place: TextPlace,
    arrived: Instant,
    load_time: Duration,
    content: String,
    thinking: String,
    calls: Vec<Value>,
    scores: Vec<Scores>,
    open_call: Option<OpenCall>,
    ended_calls: usize,
    /// The prompt's ids and then the answer's, if the reply is to have them.
    pub context: Option<Vec<u32>>,
    summary: Option<Summary>,
}

/// A call is sent whole, so one that a limit has cut is never sent.
struct OpenCall {
    name: String,
    arguments: String,
}

#[derive(Serialize)]
pub(super) struct OllamaLine {
    #[serde(flatten)]
    fields: Value,
    #[serde(skip_serializing_if = "Option::is_none")]
    logprobs: Option<LazyList<Scores>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    context: Option<Vec<u32>>,
}

pub(super) fn nanoseconds(time: Duration) -> u64 {
    time.as_nanos() as u64
}

impl OllamaWriter {
    /// All the time before this counts as the model's load.
    pub fn new(model: &str, place: TextPlace) -> Self {
        let arrived = exchange::current().arrived;
        Self {
            model: model.to_owned(),
            place,
            arrived,
            load_time: arrived.elapsed(),
            content: String::new(),
            thinking: String::new(),
            calls: Vec::new(),
            scores: Vec::new(),
            open_call: None,
            ended_calls: 0,
            context: None,
            summary: None,
        }
    }

    fn line(&mut self) -> OllamaLine {
        let mut fields =
            json!({"model": self.model, "created_at": Timestamp::now().to_string(), "done": false});
        let said = match self.place {
            TextPlace::Message => {
                fields["message"] = json!({"role": "assistant", "content": take(&mut self.content)});
                &mut fields["message"]
            }
            TextPlace::Response => {
                fields["response"] = take(&mut self.content).into();
                &mut fields
            }
        };
        if !self.thinking.is_empty() {
            said["thinking"] = take(&mut self.thinking).into();
        }
        if !self.calls.is_empty() {
            said["tool_calls"] = take(&mut self.calls).into();
        }
        let scores = take(&mut self.scores);
        let logprobs = (!scores.is_empty()).then(|| LazyList(Arc::new(scores), spell_scores));
        OllamaLine { fields, logprobs, context: None }
    }

    pub fn done(&mut self, reason: &str) -> OllamaLine {
        let mut line = self.line();
        line.fields["done"] = true.into();
        line.fields["done_reason"] = reason.into();
        line.context = self.context.take();
        line
    }

    fn last_line(&mut self) -> OllamaLine {
        let Some(summary) = self.summary.take() else { return self.done("stop") };
        let mut line = self.done(if summary.reason.is_whole() { "stop" } else { "length" });
        let figures = [
            ("total_duration", nanoseconds(self.arrived.elapsed())),
            ("load_duration", nanoseconds(self.load_time)),
            ("prompt_eval_count", summary.prompt as u64),
            ("prompt_eval_duration", nanoseconds(summary.time_to_first)),
            ("eval_count", summary.generated as u64),
            ("eval_duration", nanoseconds(summary.decode_time)),
        ];
        for (name, figure) in figures {
            line.fields[name] = figure.into();
        }
        line
    }

    /// Says whether there is now something to send.
    fn add(&mut self, piece: Piece) -> bool {
        match piece {
            Piece::Text(text) => self.content += &text,
            Piece::Reasoning(text) => self.thinking += &text,
            Piece::Call(name) => self.open_call = Some(OpenCall { name, arguments: String::new() }),
            Piece::Arguments(text) => {
                if let Some(call) = &mut self.open_call {
                    call.arguments += &text;
                }
            }
            Piece::CallEnd => self.end_call(),
        }
        self.open_call.is_none()
    }

    fn end_call(&mut self) {
        let Some(OpenCall { name, arguments }) = self.open_call.take() else { return };
        let arguments: Value = serde_json::from_str(&arguments).unwrap_or_else(|_| json!({}));
        let function = json!({"index": self.ended_calls, "name": name, "arguments": arguments});
        self.calls.push(json!({"id": new_id("call_"), "function": function}));
        self.ended_calls += 1;
    }
}

impl ReplyWriter for OllamaWriter {
    const STREAM_TYPE: &str = JSON_LINES;

    fn open(&mut self, _: &mut Frames) {}

    fn take(&mut self, _choice: usize, event: Event, frames: &mut Frames) {
        match event {
            Event::Token { id, scores, .. } => {
                self.scores.extend(scores);
                if let Some(context) = &mut self.context {
                    context.push(id);
                }
            }
            Event::Piece(piece) => {
                let has_news = self.add(piece);
                if has_news && frames.is_streamed() {
                    frames.line(&self.line());
                }
            }
            Event::Finished(summary) => self.summary = Some(summary),
            _ => {}
        }
    }

    /// Lines of JSON have no comments, so this one has an empty text.
    fn pulse(&mut self, frames: &mut Frames) {
        frames.line(&self.line());
    }

    fn close(&mut self, failure: Option<ApiError>, frames: &mut Frames) {
        match failure {
            Some(error) => frames.line(&error.ollama_body()),
            None => frames.line(&self.last_line()),
        }
    }

    fn whole(mut self) -> impl Serialize {
        self.last_line()
    }
}
