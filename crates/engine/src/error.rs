//! Why a model could not be loaded or run.

use std::path::PathBuf;

use crate::{MAX_BLOCK, Size, Speculate};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    File(#[from] hf2q_formats::Error),
    #[error(transparent)]
    FileChanged(#[from] hf2q_formats::FileChanged),
    #[error(transparent)]
    Model(#[from] hf2q_models::Error),
    #[error(transparent)]
    Text(#[from] hf2q_text::Error),
    #[error(transparent)]
    Device(#[from] hf2q_graph::Error),
    #[error(transparent)]
    Gpu(#[from] hf2q_gpu::Error),
    #[error(transparent)]
    Projector(#[from] crate::vision::ProjectorError),
    #[error(transparent)]
    Image(#[from] crate::vision::PromptImageError),
    #[error(transparent)]
    OutOfPages(#[from] hf2q_state::OutOfPages),
    #[error(transparent)]
    Disk(#[from] hf2q_state::DiskError),
    #[error(
        "the state needs {needed} for a context of {context} tokens, but --kv-cache-budget is {budget}: raise \
         it, or lower --ctx or --max-slots"
    )]
    StateDoesNotFit { context: usize, needed: Size, budget: Size },
    #[error(
        "the model needs {needed} for a context of {context} tokens, but {device} may use {available}: \
         use a smaller preset, lower --ctx or raise --memory"
    )]
    DoesNotFit { device: String, context: usize, needed: Size, available: Size },
    #[error(
        "{device} can hold a context of at most {most} tokens for this model, not {context}: lower --ctx"
    )]
    ContextTooLarge { device: String, context: usize, most: usize },
    #[error("{tokens} tokens do not fit in the context of {context}: shorten the input or raise --ctx")]
    ContextFull { tokens: usize, context: usize },
    #[error("{path} has the shape {found:?}, not {wanted:?}: make the dump from the same model and tokens")]
    DumpShape { path: PathBuf, found: Vec<usize>, wanted: Vec<usize> },
    #[error(
        "this model is an encoder, which predicts no tokens: run `hf2q serve` on it, and call /v1/embeddings or \
         /v1/rerank"
    )]
    Encoder,
    #[error("--speculate {wanted} {}", missing_drafter(*wanted, *found))]
    NoDrafter { wanted: Speculate, found: Option<Speculate> },
    #[error(
        "token {id} is {model:?} in the model and {draft:?} in the draft model: give --draft a model with the same \
         tokenizer"
    )]
    DraftTokens { id: u32, model: String, draft: String },
    #[error("--block-size is {0}, but must be from 2 to {MAX_BLOCK}")]
    BlockSize(usize),
}

fn missing_drafter(wanted: Speculate, found: Option<Speculate>) -> String {
    let needs = match wanted {
        Speculate::DFlash => "needs a DFlash, DFlash 2 or DSpark drafter in --draft",
        Speculate::Draft => "needs a smaller model in --draft",
        _ => "needs a model with an MTP head, or such a head or a Gemma assistant in --draft",
    };
    let instead = found.map(|found| format!(". The drafter at hand is for --speculate {found}"));
    format!("{needs}{}", instead.unwrap_or_default())
}
