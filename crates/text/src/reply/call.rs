//! The start of a call, up to its arguments, and the reader for those.

use serde_json::Value as Json;

use super::Form;
use super::braced::Braced;
use super::pattern;
use super::scan::{Scan, Scanned};
use super::syntax::{ArgumentStyle, Syntax};
use super::tagged::Tagged;
use crate::schema::Schema;

pub struct CallHead {
    pub name: String,
    /// Its place among the tools, if it is one of them.
    pub tool: Option<usize>,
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
    pub fn step(
        &mut self,
        syntax: &Syntax,
        scan: &mut Scan,
        parameters: &Schema,
        json: &mut String,
    ) -> Scanned<bool> {
        match self {
            Self::Braced(reader) => reader.step(syntax, scan, parameters, json),
            Self::Tagged(reader) => reader.step(syntax, scan, parameters, json),
            Self::Whole(text) => {
                let mut reader = Braced::new();
                let mut scan = Scan { rest: text, is_last: true };
                while !reader.step(syntax, &mut scan, parameters, json)? {}
                Ok(true)
            }
        }
    }
}

/// Without its opening, a call must name a tool. With it, the client can tell the model of a wrong name.
/// After `None`, the place of `scan` is of no use.
pub fn head(form: &Form, scan: &mut Scan, follows_call: bool) -> Scanned<Option<CallHead>> {
    let Form { syntax, tools, .. } = form;
    if tools.is_empty() {
        return Ok(None);
    }
    let mut starts = Vec::new();
    if follows_call && let Some(between) = &syntax.between {
        starts.push(between.as_str());
        // The last call's object may have been read to its end.
        starts.extend(between.split_once('}').map(|(_, rest)| rest));
    }
    starts.push(&syntax.before);
    starts.extend(syntax.variants.iter().map(String::as_str));
    let origin = *scan;
    for start in starts {
        for read in [as_spelled, as_object] {
            *scan = origin;
            if let Some((name, arguments)) = read(syntax, start, scan)? {
                let is_marked =
                    pattern::has_marker(&syntax.before) && (follows_call || start == syntax.before.as_str());
                let tool = tools.iter().position(|tool| tool.name() == name);
                if is_marked || tool.is_some() {
                    return Ok(Some(CallHead { name, tool, arguments }));
                }
            }
        }
    }
    Ok(None)
}

/// A call as the template writes it, whose arguments can be passed on as they come.
fn as_spelled(syntax: &Syntax, start: &str, scan: &mut Scan) -> Scanned<Option<(String, Arguments)>> {
    if pattern::read(scan, start)?.is_none() {
        return Ok(None);
    }
    let Some(name) = pattern::read(scan, &syntax.head)? else { return Ok(None) };
    scan.skip_space();
    let (has_begun, arguments) = match &syntax.arguments {
        ArgumentStyle::Tagged(tags) => {
            // Where nothing closes the name, only what follows tells a call from a mention of its marker.
            let is_closed = !syntax.head.trim_end().ends_with(pattern::NAME);
            let has_begun = is_closed || scan.sees_any(syntax.ends().chain([tags.open.as_str()]))?;
            (has_begun, Arguments::Tagged(Tagged::new(tags.clone())))
        }
        ArgumentStyle::Python => (scan.eat("(")?, Arguments::Braced(Braced::new())),
        _ => (scan.eat("{")?, Arguments::Braced(Braced::new())),
    };
    Ok(has_begun.then(|| (name.to_owned(), arguments)))
}

/// A call that is a JSON object, with its keys in another order or its arguments in a string. It is read whole.
fn as_object(syntax: &Syntax, start: &str, scan: &mut Scan) -> Scanned<Option<(String, Arguments)>> {
    let Some((outside, inside)) = start.rsplit_once('{') else { return Ok(None) };
    let last_word = |text| pattern::atoms(text).filter(|atom| pattern::is_word(atom)).last();
    let (Some(name_key), Some(own_key)) = (last_word(inside), last_word(&syntax.head)) else {
        return Ok(None);
    };
    let argument_keys = [own_key, "arguments", "parameters"];
    if pattern::read(scan, outside)?.is_none() {
        return Ok(None);
    }
    let mut ahead = *scan;
    let first_key = if pattern::eat(&mut ahead, "{\"")? { ahead.word_before(&['"'])? } else { None };
    if !first_key.is_some_and(|key| key == name_key || key == "type" || argument_keys.contains(&key)) {
        return Ok(None);
    }
    let mut values = serde_json::Deserializer::from_str(scan.rest).into_iter::<Json>();
    let call = match values.next() {
        Some(Ok(call)) => call,
        // A number that is cut off can look wrong where it ends, and be right later.
        Some(Err(error)) if error.is_eof() || ends_at(&error, scan.rest) => return scan.at_end(None),
        _ => return Ok(None),
    };
    scan.take(values.byte_offset());
    let arguments = match argument_keys.into_iter().find_map(|key| call.get(key)) {
        Some(Json::String(text)) => text.clone(),
        other => other.map(Json::to_string).unwrap_or_default(),
    };
    let arguments = Arguments::Whole(arguments.trim_start().strip_prefix('{').unwrap_or_default().to_owned());
    Ok(call[name_key].as_str().filter(|name| !name.is_empty()).map(|name| (name.to_owned(), arguments)))
}

fn ends_at(error: &serde_json::Error, text: &str) -> bool {
    let last_line = text.rsplit('\n').next().unwrap_or_default();
    error.line() == text.matches('\n').count() + 1 && error.column() >= last_line.len()
}
