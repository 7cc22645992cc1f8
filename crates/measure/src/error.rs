//! Why a measurement could not be made.

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Engine(#[from] hf2q_engine::Error),
    #[error(transparent)]
    Refused(#[from] hf2q_engine::Refusal),
    #[error(transparent)]
    Failed(#[from] hf2q_engine::Failure),
    #[error(transparent)]
    File(#[from] hf2q_formats::Error),
    #[error(transparent)]
    Text(#[from] hf2q_text::Error),
    #[error(transparent)]
    Device(#[from] hf2q_graph::Error),
    #[error(transparent)]
    Gpu(#[from] hf2q_gpu::Error),
    #[error(
        "the text has {tokens} tokens, less than one chunk of {chunk}: give a longer text or lower --ctx"
    )]
    TextTooShort { tokens: usize, chunk: usize },
    #[error("a chunk of {0} tokens leaves nothing to score: raise --ctx to 4 or more")]
    ChunkTooShort(usize),
    #[error(
        "the two models cut the text into different tokens: compare a model with one made from the same checkpoint"
    )]
    DifferentVocabularies,
    #[error("the model gave logits that are not finite: its weights are damaged, so convert it again")]
    NotFinite,
    #[error(
        "the answer to `{0}` ends with its first token, so it has no speed: use another prompt, or raise -n"
    )]
    AnswerTooShort(String),
}
