//! Why a name did not lead to a running model.

use hf2q_convert::{Preset, RecipeError};

use crate::task::ModelTask;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Usage(&'static str),

    #[error(
        "there is no file or folder `{model}`, and it is not a Hub name of the form OWNER/NAME or a model in the \
         library. To look for a path on the Hub, put `hf.co/` before it"
    )]
    NoSuchModel { model: String },

    #[error("the model's name asks for {named} and `--quant` for {flagged}. Give only one")]
    TwoPresets { named: Preset, flagged: Preset },

    #[error(
        "{preset} needs an importance matrix. Make the file with `hf2q convert --imatrix-corpus TEXT`, and run that"
    )]
    NeedsConvert { preset: Preset },

    #[error(
        "the smallest form of {model} takes {:.2} GB, which leaves too little of the device's {:.2} GB. Choose a \
         smaller model, or {remedy}",
        *needed as f64 / 1e9, *memory as f64 / 1e9
    )]
    TooLarge { model: String, needed: u64, memory: u64, remedy: String },

    #[error("cannot tell where to keep converted models, since there is no home folder. Pass `--cache-dir`")]
    NoHome,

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

    #[error("{name} is not in the cache: `hf2q cache list` shows what is")]
    NotInCache { name: String },

    #[error("{name} has no such conversion, only a download: add --downloads to remove that")]
    OnlyDownloaded { name: String },

    #[error("a download is removed with all its files: name it as {repo}")]
    PartOfDownload { repo: String },

    /// `advice` is whole sentences.
    #[error("no model has that id. {advice}")]
    UnknownId { advice: String },

    #[error("`{name}` could mean several models. Use `{}`", ids.join("` or `"))]
    AmbiguousName { name: String, ids: Vec<String> },

    #[error("{cause}. Did you mean `{id}`?")]
    Misspelled { cause: Box<Error>, id: String },

    #[error("this server has no model that {}{others}. {remedy}", task.verb())]
    NoModelForTask { task: ModelTask, others: String, remedy: &'static str },

    #[error("`{id}` is a model that {}, not one that {}", found.verb(), wanted.verb())]
    WrongTask { id: String, found: ModelTask, wanted: ModelTask },

    /// A model of the library whose file, settings or size keep it from running.
    #[error("`{id}` cannot be used: {reason}")]
    Unusable { id: String, reason: String },

    /// A model that was checked when the server started, and no longer loads.
    #[error("{id}: {reason}")]
    LoadFailed { id: String, reason: String },

    #[error("{name} is not whole on disk, and a request starts no download. Run `hf2q pull {name}`")]
    NotPulled { name: String },

    #[error(
        "`{name}` is not a Hub name. Models come from the Hugging Face Hub: pull OWNER/NAME, or OWNER/NAME:PRESET"
    )]
    NotOnHub { name: String },

    #[error(
        "this server offers only the models on its command line. Start `hf2q serve` with no MODEL to change its library"
    )]
    FixedModels,

    #[error("`{id}` is not removed, since {reason}")]
    NotRemovable { id: String, reason: &'static str },

    #[error("two models have the id `{id}`: serve it once, or rename a file")]
    SharedId { id: String },

    #[error("{id} is an encoder, so it has no use for --chat-template")]
    TemplateForEncoder { id: String },

    #[error("{id}: {source}")]
    Start { id: String, source: Box<Error> },

    #[error(transparent)]
    Embedder(#[from] hf2q_engine::embed::StartError),

    #[error(transparent)]
    Engine(#[from] hf2q_engine::Error),

    #[error(transparent)]
    Projector(#[from] hf2q_engine::images::ProjectorError),

    /// This and the next never hold one of the kinds below them, so each kind has one variant to match on.
    #[error(transparent)]
    Convert(hf2q_convert::Error),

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
            Error::Usage(_)
            | Error::TwoPresets { .. }
            | Error::SharedId { .. }
            | Error::TemplateForEncoder { .. } => true,
            Error::Convert(error) => error.is_usage(),
            _ => false,
        }
    }
}

impl From<hf2q_convert::Error> for Error {
    fn from(error: hf2q_convert::Error) -> Error {
        match error {
            hf2q_convert::Error::Hub(error) => error.into(),
            hf2q_convert::Error::Format(error) => Error::Format(error),
            hf2q_convert::Error::Model(error) => Error::Model(error),
            hf2q_convert::Error::Text(error) => Error::Text(error),
            other => Error::Convert(other),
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

impl From<RecipeError> for Error {
    fn from(error: RecipeError) -> Error {
        Error::Convert(error.into())
    }
}
