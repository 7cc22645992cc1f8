//! What the replies of both routes share: their head, their usage, and the end of their streams.

use hf2q_engine::{Event, MAX_LOGPROBS, Summary};
use serde_json::{Value, json};

use crate::error::ApiError;
use crate::reply::{Frames, Writer, new_id};
use crate::service::unix_time;

/// One choice of one route.
pub(super) trait Choice: Send + 'static {
    const ID_PREFIX: &str;
    /// Of a whole reply, and of a chunk.
    const OBJECTS: [&str; 2];

    /// What a stream begins with.
    fn opening(&self) -> Option<Value>;

    /// What a stream says of this event.
    fn take(&mut self, event: &Event) -> Option<Value>;

    fn whole(self) -> Value;

    /// Ranks candidates.
    fn merit(&self) -> f64 {
        0.0
    }
}

pub(super) struct Choices<C> {
    head: Value,
    choices: Vec<(C, Option<Summary>)>,
    /// Of each prompt: the candidates, and how many of them are shown.
    each: [usize; 2],
    streams_usage: bool,
}

pub(super) fn check_logprobs(top: Option<usize>, param: &str) -> Result<Option<usize>, ApiError> {
    match top {
        Some(top) if top > MAX_LOGPROBS => {
            Err(ApiError::invalid(param, format!("expected at most {MAX_LOGPROBS}")))
        }
        _ => Ok(top),
    }
}

impl<C: Choice> Choices<C> {
    pub fn new(model: &str, choices: Vec<C>, each: [usize; 2], streams_usage: bool) -> Self {
        let head = json!({"id": new_id(C::ID_PREFIX), "object": C::OBJECTS[1], "created": unix_time(), "model": model});
        Self {
            head,
            choices: choices.into_iter().map(|choice| (choice, None)).collect(),
            each,
            streams_usage,
        }
    }

    fn chunk(&self, index: usize, choice: Value, frames: &mut Frames) {
        let mut chunk = self.head.clone();
        chunk["choices"] = json!([numbered(index, choice, self.choices[index].1.as_ref())]);
        if self.streams_usage {
            chunk["usage"] = Value::Null;
        }
        frames.data(chunk);
    }

    /// A prompt counts once, however many choices it has.
    fn usage(&self) -> Value {
        let sum = |step, count: fn(&Summary) -> usize| -> usize {
            self.choices.iter().step_by(step).filter_map(|(_, summary)| summary.as_ref()).map(count).sum()
        };
        let (prompt, generated) =
            (sum(self.each[0], |summary| summary.prompt), sum(1, |summary| summary.generated));
        json!({
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": sum(self.each[0], |summary| summary.cached)},
            "completion_tokens_details": {
                "reasoning_tokens": sum(1, |summary| summary.reasoned),
                "drafted_tokens": sum(1, |summary| summary.drafted),
                "accepted_tokens": sum(1, |summary| summary.accepted),
            },
        })
    }
}

fn numbered(index: usize, mut choice: Value, summary: Option<&Summary>) -> Value {
    (choice["index"], choice["finish_reason"]) =
        (index.into(), summary.map(|summary| summary.reason.name()).into());
    choice
}

impl<C: Choice> Writer for Choices<C> {
    fn open(&mut self, frames: &mut Frames) {
        for (index, (choice, _)) in self.choices.iter().enumerate() {
            choice.opening().into_iter().for_each(|opening| self.chunk(index, opening, frames));
        }
    }

    fn take(&mut self, index: usize, event: Event, frames: &mut Frames) {
        let said = self.choices[index].0.take(&event);
        if let Event::Finished(summary) = event {
            self.choices[index].1 = Some(summary);
        }
        said.into_iter().for_each(|choice| self.chunk(index, choice, frames));
    }

    fn pulse(&mut self, frames: &mut Frames) {
        frames.comment("keep-alive");
    }

    fn close(&mut self, failure: Option<ApiError>, frames: &mut Frames) {
        if let Some(error) = failure {
            frames.data(error.body());
        } else if self.streams_usage {
            let mut last = self.head.clone();
            (last["choices"], last["usage"]) = (json!([]), self.usage());
            frames.data(last);
        }
        frames.data("[DONE]");
    }

    fn whole(mut self) -> Value {
        let (usage, [candidates, shown]) = (self.usage(), self.each);
        if candidates > shown {
            self.choices
                .chunks_mut(candidates)
                .for_each(|all| all.sort_by(|a, b| b.0.merit().total_cmp(&a.0.merit())));
        }
        let kept = self.choices.into_iter().enumerate().filter(|(index, _)| index % candidates < shown);
        let choices = kept
            .enumerate()
            .map(|(index, (_, (choice, summary)))| numbered(index, choice.whole(), summary.as_ref()));
        (self.head["object"], self.head["choices"], self.head["usage"]) =
            (C::OBJECTS[0].into(), choices.collect(), usage);
        self.head
    }
}
