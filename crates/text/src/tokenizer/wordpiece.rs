//! BERT's tokenizer: each word is covered from the left with the longest pieces that match.

use std::collections::HashMap;

use unicode_categories::UnicodeCategories;

use super::alphabet::SPACE;
use super::markers::{Markers, Part};
use super::normalize;
use crate::Result;
use crate::vocab::{Folding, Kind, LONGEST_WORD, Table};

pub(super) struct WordPiece {
    folding: Folding,
    /// Added words, which are found after case and accents have gone.
    added: Markers,
    starts: HashMap<String, u32>,
    continuations: HashMap<String, u32>,
    unknown: Option<u32>,
}

impl WordPiece {
    pub fn new(table: &Table, folding: Folding, unknown: Option<u32>) -> Result<Self> {
        let (mut starts, mut continuations) = (HashMap::new(), HashMap::new());
        for (piece, id) in table.of_kind(&[Kind::Normal]) {
            match piece.strip_prefix(SPACE) {
                Some(start) if !start.is_empty() => starts.insert(start.to_owned(), id),
                _ => continuations.insert(piece.to_owned(), id),
            };
        }
        let added = table.of_kind(&[Kind::UserDefined]);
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
                Part::Marker(id, _) => ids.push(id),
                Part::Text(text, _) => text.split_whitespace().for_each(|run| self.encode_run(run, ids)),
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
            (rest, pieces) = (&rest[end..], &self.continuations);
        }
        Some(())
    }
}
