//! `/page/answer`. It reads a Chat Completions request, drops the oldest turns that do not fit, and streams lines of
//! JSON with the prompt's progress, the text, and the changes to the text's Markdown tree.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::response::Response;
use futures_util::stream::{self, BoxStream, StreamExt};
use hf2q_engine::{Event, FinishReason, Piece, Prompt, Request, Summary};
use hf2q_markdown::{MarkdownStream, Node};
use serde::Serialize;

use crate::body::JsonBody;
use crate::error::ApiError;
use crate::openai::chat;
use crate::options::GenerationOptions;
use crate::reply::{self, Frames, JSON_LINES, ReplyWriter};
use crate::service::Service;
use crate::trim::Trim;

/// The text is parsed and sent at most this often, however fast it comes.
const FRAME: Duration = Duration::from_millis(30);
const MAX_FRAME_EVENTS: usize = 4096;

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum PageLine<'a> {
    /// `dropped` messages were left out of the prompt.
    Accepted {
        model: &'a str,
        prompt: usize,
        context: usize,
        dropped: usize,
    },
    Prefill {
        tokens: usize,
    },
    Reasoning(Growth<'a>),
    Text(Growth<'a>),
    Pulse,
    Finished {
        ending: &'static str,
        figures: AnswerFigures,
    },
    Failed {
        code: &'static str,
        message: String,
    },
}

/// More text. `nodes` follow the first `kept` of the tree so far.
#[derive(Serialize)]
struct Growth<'a> {
    text: &'a str,
    kept: usize,
    nodes: &'a [Node],
    /// All that were generated so far.
    tokens: usize,
}

#[derive(Serialize)]
struct AnswerFigures {
    prompt: usize,
    cached: usize,
    tokens: usize,
    speed: f64,
    drafted: usize,
    accepted: usize,
}

#[derive(Default)]
struct PageWriter {
    model: String,
    prompt: usize,
    context: usize,
    dropped: usize,
    tokens: usize,
    reasoning: MarkdownStream,
    text: MarkdownStream,
}

pub(super) async fn answer(
    State(service): State<Arc<Service>>,
    body: JsonBody,
) -> Result<Response, ApiError> {
    let mut options = GenerationOptions::read(&body)?;
    let (mut asked, _) = chat::read(&body, &mut options)?;
    drop(body);
    let sent = message_count(&asked.request);
    asked.trims.push(Trim::DropOldest { window: None });

    let generator = service.generator(options.model.as_deref()).await?;
    let request = generator.prepare(asked, "messages").await?;
    let dropped = sent - message_count(&request);
    let accepted = generator.submit(request, 1, "messages").await?;
    let writer = PageWriter {
        model: generator.id.clone(),
        prompt: accepted.prompt.len(),
        context: generator.context(),
        dropped,
        ..PageWriter::default()
    };
    reply::answer(writer, in_frames(accepted.events), true).await
}

fn message_count(request: &Request) -> usize {
    match &request.prompt {
        Prompt::Chat(conversation) => conversation.messages.len(),
        _ => 0,
    }
}

fn in_frames(events: BoxStream<'static, (usize, Event)>) -> BoxStream<'static, (usize, Event)> {
    let frames = stream::unfold(events.ready_chunks(MAX_FRAME_EVENTS), async |mut frames| {
        tokio::time::sleep(FRAME).await;
        let frame = frames.next().await?;
        Some((stream::iter(with_text_joined(frame)), frames))
    });
    frames.flatten().boxed()
}

/// Tokens go first, so that the text's line counts them.
fn with_text_joined(frame: Vec<(usize, Event)>) -> Vec<(usize, Event)> {
    let (mut joined, others): (Vec<_>, Vec<_>) = frame
        .into_iter()
        .partition(|(_, event)| !matches!(event, Event::Piece(_) | Event::Finished(_) | Event::Failed(_)));
    for (choice, event) in others {
        match (joined.last_mut(), event) {
            (Some((_, Event::Piece(Piece::Text(text)))), Event::Piece(Piece::Text(more)))
            | (Some((_, Event::Piece(Piece::Reasoning(text)))), Event::Piece(Piece::Reasoning(more))) => {
                *text += &more;
            }
            (_, event) => joined.push((choice, event)),
        }
    }
    joined
}

impl<'a> Growth<'a> {
    /// No text ends the stream.
    fn of(stream: &'a mut MarkdownStream, text: Option<&'a str>, tokens: usize) -> Self {
        let kept = match text {
            Some(text) => stream.push(text),
            None => stream.finish(),
        };
        Self { text: text.unwrap_or_default(), kept, nodes: &stream.nodes()[kept..], tokens }
    }
}

fn finished(summary: &Summary) -> PageLine<'static> {
    let ending = match summary.reason {
        FinishReason::MaxTokens => "limit",
        FinishReason::ContextFull => "context",
        _ => "whole",
    };
    let Summary { prompt, cached, generated: tokens, drafted, accepted, .. } = *summary;
    let figures = AnswerFigures { prompt, cached, tokens, speed: summary.decode_rate(), drafted, accepted };
    PageLine::Finished { ending, figures }
}

impl ReplyWriter for PageWriter {
    const STREAM_TYPE: &str = JSON_LINES;

    fn open(&mut self, frames: &mut Frames) {
        let Self { ref model, prompt, context, dropped, .. } = *self;
        frames.line(&PageLine::Accepted { model, prompt, context, dropped });
    }

    fn take(&mut self, _: usize, event: Event, frames: &mut Frames) {
        match event {
            Event::Started { cached: tokens } | Event::Progress { computed: tokens, .. } => {
                frames.line(&PageLine::Prefill { tokens });
            }
            Event::Token { .. } => self.tokens += 1,
            Event::Piece(Piece::Reasoning(more)) => {
                frames.line(&PageLine::Reasoning(Growth::of(&mut self.reasoning, Some(&more), self.tokens)));
            }
            Event::Piece(Piece::Text(more)) => {
                frames.line(&PageLine::Text(Growth::of(&mut self.text, Some(&more), self.tokens)));
            }
            Event::Finished(summary) => {
                frames.line(&PageLine::Reasoning(Growth::of(&mut self.reasoning, None, self.tokens)));
                frames.line(&PageLine::Text(Growth::of(&mut self.text, None, self.tokens)));
                frames.line(&finished(&summary));
            }
            _ => {}
        }
    }

    fn pulse(&mut self, frames: &mut Frames) {
        frames.line(&PageLine::Pulse);
    }

    fn close(&mut self, failure: Option<ApiError>, frames: &mut Frames) {
        if let Some(ApiError { code, message, .. }) = failure {
            frames.line(&PageLine::Failed { code, message });
        }
    }

    /// It is always streamed.
    fn whole(self) -> impl Serialize {}
}
