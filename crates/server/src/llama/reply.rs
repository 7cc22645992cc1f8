//! A completion in llama.cpp's shape, and the two rules by which editors end one early.

use std::collections::BTreeMap;
use std::mem::take;
use std::time::Duration;

use hf2q_engine::{Event, FinishReason, Piece};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::error::ApiError;
use crate::progress::PromptProgress;
use crate::reply::{Frames, ReplyWriter};

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
pub(super) struct ReplyFields {
    /// The text ends before a line that is indented less.
    n_indent: usize,
    /// The text ends at the first line break after this long. 0 and less are no limit.
    t_max_predict_ms: i64,
    return_tokens: bool,
    timings_per_token: bool,
    /// A stream has parts with `prompt_progress` during prefill.
    return_progress: bool,
    /// The only fields that the reply has, such as `content` and `timings/prompt_n`.
    response_fields: Vec<String>,
}

/// Its text and tokens are those that no stream has carried.
#[derive(Default)]
pub(super) struct LlamaWriter {
    model: String,
    asked: ReplyFields,
    is_prompt_cut: bool,
    content: String,
    tokens: Vec<u32>,
    counts: TokenCounts,
    progress: Option<PromptProgress>,
    has_new_line: bool,
    /// While a line after the first has only spaces and tabs, their number.
    indent: Option<usize>,
    reason: Option<FinishReason>,
    is_ended_early: bool,
}

#[derive(Default)]
struct TokenCounts {
    prompt: usize,
    cached: usize,
    generated: usize,
    prefill_time: Duration,
    decode_time: Duration,
}

impl TokenCounts {
    fn timings(&self) -> Value {
        let mut timings = json!({"cache_n": self.cached});
        let stages = [
            ("prompt", self.prompt - self.cached, self.prefill_time),
            ("predicted", self.generated, self.decode_time),
        ];
        for (stage, tokens, time) in stages {
            let seconds = time.as_secs_f64();
            let rate = if seconds > 0.0 { tokens as f64 / seconds } else { 0.0 };
            timings[format!("{stage}_n")] = tokens.into();
            timings[format!("{stage}_ms")] = (1e3 * seconds).into();
            timings[format!("{stage}_per_token_ms")] = (1e3 * seconds / tokens.max(1) as f64).into();
            timings[format!("{stage}_per_second")] = rate.into();
        }
        timings
    }
}

impl LlamaWriter {
    pub fn new(model: &str, asked: ReplyFields, prompt: usize, is_prompt_cut: bool) -> Self {
        let counts = TokenCounts { prompt, ..TokenCounts::default() };
        let progress = asked.return_progress.then(|| PromptProgress::new(prompt));
        Self { model: model.to_owned(), asked, is_prompt_cut, counts, progress, ..Self::default() }
    }

    fn add(&mut self, text: &str) {
        let time_limit = self.asked.t_max_predict_ms;
        let is_late = time_limit > 0 && self.counts.decode_time.as_millis() > time_limit as u128;
        for c in text.chars() {
            self.indent = match (self.indent, c) {
                (Some(indent), ' ' | '\t') => Some(indent + 1),
                (Some(indent), _) if indent < self.asked.n_indent => {
                    self.is_ended_early = true;
                    return;
                }
                (_, '\n') => Some(0),
                _ => None,
            };
            self.content.push(c);
            self.has_new_line |= c == '\n';
            if c == '\n' && is_late {
                self.is_ended_early = true;
                return;
            }
        }
    }

    fn part(&mut self, is_last: bool) -> Value {
        let mut part = json!({
            "index": 0,
            "content": take(&mut self.content),
            "tokens": take(&mut self.tokens),
            "stop": is_last,
            "tokens_predicted": self.counts.generated,
            "tokens_evaluated": self.counts.prompt,
        });
        if is_last || self.asked.timings_per_token {
            part["timings"] = self.counts.timings();
        }
        part
    }

    fn last_part(&mut self) -> Value {
        let mut last = self.part(true);
        let (stop_type, word) = match &self.reason {
            Some(FinishReason::End | FinishReason::Calls) => ("eos", ""),
            Some(FinishReason::Stop(word)) => ("word", word.as_str()),
            Some(FinishReason::MaxTokens | FinishReason::ContextFull) | None => ("limit", ""),
        };
        last["model"] = self.model.as_str().into();
        last["stop_type"] = stop_type.into();
        last["stopping_word"] = word.into();
        last["has_new_line"] = self.has_new_line.into();
        last["truncated"] = (self.is_prompt_cut || self.reason == Some(FinishReason::ContextFull)).into();
        last["tokens_cached"] = (self.counts.prompt + self.counts.generated.saturating_sub(1)).into();
        if self.asked.response_fields.is_empty() {
            return last;
        }
        let field = |path: &String| Some((path.clone(), last.pointer(&format!("/{path}"))?));
        // A field that is listed many times is still copied once.
        let fields: BTreeMap<_, _> = self.asked.response_fields.iter().filter_map(field).collect();
        json!(fields)
    }
}

impl ReplyWriter for LlamaWriter {
    fn open(&mut self, _: &mut Frames) {}

    fn take(&mut self, _choice: usize, event: Event, frames: &mut Frames) {
        if let Some(progress) = self.progress.as_mut().and_then(|progress| progress.after(&event)) {
            let mut part = self.part(false);
            part["prompt_progress"] = progress;
            frames.data(&part);
        }
        match event {
            Event::Started { cached } => self.counts.cached = cached,
            Event::Token { id, waited, .. } => {
                if self.counts.generated == 0 {
                    self.counts.prefill_time = waited;
                } else {
                    self.counts.decode_time += waited;
                }
                self.counts.generated += 1;
                if self.asked.return_tokens || frames.is_streamed() {
                    self.tokens.push(id);
                }
            }
            Event::Piece(Piece::Text(text)) => {
                self.add(&text);
                if frames.is_streamed() {
                    frames.data(&self.part(false));
                }
            }
            Event::Finished(summary) => {
                self.counts.prefill_time = summary.time_to_first;
                self.reason = Some(summary.reason);
            }
            _ => {}
        }
    }

    fn is_ended_early(&self) -> bool {
        self.is_ended_early
    }

    fn pulse(&mut self, frames: &mut Frames) {
        frames.comment("keep-alive");
    }

    fn close(&mut self, failure: Option<ApiError>, frames: &mut Frames) {
        frames.data(&failure.map_or_else(|| self.last_part(), |error| error.body()));
    }

    fn whole(mut self) -> impl Serialize {
        self.last_part()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn past_its_time_a_text_ends_at_the_next_line_break() {
        for (millis, content) in [(9, "a\nb"), (11, "a\n")] {
            let asked = ReplyFields { t_max_predict_ms: 10, ..ReplyFields::default() };
            let mut writer = LlamaWriter::new("m", asked, 1, false);
            writer.counts.decode_time = Duration::from_millis(millis);
            writer.add("a\nb");
            assert_eq!((writer.content.as_str(), writer.is_ended_early), (content, millis > 10));
        }
    }
}
