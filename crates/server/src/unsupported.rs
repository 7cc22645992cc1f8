//! Refuses, by name, a field that would change the answer and is not obeyed.

use serde_json::Value;

use crate::error::ApiError;

/// A field, with dots between its levels; what it asks for; and whether a value of it asks for nothing.
pub(crate) type Unsupported = (&'static str, &'static str, fn(&Value) -> bool);

/// `path` is where `object` stands in the request, and is empty for the whole.
pub(crate) fn refuse(object: &Value, path: &str, fields: &[Unsupported]) -> Result<(), ApiError> {
    for (name, what, asks_nothing) in fields {
        let value = name.split('.').fold(object, |value, step| &value[step]);
        if !value.is_null() && !asks_nothing(value) {
            let dot = if path.is_empty() { "" } else { "." };
            return Err(ApiError::unsupported(&format!("{path}{dot}{name}"), what));
        }
    }
    Ok(())
}

/// For an item, a block or a tool whose `type` is not supported. `noun` has its article.
pub(crate) fn refused_type(object: &Value, path: &str, noun: &str) -> ApiError {
    ApiError::unsupported(path, &format!("{noun} of type `{}`", object["type"].as_str().unwrap_or_default()))
}

pub(crate) fn is_empty(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.is_empty(),
        Value::Bool(_) | Value::Number(_) => false,
    }
}

pub(crate) fn is_false(value: &Value) -> bool {
    *value == false
}

pub(crate) fn is_zero(value: &Value) -> bool {
    value.as_f64() == Some(0.0)
}

pub(crate) fn never(_: &Value) -> bool {
    false
}

/// Whether a list has nothing but this word.
pub(crate) fn has_only(list: &Value, word: &str) -> bool {
    list.as_array().is_some_and(|list| list.iter().all(|item| item == word))
}

pub(crate) fn has(list: &Value, word: &str) -> bool {
    list.as_array().is_some_and(|list| list.iter().any(|item| item == word))
}
