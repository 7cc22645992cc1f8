//! Readies a JSON Schema for llguidance.

use serde_json::{Value as Json, json};

use crate::{Error, Result};

/// These would need more than a grammar can remember.
const UNSUPPORTED: [&str; 16] = [
    "$dynamicRef",
    "$recursiveRef",
    "contains",
    "contentSchema",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "else",
    "if",
    "maxContains",
    "not",
    "propertyNames",
    "then",
    "unevaluatedItems",
    "unevaluatedProperties",
    "uniqueItems",
];
const HOLD_SCHEMAS: [&str; 7] =
    ["additionalItems", "additionalProperties", "allOf", "anyOf", "items", "oneOf", "prefixItems"];
const NAME_SCHEMAS: [&str; 4] = ["$defs", "definitions", "patternProperties", "properties"];

/// The space between tokens.
#[derive(Clone, Copy)]
pub enum Style {
    /// As the model likes, up to a deep indent, since a lost model can write space for ever.
    Free,
    /// As templates write it.
    Spaced,
}

/// The schema without the keywords that say nothing, if all the others can be enforced.
pub fn enforceable(schema: &Json, owner: &str) -> Result<Json> {
    let mut schema = schema.clone();
    match first_unsupported(&mut schema) {
        Some((path, keyword)) => {
            Err(Error::Keyword { owner: owner.to_owned(), path: format!("#{path}"), keyword })
        }
        None => Ok(schema),
    }
}

fn first_unsupported(schema: &mut Json) -> Option<(String, String)> {
    let Json::Object(keywords) = schema else {
        let mut items = schema.as_array_mut()?.iter_mut().enumerate();
        return items.find_map(|(index, item)| below(&index.to_string(), item));
    };
    keywords.retain(|keyword, value| match keyword.as_str() {
        "deprecated" => false,
        "uniqueItems" => *value != false,
        "propertyNames" => *value != json!({"type": "string"}),
        _ => true,
    });
    keywords.iter_mut().find_map(|(keyword, value)| match keyword.as_str() {
        keyword if UNSUPPORTED.contains(&keyword) => Some((String::new(), keyword.to_owned())),
        keyword if HOLD_SCHEMAS.contains(&keyword) => below(keyword, value),
        keyword if NAME_SCHEMAS.contains(&keyword) => value
            .as_object_mut()?
            .iter_mut()
            .find_map(|(name, inner)| below(&format!("{keyword}/{name}"), inner)),
        _ => None,
    })
}

fn below(step: &str, schema: &mut Json) -> Option<(String, String)> {
    first_unsupported(schema).map(|(path, keyword)| (format!("/{step}{path}"), keyword))
}

/// A part of `root` that can stand alone.
pub fn detached(part: &Json, root: &Json) -> Json {
    let mut part = if part.is_object() { part.clone() } else { json!({}) };
    for key in ["$defs", "definitions"].into_iter().filter(|&key| root[key].is_object()) {
        part[key] = root[key].clone();
    }
    part
}

/// The body of a rule for JSON that fits `schema`. Unless it `is_strict`, what cannot be enforced is left out.
pub fn rule(schema: Json, style: Style, is_strict: bool) -> String {
    let mut schema = if schema.is_object() { schema } else { json!({"allOf": [schema]}) };
    let mut options = match style {
        Style::Free => json!({"whitespace_pattern": r"\x20|\x0A[\x20\x09]{0,40}"}),
        Style::Spaced => json!({"whitespace_flexible": false, "item_separator": ", ", "key_separator": ": "}),
    };
    (options["lenient"], options["coerce_one_of"]) = ((!is_strict).into(), (!is_strict).into());
    schema["x-guidance"] = options;
    format!("%json {schema}")
}
