//! Writes a grammar in llguidance's dialect of Lark.

use std::collections::HashMap;

use serde_json::Value as Json;

use crate::schema::{Count, ObjectShape, TextShape};

pub const MAX_BYTES: usize = 4 << 20;
pub const MAX_RULES: usize = 20_000;
/// llguidance takes time in the square of an object's properties. All the objects of a grammar may cost as much as one
/// with this many.
pub const MAX_PROPERTIES: usize = 2_000;

/// What a key that the schema does not name may be made of. A syntax with no quotes cannot write every key.
const BARE_KEY: &str = r"/[\p{L}\p{N}_.$\/@-]+/";

/// Why a schema's grammar was not written.
pub enum Unwritable {
    TooLarge,
    /// See [`MAX_PROPERTIES`].
    TooWide,
    /// It limits the number of keys of an object with optional properties.
    KeyCount,
}

#[derive(Default)]
pub struct Lark {
    lines: Vec<String>,
    bytes: usize,
    /// The sum of the squares of its wide objects' properties.
    width_cost: usize,
    /// Tools repeat a few kinds of parameter, and each `%json` costs a grammar of its own.
    names: HashMap<String, String>,
}

pub fn literal(text: &str) -> String {
    Json::from(text).to_string()
}

pub fn regex(pattern: &str) -> String {
    format!("/{}/", llguidance::regex_to_lark(if pattern.is_empty() { "()" } else { pattern }, ""))
}

/// `item`, so many times.
pub fn repeated(item: &str, count: Count) -> String {
    if count.most == Some(0) { literal("") } else { format!("({item}){}", count.braces()) }
}

/// `item`, so many times, with `comma` between.
pub fn separated(item: &str, comma: &str, count: Count) -> String {
    if count.most == Some(0) {
        return literal("");
    }
    let more = repeated(&format!("{comma} {item}"), count.after(1));
    format!("({item} {more}){}", if count.least == 0 { "?" } else { "" })
}

/// How many extra entries an object may have.
pub fn extra_count(object: &ObjectShape) -> Result<Count, Unwritable> {
    let required = object.required_count();
    let count = object.size.after(required);
    let is_free = object.size == Count::default();
    if !is_free && (required < object.properties.len() || (object.extras.is_empty() && count.least > 0)) {
        return Err(Unwritable::KeyCount);
    }
    Ok(count)
}

/// A terminal's body for the keys of an object's `nth` extra entry: those that no other entry has.
pub fn extra_key(object: &ObjectShape, nth: usize) -> String {
    let mut terms = vec![BARE_KEY.to_owned()];
    for (other, extra) in object.extras.iter().enumerate() {
        if let Some(pattern) = &extra.key {
            terms.push(format!("{}{}", if other == nth { "" } else { "~" }, regex(pattern)));
        }
    }
    let names: Vec<_> = object.properties.iter().map(|property| literal(&property.name)).collect();
    if !names.is_empty() {
        terms.push(format!("~({})", names.join(" | ")));
    }
    format!("({})", terms.join(" & "))
}

impl Lark {
    pub fn check_size(&self) -> Result<(), Unwritable> {
        if self.bytes > MAX_BYTES || self.lines.len() > MAX_RULES {
            Err(Unwritable::TooLarge)
        } else if self.width_cost > MAX_PROPERTIES.pow(2) {
            Err(Unwritable::TooWide)
        } else {
            Ok(())
        }
    }

    /// Returns the name of a rule with this body.
    pub fn rule(&mut self, body: String) -> String {
        self.define("r", "", body)
    }

    /// A rule for what a JSON schema allows. One that is repeated costs nothing more.
    pub fn json(&mut self, schema: &Json, width_cost: usize) -> String {
        let rules = self.lines.len();
        let name = self.rule(format!("%json {schema}"));
        if self.lines.len() > rules {
            self.width_cost = self.width_cost.saturating_add(width_cost);
        }
        name
    }

    /// A rule for what a whole other grammar matches.
    pub fn nested(&mut self, source: &str) -> String {
        self.rule(format!("%lark {{\n{source}\n}}"))
    }

    /// The lexer takes the longest match and never goes back, so what could be a start of another token must be one
    /// terminal with what follows it.
    pub fn terminal(&mut self, body: String) -> String {
        self.define("T", "", body)
    }

    /// A name for a rule that may be used before [`Lark::fill`] gives its body.
    pub fn reserve(&mut self) -> Reserved {
        self.lines.push(String::new());
        Reserved(self.lines.len() - 1)
    }

    pub fn fill(&mut self, rule: Reserved, body: &str) {
        self.bytes += body.len();
        self.lines[rule.0] = format!("{}: {body}", rule.name());
    }

    /// Any text, up to and with the first `end`.
    pub fn until(&mut self, end: &str) -> String {
        self.until_match(&literal(end))
    }

    /// Any text, up to and with the first match of a terminal's body.
    pub fn until_match(&mut self, end: &str) -> String {
        self.define("r", "[lazy]", format!("/(?s:.*)/ {end}"))
    }

    /// A string that is written as it is and followed by `pad` and `end`. It matches none of the `excluded` patterns.
    /// The parser stops at the first `end`, with or without the pad.
    pub fn raw_string(&mut self, text: &TextShape, excluded: &[String], pad: &str, end: &str) -> String {
        let mut terms: Vec<_> = text.all_patterns().iter().map(|pattern| regex(pattern)).collect();
        terms.extend(excluded.iter().map(|pattern| format!("~{}", regex(pattern))));
        if terms.is_empty() {
            return self.until(end);
        }
        let ending = literal(&format!("{pad}{end}"));
        terms.push(format!("~(/(?s:.*)/ {} /(?s:.*)/)", literal(end)));
        // The pad would complete an `end` that the string had begun.
        if let Some(begun) = end.strip_suffix(pad).filter(|begun| begun.len() < end.len()) {
            terms.push(format!("~(/(?s:.*)/ {})", literal(begun)));
        }
        self.terminal(format!("(/(?s:.*)/ & {}) {ending}", terms.join(" & ")))
    }

    fn define(&mut self, kind: &str, options: &str, body: String) -> String {
        let definition = format!("{options}: {body}");
        let name = self.names.entry(format!("{kind}{definition}")).or_insert_with(|| {
            let name = format!("{kind}{}", self.lines.len());
            self.bytes += definition.len();
            self.lines.push(format!("{name}{definition}"));
            name
        });
        name.clone()
    }

    pub fn finish(self, start: &str) -> String {
        format!("start: {start}\n{}\n", self.lines.join("\n"))
    }
}

#[derive(Clone, Copy)]
pub struct Reserved(usize);

impl Reserved {
    pub fn name(self) -> String {
        format!("r{}", self.0)
    }
}
