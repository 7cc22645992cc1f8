//! Text to tokens and back, from a GGUF's metadata alone.
//! Invariant: a control token comes only from its spelling in a raw prompt or in a template's own text.

pub(crate) mod alphabet;
mod bpe;
mod decode;
mod markers;

use std::borrow::Cow;

use hf2q_formats::gguf::Metadata;

pub use self::decode::Detokenizer;
pub(crate) use self::markers::SHIELD;

use self::alphabet::SPACE;
use self::bpe::{Merger, Options, Pieces};
use self::markers::{Markers, Part};
use crate::split::{self, Pattern};
use crate::vocab::{Kind, Prefix, Scheme, Table, keys};
use crate::{Chat, ChatTemplate, Result};

/// Control tokens that end a turn. Many files list only one of those that their model uses.
const END_SPELLINGS: [&str; 8] = [
    "</s>",
    "<end_of_turn>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<|end|>",
    "<|eom_id|>",
    "<|eot_id|>",
    "<|im_end|>",
];

enum Words {
    ByteLevel {
        patterns: Vec<Pattern>,
        composes: bool,
    },
    /// `apart` says that no piece has a space after a letter, so words can be merged one at a time.
    SentencePiece {
        prefix: Prefix,
        apart: bool,
    },
}

pub struct Tokenizer {
    words: Words,
    merger: Merger,
    all_markers: Markers,
    control_markers: Markers,
    text_markers: Markers,
    /// The bytes of token `id` are `bytes[starts[id]..starts[id + 1]]`.
    bytes: Vec<u8>,
    starts: Vec<usize>,
    bos_to_add: Option<u32>,
    bos_spelling: Option<String>,
    eos_spelling: Option<String>,
    end_ids: Vec<u32>,
    unused_ids: Vec<u32>,
}

impl Tokenizer {
    pub fn from_metadata(metadata: &Metadata) -> Result<Self> {
        let table = Table::read(metadata)?;
        let exists = |id: &u32| (*id as usize) < table.tokens.len();
        let id = |key| keys::id(metadata, key).filter(exists);
        let spelling = |key| id(key).map(|id| table.tokens[id as usize].clone());

        let (words, merger, adds_bos) = match table.scheme {
            Scheme::ByteLevel { rules, composes } => {
                let options = Options { whole_words: rules.whole_words, byte_fallback: false, unknown: None };
                let words = Words::ByteLevel { patterns: Pattern::compile(rules), composes };
                (words, merger(&table, &options)?, rules.adds_bos)
            }
            Scheme::SentencePiece { prefix } => {
                let named = id(keys::UNKNOWN).map(|id| (table.tokens[id as usize].as_str(), id));
                let unknown = named.or(table.of_kind(&[Kind::Unknown]).next());
                let options = Options { whole_words: false, byte_fallback: true, unknown };
                let mut pieces = table.of_kind(&[Kind::Normal]);
                let apart = pieces.all(|(piece, _)| !piece.trim_start_matches(SPACE).contains(SPACE));
                (Words::SentencePiece { prefix, apart }, merger(&table, &options)?, true)
            }
        };
        let (mut bytes, mut starts) = (Vec::new(), vec![0]);
        for (token, &kind) in table.tokens.iter().zip(&table.kinds) {
            bytes.extend(token_bytes(token, kind, &words));
            starts.push(bytes.len());
        }
        let control_markers = Markers::new(table.of_kind(&[Kind::Control, Kind::Unknown]))?;
        let mut end_ids: Vec<_> =
            [keys::EOS, keys::END_OF_TURN, keys::END_OF_MESSAGE].map(id).into_iter().flatten().collect();
        end_ids.extend(keys::ids(metadata, keys::END_IDS).into_iter().filter(exists));
        end_ids.extend(END_SPELLINGS.iter().filter_map(|text| control_markers.id(text)));
        end_ids.sort_unstable();
        end_ids.dedup();
        Ok(Self {
            words,
            merger,
            all_markers: Markers::new(table.of_kind(&[Kind::Control, Kind::Unknown, Kind::UserDefined]))?,
            control_markers,
            text_markers: Markers::new(table.of_kind(&[Kind::UserDefined]))?,
            bytes,
            starts,
            bos_to_add: id(keys::BOS).filter(|_| keys::flag(metadata, keys::ADD_BOS).unwrap_or(adds_bos)),
            bos_spelling: spelling(keys::BOS),
            eos_spelling: spelling(keys::EOS),
            unused_ids: table
                .of_kind(&[Kind::Unused])
                .map(|(_, id)| id)
                .filter(|id| !end_ids.contains(id))
                .collect(),
            end_ids,
        })
    }

    /// A raw prompt: control tokens are read, and BOS comes first, once, if the model wants it.
    pub fn encode_prompt(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.with_bos(self.encode(text, &self.all_markers, |text| text.into())?))
    }

    /// Text as text: no control token is read, and no BOS is added.
    pub fn encode_plain(&self, text: &str) -> Result<Vec<u32>> {
        self.encode(text, &self.text_markers, |text| text.into())
    }

    /// A conversation. Only the template's own markers become control tokens.
    pub fn encode_chat(&self, template: &ChatTemplate, chat: &Chat) -> Result<Vec<u32>> {
        let text = self.render_shielded(template, chat)?;
        Ok(self.with_bos(self.encode(&text, &self.all_markers, markers::unshield)?))
    }

    /// The text that `encode_chat` tokenizes.
    pub fn render_chat(&self, template: &ChatTemplate, chat: &Chat) -> Result<String> {
        Ok(markers::unshield(&self.render_shielded(template, chat)?).into_owned())
    }

    fn render_shielded(&self, template: &ChatTemplate, chat: &Chat) -> Result<String> {
        let mut chat = chat.map_strings(&|text| self.control_markers.shield(text));
        for (name, spelling) in [("bos_token", &self.bos_spelling), ("eos_token", &self.eos_spelling)] {
            if let Some(spelling) = spelling {
                chat.set(name, spelling.as_str());
            }
        }
        template.render(&chat)
    }

    pub fn bos_to_add(&self) -> Option<u32> {
        self.bos_to_add
    }

    pub fn vocab_size(&self) -> usize {
        self.starts.len() - 1
    }

    /// The tokens with which the model ends its turn or its text.
    pub fn end_ids(&self) -> &[u32] {
        &self.end_ids
    }

    /// Rows of the embedding that stand for no token, and must never be sampled.
    pub fn unused_ids(&self) -> &[u32] {
        &self.unused_ids
    }

    /// The control token with exactly this spelling.
    pub fn control_id(&self, spelling: &str) -> Option<u32> {
        self.control_markers.id(spelling)
    }

    /// What a token adds to the text: nothing for a control token or an id out of range.
    pub fn bytes(&self, id: u32) -> &[u8] {
        match self.starts.get(id as usize..) {
            Some(&[start, end, ..]) => &self.bytes[start..end],
            _ => &[],
        }
    }

    fn prefixes_space(&self) -> bool {
        matches!(self.words, Words::SentencePiece { prefix, .. } if prefix != Prefix::Never)
    }

    fn with_bos(&self, mut ids: Vec<u32>) -> Vec<u32> {
        if let Some(bos) = self.bos_to_add.filter(|bos| ids.first() != Some(bos)) {
            ids.insert(0, bos);
        }
        ids
    }

    fn encode(&self, text: &str, markers: &Markers, restore: fn(&str) -> Cow<'_, str>) -> Result<Vec<u32>> {
        let mut ids = Vec::with_capacity(text.len() / 3);
        markers.split(text, |part| match part {
            Part::Marker(id) => {
                ids.push(id);
                Ok(())
            }
            Part::Text(text, first) => match &self.words {
                Words::ByteLevel { patterns, composes } => {
                    self.encode_bytes(&restore(text), patterns, *composes, &mut ids)
                }
                Words::SentencePiece { prefix, apart } => {
                    let text = restore(text);
                    self.encode_pieces(&text, prefix.applies(&text, first), *apart, &mut ids)
                }
            },
        })?;
        Ok(ids)
    }

    fn encode_bytes(
        &self,
        text: &str,
        patterns: &[Pattern],
        composes: bool,
        ids: &mut Vec<u32>,
    ) -> Result<()> {
        let text = if composes && !text.is_ascii() { Cow::Owned(bpe::compose(text)) } else { text.into() };
        let (mut spelled, mut result) = (String::new(), Ok(()));
        split::words(patterns, &text, &mut |word| {
            spelled.clear();
            spelled.extend(word.bytes().map(alphabet::char_of));
            if let Err(error) = self.merger.merge(&spelled, ids) {
                result = Err(error);
            }
        });
        result
    }

    fn encode_pieces(&self, text: &str, prefix: bool, apart: bool, ids: &mut Vec<u32>) -> Result<()> {
        let mut word = String::new();
        for c in
            prefix.then_some(SPACE).into_iter().chain(text.chars().map(|c| if c == ' ' { SPACE } else { c }))
        {
            if apart && c == SPACE && !word.ends_with(SPACE) {
                self.merger.merge(&word, ids)?;
                word.clear();
            }
            word.push(c);
        }
        self.merger.merge(&word, ids)
    }
}

fn merger(table: &Table, options: &Options) -> Result<Merger> {
    let pieces = Pieces::new(table.of_kind(&[Kind::Normal, Kind::Byte, Kind::UserDefined]));
    let merges = if table.merges.is_empty() && options.byte_fallback {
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

fn token_bytes(token: &str, kind: Kind, words: &Words) -> Vec<u8> {
    match (kind, words) {
        (Kind::Control | Kind::Unknown | Kind::Unused, _) => Vec::new(),
        (Kind::UserDefined, _) => token.into(),
        (_, Words::ByteLevel { .. }) => alphabet::bytes_of(token).unwrap_or_else(|| token.into()),
        (Kind::Byte, Words::SentencePiece { .. }) => alphabet::fallback_byte(token).into_iter().collect(),
        (Kind::Normal, Words::SentencePiece { .. }) => token.replace(SPACE, " ").into(),
    }
}
