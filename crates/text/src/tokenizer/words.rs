//! The text between markers, cut into words and then into tokens, in each scheme's way.

use std::collections::BTreeSet;

use super::alphabet::{self, SPACE};
use super::bpe::{Merger, Options, Pieces};
use super::wordpiece::WordPiece;
use crate::Result;
use crate::split::{self, Pattern};
use crate::vocab::{Kind, Prefix, Scheme, Table};

pub(super) enum Words {
    ByteLevel {
        merger: Merger,
        patterns: Vec<Pattern>,
    },
    /// `joiners` are the characters that some piece has before a space. After any other, a space
    /// starts a word that can be merged by itself.
    SentencePiece {
        merger: Merger,
        prefix: Prefix,
        joiners: BTreeSet<char>,
        ignores_merges: bool,
    },
    WordPiece(WordPiece),
}

impl Words {
    pub fn new(table: &Table, unknown: Option<u32>) -> Result<Self> {
        let prefix = match table.scheme {
            Scheme::ByteLevel(rules) => {
                let options =
                    Options { whole_words: table.ignores_merges, byte_fallback: false, unknown: None };
                let merger = merger(table, &options)?;
                return Ok(Self::ByteLevel { merger, patterns: Pattern::compile(rules) });
            }
            Scheme::WordPiece(folding) => {
                return WordPiece::new(table, folding, unknown).map(Self::WordPiece);
            }
            Scheme::SentencePiece(prefix) => prefix,
            Scheme::Characters => Prefix::Never,
        };
        let unknown = unknown.map(|id| (table.tokens[id as usize].as_str(), id));
        let merger = merger(table, &Options { whole_words: false, byte_fallback: true, unknown })?;
        let mut joiners = BTreeSet::new();
        for (piece, _) in table.of_kind(&[Kind::Normal]) {
            joiners.extend(piece.match_indices(SPACE).filter_map(|(at, _)| piece[..at].chars().next_back()));
        }
        Ok(Self::SentencePiece { merger, prefix, joiners, ignores_merges: table.ignores_merges })
    }

    /// `first` says that `text` is the very start of the input.
    pub fn encode(&self, text: &str, first: bool, ids: &mut Vec<u32>) -> Result<()> {
        match self {
            Self::ByteLevel { merger, patterns } => {
                let (mut spelled, mut result) = (String::new(), Ok(()));
                split::words(patterns, text, &mut |word| {
                    spelled.clear();
                    spelled.extend(word.bytes().map(alphabet::char_of));
                    if let Err(error) = merger.merge(&spelled, ids) {
                        result = Err(error);
                    }
                });
                result
            }
            Self::SentencePiece { merger, prefix, joiners, ignores_merges } => {
                let mut word = String::from_iter(prefix.applies(text, first).then_some(SPACE));
                // This scheme's own tokenizer never cuts, so all of the text is its one word.
                if *ignores_merges && let Some(id) = merger.id(&(word.clone() + &text.replace(' ', "▁"))) {
                    ids.push(id);
                    return Ok(());
                }
                for c in text.chars().map(|c| if c == ' ' { SPACE } else { c }) {
                    if c == SPACE && !word.ends_with(|last| joiners.contains(&last)) {
                        merger.merge(&word, ids)?;
                        word.clear();
                    }
                    word.push(c);
                }
                merger.merge(&word, ids)
            }
            Self::WordPiece(pieces) => pieces.encode(text, ids),
        }
    }

    /// Whether a text's first token brings a space that the text did not have.
    pub fn prefixes_space(&self) -> bool {
        !matches!(self, Self::ByteLevel { .. } | Self::SentencePiece { prefix: Prefix::Never, .. })
    }

    /// What a token adds to the text.
    pub fn bytes(&self, token: &str, kind: Kind) -> Vec<u8> {
        match (kind, self) {
            (Kind::Control | Kind::Unknown | Kind::Unused, _) => Vec::new(),
            (Kind::UserDefined, Self::ByteLevel { .. } | Self::SentencePiece { .. }) => token.into(),
            (_, Self::ByteLevel { .. }) => alphabet::bytes_of(token).unwrap_or_else(|| token.into()),
            (Kind::Byte, _) => alphabet::fallback_byte(token).into_iter().collect(),
            _ => token.replace(SPACE, " ").into(),
        }
    }
}

fn merger(table: &Table, options: &Options) -> Result<Merger> {
    let pieces = Pieces::new(table.of_kind(&[Kind::Normal, Kind::Byte, Kind::UserDefined]));
    let merges = if table.merges.is_empty() && matches!(table.scheme, Scheme::SentencePiece(_)) {
        // Some converters give every piece the same score. Ids are then the best guide to the order.
        let mut scores = table.of_kind(&[Kind::Normal]).map(|(_, id)| table.scores[id as usize]);
        let first = scores.next();
        let flat = scores.all(|score| Some(score) == first);
        let score = |id: u32| if flat { -(id as f32) } else { table.scores[id as usize] };
        pieces.scored_merges(table.of_kind(&[Kind::Normal]).map(|(piece, id)| (piece, score(id))))
    } else {
        pieces.listed_merges(&table.merges)
    };
    Merger::new(pieces, merges, options)
}
