//! Tokens that are found by their spelling, before any merging, and the shield that hides a
//! control token's spelling in a message.
//! Invariant: no marker's control spelling survives `shield`, and `unshield` gives the text back.

use std::borrow::Cow;
use std::fmt::Write;
use std::ops::Range;

use aho_corasick::{AhoCorasick, Input, MatchKind};

use crate::alphabet::SHIELD;
use crate::vocab::Edges;
use crate::{Error, Result};

pub(super) enum MarkedPart<'t> {
    /// Its id, and where it is spelled.
    Marker(u32, Range<usize>),
    /// Text, and whether it is the very start of the input.
    Text(&'t str, bool),
}

pub(super) struct Markers {
    finder: AhoCorasick,
    /// In order of spelling.
    tokens: Vec<(String, u32)>,
    /// Whether some marker starts with each byte.
    first_bytes: Box<[bool; 256]>,
    edges: Edges,
}

impl Markers {
    pub fn new<'a>(tokens: impl Iterator<Item = (&'a str, u32)>, edges: &Edges) -> Result<Self> {
        let tokens = tokens.filter(|(text, _)| !text.is_empty());
        let mut tokens: Vec<_> = tokens.map(|(text, id)| (text.to_owned(), id)).collect();
        tokens.sort();
        let finder = AhoCorasick::builder()
            .match_kind(MatchKind::LeftmostLongest)
            .build(tokens.iter().map(|(text, _)| text))
            .map_err(|error| Error::Tokenize(error.to_string()))?;
        let mut first_bytes = Box::new([false; 256]);
        for (text, _) in &tokens {
            first_bytes[usize::from(text.as_bytes()[0])] = true;
        }
        Ok(Self { finder, tokens, first_bytes, edges: edges.clone() })
    }

    /// The first marker that is spelled `text` or sorts after it.
    fn at_or_after(&self, text: &str) -> Option<&(String, u32)> {
        self.tokens.get(self.tokens.partition_point(|(marker, _)| marker.as_str() < text))
    }

    pub fn id(&self, text: &str) -> Option<u32> {
        self.at_or_after(text).filter(|(marker, _)| marker == text).map(|&(_, id)| id)
    }

    pub fn all(&self) -> impl Iterator<Item = (&str, u32)> {
        self.tokens.iter().map(|(text, id)| (text.as_str(), *id))
    }

    pub fn occur_in(&self, text: &str) -> bool {
        self.finder.is_match(text)
    }

    /// What is left of `text` once the tokens `before` and `after` it have absorbed their white space.
    pub fn between<'t>(&self, before: u32, text: &'t str, after: u32) -> &'t str {
        let text = if self.edges.rstrip.contains(&before) { text.trim_start() } else { text };
        if self.edges.lstrip.contains(&after) { text.trim_end() } else { text }
    }

    pub fn split<'t>(&self, text: &'t str, mut part: impl FnMut(MarkedPart<'t>) -> Result<()>) -> Result<()> {
        let mut at = 0;
        for found in self.finder.find_iter(text) {
            let id = self.tokens[found.pattern().as_usize()].1;
            let before = &text[..found.start()];
            let after = &text[found.end()..];
            let in_word = |c: char| c.is_alphanumeric() || c == '_';
            if self.edges.single_word.contains(&id)
                && (before.ends_with(in_word) || after.starts_with(in_word))
            {
                continue;
            }
            // The marker before this one may have absorbed white space that this one is made of.
            let between = before.get(at..).unwrap_or_default();
            let between = if self.edges.lstrip.contains(&id) { between.trim_end() } else { between };
            if !between.is_empty() {
                part(MarkedPart::Text(between, at == 0))?;
            }
            part(MarkedPart::Marker(id, found.range()))?;
            at = at.max(found.end());
            if self.edges.rstrip.contains(&id) {
                at = text.len() - text[at..].trim_start().len();
            }
        }
        if at < text.len() { part(MarkedPart::Text(&text[at..], at == 0)) } else { Ok(()) }
    }

    /// Hides the first character of every marker in `text`, and of a marker that the end of `text`
    /// begins, since a template may trim this text and put another right after it.
    pub fn shield(&self, text: &str) -> String {
        let mut hidden: Vec<usize> = text.match_indices(SHIELD).map(|(at, _)| at).collect();
        let mut from = 0;
        while let Some(found) = self.finder.find(Input::new(text).range(from..)) {
            hidden.push(found.start());
            from = text.ceil_char_boundary(found.start() + 1);
        }
        let trimmed = text.trim_end();
        for at in (trimmed.len() + 1).saturating_sub(self.finder.max_pattern_len())..trimmed.len() {
            if trimmed.get(at..).is_some_and(|tail| self.is_begun_by(tail)) {
                hidden.push(at);
            }
        }
        hidden.sort_unstable();
        hidden.dedup();

        let mut shielded = String::with_capacity(text.len());
        let mut copied = 0;
        for at in hidden {
            let c = text[at..].chars().next().expect("a hidden place starts a character");
            let _ = write!(shielded, "{}{SHIELD}{:x}{SHIELD}", &text[copied..at], u32::from(c));
            copied = at + c.len_utf8();
        }
        shielded + &text[copied..]
    }

    fn is_begun_by(&self, tail: &str) -> bool {
        self.first_bytes[usize::from(tail.as_bytes()[0])]
            && self.at_or_after(tail).is_some_and(|(marker, _)| marker.starts_with(tail))
    }
}

pub(super) fn unshield(text: &str) -> Cow<'_, str> {
    if !text.contains(SHIELD) {
        return text.into();
    }
    let mut plain = String::with_capacity(text.len());
    let mut rest = text;
    while let Some((before, after)) = rest.split_once(SHIELD) {
        plain.push_str(before);
        let hidden = after
            .split_once(SHIELD)
            .and_then(|(digits, rest)| Some((char::from_u32(u32::from_str_radix(digits, 16).ok()?)?, rest)));
        let (c, after) = hidden.unwrap_or((SHIELD, after));
        plain.push(c);
        rest = after;
    }
    (plain + rest).into()
}
