//! The one stream of events that a request produces, for a thread to iterate or a task to poll.
//! Invariant: the last event is `Finished` or `Failed`, even if the worker dies.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use crate::{Piece, Scores};

#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Event {
    /// The request has left the queue, and this many of its prompt's tokens were in the cache.
    Started {
        cached: usize,
    },
    /// A step has prefilled part of the prompt, and more is to come. `computed` counts the cached tokens too.
    Progress {
        computed: usize,
        total: usize,
    },
    /// Each token of the prompt in turn, if they are scored.
    PromptToken(Scores),
    /// Every generated token, with the one that ends the turn. `waited` is since the last, or since the
    /// request came. Only an answer's tokens have scores.
    Token {
        id: u32,
        waited: Duration,
        scores: Option<Scores>,
    },
    /// What the tokens so far have made safe to show.
    Piece(Piece),
    Finished(Summary),
    Failed(Failure),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum FinishReason {
    /// The model ended its turn.
    End,
    /// It ended its turn, and waits for the results of its calls.
    Calls,
    Stop(String),
    MaxTokens,
    ContextFull,
}

impl FinishReason {
    /// Whether no limit cut the reply.
    pub fn is_whole(&self) -> bool {
        !matches!(self, Self::MaxTokens | Self::ContextFull)
    }

    /// As OpenAI names it.
    pub fn name(&self) -> &'static str {
        match self {
            Self::End | Self::Stop(_) => "stop",
            Self::Calls => "tool_calls",
            Self::MaxTokens | Self::ContextFull => "length",
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Summary {
    pub reason: FinishReason,
    pub prompt: usize,
    /// Those of the prompt's tokens that were not computed again.
    pub cached: usize,
    pub generated: usize,
    /// Those of the generated tokens that were reasoning.
    pub reasoned: usize,
    /// The drafts that the model checked, and those of them that were its own choice.
    pub drafted: usize,
    pub accepted: usize,
    /// From the request's arrival to its first token.
    pub time_to_first: Duration,
    /// From the first token to the last.
    pub decode_time: Duration,
}

impl Summary {
    /// Tokens a second after the first, which the prompt's step yields. Zero if there were none.
    pub fn decode_rate(&self) -> f64 {
        let seconds = self.decode_time.as_secs_f64();
        if seconds > 0.0 { self.generated.saturating_sub(1) as f64 / seconds } else { 0.0 }
    }

    /// A line for the log, with counts and times only.
    pub fn describe(&self) -> String {
        let Self { prompt, cached, generated, drafted, accepted, .. } = self;
        let wait = self.time_to_first.as_secs_f64();
        let rate = self.decode_rate();
        let drafts =
            if *drafted > 0 { format!(", keeping {accepted} of {drafted} drafts") } else { String::new() };
        format!(
            "prefilled {prompt} tokens ({cached} cached) in {wait:.2} s, and decoded {generated} at {rate:.1} a second{drafts}"
        )
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Failure {
    #[error("a step of the model failed: {0}")]
    Step(String),
    #[error("the model's output is not numbers, so its weights are probably damaged. Convert it again")]
    NoToken,
    #[error("{0}")]
    Grammar(String),
    #[error("the engine stopped before this request was done")]
    Stopped,
}

#[derive(Default)]
struct EventQueue {
    events: VecDeque<Event>,
    ended: bool,
    abandoned: bool,
    waker: Option<Waker>,
}

#[derive(Default)]
struct Channel {
    queue: Mutex<EventQueue>,
    changed: Condvar,
}

impl Channel {
    fn lock(&self) -> MutexGuard<'_, EventQueue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The reading end. Dropping it cancels the request before the next step.
pub struct Events(Arc<Channel>);

/// The writing end. It never blocks, and a request's length bounds what it can queue.
pub(crate) struct Sender(Arc<Channel>);

pub(crate) fn channel() -> (Sender, Events) {
    let channel = Arc::<Channel>::default();
    (Sender(channel.clone()), Events(channel))
}

impl Events {
    pub fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<Option<Event>> {
        let mut queue = self.0.lock();
        if queue.events.is_empty() && !queue.ended {
            queue.waker = Some(context.waker().clone());
            return Poll::Pending;
        }
        Poll::Ready(queue.events.pop_front())
    }
}

impl Iterator for Events {
    type Item = Event;

    fn next(&mut self) -> Option<Event> {
        let queue = self.0.changed.wait_while(self.0.lock(), |queue| queue.events.is_empty() && !queue.ended);
        queue.unwrap_or_else(PoisonError::into_inner).events.pop_front()
    }
}

impl Drop for Events {
    fn drop(&mut self) {
        self.0.lock().abandoned = true;
    }
}

impl Sender {
    pub fn is_abandoned(&self) -> bool {
        self.0.lock().abandoned
    }

    /// Does nothing once the stream has ended.
    pub fn send(&self, event: Event) {
        let mut queue = self.0.lock();
        if queue.ended {
            return;
        }
        queue.ended = matches!(event, Event::Finished(_) | Event::Failed(_));
        queue.events.push_back(event);
        let waker = queue.waker.take();
        drop(queue);
        self.0.changed.notify_one();
        if let Some(waker) = waker {
            waker.wake();
        }
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        self.send(Event::Failed(Failure::Stopped));
    }
}
