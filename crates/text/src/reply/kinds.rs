//! The types that a tool's schema allows for a parameter, and a value's text as one of them.

use serde_json::Value as Json;

/// References can make a small schema endless.
const MOST_VISITS: usize = 256;
/// Clients parse arguments inside other JSON, with a limit of their own.
pub const MOST_DEPTH: usize = 64;

/// The names of the types. With none, any is allowed.
#[derive(Clone, Debug, Default)]
pub struct Kinds(Vec<&'static str>);

const NAMES: [&str; 7] = ["string", "integer", "number", "boolean", "null", "array", "object"];

fn name_of(value: &Json) -> &'static str {
    match value {
        Json::String(_) => "string",
        Json::Number(number) if number.as_f64().is_some_and(|x| x.fract() == 0.0) => "integer",
        Json::Number(_) => "number",
        Json::Bool(_) => "boolean",
        Json::Null => "null",
        Json::Array(_) => "array",
        Json::Object(_) => "object",
    }
}

/// What a `$ref` names, if it is inside `root`.
pub fn referent<'a>(schema: &Json, root: &'a Json) -> Option<&'a Json> {
    root.pointer(schema["$ref"].as_str()?.strip_prefix('#')?)
}

/// A schema and all that it offers or refers to for the same value.
fn branches<'a>(schema: &'a Json, root: &'a Json) -> impl Iterator<Item = &'a Json> {
    let mut waiting = vec![schema];
    let next = move || {
        let schema = waiting.pop()?;
        waiting.extend(
            ["anyOf", "oneOf", "allOf"].into_iter().filter_map(|key| schema[key].as_array()).flatten(),
        );
        waiting.extend(referent(schema, root));
        Some(schema)
    };
    std::iter::from_fn(next).take(MOST_VISITS)
}

impl Kinds {
    pub fn of(schema: &Json, root: &Json) -> Self {
        let mut names = Vec::new();
        for schema in branches(schema, root) {
            let stated =
                schema["type"].as_array().map_or(std::slice::from_ref(&schema["type"]), Vec::as_slice);
            names.extend(NAMES.into_iter().filter(|name| stated.iter().any(|stated| stated == name)));
            names.extend(
                schema["enum"].as_array().into_iter().flatten().chain(schema.get("const")).map(name_of),
            );
        }
        names.sort_unstable();
        names.dedup();
        Self(names)
    }

    pub fn of_parameter(parameters: &Json, key: &str) -> Self {
        let schema = branches(parameters, parameters).find_map(|schema| schema["properties"].get(key));
        schema.map(|schema| Self::of(schema, parameters)).unwrap_or_default()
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
        match serde_json::from_str::<Json>(spelled) {
            Ok(value) if !value.is_string() && self.allows(name_of(&value)) && depth(&value) < MOST_DEPTH => {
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
