//! A GGUF file and the graph that it describes. Opening one maps the file and reads no weight.

use std::path::Path;
use std::sync::Arc;

use hf2q_formats::gguf::{self, Metadata};
use hf2q_graph::Graph;
use hf2q_models::{Loaded, Pooling};
use hf2q_state::Fingerprint;
use hf2q_text::Tokenizer;

use crate::Error;

/// Clones share the file.
#[derive(Clone)]
pub struct Model {
    file: Arc<gguf::File>,
    loaded: Arc<Loaded>,
}

impl Model {
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        let file = Arc::new(gguf::File::open(path)?);
        Ok(Self { loaded: Arc::new(hf2q_models::load(&file)?), file })
    }

    pub fn metadata(&self) -> &Metadata {
        self.file.metadata()
    }

    pub fn graph(&self) -> &Graph {
        &self.loaded.graph
    }

    /// The same model, computing another graph of its weights.
    pub(crate) fn with_graph(&self, graph: Graph) -> Self {
        Self { file: Arc::clone(&self.file), loaded: Arc::new(Loaded { graph, ..*self.loaded }) }
    }

    /// The length of a row of logits.
    pub fn vocab_size(&self) -> usize {
        self.loaded.vocab_size
    }

    pub fn trained_context(&self) -> usize {
        self.loaded.trained_context
    }

    /// Whether this model embeds or reranks, and so cannot generate.
    pub fn embeds(&self) -> bool {
        self.pooling().is_some()
    }

    pub(crate) fn pooling(&self) -> Option<Pooling> {
        self.loaded.pooling
    }

    /// Reads every weight, since two fine-tunes can differ in a single one. Names and templates decide no
    /// state, so they are left out.
    pub(crate) fn fingerprint(&self) -> Fingerprint {
        const PIECE: usize = 8 << 20;
        let mut fingerprint = Fingerprint::default();
        let is_label = |key: &str| {
            key != "general.architecture" && (key.starts_with("general.") || key.starts_with("tokenizer."))
        };
        for (key, value) in self.metadata().iter().filter(|(key, _)| !is_label(key)) {
            fingerprint.add(key.as_bytes());
            fingerprint.add(&value.to_bytes());
        }
        for tensor in self.file.tensors() {
            fingerprint.add(tensor.name.as_bytes());
            fingerprint.add(&tensor.ty.id().to_le_bytes());
            for (at, piece) in (0..).step_by(PIECE).zip(self.file.data(tensor).chunks(PIECE)) {
                fingerprint.add(piece);
                self.file.release(tensor, at..at + piece.len());
            }
        }
        fingerprint
    }

    /// Builds the tokenizer, which takes a noticeable time for a large vocabulary.
    pub fn tokenizer(&self) -> Result<Tokenizer, Error> {
        Ok(Tokenizer::from_metadata(self.metadata())?)
    }
}
