//! Why a model could not be found, fetched or converted.

use std::path::PathBuf;

use crate::Preset;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("`{name}` is not a preset. Use one of {}", Preset::ALL.map(Preset::name).join(", "))]
    UnknownPreset { name: String },

    #[error("the model's name asks for {named} and `--quant` for {flagged}. Give only one")]
    TwoPresets { named: Preset, flagged: Preset },

    #[error("{0}")]
    Usage(&'static str),

    #[error("there is no file or folder `{model}`, and it is not a Hub name of the form OWNER/NAME")]
    NoSuchModel { model: String },

    #[error("`{name}` is not a Hub name. One has the form OWNER/NAME, in letters, digits, `-`, `_` and `.`")]
    BadRepoName { name: String },

    #[error("{path} is not a checkpoint: {remedy}")]
    NotACheckpoint { path: PathBuf, remedy: &'static str },

    #[error("{path} exists, and `--no-clobber` keeps it. Choose another path with `-o`")]
    OutputExists { path: PathBuf },

    #[error("{path} is one of the checkpoint's own files. Choose another path with `-o`")]
    OutputIsSource { path: PathBuf },

    #[error(
        "tensor `{tensor}` holds a NaN or an infinity, so the checkpoint is damaged. Fetch or save it again"
    )]
    NotFinite { tensor: String },

    #[error("tensor `{tensor}` holds {magnitude:e}, which is too large for f16. Use the preset bf16 or f32")]
    TooLargeForF16 { tensor: String, magnitude: f32 },

    #[error(
        "the smallest form of {model} takes {:.2} GB, which leaves too little of the device's {:.2} GB. Choose a \
         smaller model, or name a preset to try anyway, as in `{model}:q4_0`",
        *needed as f64 / 1e9, *memory as f64 / 1e9
    )]
    TooLarge { model: String, needed: u64, memory: u64 },

    #[error("cannot tell where to keep {what}, since there is no home folder. {remedy}")]
    NoHome { what: &'static str, remedy: &'static str },

    #[error("cannot start the conversion's threads: {0}. Ask for fewer with `--threads`")]
    Threads(#[from] rayon::ThreadPoolBuildError),

    #[error(
        "`{repo}` is not a local path, and the Hub has no such model. Check the spelling. If the model is \
         private, set HF_TOKEN to a token that can read it"
    )]
    RepoNotFound { repo: String },

    #[error("`{repo}` has no revision `{revision}`. Give `--revision` a branch, a tag or a commit")]
    RevisionNotFound { repo: String, revision: String },

    #[error(
        "the Hub refuses access to `{repo}`. Check the spelling. If the model is gated, accept its terms at \
         {page}, and set HF_TOKEN to a token of that account"
    )]
    Denied { repo: String, page: String },

    #[error("`{repo}` has no file `{file}`. {remedy}")]
    NotInRepo { repo: String, file: String, remedy: &'static str },

    #[error(
        "`{repo}` has no GGUF file that is clearly {wanted}. Add `:` and a part of one of these names: {files}"
    )]
    NoSuchGguf { repo: String, wanted: String, files: String },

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
        matches!(self, Error::UnknownPreset { .. } | Error::TwoPresets { .. } | Error::Usage(_))
    }
}
