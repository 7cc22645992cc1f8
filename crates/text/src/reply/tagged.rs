//! Arguments that have a tag for each parameter, as JSON.
//!
//! Nothing in a value is escaped, so a closing tag counts only if the next tag of the call follows it.

use std::sync::Arc;

use serde_json::Value as Json;

use super::kinds::{Kinds, push_escaped};
use super::pattern;
use super::scan::{More, Scan, Scanned};
use super::syntax::{CDATA, Syntax, Tags};
use crate::schema::Schema;

pub struct Tagged {
    tags: Arc<Tags>,
    has_parameter: bool,
    value: Option<ParameterValue>,
}

enum ParameterValue {
    /// It is passed on as it comes.
    String,
    /// Its type shows only when it is whole.
    Whole { kinds: Kinds, spelling: Spelling, text: String },
}

/// What the tag says of its value.
#[derive(Clone, Copy, PartialEq)]
enum Spelling {
    Unknown,
    String,
    Json,
    Cdata,
}

impl Tagged {
    pub fn new(tags: Arc<Tags>) -> Self {
        Self { tags, has_parameter: false, value: None }
    }

    /// Adds to `json`, and says whether the call has ended.
    pub fn step(
        &mut self,
        syntax: &Syntax,
        scan: &mut Scan,
        parameters: &Schema,
        json: &mut String,
    ) -> Scanned<bool> {
        if self.value.is_some() {
            return self.read_value(syntax, scan, json).map(|()| false);
        }
        let Some(next) = scan.skip_space().peek()? else { return Ok(close(json)) };
        let mut ahead = *scan;
        let Some((key, spelling)) = self.read_tag(&mut ahead)? else {
            if scan.sees_any(syntax.ends())? {
                return Ok(close(json));
            }
            scan.take(next.len_utf8());
            return Ok(false);
        };
        *scan = ahead;
        let kinds = Kinds::of_parameter(parameters, key);
        let separator = if std::mem::replace(&mut self.has_parameter, true) { "," } else { "" };
        *json += &format!("{separator}{}:", Json::from(key));
        let is_string = match spelling {
            Spelling::Unknown => kinds.is_string(),
            Spelling::String => kinds.allows("string"),
            Spelling::Json | Spelling::Cdata => false,
        };
        self.value = Some(if is_string {
            json.push('"');
            ParameterValue::String
        } else {
            ParameterValue::Whole { kinds, spelling, text: String::new() }
        });
        Ok(false)
    }

    /// Eats all that stands before a value, and gives its key. After `None`, the place of `scan` is of no use.
    fn read_tag<'a>(&self, scan: &mut Scan<'a>) -> Scanned<Option<(&'a str, Spelling)>> {
        let tags = &self.tags;
        let key_end = tags.string_middle().chars().next().unwrap_or('>');
        // The key is an attribute, and the model may forget its closing quote or the other attributes.
        let is_quoted = key_end == '"';
        let ends = [key_end, if is_quoted { '>' } else { key_end }];
        let key = if scan.eat(&tags.open)? { scan.word_before(&ends)? } else { None };
        let Some(key) = key else { return Ok(None) };
        let mut spelling = None;
        for (kind, middle) in &tags.middles {
            if pattern::eat(scan, middle)? {
                spelling = Some(match *kind {
                    _ if !tags.marks_strings() => Spelling::Unknown,
                    "string" => Spelling::String,
                    _ => Spelling::Json,
                });
                break;
            }
        }
        if spelling.is_none() && is_quoted && scan.word_before(&['>'])?.is_some() {
            scan.take(1);
            spelling = Some(Spelling::Unknown);
        }
        let Some(spelling) = spelling else { return Ok(None) };
        scan.eat(&tags.pad)?;
        Ok(Some((key, if tags.has_cdata && scan.eat(CDATA[0])? { Spelling::Cdata } else { spelling })))
    }

    fn read_value(&mut self, syntax: &Syntax, scan: &mut Scan, json: &mut String) -> Scanned<()> {
        let (length, has_ended) = self.certain_length(syntax, *scan);
        let text = &scan.rest[..length];
        let text = text.strip_suffix(&self.tags.pad).unwrap_or(text);
        scan.take(if has_ended { length } else { text.len() });
        match &mut self.value {
            Some(ParameterValue::Whole { text: whole, .. }) => whole.push_str(text),
            _ => push_escaped(json, text),
        }
        if !has_ended {
            return Err(More);
        }
        scan.eat(&self.tags.close)?;
        *json += &match self.value.take() {
            Some(ParameterValue::Whole { kinds, spelling, text }) => match spelling {
                Spelling::Json => kinds.typed_literal(&text),
                Spelling::Cdata => kinds.typed(text.strip_suffix(CDATA[1]).unwrap_or(&text)),
                Spelling::Unknown | Spelling::String => kinds.typed(&text),
            },
            _ => "\"".to_owned(),
        };
        Ok(())
    }

    /// How much is known to be the value's, and whether that is all of it.
    fn certain_length(&self, syntax: &Syntax, scan: Scan) -> (usize, bool) {
        let close = self.tags.close.as_str();
        let mut ahead = scan;
        loop {
            ahead.take(ahead.clear_of([close]));
            let length = scan.rest.len() - ahead.rest.len();
            if !ahead.eat(close).unwrap_or(false) {
                return (length, scan.is_last);
            }
            let mut next = ahead;
            next.skip_space();
            match next.sees_any(syntax.ends().chain([self.tags.open.as_str()])) {
                Ok(false) if !next.rest.is_empty() => {}
                Ok(_) => return (length, true),
                Err(More) => return (length, false),
            }
        }
    }
}

fn close(json: &mut String) -> bool {
    json.push('}');
    true
}
