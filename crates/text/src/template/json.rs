//! The `tojson` filter of transformers, which is Python's `json.dumps` without escaping for HTML.

use std::fmt::Write;

use minijinja::value::{Kwargs, Serde, ValueKind};
use minijinja::{Error, ErrorKind, Value};

use crate::alphabet::SHIELD;

/// A template can make a value that holds itself.
const MAX_DEPTH: usize = 200;
const MAX_INDENT: usize = 64;

struct DumpOptions {
    ascii: bool,
    indent: Option<String>,
    item_separator: String,
    key_separator: String,
    sort_keys: bool,
}

pub(super) fn tojson(value: &Value, ascii: Option<Value>, options: Kwargs) -> Result<String, Error> {
    let ascii = ascii.or(options.get("ensure_ascii")?).is_some_and(|ascii| ascii.is_true());
    let indent = options.get::<Option<Value>>("indent")?.map(|indent| match indent.as_usize() {
        Some(width) => " ".repeat(width.min(MAX_INDENT)),
        None => indent.to_string(),
    });
    let (item_separator, key_separator) = match options.get::<Option<Value>>("separators")? {
        Some(pair) => (pair.get_item_by_index(0)?.to_string(), pair.get_item_by_index(1)?.to_string()),
        None => (if indent.is_some() { "," } else { ", " }.to_owned(), ": ".to_owned()),
    };
    let sort_keys = options.get::<Option<bool>>("sort_keys")?.unwrap_or(false);
    options.assert_all_used()?;
    let mut out = String::new();
    DumpOptions { ascii, indent, item_separator, key_separator, sort_keys }.value(&mut out, value, 0)?;
    Ok(out)
}

/// As the filter writes it by default.
pub(crate) fn spaced(value: &serde_json::Value) -> String {
    let item_separator = ", ".to_owned();
    let key_separator = ": ".to_owned();
    let mut out = String::new();
    let style = DumpOptions { ascii: false, indent: None, item_separator, key_separator, sort_keys: false };
    style.value(&mut out, &Serde(value).into(), 0).map_or_else(|_| value.to_string(), |()| out)
}

impl DumpOptions {
    fn value(&self, out: &mut String, value: &Value, depth: usize) -> Result<(), Error> {
        if depth > MAX_DEPTH || out.len() > super::MAX_OUTPUT {
            return Err(Error::new(
                ErrorKind::InvalidOperation,
                "the value is too deep or too large for tojson",
            ));
        }
        match value.kind() {
            ValueKind::None => out.push_str("null"),
            ValueKind::Bool => out.push_str(if value.is_true() { "true" } else { "false" }),
            ValueKind::Number if value.is_integer() => out.push_str(&value.to_string()),
            ValueKind::Number => out.push_str(&float(f64::try_from(value.clone())?)),
            ValueKind::String => self.string(out, value.as_str().unwrap_or_default()),
            ValueKind::Seq | ValueKind::Iterable => self.container(out, value, ['[', ']'], depth)?,
            ValueKind::Map => self.container(out, value, ['{', '}'], depth)?,
            kind => {
                return Err(Error::new(ErrorKind::InvalidOperation, format!("tojson cannot write {kind}")));
            }
        }
        Ok(())
    }

    fn container(&self, out: &mut String, value: &Value, ends: [char; 2], depth: usize) -> Result<(), Error> {
        let is_map = value.kind() == ValueKind::Map;
        let mut items: Vec<_> = value.try_iter()?.collect();
        if is_map && self.sort_keys {
            items.sort();
        }
        out.push(ends[0]);
        for (i, item) in items.iter().enumerate() {
            if i > 0 {
                out.push_str(&self.item_separator);
            }
            self.new_line(out, depth + 1);
            if is_map {
                self.string(out, &item.to_string());
                out.push_str(&self.key_separator);
                self.value(out, &value.get_item(item)?, depth + 1)?;
            } else {
                self.value(out, item, depth + 1)?;
            }
        }
        if !items.is_empty() {
            self.new_line(out, depth);
        }
        out.push(ends[1]);
        Ok(())
    }

    fn new_line(&self, out: &mut String, depth: usize) {
        if let Some(indent) = &self.indent {
            out.push('\n');
            out.push_str(&indent.repeat(depth));
        }
    }

    fn string(&self, out: &mut String, text: &str) {
        for c in serde_json::Value::from(text).to_string().chars() {
            if self.ascii && c > '~' && c != SHIELD {
                for unit in c.encode_utf16(&mut [0; 2]) {
                    let _ = write!(out, "\\u{unit:04x}");
                }
            } else {
                out.push(c);
            }
        }
    }
}

/// Rust's debug form changes to an exponent where Python's does, but gives it no sign or padding.
fn float(x: f64) -> String {
    let text = format!("{x:?}").replace("inf", "Infinity");
    match text.split_once('e').map(|(digits, exponent)| (digits, exponent.parse::<i32>())) {
        Some((digits, Ok(exponent))) => format!("{digits}e{exponent:+03}"),
        _ => text,
    }
}
