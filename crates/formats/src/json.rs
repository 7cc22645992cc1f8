//! The JSON files beside a checkpoint, read as people and Python save them.

use std::path::Path;

use regex_automata::meta::Regex;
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
    let text = crate::text::decode(bytes).ok_or_else(|| invalid(path, "it is not UTF-8 text".into()))?;
    let parsed = serde_json::from_str(&text);
    parsed
        .or_else(|error| serde_json::from_str(&with_non_numbers_quoted(&text)).map_err(|_| error))
        .map_err(|error| invalid(path, error.to_string()))
}

/// Python writes and reads these words, which JSON lacks. As text, they are refused only where a number is needed.
fn with_non_numbers_quoted(json: &str) -> String {
    let pattern = Regex::new(r#""(?:[^"\\]|\\.)*"|NaN|-?Infinity"#).expect("the pattern is valid");
    let mut quoted = String::new();
    let mut done = 0;
    for word in pattern.find_iter(json).filter(|found| !json[found.range()].starts_with('"')) {
        quoted.extend([&json[done..word.start()], "\"", &json[word.range()], "\""]);
        done = word.end();
    }
    quoted + &json[done..]
}

/// A finite number, which some programs write in quotes.
pub fn number(value: &serde_json::Value) -> Option<f64> {
    value.as_f64().or_else(|| value.as_str()?.trim().parse().ok()).filter(|number| number.is_finite())
}

/// True or false, which some programs write as 1 or 0, or in quotes.
pub fn flag(value: &serde_json::Value) -> Option<bool> {
    match (value.as_str(), number(value)) {
        (_, Some(0.0)) => Some(false),
        (_, Some(1.0)) => Some(true),
        (Some(word), _) => word.trim().to_lowercase().parse().ok(),
        (None, _) => value.as_bool(),
    }
}

/// A whole number, which some programs write with a point or in quotes.
pub fn whole(value: &serde_json::Value) -> Option<u64> {
    let with_point = || number(value).filter(|x| x.fract() == 0.0 && (0.0..=u32::MAX.into()).contains(x));
    value.as_u64().or_else(|| Some(with_point()? as u64))
}

fn invalid(path: &Path, reason: String) -> Error {
    Error::wrong_format(path, "the JSON that a checkpoint keeps there", reason)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    #[test]
    fn a_whole_number_may_have_a_point_or_quotes() {
        let values = [json!(64), json!(64.0), json!("64"), json!(64.5), json!(-1), json!(1e30)];
        assert_eq!(
            values.map(|value| super::whole(&value)),
            [Some(64), Some(64), Some(64), None, None, None]
        );
    }

    #[test]
    fn a_flag_may_be_a_number_or_a_word() {
        let values = [json!(true), json!(0), json!("1"), json!("False"), json!(2), json!("no"), json!(null)];
        let flags = [Some(true), Some(false), Some(true), Some(false), None, None, None];
        assert_eq!(values.map(|value| super::flag(&value)), flags);
    }

    #[test]
    fn pythons_non_numbers_become_text_and_other_faults_keep_their_place() {
        let parse = |text: &str| super::parse::<serde_json::Value>("config.json".as_ref(), text.as_bytes());
        let read = parse(r#"{"limit": [0.0, Infinity, -Infinity], "a \" NaN": NaN}"#).unwrap();
        assert_eq!(read, json!({"limit": [0.0, "Infinity", "-Infinity"], "a \" NaN": "NaN"}));
        assert!(parse("{\n\"a\": 1,}").unwrap_err().to_string().contains("line 2"));
    }
}
