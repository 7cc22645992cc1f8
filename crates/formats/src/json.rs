//! The JSON files beside a checkpoint, read as people save them: with or without a byte-order mark.

use std::path::Path;

use serde::de::DeserializeOwned;

use crate::Error;
use crate::mapped::Mapped;

/// The largest `tokenizer.json` and shard index in use are about 35 MB.
const MAX_BYTES: usize = 256 << 20;

pub fn read<T: DeserializeOwned>(path: &Path) -> Result<T, Error> {
    let invalid =
        |reason: String| Error::wrong_format(path, "the JSON that a checkpoint keeps there", reason);
    let bytes = Mapped::open(path)?;
    if bytes.len() > MAX_BYTES {
        return Err(invalid(format!("it is larger than {} MiB", MAX_BYTES >> 20)));
    }
    let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    serde_json::from_slice(text).map_err(|error| invalid(error.to_string()))
}
