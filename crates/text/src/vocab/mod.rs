//! A vocabulary as GGUF stores it, and its export from a checkpoint.
//! Invariant: a `Table` has a spelling, a kind and a score for every row of the embedding.

mod checkpoint;
mod entries;
pub(crate) mod files;
mod json;
pub(crate) mod keys;
mod scheme;
mod sentencepiece;
mod special;
mod templates;
mod wordpiece;

use std::collections::BTreeSet;

use hf2q_formats::gguf::{Metadata, Value};

pub use self::checkpoint::export;
pub(crate) use self::scheme::{Folding, Prefix, Scheme};

use crate::{Error, Result};

/// Sixteen times the largest published vocabulary.
const MAX_TOKENS: usize = 1 << 22;
/// In bytes. Deriving merges takes time quadratic in a token's length.
const MAX_TOKEN_LENGTH: usize = 4096;
/// The score that other converters give a row without a token.
const UNUSED_SCORE: f32 = -10000.0;

/// GGUF and SentencePiece number these alike.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Normal = 1,
    Unknown,
    Control,
    /// Found by its spelling, like a control token, but part of the text.
    UserDefined,
    Unused,
    Byte,
}

impl Kind {
    fn from_code(code: u64) -> Self {
        let special = [Self::Unknown, Self::Control, Self::UserDefined, Self::Unused, Self::Byte];
        special.into_iter().find(|&kind| kind as u64 == code).unwrap_or(Self::Normal)
    }
}

pub(crate) struct Table {
    pub scheme: Scheme,
    pub tokens: Vec<String>,
    pub kinds: Vec<Kind>,
    pub scores: Vec<f32>,
    /// `left right`, the first to apply first.
    pub merges: Vec<String>,
    pub edges: Edges,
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

    fn read(metadata: &Metadata) -> Self {
        let [lstrip, rstrip, single_word] =
            Self::KEYS.map(|key| BTreeSet::from_iter(keys::ids(metadata, key)));
        Self { lstrip, rstrip, single_word }
    }

    fn write(&self, metadata: &mut Metadata) {
        for (key, ids) in Self::KEYS.into_iter().zip([&self.lstrip, &self.rstrip, &self.single_word]) {
            if !ids.is_empty() {
                keys::set_ids(metadata, key, ids.iter().copied());
            }
        }
    }
}

fn invalid(key: &'static str, problem: impl Into<String>) -> Error {
    Error::Metadata { key, problem: problem.into() }
}

impl Table {
    /// A table of unused rows.
    fn new(scheme: Scheme, rows: usize) -> Self {
        Self {
            scheme,
            tokens: (0..rows).map(|id| format!("[PAD{id}]")).collect(),
            kinds: vec![Kind::Unused; rows],
            scores: vec![UNUSED_SCORE; rows],
            merges: Vec::new(),
            edges: Edges::default(),
        }
    }

    fn put(&mut self, id: usize, token: String, kind: Kind, score: f32) {
        (self.tokens[id], self.kinds[id], self.scores[id]) = (token, kind, score);
    }

    fn id(&self, token: &str) -> Option<u32> {
        self.tokens.iter().position(|known| known == token).map(|id| id as u32)
    }

    pub fn of_kind<'t>(&'t self, kinds: &'t [Kind]) -> impl Iterator<Item = (&'t str, u32)> {
        let tokens = self.tokens.iter().map(String::as_str).zip(0..);
        tokens.filter(|&(_, id)| kinds.contains(&self.kinds[id as usize]))
    }

    pub fn read(metadata: &Metadata) -> Result<Self> {
        let scheme = Scheme::read(metadata)?;
        let strings = |key| metadata.get(key).and_then(Value::as_strings);
        let tokens = strings(keys::TOKENS).filter(|tokens| (1..=MAX_TOKENS).contains(&tokens.len()));
        let tokens = tokens
            .ok_or_else(|| invalid(keys::TOKENS, format!("is not a list of 1 to {MAX_TOKENS} strings")))?;
        if tokens.iter().any(|token| token.len() > MAX_TOKEN_LENGTH) {
            return Err(invalid(keys::TOKENS, format!("has a token of over {MAX_TOKEN_LENGTH} bytes")));
        }
        let kinds = column(metadata, keys::KINDS, Value::as_ints, Kind::Normal as i64, tokens.len())?;
        let merges = match strings(keys::MERGES) {
            None if scheme.needs_merges() => return Err(invalid(keys::MERGES, "is missing")),
            merges => merges.unwrap_or_default().to_vec(),
        };
        Ok(Self {
            scheme,
            tokens: tokens.to_vec(),
            kinds: kinds.into_iter().map(|code| Kind::from_code(code as u64)).collect(),
            scores: column(metadata, keys::SCORES, Value::as_floats, 0.0, tokens.len())?,
            merges,
            edges: Edges::read(metadata),
        })
    }

    fn write(&self, metadata: &mut Metadata) {
        self.scheme.write(metadata);
        if matches!(self.scheme, Scheme::SentencePiece { .. } | Scheme::Characters) {
            metadata.set(keys::SCORES, self.scores.clone());
        }
        metadata.set(keys::TOKENS, self.tokens.clone());
        metadata.set(keys::KINDS, self.kinds.iter().map(|&kind| kind as i32).collect::<Vec<_>>());
        if !self.merges.is_empty() || self.scheme.needs_merges() {
            metadata.set(keys::MERGES, self.merges.clone());
        }
        self.edges.write(metadata);
    }
}

/// An optional list with a value for each token.
fn column<T: Clone>(
    metadata: &Metadata,
    key: &'static str,
    read: fn(&Value) -> Option<Vec<T>>,
    default: T,
    rows: usize,
) -> Result<Vec<T>> {
    let Some(value) = metadata.get(key) else { return Ok(vec![default; rows]) };
    read(value)
        .filter(|list| list.len() == rows)
        .ok_or_else(|| invalid(key, format!("is not a list of {rows} numbers")))
}
