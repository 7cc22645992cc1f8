//! A vocabulary as GGUF stores it, and its export from a checkpoint.
//! Invariant: a `Table` has a spelling, a kind and a score for every row of the embedding.

mod checkpoint;
pub(crate) mod files;
mod json;
pub(crate) mod keys;
mod sentencepiece;

use hf2q_formats::gguf::{Metadata, Value};

pub use self::checkpoint::export;

use crate::split::Rules;
use crate::tokenizer::alphabet::SPACE;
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

/// Where a SentencePiece tokenizer puts a space before text. Markers cut a text into parts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Prefix {
    Never,
    EveryPart,
    EveryPartWithoutOne,
    FirstPartWithoutOne,
}

impl Prefix {
    const NAMES: [(&str, Self); 3] =
        [("never", Self::Never), ("always", Self::EveryPartWithoutOne), ("first", Self::FirstPartWithoutOne)];

    fn named(name: &str) -> Option<Self> {
        Self::NAMES.iter().find(|(known, _)| *known == name).map(|&(_, prefix)| prefix)
    }

    pub fn applies(self, part: &str, first: bool) -> bool {
        match self {
            Self::Never => false,
            Self::EveryPart => true,
            Self::EveryPartWithoutOne => !part.starts_with([' ', SPACE]),
            Self::FirstPartWithoutOne => first && !part.starts_with([' ', SPACE]),
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Scheme {
    /// `composes` says that text is first put in Unicode's composed form.
    ByteLevel {
        rules: &'static Rules,
        composes: bool,
    },
    SentencePiece {
        prefix: Prefix,
    },
}

pub(crate) struct Table {
    pub scheme: Scheme,
    pub tokens: Vec<String>,
    pub kinds: Vec<Kind>,
    pub scores: Vec<f32>,
    /// `left right`, the first to apply first.
    pub merges: Vec<String>,
}

fn invalid(key: &'static str, problem: impl Into<String>) -> Error {
    Error::Metadata { key, problem: problem.into() }
}

impl Scheme {
    fn read(metadata: &Metadata) -> Result<Self> {
        match keys::text(metadata, keys::MODEL) {
            Some("gpt2") => {
                let name = keys::text(metadata, keys::PRE).ok_or_else(|| invalid(keys::PRE, "is missing"))?;
                let unknown =
                    || invalid(keys::PRE, format!("is `{name}`, not one of {}", Rules::main_names()));
                let rules = Rules::named(name).ok_or_else(unknown)?;
                Ok(Self::ByteLevel {
                    rules,
                    composes: keys::flag(metadata, keys::NFC).unwrap_or(rules.composes),
                })
            }
            Some("llama") if keys::flag(metadata, keys::ADD_SPACE) == Some(false) => {
                Ok(Self::SentencePiece { prefix: Prefix::Never })
            }
            Some("llama") => {
                let named = keys::text(metadata, keys::PREPEND_SCHEME).and_then(Prefix::named);
                Ok(Self::SentencePiece { prefix: named.unwrap_or(Prefix::EveryPart) })
            }
            None | Some("none" | "no_vocab") => Err(Error::NoTokenizer),
            Some(other) => Err(invalid(keys::MODEL, format!("is `{other}`, not `gpt2` or `llama`"))),
        }
    }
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
        let merges = match (strings(keys::MERGES), scheme) {
            (None, Scheme::ByteLevel { .. }) => return Err(invalid(keys::MERGES, "is missing")),
            (merges, _) => merges.unwrap_or_default().to_vec(),
        };
        Ok(Self {
            scheme,
            tokens: tokens.to_vec(),
            kinds: kinds.into_iter().map(|code| Kind::from_code(code as u64)).collect(),
            scores: column(metadata, keys::SCORES, Value::as_floats, 0.0, tokens.len())?,
            merges,
        })
    }

    fn write(&self, metadata: &mut Metadata) {
        match self.scheme {
            Scheme::ByteLevel { rules, composes } => {
                metadata.set(keys::MODEL, "gpt2");
                metadata.set(keys::PRE, rules.names[0]);
                if composes || rules.composes {
                    metadata.set(keys::NFC, composes);
                }
            }
            Scheme::SentencePiece { prefix } => {
                metadata.set(keys::MODEL, "llama");
                metadata.set(keys::PRE, "default");
                metadata.set(keys::SCORES, self.scores.clone());
                metadata.set(keys::ADD_SPACE, prefix != Prefix::Never);
                if let Some(&(name, _)) = Prefix::NAMES.iter().find(|(_, known)| *known == prefix) {
                    metadata.set(keys::PREPEND_SCHEME, name);
                }
            }
        }
        metadata.set(keys::TOKENS, self.tokens.clone());
        metadata.set(keys::KINDS, self.kinds.iter().map(|&kind| kind as i32).collect::<Vec<_>>());
        if !self.merges.is_empty() || matches!(self.scheme, Scheme::ByteLevel { .. }) {
            metadata.set(keys::MERGES, self.merges.clone());
        }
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
