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
        "`{}` in {file} is {found}, which hf2q does not compute, so the results would be wrong. Use a \
         version of the model that does without it",
        key.escape_debug()
    )]
    Uncomputed { file: &'static str, key: String, found: String },

    #[error(
        "the GGUF file has the key `{0}`, which hf2q does not know, and which could change the results. If it \
         does not, drop it with `hf2q gguf-patch --remove {0}`",
        key.escape_debug()
    )]
    UnclaimedKey { key: String },

    #[error(
        "config.json has the setting `{}`, which hf2q does not know, and its `auto_map` or `model_type` names \
         code that may read it. If it does not change the results, remove it",
        name.escape_debug()
    )]
    UnclaimedSetting { name: String },

    #[error(
        "this cross-encoder has no pooler (`cls.weight`), which llama.cpp's converter leaves out, so its scores \
         would be wrong. Name the model's original checkpoint, which hf2q converts with the pooler"
    )]
    NoPooler,

    #[error(
        "`0_Transformer` is one module of a model, and lacks its pooling. Name the folder around it. If that is on \
         the Hub, download it whole first"
    )]
    LoneModule,

    #[error("mlx-lm does not compute {feature}, so its results would be wrong. Convert with `--format gguf`")]
    NotInMlx { feature: String },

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

    pub(crate) fn uncomputed(file: &'static str, key: &str, found: impl ToString) -> Error {
        const MAX_SHOWN: usize = 80;
        let found = found.to_string().chars().take(MAX_SHOWN).collect();
        Error::Uncomputed { file, key: key.to_owned(), found }
    }
}
