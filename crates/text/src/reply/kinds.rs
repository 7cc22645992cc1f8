//! The types that a tool's schema allows for a parameter, and a value's text as one of them.

use serde_json::Value as Json;

use crate::schema::{ObjectShape, Schema, ValueShape, type_name};

/// Clients parse arguments inside other JSON, with a limit of their own.
pub const MOST_DEPTH: usize = 64;

/// The names of the types. With none, any is allowed.
#[derive(Clone, Debug, Default)]
pub struct Kinds(Vec<&'static str>);

fn objects(parameters: &Schema) -> impl Iterator<Item = &ObjectShape> {
    parameters.root().iter().filter_map(|shape| match shape {
        ValueShape::Object(object) => Some(object),
        _ => None,
    })
}

impl Kinds {
    pub fn of<'a>(shapes: impl IntoIterator<Item = &'a ValueShape>) -> Self {
        let names: Option<Vec<_>> = shapes.into_iter().map(ValueShape::type_name).collect();
        let mut names = names.unwrap_or_default();
        names.sort_unstable();
        names.dedup();
        Self(names)
    }

    /// Over all the forms that a tool's arguments may have.
    pub fn of_parameter(parameters: &Schema, key: &str) -> Self {
        let named: Vec<_> = objects(parameters).filter_map(|object| object.property(key)).collect();
        if named.is_empty() {
            return Self::of_extras(parameters);
        }
        Self::of(named.into_iter().flat_map(|property| parameters.shapes(property.value)))
    }

    /// For a key that the schema does not name.
    pub fn of_extras(parameters: &Schema) -> Self {
        let extras = objects(parameters).flat_map(|object| &object.extras);
        Self::of(extras.flat_map(|extra| parameters.shapes(extra.value)))
    }

    pub fn allows(&self, name: &str) -> bool {
        self.0.is_empty() || self.0.contains(&name) || (name == "integer" && self.0.contains(&"number"))
    }

    pub fn is_string(&self) -> bool {
        self.0 == ["string"]
    }

    /// JSON for `text`: a value of another allowed type if it spells one, and otherwise a string.
    pub fn typed(&self, text: &str) -> String {
        let spelled = match text.trim() {
            "True" => "true",
            "False" => "false",
            "None" => "null",
            other => other,
        };
        let value = match serde_json::from_str::<Json>(spelled) {
            // A template that prints a list or a dict teaches its model Python's spelling.
            Err(_) if !self.allows("string") && spelled.starts_with(['[', '{']) => {
                serde_json::from_str(&python_as_json(spelled))
            }
            value => value,
        };
        match value {
            Ok(value)
                if !value.is_string() && self.allows(type_name(&value)) && depth(&value) < MOST_DEPTH =>
            {
                // A long number keeps all its digits.
                if value.is_number() { spelled.to_owned() } else { value.to_string() }
            }
            _ => Json::from(text).to_string(),
        }
    }

    /// As [`Kinds::typed`], for text that the model marked as JSON.
    pub fn typed_literal(&self, text: &str) -> String {
        match serde_json::from_str::<String>(text) {
            Ok(inner) if self.allows("string") => Json::from(inner).to_string(),
            Ok(inner) => self.typed(&inner),
            Err(_) if self.is_string() && text.trim() != "null" => Json::from(text).to_string(),
            Err(_) => Self::default().typed(text),
        }
    }
}

/// Respells the strings and constants of a Python literal.
fn python_as_json(text: &str) -> String {
    let mut json = String::new();
    let mut quote = None;
    let mut rest = text;
    while let Some(c) = rest.chars().next() {
        let spellings: &[(&str, &str)] = match quote {
            None => &[("True", "true"), ("False", "false"), ("None", "null"), ("'", "\"")],
            Some('"') => &[("\\\\", "\\\\"), ("\\'", "'"), ("\\\"", "\\\"")],
            Some(_) => &[("\\\\", "\\\\"), ("\\'", "'"), ("\\\"", "\\\""), ("\"", "\\\""), ("'", "\"")],
        };
        let same = &rest[..c.len_utf8()];
        let (from, to) =
            spellings.iter().find(|(from, _)| rest.starts_with(from)).copied().unwrap_or((same, same));
        json += to;
        rest = &rest[from.len()..];
        if quote == Some(c) {
            quote = None;
        } else if quote.is_none() && matches!(c, '"' | '\'') {
            quote = Some(c);
        }
    }
    json
}

fn depth(value: &Json) -> usize {
    let items = value.as_array().into_iter().flatten();
    items
        .chain(value.as_object().into_iter().flat_map(|map| map.values()))
        .map(|inner| depth(inner) + 1)
        .max()
        .unwrap_or(0)
}

/// Adds `text` as it stands inside a JSON string.
pub fn push_escaped(json: &mut String, text: &str) {
    let quoted = Json::from(text).to_string();
    json.push_str(&quoted[1..quoted.len() - 1]);
}
