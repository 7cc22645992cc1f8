//! What the code outside a family needs to know of a model.

/// How an encoder's rows become one result for the whole input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pooling {
    Mean,
    /// A mean that is centred on 0 before it is cut to fewer dimensions, as in Matryoshka training.
    NestedMean,
    First,
    Last,
    /// A cross-encoder's scores come from the first row.
    Rank,
    /// They come from the mean of the rows.
    MeanRank,
    /// The last row holds a decoder's score for a query and a document.
    Verdict,
}

impl Pooling {
    /// Whether the model scores pairs of texts, and makes no embeddings.
    pub fn reranks(self) -> bool {
        matches!(self, Pooling::Rank | Pooling::MeanRank | Pooling::Verdict)
    }
}

#[derive(Default)]
pub struct Outline {
    pub trained_context: usize,
    pub vocab_size: usize,
    /// An encoder has one, and a decoder none.
    pub pooling: Option<Pooling>,
    pub favours_values: bool,
    pub keeps_stored_types: bool,
}
