//! The grammar of arguments that have a tag for each parameter. A string is written raw, and other values in JSON.

use serde_json::Value as Json;

use super::json::{self, JsonSpacing};
use super::lark::{self, Lark, Unwritable, literal, repeated};
use crate::reply::Syntax;
use crate::reply::kinds::Kinds;
use crate::reply::syntax::Tags;
use crate::schema::{ObjectShape, Schema, ValueShape};

const NUMBER: &str = r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?";

struct RuleWriter<'a> {
    lark: &'a mut Lark,
    schema: &'a Schema,
    tags: &'a Tags,
    /// Whether the tag says if its value is a string.
    marks_strings: bool,
    pad: &'static str,
    /// What follows a value and its pad.
    end: String,
}

pub fn arguments(
    lark: &mut Lark,
    syntax: Syntax,
    tags: &Tags,
    schema: &Schema,
) -> Result<String, Unwritable> {
    let pad = if tags.is_padded { "\n" } else { "" };
    let end = format!("{}\n", tags.parameter[1]);
    let mut writer = RuleWriter { lark, schema, tags, marks_strings: syntax == Syntax::Dsml, pad, end };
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
                    let excluded = self.read_as_another_type(shapes, kinds);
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
                forms.push(format!("{} ({})", self.opening(key, is_string), values.join(" | ")));
            }
        }
        self.lark.rule(forms.join(" | "))
    }

    fn opening(&mut self, key: &str, is_string: bool) -> String {
        let mark = if self.marks_strings { format!(" string=\"{is_string}\"") } else { String::new() };
        let after = format!("{}{mark}>{}", self.tags.quote, self.pad);
        self.lark.terminal(format!("{} {key} {}", literal(self.tags.parameter[0]), literal(&after)))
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
        let next = if self.pad.is_empty() { &self.end[..1] } else { self.pad };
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
