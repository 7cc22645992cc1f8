//! Reads `tokenizer.model`: the few fields of SentencePiece's protocol buffer that GGUF keeps.

use std::path::Path;

use super::{Prefix, TokenKind, TokenTable, TokenizerScheme, files};
use crate::{Error, Result};

const BPE: u64 = 2;

// The numbers of the trainer's fields.
const MODEL_TYPE: u64 = 3;
const WHITESPACE_AS_SUFFIX: u64 = 24;
// And of the normalizer's, each of which is true if it is absent.
const ADD_DUMMY_PREFIX: u64 = 3;
const REMOVE_EXTRA_WHITESPACES: u64 = 4;
const ESCAPE_WHITESPACES: u64 = 5;

enum ProtoField<'a> {
    Integer(u64),
    Float(f32),
    Bytes(&'a [u8]),
    Other,
}

fn varint(input: &mut &[u8]) -> Option<u64> {
    let length = input.iter().take(10).position(|byte| byte & 0x80 == 0)? + 1;
    let digits = input.split_off(..length)?;
    Some(digits.iter().rev().fold(0, |sum, byte| sum << 7 | u64::from(byte & 0x7f)))
}

/// A message's fields with their numbers, or `None` if it is malformed.
fn fields(mut input: &[u8]) -> Option<Vec<(u64, ProtoField<'_>)>> {
    let mut fields = Vec::new();
    while !input.is_empty() {
        let tag = varint(&mut input)?;
        let field = match tag & 7 {
            0 => ProtoField::Integer(varint(&mut input)?),
            1 => input.split_off(..8).map(|_| ProtoField::Other)?,
            2 => {
                let length = usize::try_from(varint(&mut input)?).ok()?;
                ProtoField::Bytes(input.split_off(..length)?)
            }
            5 => ProtoField::Float(f32::from_le_bytes(input.split_off(..4)?.try_into().ok()?)),
            _ => return None,
        };
        fields.push((tag >> 3, field));
    }
    Some(fields)
}

fn integer(fields: &[(u64, ProtoField)], number: u64) -> Option<u64> {
    fields.iter().find_map(|field| match *field {
        (own, ProtoField::Integer(value)) if own == number => Some(value),
        _ => None,
    })
}

#[derive(Default)]
pub(super) struct SentencePieceModel {
    pieces: Vec<(String, TokenKind, f32)>,
    is_bpe: bool,
    rewrites_characters: bool,
    omits_prefix: bool,
    /// A space ends a piece, or is not spelled `▁`.
    has_odd_spaces: bool,
    pub collapses_spaces: bool,
}

fn piece(message: &[u8]) -> Option<(String, TokenKind, f32)> {
    let mut text = None;
    let mut kind = TokenKind::Normal;
    let mut score = 0.0;
    for field in fields(message)? {
        match field {
            (1, ProtoField::Bytes(bytes)) => text = Some(str::from_utf8(bytes).ok()?.to_owned()),
            (2, ProtoField::Float(value)) => score = value,
            (3, ProtoField::Integer(code)) => kind = TokenKind::from_code(code),
            _ => {}
        }
    }
    // Other converters write SentencePiece's own user-defined pieces as normal ones.
    Some((text?, if kind == TokenKind::UserDefined { TokenKind::Normal } else { kind }, score))
}

fn parse(bytes: &[u8]) -> Option<SentencePieceModel> {
    let mut model = SentencePieceModel::default();
    for field in fields(bytes)? {
        match field {
            (1, ProtoField::Bytes(message)) => model.pieces.push(piece(message)?),
            (2, ProtoField::Bytes(trainer)) => {
                let trainer = fields(trainer)?;
                model.is_bpe = integer(&trainer, MODEL_TYPE) == Some(BPE);
                model.has_odd_spaces |= integer(&trainer, WHITESPACE_AS_SUFFIX) == Some(1);
            }
            (3, ProtoField::Bytes(normalizer)) => {
                let normalizer = fields(normalizer)?;
                model.rewrites_characters =
                    normalizer.iter().any(|f| matches!(f, (2, ProtoField::Bytes([_, ..]))));
                model.omits_prefix = integer(&normalizer, ADD_DUMMY_PREFIX) == Some(0);
                model.collapses_spaces = integer(&normalizer, REMOVE_EXTRA_WHITESPACES) != Some(0);
                model.has_odd_spaces |= integer(&normalizer, ESCAPE_WHITESPACES) == Some(0);
            }
            _ => {}
        }
    }
    (!model.pieces.is_empty()).then_some(model)
}

impl SentencePieceModel {
    pub fn parse(path: &Path, bytes: &[u8]) -> Result<Self> {
        let model = parse(bytes).ok_or_else(|| files::damaged(path, "it is not a SentencePiece model"))?;
        let rules = if !model.is_bpe {
            "a model other than BPE"
        } else if model.rewrites_characters {
            "a table that rewrites characters"
        } else if model.has_odd_spaces {
            "`treat_whitespace_as_suffix`, or no `escape_whitespaces`"
        } else {
            return Ok(model);
        };
        Err(Error::UnknownRules { path: path.to_owned(), part: "model", rules: rules.to_owned() })
    }

    pub fn table(self, rows: usize) -> Result<TokenTable> {
        let prefix = if self.omits_prefix { Prefix::Never } else { Prefix::EveryPart };
        let mut table = TokenTable::new(TokenizerScheme::SentencePiece(prefix), rows);
        for (id, (text, kind, score)) in self.pieces.into_iter().enumerate() {
            table.put_base(id, text, kind, score)?;
        }
        Ok(table)
    }
}
