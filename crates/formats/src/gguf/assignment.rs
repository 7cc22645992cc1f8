//! A key and its new value, as a command line gives them: `KEY=VALUE` or `KEY:TYPE=VALUE`.

use std::str::FromStr;

use super::{ALIGNMENT, Metadata, SPLIT_COUNT, SPLIT_NO, SPLIT_TENSORS, Value, header};

#[derive(Clone, Debug)]
pub struct Assignment {
    pub key: String,
    type_name: Option<String>,
    text: String,
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct BadAssignment(String);

impl FromStr for Assignment {
    type Err = BadAssignment;

    fn from_str(argument: &str) -> Result<Assignment, BadAssignment> {
        let malformed = || BadAssignment("write it as KEY=VALUE or KEY:TYPE=VALUE".into());
        let (left, text) = argument.split_once('=').ok_or_else(malformed)?;
        let (key, type_name) =
            left.rsplit_once(':').map_or((left, None), |(key, name)| (key, Some(name.trim())));
        if let Some(name) = type_name {
            let item = name.strip_prefix('[').and_then(|name| name.strip_suffix(']')).unwrap_or(name);
            if !Value::TYPE_NAMES.iter().any(|known| known.eq_ignore_ascii_case(item)) {
                let known = Value::TYPE_NAMES.join(", ");
                return Err(BadAssignment(format!(
                    "`{name}` is not a type. Use one of {known}, or one of them in brackets"
                )));
            }
        }
        check_key(key.trim())?;
        Ok(Assignment { key: key.trim().into(), type_name: type_name.map(str::to_owned), text: text.into() })
    }
}

/// Refuses a key that cannot be set or removed.
pub(super) fn check_key(key: &str) -> Result<(), BadAssignment> {
    if [ALIGNMENT, SPLIT_NO, SPLIT_COUNT, SPLIT_TENSORS].contains(&key) {
        return Err(BadAssignment(format!(
            "`{key}` says where the tensors lie. To change that, convert the model again with other flags"
        )));
    }
    if key.is_empty() || !header::is_name(key) {
        return Err(BadAssignment(format!(
            "{key:?} cannot be a key. One has 1 to 65,535 bytes and no control characters"
        )));
    }
    Ok(())
}

impl Assignment {
    /// In the type that is named, or else that which the key has in `metadata`.
    pub fn value(&self, metadata: &Metadata) -> Result<Value, BadAssignment> {
        let Assignment { key, type_name, text } = self;
        let Some(type_name) = type_name.as_deref().or(metadata.get(key).map(Value::type_name)) else {
            // Readers refuse a number where they expect a name, and names such as `1.5` are common.
            let is_label = ["general.name", "general.version"].contains(&key.as_str());
            return Ok(if is_label { text.as_str().into() } else { Value::guess(text) });
        };
        Value::parse(type_name, text).ok_or_else(|| {
            BadAssignment(format!(
                "`{key}` has type {type_name}, which cannot hold {text:?}. Give another value, or another type \
                 as `{key}:TYPE=VALUE`"
            ))
        })
    }
}
