//! The one request type that every protocol and command maps onto.

pub(crate) mod defaults;
pub(crate) mod events;
pub(crate) mod sampling;
pub(crate) mod scores;

use hf2q_state::Salt;
use hf2q_text::{Constraint, Conversation};

use crate::request::sampling::{OutOfRange, Sampling};
use crate::vision::{self, Image};

pub(crate) const MAX_STOPS: usize = 64;
pub(crate) const MAX_STOP_BYTES: usize = 1024;
/// The most answers to one request.
pub const MAX_CHOICES: usize = 128;
/// The most alternatives that are scored beside a token.
pub const MAX_LOGPROBS: usize = 20;

#[derive(Clone, Debug)]
pub enum Prompt {
    /// Text to continue. Control tokens in it are read.
    Text(String),
    /// Ids to continue, exactly as given.
    Tokens(Vec<u32>),
    /// What goes between two texts.
    Infill { prefix: String, suffix: String },
    /// A conversation to answer, through the chat template.
    Chat(Conversation),
}

impl Default for Prompt {
    fn default() -> Self {
        Self::Text(String::new())
    }
}

/// Later releases add fields, so end a literal with `..Request::default()`.
#[derive(Clone, Debug, Default)]
pub struct Request {
    pub prompt: Prompt,
    /// Each stands where the prompt has its [`image_mark`](crate::vision::image_mark), or else the model's own
    /// placeholder. With neither, they come first in the last message of the user, or in a raw prompt.
    pub images: Vec<Image>,
    /// Cut down to the room that the prompt leaves in the context, which is also the default.
    pub max_tokens: Option<usize>,
    /// The model may not end its turn sooner.
    pub min_tokens: usize,
    pub sampling: Sampling,
    /// As in llama.cpp, all penalties count only this many of the latest tokens, the prompt's among them.
    pub penalty_window: Option<usize>,
    /// Added to these tokens' logits.
    pub logit_bias: Vec<(u32, f32)>,
    /// The answer's text ends before the first of these strings. Reasoning and calls are not searched.
    pub stop: Vec<String>,
    pub stop_ids: Vec<u32>,
    pub constraint: Option<Constraint>,
    /// Reasoning is closed after this many tokens.
    pub reasoning_budget: Option<usize>,
    /// Scores each token of the answer, and this many of the likeliest beside it.
    pub logprobs: Option<usize>,
    /// Scores the prompt's tokens too, so that none comes from the cache.
    pub scores_prompt: bool,
    /// It shares cached prefixes only with requests that have the same one.
    pub cache_salt: Option<String>,
    /// Control tokens are spelled in the answer, but for the one that ends it.
    pub shows_controls: bool,
    /// The answer keeps the stop string that ended it.
    pub shows_stop: bool,
}

impl Request {
    pub(crate) fn salt(&self) -> Salt {
        self.cache_salt.as_deref().map(Salt::new).unwrap_or_default()
    }
}

/// Why a request was not started.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Refusal {
    #[error(transparent)]
    Sampling(#[from] OutOfRange),
    #[error("`stop` takes at most {MAX_STOPS} strings, of at most {MAX_STOP_BYTES} bytes each")]
    Stops,
    #[error("`logit_bias` takes token ids below {vocabulary}, and biases from -100 to 100")]
    Bias { vocabulary: usize },
    #[error("a request takes from 1 to {MAX_CHOICES} answers")]
    Choices,
    #[error(transparent)]
    Text(#[from] hf2q_text::Error),
    #[error(transparent)]
    Image(#[from] vision::PromptImageError),
    #[error(
        "the model has no chat template. Pass one with `--chat-template FILE`, or send plain text with \
         `generate --raw` or to /v1/completions"
    )]
    NoTemplate,
    #[error("{0}")]
    Unusable(String),
    #[error("the prompt is empty: give the model some text to continue")]
    EmptyPrompt,
    #[error("the prompt has the token id {id}, but this model's ids are below {vocabulary}")]
    UnknownToken { id: u32, vocabulary: usize },
    /// Clients recognise these words, and read both numbers.
    #[error("prompt is too long: {tokens} tokens > {context} maximum. Shorten it, or raise `--ctx`")]
    TooLong { tokens: usize, context: usize },
    #[error("{waiting} requests are already waiting. Try again shortly")]
    QueueFull { waiting: usize },
    #[error("the engine has stopped, and the log says why")]
    Stopped,
}
