//! The one request type that every protocol and command maps onto.

use std::num::NonZeroUsize;

use hf2q_text::Chat;

use crate::sampler::{OutOfRange, Sampling};

pub(crate) const MAX_STOPS: usize = 64;
pub(crate) const MAX_STOP_BYTES: usize = 1024;

#[derive(Clone, Debug)]
pub enum Prompt {
    /// Text to continue. Control tokens in it are read.
    Text(String),
    /// Ids to continue, exactly as given.
    Tokens(Vec<u32>),
    /// A conversation to answer, through the chat template.
    Chat(Chat),
}

#[derive(Clone, Debug)]
pub struct Request {
    pub prompt: Prompt,
    /// Cut down to the room that the prompt leaves in the context, which is also the default.
    pub max_tokens: Option<NonZeroUsize>,
    pub sampling: Sampling,
    /// Generation ends before the first of these strings.
    pub stop: Vec<String>,
}

/// Why a request was not started.
#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error(transparent)]
    Sampling(#[from] OutOfRange),
    #[error("`stop` takes at most {MAX_STOPS} strings, of at most {MAX_STOP_BYTES} bytes each")]
    Stops,
    #[error(transparent)]
    Text(#[from] hf2q_text::Error),
    #[error(
        "the model has no chat template. Pass one with `--chat-template FILE`, or send plain text with \
         `generate --raw` or to /v1/completions"
    )]
    NoTemplate,
    #[error("{0}")]
    BrokenTemplate(String),
    #[error("the prompt is empty: give the model some text to continue")]
    EmptyPrompt,
    #[error("the prompt has the token id {id}, but this model's ids are below {vocabulary}")]
    UnknownToken { id: u32, vocabulary: usize },
    /// Clients recognise these words, and read both numbers.
    #[error("prompt is too long: {tokens} tokens > {context} maximum. Shorten it, or raise `--ctx`")]
    TooLong { tokens: usize, context: usize },
    #[error("{waiting} requests are already waiting. Try again shortly")]
    QueueFull { waiting: usize },
    #[error("the engine has stopped. Start hf2q again")]
    Stopped,
}
