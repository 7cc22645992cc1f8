//! The grammar of arguments that are JSON but for their bare keys and their quotes, as Gemma's are.

use std::collections::HashMap;

use serde_json::Value as Json;

use super::json::{self, JsonSpacing};
use super::lark::{self, Lark, Reserved, Unwritable, literal, repeated, separated};
use crate::schema::{
    ANY, ArrayShape, Count, NumberShape, ObjectShape, Schema, TextShape, UnionId, ValueShape,
};

const COMMA: &str = r#"",""#;

struct RuleWriter<'a> {
    lark: &'a mut Lark,
    schema: &'a Schema,
    quote: &'a str,
    rules: HashMap<UnionId, Reserved>,
    unwritten: Vec<(UnionId, Reserved)>,
}

pub fn arguments(lark: &mut Lark, quote: &str, schema: &Schema) -> Result<String, Unwritable> {
    let mut writer = RuleWriter { lark, schema, quote, rules: HashMap::new(), unwritten: Vec::new() };
    let root = writer.any_of(schema.root())?;
    while let Some((union, rule)) = writer.unwritten.pop() {
        let body = writer.any_of(schema.shapes(union))?;
        writer.lark.fill(rule, &body);
    }
    Ok(lark.rule(root))
}

/// A key is quoted only if it could not be read back otherwise.
fn spelled_key(key: &str, quote: &str) -> String {
    let is_bare =
        !key.is_empty() && key == key.trim() && !key.contains([',', ':', '{', '}', '[', ']', '<', '"', '\n']);
    if is_bare { format!("{key}:") } else { format!("{quote}{key}{quote}:") }
}

/// In the same tokens as any other value of its type, so that the lexer never has to choose between the two.
fn constant(value: &Json, quote: &str) -> String {
    match value {
        Json::String(text) => {
            format!("{} {}", literal(quote), literal(&format!("{text}{quote}")))
        }
        Json::Array(items) => {
            format!(
                r#""[" {} "]""#,
                items.iter().map(|item| constant(item, quote)).collect::<Vec<_>>().join(r#" "," "#)
            )
        }
        Json::Object(entries) => {
            let entry = |(key, value): (&String, &Json)| {
                format!("{} {}", literal(&spelled_key(key, quote)), constant(value, quote))
            };
            format!(r#""{{" {} "}}""#, entries.iter().map(entry).collect::<Vec<_>>().join(r#" "," "#))
        }
        other => literal(&other.to_string()),
    }
}

impl RuleWriter<'_> {
    fn value(&mut self, union: UnionId) -> String {
        let rule = self.rules.entry(union).or_insert_with(|| {
            let rule = self.lark.reserve();
            self.unwritten.push((union, rule));
            rule
        });
        rule.name()
    }

    fn any_of(&mut self, shapes: &[ValueShape]) -> Result<String, Unwritable> {
        let mut forms = Vec::new();
        for shape in shapes {
            self.lark.check_size()?;
            forms.push(match shape {
                ValueShape::Any => self.any_of(&every_type())?,
                ValueShape::Const(value) => constant(value, self.quote),
                ValueShape::Number(_) => json::rule(self.lark, self.schema, [shape], JsonSpacing::Spaced),
                ValueShape::Text(text) => {
                    format!("{} {}", literal(self.quote), self.lark.raw_string(text, &[], "", self.quote))
                }
                ValueShape::Array(array) => self.array(array),
                ValueShape::Object(object) => self.object(object)?,
            });
        }
        Ok(forms.join(" | "))
    }

    fn array(&mut self, array: &ArrayShape) -> String {
        let item = self.value(array.rest);
        if array.prefix.is_empty() {
            return format!(r#""[" {} "]""#, separated(&item, COMMA, array.length));
        }
        let mut rest = repeated(&format!(r#""," {item}"#), array.length.after(array.prefix.len()));
        for (index, &union) in array.prefix.iter().enumerate().rev() {
            let comma = if index == 0 { "" } else { r#"",""# };
            let mark = if (index as u64) < array.length.least { "" } else { "?" };
            let item = self.value(union);
            rest = self.lark.rule(format!("({comma} {item} {rest}){mark}"));
        }
        format!(r#""[" {rest} "]""#)
    }

    /// Keys come in order of their names, as Gemma's template writes them.
    fn object(&mut self, object: &ObjectShape) -> Result<String, Unwritable> {
        // The rest of the object, where no entry has come yet and where one has.
        let [mut first, mut later] = self.extras(object)?;
        let mut properties: Vec<_> = object
            .properties
            .iter()
            .filter(|property| !self.schema.shapes(property.value).is_empty())
            .collect();
        properties.sort_by_cached_key(|property| property.name.to_lowercase());
        for property in properties.into_iter().rev() {
            let entry = format!(
                "{} {} {later}",
                literal(&spelled_key(&property.name, self.quote)),
                self.value(property.value)
            );
            let or =
                |skipped: &str| if property.is_required { String::new() } else { format!(" | {skipped}") };
            first = self.lark.rule(format!("{entry}{}", or(&first)));
            later = self.lark.rule(format!(r#""," {entry}{}"#, or(&later)));
        }
        Ok(format!(r#""{{" {first}"#))
    }

    /// The end of an object after its properties: with none before it, and with some.
    fn extras(&mut self, object: &ObjectShape) -> Result<[String; 2], Unwritable> {
        let count = lark::extra_count(object)?;
        if object.extras.is_empty() || (object.lists_its_keys && !object.properties.is_empty()) {
            return Ok([literal("}"), literal("}")]);
        }
        let mut entries = Vec::new();
        for (nth, extra) in object.extras.iter().enumerate() {
            let key = self.lark.terminal(format!(r#"{} ":""#, lark::extra_key(object, nth)));
            entries.push(format!("{key} {}", self.value(extra.value)));
        }
        let entry = self.lark.rule(entries.join(" | "));
        let ends = [separated(&entry, COMMA, count), repeated(&format!(r#""," {entry}"#), count)];
        Ok(ends.map(|entries| self.lark.rule(format!(r#"{entries} "}}""#))))
    }
}

fn every_type() -> Vec<ValueShape> {
    let mut shapes = Vec::from([Json::Null, true.into(), false.into()].map(ValueShape::Const));
    shapes.push(ValueShape::Number(NumberShape::default()));
    shapes.push(ValueShape::Text(TextShape::default()));
    shapes.push(ValueShape::Array(ArrayShape { prefix: Vec::new(), rest: ANY, length: Count::default() }));
    shapes.push(ValueShape::Object(ObjectShape::open()));
    shapes
}
