//! What a request says of its answer's form and length.

use hf2q_engine::Constraint;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

/// Chat Completions nests the schema, and the other protocols do not.
#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object with a `type`")]
pub(crate) struct ResponseFormat {
    #[serde(rename = "type")]
    kind: FormatKind,
    #[serde(flatten)]
    own: DescribedSchema,
    json_schema: Option<DescribedSchema>,
}

#[derive(Deserialize, JsonSchema, PartialEq)]
#[serde(rename_all = "snake_case")]
enum FormatKind {
    Text,
    JsonObject,
    JsonSchema,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object with a `schema`")]
struct DescribedSchema {
    schema: Option<Value>,
    description: Option<String>,
}

pub(crate) fn any_object() -> Value {
    json!({"type": "object"})
}

impl ResponseFormat {
    pub fn of_schema(schema: Value) -> Self {
        let own = DescribedSchema { schema: Some(schema), description: None };
        Self { kind: FormatKind::JsonSchema, own, json_schema: None }
    }

    /// The constraint, and what the model must be told of it. A grammar carries all but the descriptions, so a
    /// schema with none costs no tokens.
    pub fn read(self) -> Option<(Constraint, Option<String>)> {
        if self.kind == FormatKind::Text {
            return None;
        }
        let is_own = self.own.schema.is_some();
        let DescribedSchema { schema, description } =
            if is_own { self.own } else { self.json_schema.unwrap_or(self.own) };
        let schema = schema.unwrap_or_else(any_object);
        let description = description.unwrap_or_default();
        let is_described = !description.is_empty() || has_description(&schema);
        let words = format!("{description}\nAnswer in JSON that fits this schema:\n{schema}");
        let instruction = is_described.then(|| words.trim_start().to_owned());
        Some((Constraint::Schema(schema), instruction))
    }
}

fn has_description(schema: &Value) -> bool {
    match schema {
        Value::Object(entries) => schema["description"].is_string() || entries.values().any(has_description),
        Value::Array(items) => items.iter().any(has_description),
        _ => false,
    }
}

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Verbosity {
    Low,
    Medium,
    High,
}

impl Verbosity {
    pub fn instruction(self) -> Option<&'static str> {
        match self {
            Self::Low => Some("Keep your answer brief."),
            Self::Medium => None,
            Self::High => Some("Answer in full detail."),
        }
    }
}
