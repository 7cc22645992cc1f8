//! What can be asked of an embedder, and why it may refuse.

use std::num::NonZeroUsize;

/// The most inputs or documents in one request.
pub const MAX_INPUTS: usize = 4096;

const SEND_TEXT: &str = "Send the text itself: in LangChain, pass `check_embedding_ctx_length=False`";

#[derive(Clone, Debug)]
pub enum Passage {
    /// Gets the model's opening and closing tokens. Control tokens in it are read.
    Text(String),
    /// Ids of the model's own tokenizer, with its opening and closing tokens.
    Tokens(Vec<u32>),
}

#[derive(Clone, Debug)]
pub enum Task {
    /// A vector for each input, shortened to `dimensions` or to the model's own default. Its length is 1, unless
    /// the model compares by something other than the cosine.
    Embed { inputs: Vec<Passage>, dimensions: Option<NonZeroUsize> },
    /// One number for each document: the cross-encoder's score, which is higher for a better match.
    Rerank { query: String, documents: Vec<String> },
}

#[derive(Clone, Debug)]
pub struct Request {
    pub task: Task,
    /// Cuts each input to this many tokens, or to the context. `MAX` cuts where the model's makers do.
    /// Without it, an input that is longer than the context is refused.
    pub truncate: Option<NonZeroUsize>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Answer {
    /// In the order of the inputs.
    pub vectors: Vec<Vec<f32>>,
    /// How many the model read.
    pub tokens: usize,
}

/// Why a request has no answer. `index` counts inputs or documents from 0.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum EmbedError {
    #[error("this model is a cross-encoder, which scores pairs and makes no embeddings: use it to rerank")]
    Reranks,
    #[error("this model makes embeddings, and has no head that scores pairs: rerank with a cross-encoder")]
    Embeds,
    #[error("there are {0} inputs, but a request takes from 1 to {MAX_INPUTS}")]
    Count(usize),
    #[error("{asked} dimensions were asked for, but this model's embeddings have {width}")]
    Dimensions { asked: usize, width: usize },
    #[error("input {index} is empty: give the model something to read")]
    Empty { index: usize },
    #[error("input {index} has the token id {id}, but this model's ids are below {vocabulary}. {SEND_TEXT}")]
    UnknownToken { index: usize, id: u32, vocabulary: usize },
    #[error(
        "input {index} does not {edge} with the token id {id}, as all of this model's inputs do, so its ids are \
         probably another tokenizer's. {SEND_TEXT}"
    )]
    ForeignTokens { index: usize, edge: &'static str, id: u32 },
    #[error(
        "input {index} is too long: {tokens} tokens > {context} maximum. Split it, or set `truncate` to true"
    )]
    TooLong { index: usize, tokens: usize, context: usize },
    #[error("a length of {0} leaves no room for text beside the model's own tokens")]
    NoRoom(usize),
    #[error("{0}")]
    Tokenize(String),
    #[error("{waiting} requests are already waiting. Try again shortly")]
    QueueFull { waiting: usize },
    #[error("a step of the model failed: {0}")]
    Step(String),
    #[error("the model's output is not numbers, so its weights are probably damaged. Convert it again")]
    NotFinite,
    #[error("the engine has stopped. Start hf2q again")]
    Stopped,
}
