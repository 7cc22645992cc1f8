//! The start of a call, up to its arguments, and the reader for those.

use serde_json::Value as Json;

use super::braced::Braced;
use super::scan::{Scan, Scanned};
use super::syntax::{GEMMA_CALL, Syntax};
use super::tagged::Tagged;
use crate::schema::Schema;

pub struct CallHead {
    pub name: String,
    /// Whether the syntax's own opening came before it.
    pub is_marked: bool,
    pub arguments: Arguments,
}

pub enum Arguments {
    Braced(Braced),
    Tagged(Tagged),
    /// The text after the opening brace of arguments that came with their name.
    Whole(String),
}

impl Arguments {
    /// Adds to `json`, whose opening brace is written, and says whether the call has ended.
    pub fn step(&mut self, scan: &mut Scan, parameters: &Schema, json: &mut String) -> Scanned<bool> {
        match self {
            Self::Braced(reader) => reader.step(scan, parameters, json),
            Self::Tagged(reader) => reader.step(scan, parameters, json),
            Self::Whole(text) => {
                let mut reader = Braced::new("");
                let mut scan = Scan { rest: text, is_last: true };
                while !reader.step(&mut scan, parameters, json)? {}
                Ok(true)
            }
        }
    }
}

/// After `None`, the place of `scan` is of no use.
pub fn head(syntax: Syntax, scan: &mut Scan) -> Scanned<Option<CallHead>> {
    let [open, close] = syntax.ends();
    let is_marked = scan.skip_space().eat(open)?;
    let (begins, end, arguments) = match (syntax, syntax.tags()) {
        (_, Some(tags)) => (tags.call[0], '>', Arguments::Tagged(Tagged::new(tags, close))),
        (Syntax::Hermes | Syntax::Gemma, _) if !is_marked => return Ok(None),
        (Syntax::Gemma, _) => (GEMMA_CALL, '{', Arguments::Braced(Braced::new(close))),
        _ => {
            return Ok(in_json(scan, close)?.map(|(name, arguments)| CallHead {
                name,
                is_marked,
                arguments,
            }));
        }
    };
    let name = if scan.eat_each(&[begins])? { scan.word_until(end)? } else { None };
    let name = name.map(|name| name.trim().trim_matches('"')).filter(|name| !name.is_empty());
    Ok(name.map(|name| CallHead { name: name.to_owned(), is_marked, arguments }))
}

/// The usual order can be passed on as it comes. Any other is read whole.
fn in_json(scan: &mut Scan, close: &'static str) -> Scanned<Option<(String, Arguments)>> {
    let mut ahead = *scan;
    let first_key = if ahead.eat_each(&["{", "\""])? { ahead.word_until('"')? } else { None };
    if !matches!(first_key, Some("name" | "type" | "arguments" | "parameters")) {
        return Ok(None);
    }
    if first_key == Some("name")
        && ahead.eat_each(&[":", "\""])?
        && let Some(name) = ahead.word_until('"')?.filter(|name| !name.is_empty() && !name.contains('\\'))
        && ahead.eat_each(&[",", "\""])?
        && matches!(ahead.word_until('"')?, Some("arguments" | "parameters"))
        && ahead.eat_each(&[":", "{"])?
    {
        *scan = ahead;
        return Ok(Some((name.to_owned(), Arguments::Braced(Braced::new(close)))));
    }
    let mut values = serde_json::Deserializer::from_str(scan.rest).into_iter::<Json>();
    let call = match values.next() {
        Some(Ok(call)) => call,
        // A number that is cut off can look wrong where it ends, and be right later.
        Some(Err(error)) if error.is_eof() || ends_at(&error, scan.rest) => return scan.at_end(None),
        _ => return Ok(None),
    };
    scan.take(values.byte_offset());
    let arguments = match call.get("arguments").or(call.get("parameters")) {
        Some(Json::String(text)) => text.clone(),
        other => other.map(Json::to_string).unwrap_or_default(),
    };
    let arguments = Arguments::Whole(arguments.trim_start().strip_prefix('{').unwrap_or_default().to_owned());
    Ok(call["name"].as_str().filter(|name| !name.is_empty()).map(|name| (name.to_owned(), arguments)))
}

fn ends_at(error: &serde_json::Error, text: &str) -> bool {
    let last_line = text.rsplit('\n').next().unwrap_or_default();
    error.line() == text.matches('\n').count() + 1 && error.column() >= last_line.len()
}
