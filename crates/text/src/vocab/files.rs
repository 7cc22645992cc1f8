//! Reads a checkpoint's small files, each of which may be absent.

use std::io::{ErrorKind, Read};
use std::path::Path;

use serde::de::DeserializeOwned;

use crate::{Error, Result};

/// A large `tokenizer.model` has about 5 MB.
const MAX_FILE: u64 = 64 << 20;

pub(super) fn damaged(path: &Path, reason: impl ToString) -> Error {
    Error::Damaged { path: path.to_owned(), reason: reason.to_string() }
}

pub(super) fn bytes(path: &Path) -> Result<Option<Vec<u8>>> {
    let mut bytes = Vec::new();
    match std::fs::File::open(path).and_then(|file| file.take(MAX_FILE + 1).read_to_end(&mut bytes)) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(source) => Err(Error::Read { path: path.to_owned(), source }),
        Ok(size) if size as u64 > MAX_FILE => {
            Err(damaged(path, format!("it is over {} MiB", MAX_FILE >> 20)))
        }
        Ok(_) if bytes.starts_with(b"version https://git-lfs") => {
            Err(damaged(path, "it is a Git LFS pointer, not the file itself"))
        }
        Ok(_) => Ok(Some(bytes)),
    }
}

/// Text as Python reads it, with plain line endings, and without a byte order mark.
pub(crate) fn text(path: &Path) -> Result<Option<String>> {
    let Some(bytes) = bytes(path)? else { return Ok(None) };
    let text = hf2q_formats::text::decode(&bytes).ok_or_else(|| damaged(path, "it is not UTF-8 text"))?;
    Ok(Some(text.replace("\r\n", "\n")))
}

pub(super) fn json<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    Ok(path.exists().then(|| hf2q_formats::json::read(path)).transpose()?)
}
