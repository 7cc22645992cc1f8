//! The kinds of tokenizer, and the keys that tell them apart.

use hf2q_formats::gguf::Metadata;

use super::{invalid, keys};
use crate::split::Rules;
use crate::tokenizer::alphabet::SPACE;
use crate::{Error, Result};

/// No reader uses `pre` with WordPiece. This is what other converters write for BERT's vocabulary.
const WORDPIECE_PRE: &str = "jina-v2-en";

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
    /// Gemma's: SentencePiece's spelling, merged by rank, with no space put in front.
    Characters,
    WordPiece(Folding),
}

/// What WordPiece does to letters.
#[derive(Clone, Copy)]
pub(crate) struct Folding {
    pub lowercase: bool,
    /// By default, accents go when case does.
    pub strip_accents: Option<bool>,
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

    pub fn named(name: &str) -> Option<Self> {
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

impl Scheme {
    pub(super) fn needs_merges(self) -> bool {
        matches!(self, Self::ByteLevel { .. } | Self::Characters)
    }

    pub(super) fn read(metadata: &Metadata) -> Result<Self> {
        let flag = |key| keys::flag(metadata, key);
        match keys::text(metadata, keys::MODEL) {
            Some("gpt2") => {
                let name = keys::text(metadata, keys::PRE).ok_or_else(|| invalid(keys::PRE, "is missing"))?;
                let unknown =
                    || invalid(keys::PRE, format!("is `{name}`, not one of {}", Rules::main_names()));
                let rules = Rules::named(name).ok_or_else(unknown)?;
                Ok(Self::ByteLevel { rules, composes: flag(keys::NFC).unwrap_or(rules.composes) })
            }
            Some("llama") if flag(keys::ADD_SPACE) == Some(false) => {
                Ok(Self::SentencePiece { prefix: Prefix::Never })
            }
            Some("llama") => {
                let named = keys::text(metadata, keys::PREPEND_SCHEME).and_then(Prefix::named);
                Ok(Self::SentencePiece { prefix: named.unwrap_or(Prefix::EveryPart) })
            }
            Some("gemma4") => Ok(Self::Characters),
            Some("bert") => Ok(Self::WordPiece(Folding {
                lowercase: flag(keys::LOWERCASE).unwrap_or(true),
                strip_accents: flag(keys::STRIP_ACCENTS),
            })),
            None | Some("none" | "no_vocab") => Err(Error::NoTokenizer),
            Some(other) => {
                Err(invalid(keys::MODEL, format!("is `{other}`, not `gpt2`, `llama`, `gemma4` or `bert`")))
            }
        }
    }

    pub(super) fn write(self, metadata: &mut Metadata) {
        match self {
            Self::ByteLevel { rules, composes } => {
                metadata.set(keys::MODEL, "gpt2");
                metadata.set(keys::PRE, rules.names[0]);
                if composes || rules.composes {
                    metadata.set(keys::NFC, composes);
                }
            }
            Self::SentencePiece { prefix } => {
                metadata.set(keys::MODEL, "llama");
                metadata.set(keys::PRE, "default");
                metadata.set(keys::ADD_SPACE, prefix != Prefix::Never);
                if let Some(&(name, _)) = Prefix::NAMES.iter().find(|(_, known)| *known == prefix) {
                    metadata.set(keys::PREPEND_SCHEME, name);
                }
            }
            Self::Characters => {
                metadata.set(keys::MODEL, "gemma4");
                metadata.set(keys::ADD_SPACE, false);
            }
            Self::WordPiece(Folding { lowercase, strip_accents }) => {
                metadata.set(keys::MODEL, "bert");
                metadata.set(keys::PRE, WORDPIECE_PRE);
                metadata.set(keys::LOWERCASE, lowercase);
                if let Some(strip_accents) = strip_accents {
                    metadata.set(keys::STRIP_ACCENTS, strip_accents);
                }
            }
        }
    }
}
