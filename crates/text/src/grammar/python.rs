//! The grammar of arguments that are Python's keywords. Each value is in JSON, which Python reads but for its constants.

use serde_json::Value as Json;

use super::json::{self, JsonSpacing};
use super::lark::{self, Lark, Unwritable, literal, repeated};
use crate::schema::{ObjectShape, Schema, ValueShape};

const COMMA: &str = r#"", ""#;

pub fn arguments(lark: &mut Lark, schema: &Schema) -> Result<String, Unwritable> {
    let mut forms = Vec::new();
    for shape in schema.root() {
        match shape {
            ValueShape::Object(object) => forms.push(keywords(lark, schema, object)?),
            ValueShape::Const(Json::Object(entries)) => {
                let entry = |(key, constant): (&String, &Json)| {
                    format!(
                        "{} {}",
                        keyword(key),
                        value(lark, schema, &[ValueShape::Const(constant.clone())])
                    )
                };
                let entries: Vec<_> = entries.iter().map(entry).collect();
                forms.push(format!(r#"{} ")""#, entries.join(&format!(" {COMMA} "))));
            }
            _ => {}
        }
    }
    Ok(lark.rule(format!(r#""(" ({})"#, forms.join(" | "))))
}

/// A key is quoted only if it could not be read back otherwise.
fn keyword(key: &str) -> String {
    let is_bare = !key.is_empty() && key.chars().all(|c| c.is_alphanumeric() || "_-.$/@".contains(c));
    literal(&if is_bare { format!("{key}=") } else { format!("{}=", Json::from(key)) })
}

fn value(lark: &mut Lark, schema: &Schema, shapes: &[ValueShape]) -> String {
    let mut forms = vec![json::rule(lark, schema, shapes, JsonSpacing::Spaced)];
    for (constant, word) in [(Json::Null, "None"), (true.into(), "True"), (false.into(), "False")] {
        let allows = |shape: &ValueShape| match shape {
            ValueShape::Const(own) => *own == constant,
            other => matches!(other, ValueShape::Any),
        };
        if shapes.iter().any(allows) {
            forms.push(literal(word));
        }
    }
    lark.rule(forms.join(" | "))
}

/// With the closing bracket.
fn keywords(lark: &mut Lark, schema: &Schema, object: &ObjectShape) -> Result<String, Unwritable> {
    // The rest of the call, where no keyword has come yet and where one has.
    let [mut first, mut later] = extras(lark, schema, object)?;
    for property in object.properties.iter().rev() {
        lark.check_size()?;
        let shapes = schema.shapes(property.value);
        if shapes.is_empty() {
            continue;
        }
        let entry = format!("{} {} {later}", keyword(&property.name), value(lark, schema, shapes));
        let or = |skipped: &str| if property.is_required { String::new() } else { format!(" | {skipped}") };
        first = lark.rule(format!("{entry}{}", or(&first)));
        later = lark.rule(format!("{COMMA} {entry}{}", or(&later)));
    }
    Ok(first)
}

/// The end of a call after its properties: with none before it, and with some.
fn extras(lark: &mut Lark, schema: &Schema, object: &ObjectShape) -> Result<[String; 2], Unwritable> {
    let count = lark::extra_count(object)?;
    let mut entries = Vec::new();
    for (nth, extra) in object.extras.iter().enumerate() {
        let key = lark.terminal(format!(r#"{} "=""#, lark::extra_key(object, nth)));
        entries.push(format!("{key} {}", value(lark, schema, schema.shapes(extra.value))));
    }
    if entries.is_empty() {
        return Ok([literal(")"), literal(")")]);
    }
    let entry = lark.rule(entries.join(" | "));
    let ends = [lark::separated(&entry, COMMA, count), repeated(&format!("{COMMA} {entry}"), count)];
    Ok(ends.map(|entries| lark.rule(format!(r#"{entries} ")""#))))
}
