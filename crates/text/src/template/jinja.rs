//! The Jinja environment that transformers gives a chat template.

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Serde, ValueKind};
use minijinja::{AutoEscape, Environment, Error, ErrorKind, Value};
use regex_automata::meta::Regex;

/// The text that a template passed to `raise_exception`.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct Raised(pub String);

pub(super) fn environment() -> Result<Environment<'static>, Error> {
    let mut env = Environment::new();
    env.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    env.set_auto_escape_callback(|_| AutoEscape::None);
    // Debug information would quote the conversation in errors.
    env.set_debug(false);
    env.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    env.add_function("raise_exception", raise_exception);
    env.add_function("strftime_now", strftime_now);
    env.add_filter("tojson", super::json::tojson);
    env.add_filter("from_json", from_json);
    env.add_filter("length", length);
    env.add_test("iterable", is_collection);
    env.add_test("sequence", is_collection);
    Ok(env)
}

/// Rewrites what Python's Jinja reads and minijinja does not: any line ending, and the
/// `generation` block, which only marks text for training.
pub(super) fn portable(source: &str) -> String {
    let mut source = source.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
    let tag =
        Regex::new(r"\{%[-+]?[ \t\n]*(?:end)?generation[ \t\n]*[-+]?%\}").expect("the pattern is valid");
    let tags: Vec<_> = tag.find_iter(&source).map(|found| found.range()).collect();
    for range in tags.into_iter().rev() {
        let block = source[range.clone()].replace("endgeneration", "endif").replace("generation", "if true");
        source.replace_range(range, &block);
    }
    source
}

fn raise_exception(message: &Value) -> Result<Value, Error> {
    Err(Error::from(ErrorKind::InvalidOperation).with_source(Raised(message.to_string())))
}

fn invalid(error: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, error.to_string())
}

fn strftime_now(format: &str) -> Result<String, Error> {
    jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now()).map_err(invalid)
}

fn from_json(text: &str) -> Result<Value, Error> {
    Ok(Serde(serde_json::from_str::<serde_json::Value>(text).map_err(invalid)?).into())
}

/// In Python an undefined value has a length, of zero.
fn length(value: &Value) -> Result<usize, Error> {
    if value.is_undefined() { Ok(0) } else { minijinja::filters::length(value) }
}

/// In Python a string, a map and an undefined value are sequences, and none cannot be iterated.
fn is_collection(value: &Value) -> bool {
    use ValueKind::{Iterable, Map, Seq, String, Undefined};
    matches!(value.kind(), Seq | Iterable | String | Map | Undefined)
}
