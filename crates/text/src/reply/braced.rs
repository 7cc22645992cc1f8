//! Arguments in brackets, as JSON: the model's own JSON, one with bare keys and its own quotes, or Python's keywords.
//! Invariant: what comes out is valid whatever goes in, since punctuation is written anew.

use serde_json::Value as Json;

use super::kinds::{Kinds, MOST_DEPTH, push_escaped};
use super::scan::{More, Scan, Scanned};
use super::syntax::{ArgumentStyle, Syntax};
use crate::schema::Schema;

pub struct Braced {
    /// Each open container's closing character, and whether it has an item yet.
    open: Vec<(char, bool)>,
    /// What the schema allows for a value whose key has been read.
    awaited: Option<Kinds>,
    string: Option<Quoted>,
}

struct Quoted {
    quote: String,
    has_escapes: bool,
    /// Its text so far, if it is a key or should have been another type.
    held: Option<String>,
}

impl Braced {
    /// Starts after the opening bracket.
    pub fn new() -> Self {
        Self { open: vec![('}', false)], awaited: None, string: None }
    }

    /// Adds to `json`, and says whether the call has ended.
    pub fn step(
        &mut self,
        syntax: &Syntax,
        scan: &mut Scan,
        parameters: &Schema,
        json: &mut String,
    ) -> Scanned<bool> {
        let is_python = syntax.arguments == ArgumentStyle::Python;
        if self.string.is_some() {
            return self.read_string(is_python, scan, parameters, json).map(|()| false);
        }
        let is_colon = |c| c == ':' || (is_python && c == '=');
        let is_closing = |c| matches!(c, '}' | ']') || (is_python && c == ')');
        scan.rest = scan.rest.trim_start_matches(|c: char| c.is_whitespace() || c == ',' || is_colon(c));
        let next = scan.peek()?;
        // The end of the call closes the brackets that are still open.
        let is_over = next.is_none() || scan.sees_any(syntax.ends())?;
        if is_over || next.is_some_and(is_closing) {
            scan.take(usize::from(!is_over));
            *json += self.awaited.take().map_or("", |_| "null");
            json.extend(self.open.pop().map(|(close, _)| close));
            return Ok(self.open.is_empty());
        }
        let quote = match &syntax.arguments {
            ArgumentStyle::BareKeys { quote } if scan.eat(quote)? => Some((quote.as_str(), false)),
            ArgumentStyle::Python if scan.eat("'")? => Some(("'", true)),
            _ => scan.eat("\"")?.then_some(("\"", true)),
        };
        if let Some((quote, has_escapes)) = quote {
            let streams =
                !self.awaits_key() && self.awaited.as_ref().is_none_or(|kinds| kinds.allows("string"));
            if streams {
                self.begin_value(json);
                json.push('"');
            }
            self.string =
                Some(Quoted { quote: quote.to_owned(), has_escapes, held: (!streams).then(String::new) });
        } else if matches!(next, Some('{' | '[')) && !self.awaits_key() && self.open.len() < MOST_DEPTH {
            self.begin_value(json);
            *json += scan.take(1);
            self.open.push((if next == Some('{') { '}' } else { ']' }, false));
        } else {
            let first = next.map_or(0, char::len_utf8);
            let ends =
                |c| matches!(c, ',' | '\n' | '<') || is_closing(c) || (is_colon(c) && self.awaits_key());
            let length =
                scan.rest[first..].find(ends).map_or(scan.at_end(scan.rest.len()), |at| Ok(first + at))?;
            self.put(scan.take(length).trim_end(), Kinds::typed_literal, parameters, json);
        }
        Ok(false)
    }

    fn awaits_key(&self) -> bool {
        self.awaited.is_none() && matches!(self.open.last(), Some(('}', _)))
    }

    fn separate(&mut self, json: &mut String) {
        if self.open.last_mut().is_some_and(|(_, has_item)| std::mem::replace(has_item, true)) {
            json.push(',');
        }
    }

    fn begin_value(&mut self, json: &mut String) -> Kinds {
        self.awaited.take().unwrap_or_else(|| {
            self.separate(json);
            Kinds::default()
        })
    }

    /// Writes a whole key or value.
    fn put(&mut self, text: &str, typed: fn(&Kinds, &str) -> String, parameters: &Schema, json: &mut String) {
        if self.awaits_key() {
            self.separate(json);
            *json += &format!("{}:", Json::from(text));
            let is_parameter = self.open.len() == 1;
            self.awaited =
                Some(if is_parameter { Kinds::of_parameter(parameters, text) } else { Kinds::default() });
        } else {
            let kinds = self.begin_value(json);
            *json += &typed(&kinds, text);
        }
    }

    fn read_string(
        &mut self,
        is_python: bool,
        scan: &mut Scan,
        parameters: &Schema,
        json: &mut String,
    ) -> Scanned<()> {
        let Some(Quoted { quote, has_escapes, held }) = &mut self.string else { return Ok(()) };
        let mut add = |text: &str| match held {
            Some(held) => held.push_str(text),
            None => push_escaped(json, text),
        };
        let escapes = has_escapes.then_some("\\");
        add(scan.take(scan.clear_of(escapes.into_iter().chain([quote.as_str()]))));
        if escapes.is_some() && scan.rest.starts_with('\\') {
            let meant = if is_python && scan.eat("\\'")? { '\'' } else { unescape(scan)? };
            add(meant.encode_utf8(&mut [0; 4]));
            return Ok(());
        }
        let mut ahead = *scan;
        if is_python && self.open.len() == 1 && ahead.eat(quote)? && !ends_keyword(ahead)? {
            add(scan.take(quote.len()));
            return Ok(());
        }
        if !scan.eat(quote)? && !scan.is_last {
            return Err(More);
        }
        match self.string.take().and_then(|string| string.held) {
            Some(text) => self.put(&text, Kinds::typed, parameters, json),
            None => json.push('"'),
        }
        Ok(())
    }
}

/// Whether a keyword's value ends here. Some templates, and so their models, do not escape the quotes inside one.
fn ends_keyword(mut scan: Scan) -> Scanned<bool> {
    let is_last_keyword = scan.skip_space().eat(")")?;
    Ok(match scan.skip_space().peek()? {
        None | Some(',') => true,
        Some(next) => is_last_keyword && !matches!(next, '}' | ')' | ';' | '.' | '"' | '\''),
    })
}

/// Eats an escape. A backslash that begins none stands for itself, as in a regular expression.
fn unescape(scan: &mut Scan) -> Scanned<char> {
    let mut ahead = *scan;
    if let Some(first) = code_unit(&mut ahead)? {
        let mut further = ahead;
        let second = if (0xd800..0xdc00).contains(&first) { code_unit(&mut further)? } else { None };
        let decoded = char::decode_utf16([first].into_iter().chain(second)).next().and_then(Result::ok);
        *scan = if decoded.is_some() { further } else { ahead };
        return Ok(decoded.unwrap_or(char::REPLACEMENT_CHARACTER));
    }
    let meant = match scan.rest[1..].chars().next() {
        Some(same @ ('"' | '\\' | '/')) => Some(same),
        Some('n') => Some('\n'),
        Some('t') => Some('\t'),
        Some('r') => Some('\r'),
        Some('b') => Some('\u{8}'),
        Some('f') => Some('\u{c}'),
        _ => None,
    };
    scan.take(1 + usize::from(meant.is_some()));
    Ok(meant.unwrap_or('\\'))
}

fn code_unit(scan: &mut Scan) -> Scanned<Option<u16>> {
    if !scan.eat("\\u")? {
        return Ok(None);
    }
    match scan.rest.bytes().take(4).take_while(u8::is_ascii_hexdigit).count() {
        4 => Ok(u16::from_str_radix(scan.take(4), 16).ok()),
        digits if digits == scan.rest.len() => scan.at_end(None),
        _ => Ok(None),
    }
}
