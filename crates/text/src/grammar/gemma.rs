//! The grammar of Gemma's arguments, which are JSON but for their bare keys and their quotes.

use serde_json::Value as Json;

use super::calls::properties;
use super::lark::{Lark, literal};
use super::schema::{self, Style};
use crate::reply::kinds::{Kinds, referent};
use crate::reply::syntax::GEMMA_QUOTE;

/// Past these, as in a schema that refers to itself, a value may be anything.
const MOST_DEPTH: usize = 16;
const MOST_RULES: usize = super::MAX_RULES / 2;

struct Values<'a> {
    lark: &'a mut Lark,
    root: &'a Json,
    is_strict: bool,
    any: String,
}

pub fn arguments(lark: &mut Lark, root: &Json, is_strict: bool) -> String {
    let string = format!("{} {}", literal(GEMMA_QUOTE), lark.until(GEMMA_QUOTE));
    let any = lark.recursive(|any| {
        let scalar = r"/-?(0|[1-9][0-9]{0,17})(\.[0-9]{1,17})?|true|false|null/";
        format!("{string} | {scalar} | \"[\" ({any} (\",\" {any})*)? \"]\" | {}", open_object(any))
    });
    Values { lark, root, is_strict, any }.object(root, 0)
}

fn open_object(value: &str) -> String {
    let entry = format!("/[A-Za-z0-9_-]+:/ {value}");
    format!("\"{{\" ({entry} (\",\" {entry})*)? \"}}\"")
}

fn spelled(value: &Json) -> String {
    match value {
        Json::String(text) => format!("{GEMMA_QUOTE}{text}{GEMMA_QUOTE}"),
        Json::Array(items) => format!("[{}]", items.iter().map(spelled).collect::<Vec<_>>().join(",")),
        Json::Object(entries) => {
            let entries: Vec<_> =
                entries.iter().map(|(key, value)| format!("{key}:{}", spelled(value))).collect();
            format!("{{{}}}", entries.join(","))
        }
        other => other.to_string(),
    }
}

impl Values<'_> {
    fn value(&mut self, schema: &Json, depth: usize) -> String {
        let schema = referent(schema, self.root).unwrap_or(schema);
        let kinds = Kinds::of(schema, self.root);
        let listed: Vec<_> =
            schema["enum"].as_array().into_iter().flatten().chain(schema.get("const")).collect();
        let forms: Vec<String> = if depth > MOST_DEPTH || self.lark.size() > MOST_RULES {
            Vec::new()
        } else if !listed.is_empty() {
            listed.into_iter().map(|value| literal(&spelled(value))).collect()
        } else if let Some(branches) = schema["anyOf"].as_array().or(schema["oneOf"].as_array()) {
            branches.iter().map(|branch| self.value(branch, depth + 1)).collect()
        } else if schema.get("type").is_some() {
            let names = ["string", "array", "object", "integer", "number", "boolean", "null"];
            let is_own = |name: &&str| kinds.allows(name) && !(*name == "integer" && kinds.allows("number"));
            names.into_iter().filter(is_own).map(|name| self.typed(name, schema, depth)).collect()
        } else {
            Vec::new()
        };
        if forms.is_empty() { self.any.clone() } else { self.lark.rule(forms.join(" | ")) }
    }

    fn typed(&mut self, name: &str, schema: &Json, depth: usize) -> String {
        match name {
            "string" => format!("{} {}", literal(GEMMA_QUOTE), self.lark.raw_string(schema, GEMMA_QUOTE)),
            "object" => self.object(schema, depth),
            "array" => {
                let (item, least) =
                    (self.value(&schema["items"], depth + 1), schema["minItems"].as_u64().unwrap_or(0));
                let more = match schema["maxItems"].as_u64() {
                    Some(0) => return literal("[]"),
                    Some(1) => String::new(),
                    most => {
                        let most = most.map(|most| (most - 1).to_string()).unwrap_or_default();
                        format!("(\",\" {item}){{{},{most}}}", least.saturating_sub(1))
                    }
                };
                format!("\"[\" ({item} {more}){} \"]\"", if least == 0 { "?" } else { "" })
            }
            _ => {
                let mut scalar = schema::detached(schema, self.root);
                scalar["type"] = name.into();
                self.lark.rule(schema::rule(scalar, Style::Spaced, self.is_strict))
            }
        }
    }

    /// Keys come in order of their names, as the template writes them.
    fn object(&mut self, schema: &Json, depth: usize) -> String {
        if !schema["properties"].is_object() {
            return open_object(&self.value(&schema["additionalProperties"], depth + 1));
        }
        let mut entries: Vec<_> = properties(schema).collect();
        entries.sort_by_key(|(key, ..)| key.to_lowercase());
        // The rest of the object, where no entry has come yet and where one has.
        let (mut first, mut later) = (literal("}"), literal("}"));
        for (key, inner, is_required) in entries.into_iter().rev() {
            let entry = format!("{} {} {later}", literal(&format!("{key}:")), self.value(inner, depth + 1));
            let or = |skipped: &str| if is_required { String::new() } else { format!(" | {skipped}") };
            first = self.lark.rule(format!("{entry}{}", or(&first)));
            later = self.lark.rule(format!("\",\" {entry}{}", or(&later)));
        }
        format!("\"{{\" {first}")
    }
}
