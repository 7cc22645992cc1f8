//! Why a model could not be found, fetched or converted.

use std::path::PathBuf;

use hf2q_engine::Size;
use hf2q_quant::BlockType;

use crate::Preset;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("`{name}` is not a preset. Use one of {}", Preset::ALL.map(Preset::name).join(", "))]
    UnknownPreset { name: String },

    #[error("the model's name asks for {named} and `--quant` for {flagged}. Give only one")]
    TwoPresets { named: Preset, flagged: Preset },

    #[error("cannot use `{text}`: {reason}. An example is `ffn_down=q6_k`")]
    BadOverride { text: String, reason: String },

    #[error(
        "{preset} needs an importance matrix{}. Add `--imatrix-corpus TEXT` to collect one, or `--imatrix FILE`",
        .tensor.as_ref().map_or(String::new(), |(name, ty)| format!(", since `{name}` would be {ty}"))
    )]
    NeedsImatrix { preset: Preset, tensor: Option<(String, BlockType)> },

    #[error(
        "{preset} needs an importance matrix. Make the file with `hf2q convert --imatrix-corpus TEXT`, and run that"
    )]
    NeedsConvert { preset: Preset },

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
        "{preset} is for mixtures of experts, and this model is dense. Use another preset, such as q4_k_m"
    )]
    NotAMixture { preset: Preset },

    #[error(
        "`{tensor}` has rows of {columns}, which {ty}'s blocks of {} do not divide. Use another preset, or give \
         such tensors another type with `--tensor-type`",
        .ty.block_len()
    )]
    NoFallback { tensor: String, columns: usize, ty: BlockType },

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
    Calibration(#[source] hf2q_engine::Error),

    #[error("cannot run the model to tune it: {0}")]
    Running(#[source] hf2q_engine::Error),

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

    #[error(
        "there is no file or folder `{model}`, and it is not a Hub name of the form OWNER/NAME. \
         To look for a path on the Hub, put `hf.co/` before it"
    )]
    NoSuchModel { model: String },

    #[error("`{name}` is not a Hub name. One has the form OWNER/NAME, in letters, digits, `-`, `_` and `.`")]
    BadRepoName { name: String },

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
        "the self-check failed: tensor `{tensor}` has a relative error of {error:.3} as {ty}, whose limit is {}. \
         Give it a wider type with `--tensor-type`",
        .ty.max_error()
    )]
    Distorted { tensor: String, ty: BlockType, error: f64 },

    #[error(
        "the smallest form of {model} takes {:.2} GB, which leaves too little of the device's {:.2} GB. Choose a \
         smaller model, or {remedy}",
        *needed as f64 / 1e9, *memory as f64 / 1e9
    )]
    TooLarge { model: String, needed: u64, memory: u64, remedy: String },

    #[error("cannot tell where to keep {what}, since there is no home folder. {remedy}")]
    NoHome { what: &'static str, remedy: &'static str },

    #[error("cannot start the conversion's threads: {0}. Ask for fewer with `--threads`")]
    Threads(std::io::Error),

    #[error(
        "`{repo}` is not a local path, and the Hub has no such model. Check the spelling. If the model is \
         private, set HF_TOKEN to a token that can read it"
    )]
    RepoNotFound { repo: String },

    #[error("`{repo}` has no revision `{revision}`. Give a branch, a tag or a commit")]
    RevisionNotFound { repo: String, revision: String },

    #[error(
        "the Hub refuses access to `{repo}`. Check the spelling. If the model is gated, accept its terms at \
         {page}, and set HF_TOKEN to a token of that account"
    )]
    Denied { repo: String, page: String },

    #[error(
        "the Hub refuses your token, and gives `{repo}` to nobody without one. Check the spelling, and set \
         HF_TOKEN to a token that has not expired"
    )]
    TokenRefused { repo: String },

    #[error(
        "the Hub gives `{repo}` to nobody without a token, and HF_HUB_DISABLE_IMPLICIT_TOKEN keeps yours back. \
         Check the spelling, or unset that variable"
    )]
    TokenWithheld { repo: String },

    #[error("`{repo}` has no file `{file}`. {remedy}")]
    NotInRepo { repo: String, file: String, remedy: &'static str },

    #[error("`{repo}` has no GGUF file that is clearly {wanted}. Add `:` and one of these names: {files}")]
    NoSuchGguf { repo: String, wanted: String, files: String },

    #[error("`{repo}` has no GGUF file that is {wanted}. {remedy}")]
    NoGgufOfUse { repo: String, wanted: String, remedy: &'static str },

    #[error(
        "`{name}` has no drafter for this model, only the model itself. Name another, or leave out `--draft`"
    )]
    NoDrafterInRepo { name: String },

    #[error("{name} is {what}")]
    NotAModel { name: String, what: &'static str },

    #[error("{name} is not this model's projector: {reason}")]
    ForeignProjector { name: String, reason: String },

    #[error(
        "`{repo}` is not complete in {cache}, and HF_HUB_OFFLINE forbids a download. Unset it and try again"
    )]
    Offline { repo: String, cache: PathBuf },

    #[error(
        "cannot fetch {url}: {cause}. Check the connection, the proxy settings and HF_ENDPOINT, then try again"
    )]
    Network { url: String, cause: String },

    #[error(
        "`{file}` of `{repo}` keeps arriving with the wrong size or hash. Try again later, or from another mirror"
    )]
    Corrupt { repo: String, file: String },

    #[error("cannot convert the image tower: {0}. With `--text-only`, the model is converted without it")]
    Tower(hf2q_models::Error),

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
        use Error::*;
        matches!(self, UnknownPreset { .. } | TwoPresets { .. } | BadOverride { .. } | Usage(_))
    }
}
