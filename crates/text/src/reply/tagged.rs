//! Arguments that have a tag for each parameter, as JSON.
//!
//! Nothing in a value is escaped, so a closing tag counts only if the next tag of the call follows it.

use serde_json::Value as Json;

use super::kinds::{Kinds, push_escaped};
use super::scan::{More, Scan, Scanned};
use super::syntax::Tags;
use crate::schema::Schema;

pub struct Tagged {
    tags: &'static Tags,
    /// Ends a call that lacks its own closing tag.
    outer_close: &'static str,
    has_parameter: bool,
    value: Option<ParameterValue>,
}

enum ParameterValue {
    /// It is passed on as it comes.
    String,
    /// Its type shows only when it is whole.
    Whole { kinds: Kinds, is_json: bool, text: String },
}

impl Tagged {
    pub fn new(tags: &'static Tags, outer_close: &'static str) -> Self {
        Self { tags, outer_close, has_parameter: false, value: None }
    }

    /// Adds to `json`, and says whether the call has ended.
    pub fn step(&mut self, scan: &mut Scan, parameters: &Schema, json: &mut String) -> Scanned<bool> {
        if self.value.is_some() {
            return self.read_value(scan, json).map(|()| false);
        }
        let Some(next) = scan.skip_space().peek()? else { return Ok(close(json)) };
        if scan.eat(self.tags.call[1])? || scan.sees(self.outer_close)? {
            return Ok(close(json));
        }
        let mut ahead = *scan;
        let tag = if ahead.eat(self.tags.parameter[0])? { ahead.word_until('>')? } else { None };
        let Some(tag) = tag else {
            scan.take(next.len_utf8());
            return Ok(false);
        };
        if self.tags.is_padded {
            ahead.eat("\n")?;
        }
        *scan = ahead;
        let (key, attributes) = match tag.split_once('"') {
            Some(parts) if !self.tags.quote.is_empty() => parts,
            _ => (tag, ""),
        };
        let kinds = Kinds::of_parameter(parameters, key);
        let separator = if std::mem::replace(&mut self.has_parameter, true) { "," } else { "" };
        *json += &format!("{separator}{}:", Json::from(key));
        let is_json = attributes.contains("false");
        self.value = Some(
            if !is_json && (kinds.is_string() || (attributes.contains("true") && kinds.allows("string"))) {
                json.push('"');
                ParameterValue::String
            } else {
                ParameterValue::Whole { kinds, is_json, text: String::new() }
            },
        );
        Ok(false)
    }

    fn read_value(&mut self, scan: &mut Scan, json: &mut String) -> Scanned<()> {
        let (length, has_ended) = self.certain_length(*scan);
        let text = &scan.rest[..length];
        let text = if self.tags.is_padded { text.strip_suffix('\n').unwrap_or(text) } else { text };
        scan.take(if has_ended { length } else { text.len() });
        match &mut self.value {
            Some(ParameterValue::Whole { text: whole, .. }) => whole.push_str(text),
            _ => push_escaped(json, text),
        }
        if !has_ended {
            return Err(More);
        }
        scan.eat(self.tags.parameter[1])?;
        *json += &match self.value.take() {
            Some(ParameterValue::Whole { kinds, is_json: true, text }) => kinds.typed_literal(&text),
            Some(ParameterValue::Whole { kinds, text, .. }) => kinds.typed(&text),
            _ => "\"".to_owned(),
        };
        Ok(())
    }

    /// How much is known to be the value's, and whether that is all of it.
    fn certain_length(&self, scan: Scan) -> (usize, bool) {
        let [open, close] = self.tags.parameter;
        let mut ahead = scan;
        loop {
            ahead.take(ahead.clear_of([close]));
            let length = scan.rest.len() - ahead.rest.len();
            if !ahead.eat(close).unwrap_or(false) {
                return (length, scan.is_last);
            }
            let mut next = ahead;
            next.skip_space();
            let sees = [open, self.tags.call[1], self.outer_close].map(|tag| next.sees(tag));
            if sees.iter().any(|seen| matches!(seen, Ok(true))) || (next.rest.is_empty() && scan.is_last) {
                return (length, true);
            } else if sees.iter().any(Result::is_err) {
                return (length, false);
            }
        }
    }
}

fn close(json: &mut String) -> bool {
    json.push('}');
    true
}
