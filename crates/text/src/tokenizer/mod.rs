//! Text to tokens and back, from a GGUF's metadata alone.
//! Invariant: a control token comes only from its spelling in a raw prompt or in a template's own text.

pub(crate) mod alphabet;
mod bpe;
mod decode;
mod markers;
mod normalize;
mod wordpiece;
mod words;

use std::borrow::Cow;

use hf2q_formats::gguf::Metadata;

pub use self::decode::Detokenizer;
pub(crate) use self::markers::SHIELD;

use self::markers::{Markers, Part};
use self::words::Words;
use crate::vocab::{Kind, Scheme, Table, keys};
use crate::{Chat, ChatTemplate, Error, Result};

/// Control tokens that end a turn. Many files list only one of those that their model uses.
const END_SPELLINGS: [&str; 12] = [
    "</s>",
    "<end_of_turn>",
    "<eos>",
    "<turn|>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<|end|>",
    "<|eom_id|>",
    "<|eot_id|>",
    "<|im_end|>",
    "<｜end▁of▁sentence｜>",
    "[e~[",
];
/// Gemma writes this after its tool calls, and waits. It is not a control token.
const AWAITS_TOOLS: &str = "<|tool_response>";

/// What comes before the prefix, the suffix and the middle, in the families that fill in code.
const INFILL_SPELLINGS: [[&str; 3]; 3] = [
    ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"],
    ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"],
    ["<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"],
];

const CONTROL: [Kind; 2] = [Kind::Control, Kind::Unknown];

pub struct Tokenizer {
    words: Words,
    all_markers: Markers,
    control_markers: Markers,
    text_markers: Markers,
    /// The bytes of token `id` are `bytes[starts[id]..starts[id + 1]]`.
    bytes: Vec<u8>,
    starts: Vec<usize>,
    bos_to_add: Option<u32>,
    eos_to_add: Option<u32>,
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

        let unknown = id(keys::UNKNOWN).or(table.of_kind(&[Kind::Unknown]).next().map(|(_, id)| id));
        let words = Words::new(&table, unknown)?;
        let wordpiece = matches!(table.scheme, Scheme::WordPiece(_));
        let adds_bos = !matches!(table.scheme, Scheme::ByteLevel { rules, .. } if !rules.adds_bos);
        // Older files of BERT name its two wrappers by other keys.
        let wrapper = |key, older_key, flag, default| {
            let id = id(key).or(id(older_key).filter(|_| wordpiece));
            id.filter(|_| keys::flag(metadata, flag).unwrap_or(default))
        };
        // WordPiece finds its added words by itself.
        let in_text: &[Kind] = if wordpiece { &[] } else { &[Kind::UserDefined] };
        let markers = |kinds: &[Kind]| Markers::new(table.of_kind(kinds), &table.edges);
        let (control_markers, text_markers) = (markers(&CONTROL)?, markers(in_text)?);
        let (mut bytes, mut starts) = (Vec::new(), vec![0]);
        for (token, &kind) in table.tokens.iter().zip(&table.kinds) {
            bytes.extend(words.bytes(token, kind));
            starts.push(bytes.len());
        }
        let mut end_ids: Vec<_> =
            [keys::EOS, keys::END_OF_TURN, keys::END_OF_MESSAGE].map(id).into_iter().flatten().collect();
        end_ids.extend(keys::ids(metadata, keys::END_IDS).into_iter().filter(exists));
        end_ids.extend(END_SPELLINGS.iter().filter_map(|text| control_markers.id(text)));
        end_ids.extend(text_markers.id(AWAITS_TOOLS));
        end_ids.sort_unstable();
        end_ids.dedup();
        Ok(Self {
            words,
            all_markers: markers(&[&CONTROL, in_text].concat())?,
            control_markers,
            text_markers,
            bytes,
            starts,
            bos_to_add: wrapper(keys::BOS, keys::CLASS, keys::ADD_BOS, adds_bos),
            eos_to_add: wrapper(keys::EOS, keys::SEPARATOR, keys::ADD_EOS, wordpiece),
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
    /// No model continues a text in WordPiece, so there the closing token comes too.
    pub fn encode_prompt(&self, text: &str) -> Result<Vec<u32>> {
        let mut ids = self.with_bos(self.encode_bare(text)?);
        ids.extend(self.eos_to_add.filter(|_| matches!(self.words, Words::WordPiece(_))));
        Ok(ids)
    }

    /// Control tokens are read, and nothing is added.
    pub fn encode_bare(&self, text: &str) -> Result<Vec<u32>> {
        self.encode(text, &self.all_markers, |text| text.into())
    }

    /// Text as text: no control token is read, and no BOS is added.
    pub fn encode_plain(&self, text: &str) -> Result<Vec<u32>> {
        self.encode(text, &self.text_markers, |text| text.into())
    }

    /// A conversation. Only the template's own markers become control tokens.
    pub fn encode_chat(&self, template: &ChatTemplate, chat: &Chat) -> Result<Vec<u32>> {
        Ok(self.encode_shielded(&self.render_shielded(template, chat)?)?.0)
    }

    /// Also gives, for each edge of a marker, its offset in the text and the number of tokens before it.
    pub(crate) fn encode_shielded(&self, text: &str) -> Result<(Vec<u32>, Vec<[usize; 2]>)> {
        let mut edges = Vec::new();
        let bare =
            self.encode_marking(text, &self.all_markers, markers::unshield, |edge| edges.push(edge))?;
        let (count, ids) = (bare.len(), self.with_bos(bare));
        edges.iter_mut().for_each(|[_, tokens]| *tokens += ids.len() - count);
        Ok((ids, edges))
    }

    /// A prompt whose continuation goes between two texts.
    pub fn encode_infill(&self, prefix: &str, suffix: &str) -> Result<Vec<u32>> {
        let known = |spellings: &&[&str; 3]| spellings.iter().all(|text| self.marker_id(text).is_some());
        let [before, between, after] = INFILL_SPELLINGS.iter().find(known).ok_or(Error::NoInfill)?;
        self.encode_prompt(&format!("{before}{prefix}{between}{suffix}{after}"))
    }

    pub(crate) fn shield(&self, text: &str) -> String {
        self.control_markers.shield(text)
    }

    /// The text that `encode_chat` tokenizes.
    pub fn render_chat(&self, template: &ChatTemplate, chat: &Chat) -> Result<String> {
        Ok(markers::unshield(&self.render_shielded(template, chat)?).into_owned())
    }

    pub(crate) fn render_shielded(&self, template: &ChatTemplate, chat: &Chat) -> Result<String> {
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

    /// The token that closes a whole text, such as one to embed, if the model wants one.
    pub fn eos_to_add(&self) -> Option<u32> {
        self.eos_to_add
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

    /// The control token or added token with exactly this spelling.
    pub fn marker_id(&self, spelling: &str) -> Option<u32> {
        self.all_markers.id(spelling)
    }

    /// Each control token's spelling and id.
    pub fn controls(&self) -> impl Iterator<Item = (&str, u32)> {
        self.control_markers.all()
    }

    /// As [`Tokenizer::bytes`], but a control token is spelled out.
    pub fn spelling(&self, id: u32) -> &[u8] {
        match self.bytes(id) {
            [] => {
                self.controls().find(|(_, control)| *control == id).map_or(&[], |(text, _)| text.as_bytes())
            }
            bytes => bytes,
        }
    }

    /// What a token adds to the text: nothing for a control token or an id out of range.
    pub fn bytes(&self, id: u32) -> &[u8] {
        match self.starts.get(id as usize..) {
            Some(&[start, end, ..]) => &self.bytes[start..end],
            _ => &[],
        }
    }

    /// Whether `returned` is all that the tokens of `text` can keep of it.
    pub(crate) fn is_kept(&self, text: &str, returned: &str) -> bool {
        let letters = |text: &str| text.split_whitespace().collect::<String>();
        match &self.words {
            Words::WordPiece(pieces) => letters(&pieces.fold(text)) == letters(returned),
            // A marker may absorb the spaces beside it, or get one after it.
            _ if self.text_markers.occur_in(text) => letters(text) == letters(returned),
            _ => text == returned,
        }
    }

    fn with_bos(&self, mut ids: Vec<u32>) -> Vec<u32> {
        if let Some(bos) = self.bos_to_add.filter(|bos| ids.first() != Some(bos)) {
            ids.insert(0, bos);
        }
        ids
    }

    fn encode(&self, text: &str, markers: &Markers, restore: fn(&str) -> Cow<'_, str>) -> Result<Vec<u32>> {
        self.encode_marking(text, markers, restore, |_| {})
    }

    fn encode_marking(
        &self,
        text: &str,
        markers: &Markers,
        restore: fn(&str) -> Cow<'_, str>,
        mut edge: impl FnMut([usize; 2]),
    ) -> Result<Vec<u32>> {
        let mut ids = Vec::with_capacity(text.len() / 3);
        markers.split(text, |part| match part {
            Part::Marker(id, place) => {
                edge([place.start, ids.len()]);
                ids.push(id);
                edge([place.end, ids.len()]);
                Ok(())
            }
            Part::Text(text, first) => self.words.encode(&restore(text), first, &mut ids),
        })?;
        Ok(ids)
    }
}
