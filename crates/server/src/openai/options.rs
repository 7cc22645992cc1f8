//! The fields that both generating routes take.
//! Invariant: a known field that would change the answer is obeyed or refused, never ignored.

use std::num::NonZeroUsize;

use hf2q_engine::{Prompt, Request, Sampling};
use serde::Deserialize;
use serde_json::Value;

use crate::body::JsonBody;
use crate::error::ApiError;

#[derive(Deserialize)]
pub(super) struct Options {
    /// Any name reaches the one model, so only its type is checked.
    #[serde(rename = "model")]
    _model: Option<String>,
    #[serde(default)]
    pub stream: bool,
    stream_options: Option<StreamOptions>,
    pub max_tokens: Option<NonZeroUsize>,
    max_completion_tokens: Option<NonZeroUsize>,
    stop: Option<Stop>,
    seed: Option<Seed>,
    temperature: Option<f32>,
    top_k: Option<i64>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    repetition_penalty: Option<f32>,
    /// llama.cpp's name for the same.
    repeat_penalty: Option<f32>,
    presence_penalty: Option<f32>,
    frequency_penalty: Option<f32>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct StreamOptions {
    include_usage: Option<bool>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string or an array of strings")]
enum Stop {
    One(String),
    Several(Vec<String>),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a 64-bit integer")]
enum Seed {
    Unsigned(u64),
    Signed(i64),
}

/// A field, what it asks for, and whether a value of it asks for nothing.
type Unsupported = (&'static str, &'static str, fn(&Value) -> bool);

const UNSUPPORTED: &[Unsupported] = &[
    ("tools", "tool calls", is_empty),
    ("functions", "tool calls", is_empty),
    ("tool_choice", "a tool call", is_optional_choice),
    ("function_call", "a tool call", is_optional_choice),
    ("n", "a number of choices other than 1", |n| n == 1),
    ("best_of", "a number of candidates other than 1", |n| n == 1),
    ("response_format", "structured output", |format| format["type"] == "text"),
    ("structured_outputs", "structured output", is_empty),
    ("json_schema", "structured output", is_empty),
    ("grammar", "structured output", is_empty),
    ("guided_json", "structured output", is_empty),
    ("guided_regex", "structured output", is_empty),
    ("guided_choice", "structured output", is_empty),
    ("guided_grammar", "structured output", is_empty),
    ("logprobs", "log probabilities", |wanted| wanted == false),
    ("top_logprobs", "log probabilities", |n| n == 0),
    ("logit_bias", "biased logits", is_empty),
    ("echo", "the prompt in the answer", |wanted| wanted == false),
    ("suffix", "filling in the middle", is_empty),
    ("modalities", "output other than text", |list| {
        list.as_array().is_some_and(|list| list.iter().all(|m| m == "text"))
    }),
    ("audio", "audio output", is_empty),
    ("web_search_options", "web search", |_| false),
    ("reasoning_effort", "reasoning", |effort| effort == "none"),
    ("chat_template_kwargs", "template variables", is_empty),
    ("add_generation_prompt", "a prompt without the assistant's header", |wanted| wanted == true),
    ("continue_final_message", "a continued message", |wanted| wanted == false),
    ("ignore_eos", "generation past the end of the turn", |wanted| wanted == false),
    ("min_tokens", "a least length", |n| n == 0),
    ("stop_token_ids", "stopping at token ids", is_empty),
];

pub(super) fn is_empty(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.is_empty(),
        Value::Bool(_) | Value::Number(_) => false,
    }
}

fn is_optional_choice(choice: &Value) -> bool {
    choice == "none" || choice == "auto"
}

impl Options {
    pub fn read(body: &JsonBody) -> Result<Self, ApiError> {
        for (name, what, asks_nothing) in UNSUPPORTED {
            if body.get(name).is_some_and(|value| !asks_nothing(value)) {
                return Err(ApiError::unsupported(name, what));
            }
        }
        let options: Self = body.parse()?;
        if options.top_k.is_some_and(|k| k < -1) {
            return Err(ApiError::invalid("top_k", "expected an integer from 1 up, or 0 or -1 for no limit"));
        }
        Ok(options)
    }

    pub fn streams_usage(&self) -> bool {
        self.stream_options.as_ref().and_then(|options| options.include_usage).unwrap_or(false)
    }

    pub fn into_request(self, prompt: Prompt) -> Request {
        let sampling = Sampling {
            temperature: self.temperature,
            top_k: self.top_k.map(|k| k.max(0) as usize),
            top_p: self.top_p,
            min_p: self.min_p,
            repetition_penalty: self.repetition_penalty.or(self.repeat_penalty),
            presence_penalty: self.presence_penalty,
            frequency_penalty: self.frequency_penalty,
            seed: self.seed.map(|seed| match seed {
                Seed::Unsigned(seed) => seed,
                Seed::Signed(seed) => seed as u64,
            }),
        };
        let stop = match self.stop {
            None => Vec::new(),
            Some(Stop::One(stop)) => vec![stop],
            Some(Stop::Several(stops)) => stops,
        };
        Request { prompt, max_tokens: self.max_completion_tokens.or(self.max_tokens), sampling, stop }
    }
}
