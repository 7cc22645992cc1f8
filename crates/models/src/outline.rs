//! What the code outside a family needs to know of a model.

/// How an encoder's rows become one result for the whole input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pooling {
    Mean,
    First,
    Last,
    /// The first row holds a cross-encoder's scores.
    Rank,
}

/// What a family knows of its tokenizer that the tokenizer's files do not say.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TokenizerHints {
    /// `tokenizer.ggml.model`, where llama.cpp goes by the family and not by the files.
    pub model: Option<&'static str>,
    /// Special tokens that decoded text must show, because replies are parsed by them.
    pub visible: &'static [&'static str],
    /// The chat template of a checkpoint that brings none.
    pub template: Option<&'static str>,
}

#[derive(Default)]
pub struct Outline {
    pub trained_context: usize,
    pub vocab_size: usize,
    /// An encoder has one, and a decoder none.
    pub pooling: Option<Pooling>,
    pub favours_values: bool,
    pub keeps_stored_types: bool,
    pub tokenizer: TokenizerHints,
}
