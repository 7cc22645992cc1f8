//! The grammar of arguments that have a tag for each parameter. A string is written raw, and other values in JSON.

use serde_json::Value as Json;

use super::json::{self, JsonSpacing};
use super::lark::{self, Lark, Unwritable, literal, repeated};
use crate::reply::kinds::Kinds;
use crate::reply::syntax::{CDATA, Tags};
use crate::schema::{ObjectShape, Schema, ValueShape};

const NUMBER: &str = r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?";

struct RuleWriter<'a> {
    lark: &'a mut Lark,
    schema: &'a Schema,
    tags: &'a Tags,
    /// Whether the tag says if its value is a string.
    marks_strings: bool,
    pad: &'a str,
    /// What follows a value and its pad.
    end: String,
}

pub fn arguments(lark: &mut Lark, tags: &Tags, schema: &Schema) -> Result<String, Unwritable> {
    let end = format!("{}{}", tags.close, tags.gap);
    let mut writer =
        RuleWriter { lark, schema, tags, marks_strings: tags.marks_strings(), pad: &tags.pad, end };
    let mut forms = Vec::new();
    for shape in schema.root() {
        match shape {
            ValueShape::Object(object) => forms.push(writer.object(object)?),
            ValueShape::Const(Json::Object(entries)) => {
                let mut parameters = vec![literal("")];
                for (key, value) in entries {
                    parameters.push(writer.parameter(
                        &literal(key),
                        &[ValueShape::Const(value.clone())],
                        &Kinds::default(),
                    ));
                }
                forms.push(parameters.join(" "));
            }
            _ => {}
        }
    }
    Ok(lark.rule(forms.join(" | ")))
}

impl RuleWriter<'_> {
    fn object(&mut self, object: &ObjectShape) -> Result<String, Unwritable> {
        let count = lark::extra_count(object)?;
        let is_alone = self.schema.root().len() == 1;
        let mut parameters = vec![literal("")];
        for property in &object.properties {
            self.lark.check_size()?;
            let shapes = self.schema.shapes(property.value);
            if shapes.is_empty() {
                continue;
            }
            let kinds =
                if is_alone { Kinds::of(shapes) } else { Kinds::of_parameter(self.schema, &property.name) };
            let parameter = self.parameter(&literal(&property.name), shapes, &kinds);
            parameters.push(if property.is_required { parameter } else { parameter + "?" });
        }
        let mut extras = Vec::new();
        for (nth, extra) in object.extras.iter().enumerate() {
            let kinds = Kinds::of_extras(self.schema);
            extras.push(self.parameter(
                &lark::extra_key(object, nth),
                self.schema.shapes(extra.value),
                &kinds,
            ));
        }
        if !extras.is_empty() {
            parameters.push(repeated(&extras.join(" | "), count));
        }
        Ok(parameters.join(" "))
    }

    /// `key` is in Lark, and `kinds` are the types that the parser will try for the value.
    fn parameter(&mut self, key: &str, shapes: &[ValueShape], kinds: &Kinds) -> String {
        let end = format!("{}{}", self.pad, self.end);
        let mut strings = Vec::new();
        let mut others = Vec::new();
        let mut in_json = Vec::new();
        for shape in shapes {
            match shape {
                ValueShape::Any => {
                    strings.push(self.lark.until(&self.end));
                    if self.marks_strings {
                        in_json.push(shape);
                    }
                }
                ValueShape::Text(text) => {
                    let mut excluded = self.read_as_another_type(shapes, kinds);
                    // The parser takes off a CDATA section's markers, and what is left might not fit.
                    if self.tags.has_cdata && !text.all_patterns().is_empty() {
                        excluded.push(format!("{}(?s:.*)", regex_syntax::escape(CDATA[0])));
                    }
                    strings.push(self.lark.raw_string(text, &excluded, self.pad, &self.end));
                }
                ValueShape::Const(Json::String(text)) => strings.push(literal(&format!("{text}{end}"))),
                ValueShape::Const(value @ (Json::Null | Json::Bool(_))) => {
                    others.push(literal(&format!("{value}{end}")))
                }
                _ => in_json.push(shape),
            }
        }
        if !in_json.is_empty() {
            let value = json::rule(self.lark, self.schema, in_json, JsonSpacing::Spaced);
            others.push(format!("{value} {}", literal(&end)));
        }
        let mut forms = Vec::new();
        for (is_string, values) in [(true, strings), (false, others)] {
            if !values.is_empty() {
                forms.push(format!("{} ({})", self.opening(key, shapes, is_string), values.join(" | ")));
            }
        }
        self.lark.rule(forms.join(" | "))
    }

    fn opening(&mut self, key: &str, shapes: &[ValueShape], is_string: bool) -> String {
        let has_kind = |kind: &str| {
            let name = |shape: &ValueShape| {
                shape.type_name().map(|name| if name == "integer" { "number" } else { name })
            };
            shapes.iter().any(|shape| name(shape).is_none_or(|name| name == kind))
        };
        let mut middles = Vec::new();
        for (kind, middle) in &self.tags.middles {
            let middle = literal(&format!("{middle}{}", self.pad));
            if (*kind == "string") == is_string && has_kind(kind) && !middles.contains(&middle) {
                middles.push(middle);
            }
        }
        self.lark.terminal(format!("{} {key} ({})", literal(&self.tags.open), middles.join(" | ")))
    }

    /// The strings that the parser would take for values of another type, which might not fit the schema. Ruling
    /// them out also lets the lexer tell a string from such a value.
    fn read_as_another_type(&self, shapes: &[ValueShape], kinds: &Kinds) -> Vec<String> {
        if self.marks_strings {
            return Vec::new();
        }
        let lacks = |value: Json| {
            !shapes.iter().any(|shape| matches!(shape, ValueShape::Const(own) if *own == value))
        };
        let next = if self.pad.is_empty() { &self.end[..self.end.ceil_char_boundary(1)] } else { self.pad };
        let number = format!(r"{NUMBER}\s*(?:{}(?s:.*))?", regex_syntax::escape(next));
        let spellings = [
            (kinds.allows("null") && lacks(Json::Null), r"(?:null|None)\s*"),
            (kinds.allows("boolean") && lacks(true.into()), r"[tT]rue\s*"),
            (kinds.allows("boolean") && lacks(false.into()), r"[fF]alse\s*"),
            (kinds.allows("integer"), &number),
            (kinds.allows("array"), r"\[(?s:.*)"),
            (kinds.allows("object"), r"\{(?s:.*)"),
        ];
        let excluded = spellings.into_iter().filter(|(is_excluded, _)| *is_excluded);
        excluded.map(|(_, spelling)| format!(r"\s*{spelling}")).collect()
    }
}
