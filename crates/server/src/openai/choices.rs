//! What the replies of both routes share: their head, their usage, and the end of their streams.

use hf2q_engine::{Event, MAX_LOGPROBS, Summary};
use serde::Serialize;
use serde_json::{Value, json};

use crate::error::ApiError;
use crate::progress::PromptProgress;
use crate::reply::{Frames, ReplyWriter, new_id};
use crate::service::unix_time;

/// One choice of one route.
pub(super) trait ChoiceWriter: Send + 'static {
    const ID_PREFIX: &str;
    /// Of a whole reply, and of a chunk.
    const OBJECTS: [&str; 2];

    /// Its fields in a chunk or in a whole reply.
    type Fields: Serialize;

    /// What a stream begins with.
    fn opening(&self) -> Option<Self::Fields>;

    /// Keeps the event for the whole reply, or gives what a stream says of it.
    fn take(&mut self, event: Event, is_streamed: bool) -> Option<Self::Fields>;

    fn whole(self) -> Self::Fields;

    /// Ranks candidates.
    fn merit(&self) -> f64 {
        0.0
    }
}

pub(super) struct Choices<C> {
    head: Value,
    candidates: Vec<ChoiceCandidate<C>>,
    per_prompt: PerPrompt,
    streams_usage: bool,
    /// They go in the whole reply, or in the first chunk.
    pub prompt_token_ids: Option<Vec<u32>>,
    /// Of the first choice, if a stream is to report it.
    pub progress: Option<PromptProgress>,
}

struct ChoiceCandidate<C> {
    choice: C,
    /// Once it has finished.
    summary: Option<Summary>,
}

/// A whole reply, or a chunk.
#[derive(Serialize)]
struct ChoicesReply<H, F> {
    #[serde(flatten)]
    head: H,
    choices: Vec<NumberedChoice<F>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<Vec<u32>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_progress: Option<Value>,
}

#[derive(Serialize)]
struct NumberedChoice<F> {
    #[serde(flatten)]
    fields: F,
    index: usize,
    finish_reason: Option<&'static str>,
}

/// How many choices are made of each prompt, and how many of them are shown.
#[derive(Clone, Copy)]
pub(super) struct PerPrompt {
    pub made: usize,
    pub shown: usize,
}

pub(crate) fn check_logprobs(top: Option<usize>, param: &str) -> Result<Option<usize>, ApiError> {
    match top {
        Some(top) if top > MAX_LOGPROBS => {
            Err(ApiError::invalid(param, format!("expected at most {MAX_LOGPROBS}")))
        }
        _ => Ok(top),
    }
}

impl<C: ChoiceWriter> Choices<C> {
    pub fn new(model: &str, choices: Vec<C>, per_prompt: PerPrompt, streams_usage: bool) -> Self {
        let head = json!({"id": new_id(C::ID_PREFIX), "object": C::OBJECTS[1], "created": unix_time(), "model": model});
        let candidates =
            choices.into_iter().map(|choice| ChoiceCandidate { choice, summary: None }).collect();
        Self { head, candidates, per_prompt, streams_usage, prompt_token_ids: None, progress: None }
    }

    fn chunk(
        &mut self,
        index: usize,
        fields: C::Fields,
        prompt_progress: Option<Value>,
        frames: &mut Frames,
    ) {
        let choices = vec![numbered(index, fields, self.candidates[index].summary.as_ref())];
        frames.data(&ChoicesReply {
            head: &self.head,
            choices,
            usage: self.streams_usage.then_some(Value::Null),
            prompt_token_ids: self.prompt_token_ids.take(),
            prompt_progress,
        });
    }

    /// A prompt counts once, however many choices it has.
    fn usage(&self) -> Value {
        let sum = |step, count: fn(&Summary) -> usize| -> usize {
            self.candidates
                .iter()
                .step_by(step)
                .filter_map(|candidate| candidate.summary.as_ref())
                .map(count)
                .sum()
        };
        let prompt = sum(self.per_prompt.made, |summary| summary.prompt);
        let generated = sum(1, |summary| summary.generated);
        json!({
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": sum(self.per_prompt.made, |summary| summary.cached)},
            "completion_tokens_details": {
                "reasoning_tokens": sum(1, |summary| summary.reasoned),
                "drafted_tokens": sum(1, |summary| summary.drafted),
                "accepted_tokens": sum(1, |summary| summary.accepted),
            },
        })
    }
}

fn numbered<F>(index: usize, fields: F, summary: Option<&Summary>) -> NumberedChoice<F> {
    NumberedChoice { fields, index, finish_reason: summary.map(|summary| summary.reason.name()) }
}

impl<C: ChoiceWriter> ReplyWriter for Choices<C> {
    fn open(&mut self, frames: &mut Frames) {
        for index in 0..self.candidates.len() {
            if let Some(opening) = self.candidates[index].choice.opening() {
                self.chunk(index, opening, None, frames);
            }
        }
    }

    fn take(&mut self, index: usize, event: Event, frames: &mut Frames) {
        if index == 0
            && let Some(progress) = self.progress.as_mut().and_then(|progress| progress.after(&event))
            && let Some(opening) = self.candidates[index].choice.opening()
        {
            self.chunk(index, opening, Some(progress), frames);
        }
        let candidate = &mut self.candidates[index];
        if let Event::Finished(summary) = &event {
            candidate.summary = Some(summary.clone());
        }
        if let Some(choice) = candidate.choice.take(event, frames.is_streamed()) {
            self.chunk(index, choice, None, frames);
        }
    }

    fn pulse(&mut self, frames: &mut Frames) {
        frames.comment("keep-alive");
    }

    fn close(&mut self, failure: Option<ApiError>, frames: &mut Frames) {
        if let Some(error) = failure {
            frames.data(&error.body());
        } else if self.streams_usage {
            let mut last = self.head.clone();
            last["choices"] = json!([]);
            last["usage"] = self.usage();
            frames.data(&last);
        }
        frames.done();
    }

    fn whole(mut self) -> impl Serialize {
        let usage = self.usage();
        let PerPrompt { made, shown } = self.per_prompt;
        if made > shown {
            for of_prompt in self.candidates.chunks_mut(made) {
                of_prompt.sort_by(|a, b| b.choice.merit().total_cmp(&a.choice.merit()));
            }
        }
        let mut choices = Vec::new();
        for (index, ChoiceCandidate { choice, summary }) in self.candidates.into_iter().enumerate() {
            if index % made < shown {
                choices.push(numbered(choices.len(), choice.whole(), summary.as_ref()));
            }
        }
        self.head["object"] = C::OBJECTS[0].into();
        ChoicesReply {
            head: self.head,
            choices,
            usage: Some(usage),
            prompt_token_ids: self.prompt_token_ids,
            prompt_progress: None,
        }
    }
}
