//! Why a graph cannot be planned, or a step cannot run.

use crate::Tap;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "token {token} is outside the model's vocabulary of {vocabulary}: use ids from this model's tokenizer"
    )]
    UnknownToken { token: u32, vocabulary: usize },
    #[error("a step has {found} {what}, but its plan takes at most {most}")]
    TooMany { what: &'static str, found: usize, most: usize },
    #[error("a step cannot run: {0}")]
    BadBatch(&'static str),
    #[error("the state was made for another device or graph")]
    ForeignState,
    #[error("the plan has no tap named {0}")]
    NoSuchTap(Tap),
    #[error("this device cannot run {0}: try another --device")]
    Unsupported(String),
    #[error("could not allocate {bytes} bytes for {what}: lower --ctx, or use a smaller preset")]
    OutOfMemory { what: String, bytes: u64 },
    #[error("{weight} could not be read from the model's file ({cause}): check the disk that holds it")]
    Unreadable { weight: String, cause: String },
    #[error("the device failed: {0}")]
    Failed(String),
}
