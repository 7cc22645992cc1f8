//! Why a checkpoint or a GGUF file is not a model that hf2q can run.

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the architecture `{}` is not supported. hf2q knows {}", name.escape_debug(), known.join(", "))]
    UnknownArchitecture { name: String, known: Vec<&'static str> },

    #[error("{file} has no `{key}`, which this architecture needs. Fetch the model again from its publisher")]
    MissingKey { file: &'static str, key: String },

    #[error("`{key}` in {file} is {found}, but it must be {expected}")]
    InvalidKey { file: &'static str, key: String, found: String, expected: String },

    #[error("this model uses {feature}, which hf2q does not compute")]
    Unsupported { feature: String },

    #[error(
        "tensor `{name}` is missing, though the model's settings call for it. Check that the files are all there"
    )]
    MissingTensor { name: String },

    #[error(
        "tensor `{name}` has shape {found:?}, but the model's settings call for {expected:?}. Check that the \
         settings and the weights come from the same model"
    )]
    WrongShape { name: String, found: Vec<usize>, expected: Vec<usize> },

    #[error(
        "tensor `{name}` holds {found}, with no scales that hf2q can read. Use the unquantized checkpoint"
    )]
    WrongType { name: String, found: String },

    #[error(
        "this architecture has no place for tensor `{}` ({count} such in all), so the model would be computed \
         wrongly. Check that the settings and the weights come from the same model",
        name.escape_debug()
    )]
    UnclaimedTensor { name: String, count: usize },

    #[error(
        "tensor `{name}` must hold i32 numbers below {experts}, the count of experts. Convert the model again"
    )]
    BadExpertTable { name: String, experts: usize },

    #[error(
        "this is a drafter, which only guesses for another model. Run that model, with `--draft` and this one"
    )]
    Drafter,

    #[error(
        "the drafter was made for another model: it needs {wanted}. Use the one that was published for this model"
    )]
    WrongTarget { wanted: String },

    #[error(transparent)]
    Format(#[from] hf2q_formats::Error),
}

impl Error {
    pub(crate) fn unsupported(feature: impl Into<String>) -> Error {
        Error::Unsupported { feature: feature.into() }
    }
}
