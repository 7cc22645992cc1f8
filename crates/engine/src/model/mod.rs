//! A GGUF file and the graph that it describes. Opening one maps the file and reads no weight.

mod projector;

use std::path::Path;
use std::sync::Arc;

use hf2q_formats::FileChanged;
use hf2q_formats::gguf::{self, Metadata};
use hf2q_graph::Graph;
use hf2q_models::drafters::{self, DraftTarget, Drafting};
use hf2q_models::{Embedding, Loaded, Pooling, towers};
use hf2q_state::Fingerprint;
use hf2q_text::Tokenizer;

use crate::Error;
use crate::vision::{Projector, PromptImageError};

const RANDOM_WEIGHTS: &str = "hf2q.random_weights";

/// Clones share the file.
#[derive(Clone)]
pub struct Model {
    file: Arc<gguf::File>,
    loaded: Arc<Loaded>,
    draft: Option<NamedDrafter>,
    /// A head that was published with it. Nobody asked for it, so the model may do without.
    own_drafter: Option<Arc<gguf::File>>,
    projector: Option<Projector>,
    /// The bytes that are planned beside it on its device.
    reserved: u64,
}

/// A drafter that the user has named.
#[derive(Clone)]
pub(crate) enum NamedDrafter {
    /// It reads the model's states.
    Head(Arc<gguf::File>),
    Model(Arc<Model>),
}

impl Model {
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        Self::of(Arc::new(gguf::File::open_watched(path)?))
    }

    fn of(file: Arc<gguf::File>) -> Result<Self, Error> {
        let loaded = Arc::new(hf2q_models::load(&file)?);
        if file.metadata().get(RANDOM_WEIGHTS).is_some() {
            tracing::warn!(
                "{} holds random weights, for measuring speed: its output is noise. Convert without \
                 --random-weights for a real model",
                file.path().display()
            );
        }
        Ok(Self { loaded, file, draft: None, own_drafter: None, projector: None, reserved: 0 })
    }

    /// Fails if a file that decides its results has been rewritten since it was opened. A drafter decides none.
    pub(crate) fn check_files(&self) -> Result<(), FileChanged> {
        self.file.check_unchanged()?;
        self.projector.as_ref().map_or(Ok(()), |projector| projector.file.check_unchanged())
    }

    /// The same model, with the drafter in this GGUF file: DFlash, an MTP head, Gemma's assistant, or a smaller model.
    pub fn with_draft(&self, path: impl AsRef<Path>) -> Result<Self, Error> {
        let file = Arc::new(gguf::File::open_watched(path)?);
        let draft = if drafters::is_drafter(&file) {
            NamedDrafter::Head(file)
        } else {
            NamedDrafter::Model(Arc::new(Self::of(file)?))
        };
        Ok(Self { draft: Some(draft), ..self.clone() })
    }

    /// The same model, with a drafter that it uses as it would its own MTP head: unless it does not fit, or fails.
    pub fn with_own_drafter(&self, path: impl AsRef<Path>) -> Result<Self, Error> {
        Ok(Self { own_drafter: Some(Arc::new(gguf::File::open_watched(path)?)), ..self.clone() })
    }

    /// Whether it has a drafter that reads its states.
    pub fn has_head(&self) -> bool {
        matches!(self.drafting(false), Ok(Some(_)))
    }

    /// The same model, which takes images through this projector.
    pub fn with_projector(&self, projector: Projector) -> Self {
        Self { projector: Some(projector), ..self.clone() }
    }

    /// Its projector, or why it takes no images.
    pub fn projector(&self) -> Result<&Projector, PromptImageError> {
        let lack = || {
            if towers::may_see(self.metadata()) {
                PromptImageError::NoProjector
            } else {
                PromptImageError::TextModel
            }
        };
        self.projector.as_ref().ok_or_else(lack)
    }

    pub(crate) fn draft(&self) -> Option<&NamedDrafter> {
        self.draft.as_ref()
    }

    /// The file with its head: the named one, the published one, the one beside it, or its own.
    fn head_file(&self) -> Result<Arc<gguf::File>, Error> {
        let beside = drafters::head_path(self.file.path());
        Ok(match (&self.draft, &self.own_drafter) {
            (Some(NamedDrafter::Head(file)), _) | (None, Some(file)) => file.clone(),
            (None, None) if beside.is_file() => Arc::new(gguf::File::open_watched(beside)?),
            _ => self.file.clone(),
        })
    }

    /// The drafter that reads its states, if it has one.
    pub(crate) fn drafting(&self, apart: bool) -> Result<Option<Drafting>, Error> {
        let architecture =
            self.metadata().get("general.architecture").and_then(gguf::Value::as_str).unwrap_or("");
        Ok(drafters::attach(&self.head_file()?, DraftTarget { graph: self.graph(), architecture, apart })?)
    }

    /// The same model, whose memory plan leaves this many bytes more for what runs beside it.
    pub(crate) fn reserving(&self, bytes: u64) -> Self {
        Self { reserved: self.reserved + bytes, ..self.clone() }
    }

    pub(crate) fn reserved(&self) -> u64 {
        self.reserved
    }

    /// Its file, or the first of a split set.
    pub fn path(&self) -> &Path {
        self.file.path()
    }

    pub fn metadata(&self) -> &Metadata {
        self.file.metadata()
    }

    pub fn graph(&self) -> &Graph {
        &self.loaded.graph
    }

    /// The same model, computing another graph of its weights.
    pub fn with_graph(&self, graph: Graph) -> Self {
        Self { loaded: Arc::new(Loaded { graph, ..Loaded::clone(&self.loaded) }), ..self.clone() }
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

    pub(crate) fn embedding(&self) -> &Embedding {
        &self.loaded.embedding
    }

    /// What an encoder does with each pooled vector.
    pub(crate) fn after_pooling(&self) -> Option<&Graph> {
        self.loaded.after_pooling.as_ref()
    }

    pub(crate) fn pooling(&self) -> Option<Pooling> {
        self.loaded.pooling
    }

    pub(crate) fn fingerprint(&self) -> Fingerprint {
        fingerprint(&self.file)
    }

    /// Builds the tokenizer, which takes a noticeable time for a large vocabulary.
    pub fn tokenizer(&self) -> Result<Tokenizer, Error> {
        Ok(Tokenizer::from_metadata(self.metadata())?)
    }
}

/// Reads every weight, since two fine-tunes can differ in a single one. Names and templates decide no
/// state, so they are left out.
pub(crate) fn fingerprint(file: &gguf::File) -> Fingerprint {
    const PIECE: usize = 8 << 20;
    let mut fingerprint = Fingerprint::default();
    let is_label = |key: &str| {
        key != "general.architecture" && (key.starts_with("general.") || key.starts_with("tokenizer."))
    };
    for (key, value) in file.metadata().iter().filter(|(key, _)| !is_label(key)) {
        fingerprint.add(key.as_bytes());
        fingerprint.add(&value.to_bytes());
    }
    for tensor in file.tensors() {
        fingerprint.add(tensor.name.as_bytes());
        fingerprint.add(&tensor.ty.id().to_le_bytes());
        for (at, piece) in (0..).step_by(PIECE).zip(file.data(tensor).chunks(PIECE)) {
            fingerprint.add(piece);
            file.release(tensor, at..at + piece.len());
        }
    }
    fingerprint
}
