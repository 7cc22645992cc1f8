//! Why a model could not be converted.

use std::path::{Path, PathBuf};

use hf2q_engine::Size;
use hf2q_quant::BlockType;

use crate::recipe::{Preset, RecipeError};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "{preset} needs an importance matrix{}. Add `--imatrix-corpus TEXT` to collect one, or `--imatrix FILE`",
        .tensor.as_ref().map_or(String::new(), |(name, ty)| format!(", since `{name}` would be {ty}"))
    )]
    NeedsImatrix { preset: Preset, tensor: Option<(String, BlockType)> },

    #[error(
        "the importance matrix has no entry for `{tensor}`, and {ty} needs one. Collect another with \
         `--imatrix-corpus`, or give the tensor a wider type with `--tensor-type`"
    )]
    NoImportance { tensor: String, ty: BlockType },

    #[error(
        "the importance matrix has {found} values for `{tensor}`, which needs {expected}. Use one that was made \
         for this model"
    )]
    ImportanceSize { tensor: String, found: usize, expected: usize },

    #[error(
        "{path} needs {} of disk, and only {} is free. Free some space, or choose another disk with `{flag}`",
        Size(*needed), Size(*free)
    )]
    DiskTooSmall { path: PathBuf, needed: u64, free: u64, flag: &'static str },

    #[error("{path} is not a text in UTF-8 or UTF-16 of at most {}. Give `--imatrix-corpus` a plain text", Size(*limit))]
    BadCorpus { path: PathBuf, limit: u64 },

    #[error(
        "the text has {tokens} tokens, less than one chunk of {chunk}. Give `--imatrix-corpus` a longer text, or \
         lower `--imatrix-n-ctx`"
    )]
    CorpusTooShort { tokens: usize, chunk: usize },

    #[error("cannot collect the importance matrix: {0}")]
    Calibration(#[source] hf2q_measure::Error),

    #[error("cannot measure the divergence: {0}")]
    Scoring(#[source] hf2q_measure::Error),

    #[error("the text has {tokens} tokens, less than one chunk of {chunk}. Give `--eval-text` a longer text")]
    EvalTextTooShort { tokens: usize, chunk: usize },

    #[error("{path} {reason}. Move it away, choose another folder with `-o`, or add `--no-card`")]
    InTheCardsWay { path: PathBuf, reason: &'static str },

    #[error("cannot run the model to tune it: {0}")]
    Running(#[source] hf2q_engine::Error),

    #[error("cannot run the model to tune it: {0}")]
    Chunking(#[source] hf2q_measure::Error),

    #[error("cannot tune the model: {0}")]
    Tuning(#[from] hf2q_tune::Error),

    #[error("the model could not write its own calibration text: {0}. Give `--imatrix-corpus` a text")]
    OwnText(String),

    #[error(
        "the text has {tokens} tokens, but tuning needs two chunks of {chunk}: one to calibrate on and one for the \
         report. Give a longer text, or lower `--imatrix-n-ctx`"
    )]
    TooShortToTune { tokens: usize, chunk: usize },

    #[error(
        "the model cannot fit in {}: its narrowest mix takes {}. Allow more, or use a preset such as iq1_m",
        Size(*size), Size(*least)
    )]
    FitTooSmall { size: u64, least: u64 },

    #[error("{path} is not a recipe: {reason}. Give `--recipe` a file that `--fit` has saved")]
    BadRecipe { path: PathBuf, reason: String },

    #[error("the recipe is of another model: this one has no `{tensor}` of that shape. Use `--fit` alone")]
    ForeignRecipe { tensor: String },

    #[error("{0}")]
    Usage(&'static str),

    #[error("hf2q writes no MLX folder of the architecture `{0}`. Convert it with `--format gguf`")]
    NoMlxLayout(String),

    #[error("{path} is not a checkpoint: {remedy}")]
    NotACheckpoint { path: PathBuf, remedy: &'static str },

    #[error(
        "{adapter} is a LoRA adapter, and {}. Name the checkpoint that it was trained on with `--base`",
        .base.as_ref().map_or("it names no base".into(), |base| format!("its base `{base}` is no folder here"))
    )]
    NoBase { adapter: PathBuf, base: Option<String> },

    #[error("cannot open the base of the LoRA adapter {adapter}, which `--base` can replace: {cause}")]
    Base { adapter: PathBuf, cause: Box<Error> },

    #[error("{path} exists, and `--no-clobber` keeps it. Choose another path with `-o`")]
    OutputExists { path: PathBuf },

    #[error(
        "{path} is one of the checkpoint's own files, or another input. Choose another path for the output"
    )]
    OutputIsSource { path: PathBuf },

    #[error(
        "tensor `{tensor}` holds a NaN or an infinity, so the checkpoint is damaged. Fetch or save it again"
    )]
    NotFinite { tensor: String },

    #[error("tensor `{tensor}` holds {magnitude:e}, which is too large for f16. Use the preset bf16 or f32")]
    TooLargeForF16 { tensor: String, magnitude: f32 },

    #[error(
        "tensor `{tensor}` would hold a NaN or an infinity as {ty}: its values or their importances are beyond \
         that type's scales. Give it the type bf16 with `--tensor-type`"
    )]
    Overflow { tensor: String, ty: BlockType },

    #[error(
        "the self-check failed: tensor `{tensor}` has a relative error of {error:.3} as {form}, whose limit is \
         {limit}. {remedy}"
    )]
    Distorted { tensor: String, form: String, error: f64, limit: f64, remedy: &'static str },

    #[error("cannot convert the image tower: {0}. With `--text-only`, the model is converted without it")]
    Tower(hf2q_models::Error),

    #[error(transparent)]
    Assignment(#[from] hf2q_formats::gguf::BadAssignment),

    #[error(transparent)]
    Recipe(#[from] RecipeError),

    /// Never the Hub's error about a file, which is [`Error::Format`].
    #[error(transparent)]
    Hub(hf2q_hub::Error),

    #[error(transparent)]
    Format(#[from] hf2q_formats::Error),

    #[error(transparent)]
    Model(#[from] hf2q_models::Error),

    #[error(transparent)]
    Text(#[from] hf2q_text::Error),
}

impl Error {
    /// Whether the fault is in the command line alone.
    pub fn is_usage(&self) -> bool {
        match self {
            Error::Recipe(error) => error.is_usage(),
            other => matches!(other, Error::Usage(_) | Error::Assignment(_) | Error::NoMlxLayout(_)),
        }
    }
}

impl From<hf2q_hub::Error> for Error {
    fn from(error: hf2q_hub::Error) -> Error {
        match error {
            hf2q_hub::Error::Format(error) => Error::Format(error),
            other => Error::Hub(other),
        }
    }
}

impl hf2q_hub::WorkError for Error {
    fn is_write_failure(&self) -> bool {
        matches!(self, Error::Format(hf2q_formats::Error::Write { .. }))
    }
}

/// Says why an old output is not replaced.
pub(crate) fn kept(path: &Path, reason: impl std::fmt::Display) -> Error {
    let message =
        format!("what is there {reason}, so it is kept. Name the output with `-o`, or remove the old one");
    hf2q_formats::Error::writing(path)(std::io::Error::other(message)).into()
}
