//! The JSON files beside a checkpoint, read as people save them: with or without a byte-order mark.

use std::path::Path;

use serde::de::DeserializeOwned;

use crate::Error;
use crate::mapped::Mapped;

/// The largest `tokenizer.json` and shard index in use are about 35 MB.
const MAX_BYTES: u64 = 256 << 20;

pub fn read<T: DeserializeOwned>(path: &Path) -> Result<T, Error> {
    let bytes = Mapped::open(path)?;
    check_size(path, bytes.len() as u64)?;
    parse(path, &bytes)
}

pub(crate) fn check_size(path: &Path, size: u64) -> Result<(), Error> {
    if size > MAX_BYTES {
        return Err(invalid(path, format!("it is larger than {} MiB", MAX_BYTES >> 20)));
    }
    Ok(())
}

pub(crate) fn parse<T: DeserializeOwned>(path: &Path, bytes: &[u8]) -> Result<T, Error> {
    let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    serde_json::from_slice(text).map_err(|error| invalid(path, error.to_string()))
}

fn invalid(path: &Path, reason: String) -> Error {
    Error::wrong_format(path, "the JSON that a checkpoint keeps there", reason)
}
