//! What a model is for.

use hf2q_models::Pooling;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ModelTask {
    Generate,
    Embed,
    Rerank,
}

impl ModelTask {
    pub(crate) fn of(pooling: Option<Pooling>) -> Self {
        match pooling {
            None => Self::Generate,
            Some(pooling) if pooling.reranks() => Self::Rerank,
            Some(_) => Self::Embed,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Generate => "generate",
            Self::Embed => "embed",
            Self::Rerank => "rerank",
        }
    }

    /// It ends "a model that…".
    pub(crate) fn verb(self) -> &'static str {
        match self {
            Self::Generate => "generates text",
            Self::Embed => "makes embeddings",
            Self::Rerank => "reranks",
        }
    }
}
