//! Byte-pair merging of one word, by the `tokenizers` crate.

use std::cmp::Reverse;

use tokenizers::Model;
use tokenizers::models::bpe::{BPE, Vocab};

use crate::cancel::is_cancelled;
use crate::{Error, Result};

/// Merging takes about a hundred bytes of memory a character, so a longer word is merged in parts.
const LONGEST_WORD: usize = 1 << 20;

pub(super) struct BpeMerger(BPE);

/// The pieces that merging may produce.
pub(super) struct Pieces(Vocab);

pub(super) struct BpeOptions<'a> {
    pub whole_words: bool,
    /// Spells a character that has no piece with `<0xNN>` pieces.
    pub byte_fallback: bool,
    /// Stands for what cannot be spelled at all. Without it, such a character is left out.
    pub unknown: Option<(&'a str, u32)>,
}

impl Pieces {
    pub fn new<'a>(pieces: impl Iterator<Item = (&'a str, u32)>) -> Self {
        Self(pieces.map(|(text, id)| (text.to_owned(), id)).collect())
    }

    fn can_merge(&self, left: &str, right: &str) -> bool {
        self.0.contains_key(left) && self.0.contains_key(right)
    }

    /// Reads `left right` lines. One that names or makes an absent piece could never apply.
    pub fn listed_merges(&self, lines: &[String]) -> Vec<(String, String)> {
        let mut joined = String::new();
        let pairs = lines.iter().filter_map(|line| line.split_once(' ')).filter(|&(left, right)| {
            joined.clear();
            joined.extend([left, right]);
            self.can_merge(left, right) && self.0.contains_key(&joined)
        });
        pairs.map(|(left, right)| (left.to_owned(), right.to_owned())).collect()
    }

    /// SentencePiece joins the two neighbours that make the piece of highest score, which is a
    /// merge for every way to cut a piece in two. Among equal scores it works from the left, so
    /// there the longer left part goes first.
    pub fn scored_merges<'a>(&self, pieces: impl Iterator<Item = (&'a str, f32)>) -> Vec<(String, String)> {
        let mut merges = Vec::new();
        for (piece, score) in pieces {
            let cuts = piece.char_indices().skip(1).map(|(at, _)| piece.split_at(at));
            merges.extend(cuts.filter(|(left, right)| self.can_merge(left, right)).map(|cut| (score, cut)));
        }
        let lengths = |(left, right): (&str, &str)| Reverse((left.chars().count(), right.chars().count()));
        merges.sort_by(|a, b| b.0.total_cmp(&a.0).then_with(|| lengths(a.1).cmp(&lengths(b.1))));
        merges.into_iter().map(|(_, (left, right))| (left.to_owned(), right.to_owned())).collect()
    }
}

impl BpeMerger {
    pub fn new(
        Pieces(mut pieces): Pieces,
        merges: Vec<(String, String)>,
        options: &BpeOptions,
    ) -> Result<Self> {
        let mut builder =
            BPE::builder().ignore_merges(options.whole_words).byte_fallback(options.byte_fallback);
        if let Some((text, id)) = options.unknown {
            pieces.insert(text.to_owned(), id);
            builder = builder.unk_token(text.to_owned()).fuse_unk(true);
        }
        builder.vocab_and_merges(pieces, merges).build().map(Self).map_err(failed)
    }

    pub fn id(&self, piece: &str) -> Option<u32> {
        self.0.token_to_id(piece)
    }

    pub fn merge(&self, mut word: &str, ids: &mut Vec<u32>) -> Result<()> {
        while !word.is_empty() {
            if is_cancelled() {
                return Err(Error::Cancelled);
            }
            let (part, rest) = word.split_at(word.floor_char_boundary(LONGEST_WORD));
            ids.extend(self.0.tokenize(part).map_err(failed)?.iter().map(|token| token.id));
            word = rest;
        }
        Ok(())
    }
}

fn failed(error: tokenizers::Error) -> Error {
    Error::Tokenize(error.to_string())
}
