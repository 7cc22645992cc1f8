//! What can go wrong with a file. Each message names the file, the cause and the remedy.

use std::io;
use std::path::{Path, PathBuf};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {path}: {cause}")]
    Read { path: PathBuf, cause: io::Error },

    #[error("cannot write {path}: {cause}")]
    Write { path: PathBuf, cause: io::Error },

    #[error("{path} is not {expected}: {reason}")]
    WrongFormat { path: PathBuf, expected: &'static str, reason: String },

    #[error("{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository")]
    LfsPointer { path: PathBuf },

    #[error(
        "{path} is cut short or damaged at byte {offset}: {reason}. Download it again, or remake it with \
         `hf2q convert`"
    )]
    Damaged { path: PathBuf, offset: u64, reason: String },

    #[error(
        "{path} has {found} bytes, but tensor `{tensor}` ends at byte {needed}: the file is cut short. \
         Download it again, or remake it with `hf2q convert`"
    )]
    Truncated { path: PathBuf, tensor: String, found: u64, needed: u64 },

    #[error(
        "{path} is missing, though {listed_in} counts it among the model's files. Download it into that folder"
    )]
    MissingPart { path: PathBuf, listed_in: PathBuf },

    #[error(
        "{path} is part {part} of a split model. Name the first part, which ends in `-00001-of-{parts:05}.gguf`"
    )]
    NotFirstPart { path: PathBuf, part: u64, parts: u64 },

    #[error("{folder} holds no `model.safetensors` or `model.safetensors.index.json`. {remedy}")]
    NoWeights { folder: PathBuf, remedy: &'static str },

    #[error(
        "tensor `{tensor}` has type {ty}, which hf2q cannot compute with. Convert the original checkpoint \
         with `hf2q convert`"
    )]
    UnsupportedType { tensor: String, ty: String },
}

impl Error {
    /// For `map_err`, while reading `path`.
    pub fn reading(path: &Path) -> impl Fn(io::Error) -> Error + '_ {
        |cause| Error::Read { path: path.to_owned(), cause }
    }

    /// For `map_err`, while writing `path`.
    pub fn writing(path: &Path) -> impl Fn(io::Error) -> Error + '_ {
        |cause| Error::Write { path: path.to_owned(), cause }
    }

    pub(crate) fn wrong_format(path: &Path, expected: &'static str, reason: impl ToString) -> Error {
        Error::WrongFormat { path: path.to_owned(), expected, reason: reason.to_string() }
    }
}
