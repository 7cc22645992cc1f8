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

/// A whole number, which some programs write with a point.
pub fn whole(value: &serde_json::Value) -> Option<u64> {
    let with_point = || value.as_f64().filter(|x| x.fract() == 0.0 && (0.0..=u32::MAX.into()).contains(x));
    value.as_u64().or_else(|| Some(with_point()? as u64))
}

fn invalid(path: &Path, reason: String) -> Error {
    Error::wrong_format(path, "the JSON that a checkpoint keeps there", reason)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    #[test]
    fn a_whole_number_may_have_a_point() {
        let read =
            [json!(64), json!(64.0), json!(64.5), json!(-1), json!(1e30)].map(|value| super::whole(&value));
        assert_eq!(read, [Some(64), Some(64), None, None, None]);
    }
}
