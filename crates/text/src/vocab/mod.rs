//! A vocabulary as GGUF stores it, and its export from a checkpoint.
//! Invariant: a `Table` has a spelling, a kind and a score for every row of the embedding.

mod added;
mod base;
mod checkpoint;
mod entries;
mod export;
pub(crate) mod files;
mod generation;
mod json;
pub(crate) mod keys;
mod merges_file;
mod reader;
mod roles;
mod scheme;
mod sentencepiece;
mod special;
mod tekken;
mod templates;
mod tiktoken;
mod wordpiece;
mod wrappers;

use std::collections::BTreeSet;

use hf2q_formats::gguf::{Metadata, Value};

pub use self::export::{export, export_over};
pub(crate) use self::roles::Roles;
pub(crate) use self::scheme::{Folding, Normalizer, Prefix, TokenizerScheme};
pub(crate) use self::wordpiece::LONGEST_WORD;

use self::reader::{KeyReader, invalid};
pub use self::roles::has_infill_tokens;
use crate::alphabet::fallback_byte;
use crate::{Error, Result};

/// Sixteen times the largest published vocabulary.
const MAX_TOKENS: usize = 1 << 22;
/// In bytes. Deriving merges takes time quadratic in a token's length.
const MAX_TOKEN_LENGTH: usize = 4096;
/// The score that other converters give a row without a token.
const UNUSED_SCORE: f32 = -10000.0;

/// GGUF and SentencePiece number these alike.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum TokenKind {
    Normal = 1,
    Unknown,
    Control,
    /// Found by its spelling, like a control token, but part of the text.
    UserDefined,
    Unused,
    Byte,
}

impl TokenKind {
    fn from_code(code: u64) -> Self {
        let special = [Self::Unknown, Self::Control, Self::UserDefined, Self::Unused, Self::Byte];
        special.into_iter().find(|&kind| kind as u64 == code).unwrap_or(Self::Normal)
    }
}

pub(crate) struct TokenTable {
    pub scheme: TokenizerScheme,
    pub normalizer: Normalizer,
    /// A word that is in the vocabulary is one token, whatever the merges would make of it.
    pub ignores_merges: bool,
    pub tokens: Vec<String>,
    pub kinds: Vec<TokenKind>,
    pub scores: Vec<f32>,
    /// `left right`, the first to apply first.
    pub merges: Vec<String>,
    pub edges: Edges,
    /// A unigram model's table that rewrites characters, if it has one.
    pub character_map: Vec<u8>,
}

/// The added tokens that care about the text beside them.
#[derive(Clone, Default)]
pub(crate) struct Edges {
    /// These absorb the white space before them.
    pub lstrip: BTreeSet<u32>,
    /// These absorb the white space after them.
    pub rstrip: BTreeSet<u32>,
    /// These are not found inside a longer word.
    pub single_word: BTreeSet<u32>,
}

impl Edges {
    const KEYS: [&str; 3] = [keys::LSTRIP_IDS, keys::RSTRIP_IDS, keys::SINGLE_WORD_IDS];

    fn read(reader: &mut KeyReader, size: usize) -> Result<Self> {
        let mut read = |key| reader.ids(key, size).map(BTreeSet::from_iter);
        Ok(Self {
            lstrip: read(keys::LSTRIP_IDS)?,
            rstrip: read(keys::RSTRIP_IDS)?,
            single_word: read(keys::SINGLE_WORD_IDS)?,
        })
    }

    fn write(&self, metadata: &mut Metadata) {
        for (key, ids) in Self::KEYS.into_iter().zip([&self.lstrip, &self.rstrip, &self.single_word]) {
            if !ids.is_empty() {
                keys::set_ids(metadata, key, ids.iter().copied());
            }
        }
    }
}

/// A GGUF's vocabulary. Each of its tokenizer's keys is obeyed, or refused by name.
pub(crate) fn read(metadata: &Metadata) -> Result<(TokenTable, Roles)> {
    let mut reader = KeyReader::new(metadata);
    let table = TokenTable::read(&mut reader)?;
    let roles = Roles::read(&mut reader, &table)?;
    reader.finish()?;
    Ok((table, roles))
}

impl TokenTable {
    /// A table of unused rows.
    fn new(scheme: TokenizerScheme, rows: usize) -> Self {
        Self {
            scheme,
            normalizer: Normalizer::default(),
            ignores_merges: false,
            tokens: (0..rows).map(|id| format!("[PAD{id}]")).collect(),
            kinds: vec![TokenKind::Unused; rows],
            scores: vec![UNUSED_SCORE; rows],
            merges: Vec::new(),
            edges: Edges::default(),
            character_map: Vec::new(),
        }
    }

    fn put(&mut self, id: usize, token: String, kind: TokenKind, score: f32) {
        self.tokens[id] = token;
        self.kinds[id] = kind;
        self.scores[id] = score;
    }

    /// Puts a token of the base vocabulary, all of which the embedding must have rows for.
    fn put_base(&mut self, id: usize, token: String, kind: TokenKind, score: f32) -> Result<()> {
        let rows = self.tokens.len();
        if id >= rows {
            return Err(Error::TokenBeyondEmbedding { token, id, rows });
        }
        self.put(id, token, kind, score);
        Ok(())
    }

    fn id(&self, token: &str) -> Option<u32> {
        self.tokens.iter().position(|known| known == token).map(|id| id as u32)
    }

    pub fn of_kind<'t>(&'t self, kinds: &'t [TokenKind]) -> impl Iterator<Item = (&'t str, u32)> {
        let tokens = self.tokens.iter().map(String::as_str).zip(0..);
        tokens.filter(|&(_, id)| kinds.contains(&self.kinds[id as usize]))
    }

    fn read(reader: &mut KeyReader) -> Result<Self> {
        let model = reader.text(keys::MODEL)?.filter(|model| !["none", "no_vocab"].contains(model));
        let model = model.ok_or(Error::NoTokenizer)?;
        let tokens = reader.strings(keys::TOKENS)?.unwrap_or_default();
        let scheme = TokenizerScheme::read(reader, model, tokens)?;
        let size = tokens.len();
        if !(1..=MAX_TOKENS).contains(&size) {
            return Err(invalid(keys::TOKENS, format!("is not a list of 1 to {MAX_TOKENS} strings")));
        }
        if tokens.iter().any(|token| token.len() > MAX_TOKEN_LENGTH) {
            return Err(invalid(keys::TOKENS, format!("has a token of over {MAX_TOKEN_LENGTH} bytes")));
        }
        let codes = column(reader, keys::KINDS, Value::as_ints, TokenKind::Normal as i64, size)?;
        let merges = match reader.strings(keys::MERGES)? {
            None if scheme.needs_merges() => return Err(invalid(keys::MERGES, "is missing")),
            merges => merges.unwrap_or_default().to_vec(),
        };
        Ok(Self {
            scheme,
            normalizer: Normalizer::read(reader, scheme)?,
            ignores_merges: reader.flag(keys::IGNORE_MERGES)?.unwrap_or(scheme.ignores_merges()),
            tokens: tokens.to_vec(),
            kinds: tokens.iter().zip(codes).map(|(token, code)| true_kind(token, code, scheme)).collect(),
            scores: column(reader, keys::SCORES, Value::as_floats, 0.0, size)?,
            merges,
            edges: Edges::read(reader, size)?,
            character_map: character_map(reader, scheme)?,
        })
    }

    fn write(&self, metadata: &mut Metadata) {
        self.scheme.write(metadata);
        self.normalizer.write(self.scheme, metadata);
        if self.ignores_merges != self.scheme.ignores_merges() {
            metadata.set(keys::IGNORE_MERGES, self.ignores_merges);
        }
        if matches!(
            self.scheme,
            TokenizerScheme::SentencePiece(_) | TokenizerScheme::Characters | TokenizerScheme::Unigram
        ) {
            metadata.set(keys::SCORES, self.scores.clone());
        }
        metadata.set(keys::TOKENS, self.tokens.clone());
        metadata.set(keys::KINDS, self.kinds.iter().map(|&kind| kind as i32).collect::<Vec<_>>());
        if !self.merges.is_empty() || self.scheme.needs_merges() {
            metadata.set(keys::MERGES, self.merges.clone());
        }
        if !self.character_map.is_empty() {
            metadata.set(keys::CHARACTER_MAP, self.character_map.clone());
        }
        self.edges.write(metadata);
    }
}

fn character_map(reader: &mut KeyReader, scheme: TokenizerScheme) -> Result<Vec<u8>> {
    if !matches!(scheme, TokenizerScheme::Unigram) {
        reader.require_off(keys::CHARACTER_MAP)?;
        return Ok(Vec::new());
    }
    // Some converters write its bytes as signed.
    let numbers = reader.typed(keys::CHARACTER_MAP, "a list of bytes", Value::as_ints)?;
    Ok(numbers.into_iter().flatten().map(|number| number as u8).collect())
}

/// A token's kind, where other converters are known to get it wrong.
fn true_kind(token: &str, code: i64, scheme: TokenizerScheme) -> TokenKind {
    match TokenKind::from_code(code as u64) {
        TokenKind::Normal
            if matches!(scheme, TokenizerScheme::Characters) && fallback_byte(token).is_some() =>
        {
            TokenKind::Byte
        }
        TokenKind::UserDefined if roles::is_surely_control(token) => TokenKind::Control,
        kind => kind,
    }
}

/// An optional list with a value for each token. Values past the last token are left out, as in llama.cpp.
fn column<T: Clone>(
    reader: &mut KeyReader,
    key: &'static str,
    read: fn(&Value) -> Option<Vec<T>>,
    default: T,
    rows: usize,
) -> Result<Vec<T>> {
    let Some(mut list) = reader.typed(key, "a list of numbers", read)? else {
        return Ok(vec![default; rows]);
    };
    if list.len() < rows {
        return Err(invalid(key, format!("has {} numbers for {rows} tokens", list.len())));
    }
    list.truncate(rows);
    Ok(list)
}
