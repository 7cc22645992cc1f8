//! The kinds of tokenizer, and the keys that tell them apart.

use hf2q_formats::gguf::Metadata;

use super::keys;
use super::reader::{KeyReader, invalid};
use crate::alphabet::SPACE;
use crate::split::Rules;
use crate::{Error, Result};

/// No reader uses `pre` with WordPiece. This is what other converters write for BERT's vocabulary.
const WORDPIECE_PRE: &str = "jina-v2-en";
/// With one of these, a vocabulary is Gemma's whatever its `model` says. Ollama's says `llama`.
const GEMMA_PRES: [&str; 2] = ["gemma4", "granite-embed-multi-311m"];
/// Llama 3's first files do not name their rules. These tokens show that a vocabulary is that one.
const LLAMA3_TOKENS: [(usize, &str); 2] = [(128_000, "<|begin_of_text|>"), (128_009, "<|eot_id|>")];

#[derive(Clone, Copy)]
pub(crate) enum TokenizerScheme {
    ByteLevel(&'static Rules),
    SentencePiece(Prefix),
    /// Gemma's: SentencePiece's spelling, merged by rank, with no space put in front.
    Characters,
    WordPiece(Folding),
    /// XLM-R's: words end at white space, and each gets a space in front.
    Unigram,
}

/// What any scheme may do to text before it is cut, in this order.
#[derive(Clone, Copy, Default)]
pub(crate) struct Normalizer {
    /// Never set for WordPiece, whose `Folding` does it.
    pub lowercase: bool,
    /// Unicode's composed form, NFC.
    pub composes: bool,
}

/// What WordPiece does to letters.
#[derive(Clone, Copy)]
pub(crate) struct Folding {
    pub lowercase: bool,
    /// By default, accents go when case does.
    pub strip_accents: Option<bool>,
    /// Each ideograph is a word of its own.
    pub splits_ideographs: bool,
}

impl Default for Folding {
    fn default() -> Self {
        Self { lowercase: true, strip_accents: None, splits_ideographs: true }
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

fn rules(name: Option<&str>, tokens: &[String]) -> Result<&'static Rules> {
    let has = |&(id, token): &(usize, &str)| tokens.get(id).is_some_and(|own| own == token);
    let name = match name {
        None | Some("default") if LLAMA3_TOKENS.iter().all(has) => "llama-bpe",
        None | Some("default") => return Err(Error::NoRules),
        Some(name) => name,
    };
    Rules::named(name).ok_or_else(|| Error::Rules(name.to_owned()))
}

impl TokenizerScheme {
    pub(super) fn needs_merges(self) -> bool {
        matches!(self, Self::ByteLevel(_) | Self::Characters)
    }

    /// Whether a word that is in the vocabulary is one token, in a file that does not say.
    pub(super) fn ignores_merges(self) -> bool {
        matches!(self, Self::ByteLevel(rules) if rules.ignores_merges)
    }

    fn composes(self) -> bool {
        matches!(self, Self::ByteLevel(rules) if rules.composes)
    }

    pub(super) fn read(reader: &mut KeyReader, model: &str, tokens: &[String]) -> Result<Self> {
        let pre = reader.text(keys::PRE)?;
        // Converters copy these two from any checkpoint, but they mean something only to SentencePiece.
        let adds_space = reader.flag(keys::ADD_SPACE)?;
        let unknown =
            |name| invalid(keys::PREPEND_SCHEME, format!("is `{name}`, not `never`, `first` or `always`"));
        let prefix = reader.text(keys::PREPEND_SCHEME)?;
        let prefix = prefix.map(|name| Prefix::named(name).ok_or_else(|| unknown(name))).transpose()?;

        let is_gemma = pre.is_some_and(|name| GEMMA_PRES.contains(&name));
        let scheme = match model {
            "gemma4" => Self::Characters,
            "gpt2" | "llama" if is_gemma => Self::Characters,
            "gpt2" => Self::ByteLevel(rules(pre, tokens)?),
            "llama" if adds_space == Some(false) => Self::SentencePiece(Prefix::Never),
            "llama" => Self::SentencePiece(prefix.unwrap_or(Prefix::EveryPart)),
            "t5" if adds_space == Some(false) => return Err(Error::Key(keys::ADD_SPACE.to_owned())),
            "t5" => Self::Unigram,
            "bert" => Self::WordPiece(Folding {
                lowercase: reader.flag(keys::LOWERCASE)?.unwrap_or(true),
                strip_accents: reader.flag(keys::STRIP_ACCENTS)?,
                splits_ideographs: reader.flag(keys::SPLIT_IDEOGRAPHS)?.unwrap_or(true),
            }),
            other => {
                return Err(invalid(
                    keys::MODEL,
                    format!("is `{other}`, not `gpt2`, `llama`, `gemma4`, `bert` or `t5`"),
                ));
            }
        };
        let fixed = match scheme {
            Self::Characters => Some(Prefix::Never),
            Self::Unigram => Some(Prefix::EveryPartWithoutOne),
            _ => None,
        };
        if fixed.zip(prefix).is_some_and(|(fixed, prefix)| fixed != prefix) {
            return Err(Error::Key(keys::PREPEND_SCHEME.to_owned()));
        }
        Ok(scheme)
    }

    pub(super) fn write(self, metadata: &mut Metadata) {
        match self {
            Self::ByteLevel(rules) => {
                metadata.set(keys::MODEL, "gpt2");
                metadata.set(keys::PRE, rules.names[0]);
            }
            Self::SentencePiece(prefix) => {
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
            Self::Unigram => {
                metadata.set(keys::MODEL, "t5");
                metadata.set(keys::PRE, "default");
                metadata.set(keys::ADD_SPACE, true);
                metadata.set(keys::PREPEND_SCHEME, "always");
                metadata.set(keys::COLLAPSE_SPACES, true);
            }
            Self::WordPiece(Folding { lowercase, strip_accents, splits_ideographs }) => {
                metadata.set(keys::MODEL, "bert");
                metadata.set(keys::PRE, WORDPIECE_PRE);
                metadata.set(keys::LOWERCASE, lowercase);
                if let Some(strip_accents) = strip_accents {
                    metadata.set(keys::STRIP_ACCENTS, strip_accents);
                }
                if !splits_ideographs {
                    metadata.set(keys::SPLIT_IDEOGRAPHS, false);
                }
            }
        }
    }
}

impl Normalizer {
    pub(super) fn read(reader: &mut KeyReader, scheme: TokenizerScheme) -> Result<Self> {
        reader.require_off(keys::DNA_TAGS)?;
        let composes = reader.flag(keys::NFC)?.unwrap_or(scheme.composes());
        if matches!(scheme, TokenizerScheme::WordPiece(_)) {
            // WordPiece drops all white space anyway.
            reader.claim(keys::COLLAPSE_SPACES);
            return Ok(Self { lowercase: false, composes });
        }
        if matches!(scheme, TokenizerScheme::Unigram) {
            // llama.cpp's converter may fill it from a setting about decoding. The original always collapses spaces.
            reader.claim(keys::COLLAPSE_SPACES);
        } else {
            reader.require_off(keys::COLLAPSE_SPACES)?;
        }
        reader.require_off(keys::STRIP_ACCENTS)?;
        Ok(Self { lowercase: reader.flag(keys::LOWERCASE)?.unwrap_or(false), composes })
    }

    pub(super) fn write(self, scheme: TokenizerScheme, metadata: &mut Metadata) {
        if self.composes || scheme.composes() {
            metadata.set(keys::NFC, self.composes);
        }
        if self.lowercase {
            metadata.set(keys::LOWERCASE, true);
        }
    }
}
