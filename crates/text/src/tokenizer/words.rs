//! The text between markers, cut into words and then into tokens, in each scheme's way.

use std::collections::BTreeSet;

use super::bpe::{BpeMerger, BpeOptions, Pieces};
use super::repeats::RepeatedWords;
use super::unigram::Unigram;
use super::wordpiece::WordPiece;
use crate::Result;
use crate::alphabet::{self, SPACE};
use crate::split::{self, SplitPattern};
use crate::vocab::{Prefix, TokenKind, TokenTable, TokenizerScheme};

pub(super) enum WordEncoder {
    ByteLevel {
        merger: BpeMerger,
        patterns: Vec<SplitPattern>,
    },
    /// `joiners` are the characters that some piece has before a space. After any other, a space
    /// starts a word that can be merged by itself.
    SentencePiece {
        merger: BpeMerger,
        prefix: Prefix,
        joiners: BTreeSet<char>,
        ignores_merges: bool,
    },
    WordPiece(WordPiece),
    Unigram(Unigram),
}

impl WordEncoder {
    pub fn new(table: &TokenTable, unknown: Option<u32>) -> Result<Self> {
        let prefix = match table.scheme {
            TokenizerScheme::ByteLevel(rules) => {
                let options =
                    BpeOptions { whole_words: table.ignores_merges, byte_fallback: false, unknown: None };
                let merger = merger(table, &options)?;
                return Ok(Self::ByteLevel { merger, patterns: SplitPattern::compile(rules) });
            }
            TokenizerScheme::WordPiece(folding) => {
                return WordPiece::new(table, folding, unknown).map(Self::WordPiece);
            }
            TokenizerScheme::Unigram => return Unigram::new(table, unknown).map(Self::Unigram),
            TokenizerScheme::SentencePiece(prefix) => prefix,
            TokenizerScheme::Characters => Prefix::Never,
        };
        let unknown = unknown.map(|id| (table.tokens[id as usize].as_str(), id));
        let merger = merger(table, &BpeOptions { whole_words: false, byte_fallback: true, unknown })?;
        let mut joiners = BTreeSet::new();
        for (piece, _) in table.of_kind(&[TokenKind::Normal]) {
            joiners.extend(piece.match_indices(SPACE).filter_map(|(at, _)| piece[..at].chars().next_back()));
        }
        Ok(Self::SentencePiece { merger, prefix, joiners, ignores_merges: table.ignores_merges })
    }

    /// `first` says that `text` is the very start of the input.
    pub fn encode(
        &self,
        text: &str,
        first: bool,
        repeats: &mut RepeatedWords,
        ids: &mut Vec<u32>,
    ) -> Result<()> {
        match self {
            Self::ByteLevel { merger, patterns } => {
                let mut spelled = String::new();
                let mut result = Ok(());
                split::words(patterns, text, &mut |word| {
                    let merged = repeats.encode(word, ids, |ids| {
                        spelled.clear();
                        spelled.extend(word.bytes().map(alphabet::char_of));
                        merger.merge(&spelled, ids)
                    });
                    if let Err(error) = merged {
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
                        repeats.encode(&word, ids, |ids| merger.merge(&word, ids))?;
                        word.clear();
                    }
                    word.push(c);
                }
                merger.merge(&word, ids)
            }
            Self::WordPiece(pieces) => pieces.encode(text, ids),
            Self::Unigram(pieces) => {
                pieces.encode(text, ids);
                Ok(())
            }
        }
    }

    /// Whether a text's first token brings a space that the text did not have.
    pub fn prefixes_space(&self) -> bool {
        !matches!(self, Self::ByteLevel { .. } | Self::SentencePiece { prefix: Prefix::Never, .. })
    }

    /// What a token adds to the text.
    pub fn bytes(&self, token: &str, kind: TokenKind) -> Vec<u8> {
        match (kind, self) {
            (TokenKind::Control | TokenKind::Unknown | TokenKind::Unused, _) => Vec::new(),
            (TokenKind::UserDefined, Self::ByteLevel { .. } | Self::SentencePiece { .. }) => token.into(),
            (_, Self::ByteLevel { .. }) => alphabet::bytes_of(token).unwrap_or_else(|| token.into()),
            (TokenKind::Byte, _) => alphabet::fallback_byte(token).into_iter().collect(),
            _ => token.replace(SPACE, " ").into(),
        }
    }
}

fn merger(table: &TokenTable, options: &BpeOptions) -> Result<BpeMerger> {
    let pieces = Pieces::new(table.of_kind(&[TokenKind::Normal, TokenKind::Byte, TokenKind::UserDefined]));
    let merges = if table.merges.is_empty() && matches!(table.scheme, TokenizerScheme::SentencePiece(_)) {
        // Some converters give every piece the same score. Ids are then the best guide to the order.
        let mut scores = table.of_kind(&[TokenKind::Normal]).map(|(_, id)| table.scores[id as usize]);
        let first = scores.next();
        let flat = scores.all(|score| Some(score) == first);
        let score = |id: u32| if flat { -(id as f32) } else { table.scores[id as usize] };
        pieces.scored_merges(table.of_kind(&[TokenKind::Normal]).map(|(piece, id)| (piece, score(id))))
    } else {
        pieces.listed_merges(&table.merges)
    };
    BpeMerger::new(pieces, merges, options)
}
