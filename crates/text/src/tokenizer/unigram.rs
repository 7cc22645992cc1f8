//! SentencePiece's unigram model, as XLM-R has it: each word is cut into the pieces whose scores have the highest sum.
//!
//! The `tokenizers` crate has this search too, but its model takes over 200 MB for XLM-R's pieces.

use std::collections::HashMap;

use super::character_map::CharacterMap;
use crate::Result;
use crate::alphabet::SPACE;
use crate::vocab::{TokenKind, TokenTable};

/// How far below every piece an unknown character scores.
const UNKNOWN_PENALTY: f64 = 10.0;
/// In bytes. SentencePiece's own pieces have at most 16 characters, and the search takes time in step with this.
const LONGEST_PIECE: usize = 256;

pub(super) struct Unigram {
    map: Option<CharacterMap>,
    /// Each piece's id and score.
    pieces: HashMap<String, (u32, f32)>,
    longest: usize,
    unknown: Option<u32>,
    unknown_score: f64,
}

/// The last piece in the best cut of a word's start.
#[derive(Clone, Copy)]
struct LastPiece {
    total: f64,
    start: usize,
    /// `None` for an unknown character.
    id: Option<u32>,
}

impl Unigram {
    pub fn new(table: &TokenTable, unknown: Option<u32>) -> Result<Self> {
        let normal =
            || table.of_kind(&[TokenKind::Normal]).map(|(piece, id)| (piece, id, table.scores[id as usize]));
        let lowest = normal().map(|(.., score)| score).fold(0.0, f32::min);
        Ok(Self {
            map: CharacterMap::new(&table.character_map)?,
            pieces: normal().map(|(piece, id, score)| (piece.to_owned(), (id, score))).collect(),
            longest: normal().map(|(piece, ..)| piece.len()).max().unwrap_or(0).min(LONGEST_PIECE),
            unknown,
            unknown_score: f64::from(lowest) - UNKNOWN_PENALTY,
        })
    }

    pub fn normalize(&self, text: &str) -> String {
        self.map.as_ref().map_or_else(|| text.to_owned(), |map| map.apply(text))
    }

    pub fn encode(&self, text: &str, ids: &mut Vec<u32>) {
        for word in self.normalize(text).split_whitespace() {
            self.encode_word(&format!("{SPACE}{}", word.strip_prefix(SPACE).unwrap_or(word)), ids);
        }
    }

    fn encode_word(&self, word: &str, ids: &mut Vec<u32>) {
        let best = self.best_cuts(word);
        let mut backwards = Vec::new();
        let mut end = word.len();
        while let Some(piece) = best[end] {
            backwards.push(piece.id);
            end = piece.start;
        }
        // A run of unknown characters is one token.
        backwards.dedup_by(|a, b| a.is_none() && b.is_none());
        ids.extend(backwards.into_iter().rev().filter_map(|id| id.or(self.unknown)));
    }

    /// Viterbi's search, by the byte at which a cut ends. In a tie, the longer last piece wins.
    fn best_cuts(&self, word: &str) -> Vec<Option<LastPiece>> {
        let mut best: Vec<Option<LastPiece>> = vec![None; word.len() + 1];
        for (start, first) in word.char_indices() {
            let before = best[start].map_or(0.0, |piece| piece.total);
            let mut offer = |length: usize, id, score: f64| {
                let total = before + score;
                let held = &mut best[start + length];
                if held.is_none_or(|held| total > held.total) {
                    *held = Some(LastPiece { total, start, id });
                }
            };
            let rest = &word[start..];
            if !self.pieces.contains_key(&rest[..first.len_utf8()]) {
                offer(first.len_utf8(), None, self.unknown_score);
            }
            for length in 1..=self.longest.min(rest.len()) {
                if let Some(&(id, score)) = rest.get(..length).and_then(|piece| self.pieces.get(piece)) {
                    offer(length, Some(id), score.into());
                }
            }
        }
        best
    }
}
