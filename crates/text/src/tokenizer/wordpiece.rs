//! BERT's tokenizer: each word is covered from the left with the longest pieces that match.

use std::collections::HashMap;

use unicode_categories::UnicodeCategories;

use super::markers::{MarkedPart, Markers};
use super::normalize;
use crate::Result;
use crate::alphabet::SPACE;
use crate::vocab::{Folding, LONGEST_WORD, TokenKind, TokenTable};

pub(super) struct WordPiece {
    folding: Folding,
    /// Added words, which are found after case and accents have gone.
    added: Markers,
    starts: HashMap<String, u32>,
    continuations: HashMap<String, u32>,
    unknown: Option<u32>,
}

impl WordPiece {
    pub fn new(table: &TokenTable, folding: Folding, unknown: Option<u32>) -> Result<Self> {
        let mut starts = HashMap::new();
        let mut continuations = HashMap::new();
        for (piece, id) in table.of_kind(&[TokenKind::Normal]) {
            match piece.strip_prefix(SPACE) {
                Some(start) if !start.is_empty() => starts.insert(start.to_owned(), id),
                _ => continuations.insert(piece.to_owned(), id),
            };
        }
        let added = table.of_kind(&[TokenKind::UserDefined]);
        let added: Vec<_> =
            added.map(|(word, id)| (normalize::fold(word.trim_start_matches(SPACE), folding), id)).collect();
        let added = Markers::new(added.iter().map(|(word, id)| (word.as_str(), *id)), &table.edges)?;
        Ok(Self { folding, added, starts, continuations, unknown })
    }

    pub fn fold(&self, text: &str) -> String {
        normalize::fold(text, self.folding)
    }

    pub fn encode(&self, text: &str, ids: &mut Vec<u32>) -> Result<()> {
        self.added.split(&self.fold(text), |part| {
            match part {
                MarkedPart::Marker(id, _) => ids.push(id),
                MarkedPart::Text(text, _) => {
                    for run in text.split_whitespace() {
                        self.encode_run(run, ids);
                    }
                }
            }
            Ok(())
        })
    }

    /// Each punctuation mark is a word of its own.
    fn encode_run(&self, run: &str, ids: &mut Vec<u32>) {
        let is_mark = |c: char| if c.is_ascii() { c.is_ascii_punctuation() } else { c.is_punctuation() };
        let mut start = 0;
        for (at, mark) in run.match_indices(is_mark) {
            self.encode_word(&run[start..at], ids);
            self.encode_word(mark, ids);
            start = at + mark.len();
        }
        self.encode_word(&run[start..], ids);
    }

    fn encode_word(&self, word: &str, ids: &mut Vec<u32>) {
        let before = ids.len();
        if word.chars().nth(LONGEST_WORD).is_some() || self.cover(word, ids).is_none() {
            ids.truncate(before);
            ids.extend(self.unknown);
        }
    }

    fn cover(&self, mut rest: &str, ids: &mut Vec<u32>) -> Option<()> {
        let mut pieces = &self.starts;
        while !rest.is_empty() {
            let mut ends = rest.char_indices().rev().map(|(at, c)| at + c.len_utf8());
            let (id, end) = ends.find_map(|end| Some((*pieces.get(&rest[..end])?, end)))?;
            ids.push(id);
            rest = &rest[end..];
            pieces = &self.continuations;
        }
        Some(())
    }
}
