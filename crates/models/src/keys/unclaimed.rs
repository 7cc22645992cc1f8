//! Refuses a model with a setting that its family has not claimed, and that could change the result.

use std::collections::HashSet;

use hf2q_formats::gguf::{Metadata, Value};
use serde_json::Value as Json;

use super::config::ROPE;
use super::inert::{self, Inert};
use crate::Error;
use crate::setting::value_of;

/// Everything in these objects of a config is arithmetic.
const ARITHMETIC: [&str; 2] = [ROPE, "dflash_config"];

/// Whether a value is one at which a rule holds. `Like` never does here.
fn holds(rule: &Inert, value: &Value) -> bool {
    if let Some(items) = value.as_array() {
        return matches!(rule, Inert::Always) || items.iter().all(|item| holds(rule, &item));
    }
    let number = value.as_f64().map(|x| x as f32).or(value.as_bool().map(f32::from));
    match rule {
        Inert::Always => true,
        Inert::At(usual) => number.is_some_and(|number| usual.contains(&number)),
        Inert::Named(usual) => value.as_str().is_some_and(|text| usual.contains(&text)),
        Inert::Like(_) => false,
    }
}

/// Refuses the keys that belong to no architecture, and that hf2q computes for none.
pub fn refuse_foreign_keys(metadata: &Metadata) -> Result<(), Error> {
    let is_foreign = |key: &str| inert::FOREIGN_PREFIXES.iter().any(|prefix| key.starts_with(prefix));
    match metadata.iter().find(|(key, _)| is_foreign(key)) {
        Some((key, value)) => Err(Error::uncomputed(super::GGUF_FILE, key, value)),
        None => Ok(()),
    }
}

/// `claimed` holds whole keys, and `record` the values that the family took.
pub fn check_keys(
    architecture: &str,
    metadata: &Metadata,
    claimed: &HashSet<String>,
    record: &Metadata,
) -> Result<(), Error> {
    let table = if architecture == "clip" { inert::PROJECTOR } else { inert::MODEL };
    let prefix = format!("{architecture}.");
    for (key, value) in metadata.iter().filter(|(key, _)| !claimed.contains(*key)) {
        let Some(name) = key.strip_prefix(&prefix) else { continue };
        let is_inert = match inert::rule(table, name) {
            Some(Inert::Like(other)) => {
                let other = record.get(&format!("{prefix}{other}")).and_then(Value::as_f64);
                other.is_some_and(|other| holds(&Inert::At(&[0.0]), value) || value.as_f64() == Some(other))
            }
            Some(rule) => holds(rule, value),
            None => return Err(Error::UnclaimedKey { key: key.to_owned() }),
        };
        if !is_inert {
            return Err(Error::uncomputed(super::GGUF_FILE, key, value));
        }
    }
    Ok(())
}

/// transformers passes over a setting that its class lacks. So an unknown one counts only if there are
/// `other_readers`, or if it is in an object that holds only arithmetic.
pub fn check_config(config: &Json, claimed: &HashSet<String>, other_readers: bool) -> Result<(), Error> {
    let mut pending: Vec<_> = members("", config).collect();
    while let Some((name, value)) = pending.pop() {
        if value.is_null() || claimed.contains(&name) {
            continue;
        }
        let is_arithmetic = ARITHMETIC.iter().any(|object| name.split('.').next() == Some(object));
        if is_arithmetic && value.is_object() {
            pending.extend(members(&format!("{name}."), value));
            continue;
        }
        let holds_for = |rule| value_of(value).is_some_and(|value| holds(rule, &value));
        let is_empty = value.as_object().is_some_and(|members| members.is_empty());
        match inert::rule(inert::CONFIG, &name) {
            Some(Inert::Always) => {}
            Some(rule) if is_empty || holds_for(rule) => {}
            None if is_empty || holds_for(&Inert::At(&[0.0])) => {}
            None if !is_arithmetic && other_readers => return Err(Error::UnclaimedSetting { name }),
            None if !is_arithmetic => {}
            _ => return Err(Error::uncomputed(super::CONFIG, &name, value)),
        }
    }
    Ok(())
}

fn members<'j>(prefix: &str, object: &'j Json) -> impl Iterator<Item = (String, &'j Json)> {
    object.as_object().into_iter().flatten().map(move |(name, value)| (format!("{prefix}{name}"), value))
}
