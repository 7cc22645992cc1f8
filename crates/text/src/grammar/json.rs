//! The grammar of a value in JSON. llguidance writes it, from a schema that has only the keywords it enforces.

use std::collections::HashSet;

use serde_json::{Map, Value as Json, json};

use super::lark::Lark;
use crate::schema::{ANY, ArrayShape, NumberShape, ObjectShape, Schema, TextShape, UnionId, ValueShape};

/// With no more properties than these, an object's cost is as good as linear.
const NARROW_OBJECT: usize = 100;

/// The space between tokens.
#[derive(Clone, Copy)]
pub enum JsonSpacing {
    /// As the model likes, up to a deep indent, since a lost model can write space for ever.
    Free,
    /// As most templates write it.
    Spaced,
    Compact,
}

/// The name of a rule for a value with any of these shapes, which are from `schema`.
pub fn rule<'a>(
    lark: &mut Lark,
    schema: &Schema,
    shapes: impl IntoIterator<Item = &'a ValueShape>,
    style: JsonSpacing,
) -> String {
    let mut writer = RuleWriter { schema, named: HashSet::new(), unwritten: Vec::new(), width_cost: 0 };
    let mut root = writer.any_of(shapes);
    let mut definitions = Map::new();
    while let Some(union) = writer.unwritten.pop() {
        definitions.insert(format!("u{union}"), writer.any_of(schema.shapes(union)));
    }
    root["$defs"] = definitions.into();
    root["x-guidance"] = match style {
        JsonSpacing::Free => json!({"whitespace_pattern": r"\x20|\x0A[\x20\x09]{0,40}"}),
        JsonSpacing::Compact => json!({"whitespace_flexible": false}),
        JsonSpacing::Spaced => {
            json!({"whitespace_flexible": false, "item_separator": ", ", "key_separator": ": "})
        }
    };
    lark.json(&root, writer.width_cost)
}

struct RuleWriter<'a> {
    schema: &'a Schema,
    named: HashSet<UnionId>,
    unwritten: Vec<UnionId>,
    width_cost: usize,
}

impl RuleWriter<'_> {
    fn reference(&mut self, union: UnionId) -> Json {
        if union == ANY || self.schema.shapes(union).is_empty() {
            return (union == ANY).into();
        }
        if self.named.insert(union) {
            self.unwritten.push(union);
        }
        json!({"$ref": format!("#/$defs/u{union}")})
    }

    fn any_of<'a>(&mut self, shapes: impl IntoIterator<Item = &'a ValueShape>) -> Json {
        let branch = |shape: &ValueShape| match shape {
            ValueShape::Any => json!({}),
            ValueShape::Const(value) => json!({"const": value}),
            ValueShape::Number(shape) => number(shape),
            ValueShape::Text(shape) => text(shape),
            ValueShape::Array(shape) => self.array(shape),
            ValueShape::Object(shape) => self.object(shape),
        };
        json!({"anyOf": shapes.into_iter().map(branch).collect::<Json>()})
    }

    fn array(&mut self, array: &ArrayShape) -> Json {
        let prefix: Json = array.prefix.iter().map(|&item| self.reference(item)).collect();
        let rest = self.reference(array.rest);
        let mut written =
            json!({"type": "array", "prefixItems": prefix, "items": rest, "minItems": array.length.least});
        if let Some(most) = array.length.most {
            written["maxItems"] = most.into();
        }
        written
    }

    fn object(&mut self, object: &ObjectShape) -> Json {
        if object.properties.len() > NARROW_OBJECT {
            self.width_cost += object.properties.len().pow(2);
        }
        let mut written = json!({"type": "object", "properties": {}, "additionalProperties": false});
        for property in &object.properties {
            written["properties"][&property.name] = self.reference(property.value);
        }
        let required = object.properties.iter().filter(|property| property.is_required);
        written["required"] = required.map(|property| property.name.as_str()).collect();
        for extra in &object.extras {
            let value = self.reference(extra.value);
            match &extra.key {
                Some(pattern) => written["patternProperties"][anchored(pattern)] = value,
                None => written["additionalProperties"] = value,
            }
        }
        written["minProperties"] = object.size.least.into();
        if let Some(most) = object.size.most {
            written["maxProperties"] = most.into();
        }
        written
    }
}

fn anchored(pattern: &str) -> String {
    format!("^(?:{pattern})$")
}

fn text(text: &TextShape) -> Json {
    let patterns: Json = text.patterns.iter().map(|pattern| json!({"pattern": anchored(pattern)})).collect();
    let mut written = json!({"type": "string", "minLength": text.length.least});
    if let Some(most) = text.length.most {
        written["maxLength"] = most.into();
    }
    written["allOf"] = patterns;
    written
}

fn number(number: &NumberShape) -> Json {
    let mut written = json!({"type": if number.is_integer { "integer" } else { "number" }});
    if let Some(bound) = number.minimum {
        written[if bound.is_exclusive { "exclusiveMinimum" } else { "minimum" }] = bound.value.into();
    }
    if let Some(bound) = number.maximum {
        written[if bound.is_exclusive { "exclusiveMaximum" } else { "maximum" }] = bound.value.into();
    }
    written["allOf"] = number.multiple_of.iter().map(|step| json!({"multipleOf": step})).collect();
    written
}
