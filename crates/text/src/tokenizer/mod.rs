//! Text to tokens and back, from a GGUF's metadata alone.
//! Invariant: a control token comes only from its spelling in a raw prompt or in a template's own text.

mod bpe;
mod character_map;
mod decode;
mod infill;
mod markers;
mod normalize;
mod repeats;
mod unigram;
mod wordpiece;
mod words;

use std::borrow::Cow;

use hf2q_formats::gguf::Metadata;

pub use self::decode::Detokenizer;

use self::markers::{MarkedPart, Markers};
use self::repeats::RepeatedWords;
use self::words::WordEncoder;
use crate::vocab::{self, Normalizer, Roles, TokenKind, TokenizerScheme};
use crate::{Chat, ChatTemplate, Error, Result};

const CONTROL: [TokenKind; 2] = [TokenKind::Control, TokenKind::Unknown];

pub struct Tokenizer {
    normalizer: Normalizer,
    words: WordEncoder,
    all_markers: Markers,
    control_markers: Markers,
    text_markers: Markers,
    /// The bytes of token `id` are `bytes[starts[id]..starts[id + 1]]`.
    bytes: Vec<u8>,
    starts: Vec<usize>,
    roles: Roles,
    unused_ids: Vec<u32>,
    banned_ids: Vec<u32>,
}

impl Tokenizer {
    /// Refuses, by its name, a key of the tokenizer that it cannot obey.
    pub fn from_metadata(metadata: &Metadata) -> Result<Self> {
        let (table, roles) = vocab::read(metadata)?;
        let words = WordEncoder::new(&table, roles.unknown)?;
        // WordPiece finds its added words by itself.
        let is_wordpiece = matches!(table.scheme, TokenizerScheme::WordPiece(_));
        let in_text: &[TokenKind] = if is_wordpiece { &[] } else { &[TokenKind::UserDefined] };
        let markers = |kinds: &[TokenKind]| Markers::new(table.of_kind(kinds), &table.edges);
        let mut bytes = Vec::new();
        let mut starts = vec![0];
        for (token, &kind) in table.tokens.iter().zip(&table.kinds) {
            bytes.extend(words.bytes(token, kind));
            starts.push(bytes.len());
        }
        let unused = table.of_kind(&[TokenKind::Unused]).map(|(_, id)| id);
        let unused_ids: Vec<u32> = unused.filter(|id| roles.ends.binary_search(id).is_err()).collect();
        let mut banned_ids = [&unused_ids[..], &roles.suppressed].concat();
        banned_ids.sort_unstable();
        banned_ids.dedup();
        Ok(Self {
            normalizer: table.normalizer,
            words,
            all_markers: markers(&[&CONTROL, in_text].concat())?,
            control_markers: markers(&CONTROL)?,
            text_markers: markers(in_text)?,
            bytes,
            starts,
            roles,
            unused_ids,
            banned_ids,
        })
    }

    /// A raw prompt: control tokens are read, and BOS comes first, once, if the model wants it.
    /// No model continues a text in WordPiece or unigram pieces, so there the closing token comes too.
    pub fn encode_prompt(&self, text: &str) -> Result<Vec<u32>> {
        let mut ids = self.with_bos(self.encode_bare(text)?);
        if matches!(self.words, WordEncoder::WordPiece(_) | WordEncoder::Unigram(_)) {
            ids.extend(self.eos_to_add());
        }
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
            self.encode_marking(text, true, &self.all_markers, markers::unshield, |edge| edges.push(edge))?;
        let count = bare.len();
        let ids = self.with_bos(bare);
        for [_, tokens] in edges.iter_mut() {
            *tokens += ids.len() - count;
        }
        Ok((ids, edges))
    }

    /// A prompt whose continuation goes between two texts.
    pub fn encode_infill(&self, prefix: &str, suffix: &str) -> Result<Vec<u32>> {
        let [before, between, after] = self.roles.infill.ok_or(Error::NoInfill)?;
        let encode = |opening: u32, text: &str, closing: u32| {
            let text = self.all_markers.between(opening, text, closing);
            self.encode_marking(text, false, &self.all_markers, |text| text.into(), |_| {})
        };
        let prefix = encode(before, prefix, between)?;
        let suffix = encode(between, suffix, after)?;
        Ok(self.with_bos([&[before], &prefix[..], &[between], &suffix, &[after]].concat()))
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
        for (name, spelling) in &self.roles.variables {
            chat.set(name, spelling.as_str());
        }
        template.render_owned(chat)
    }

    pub fn bos_to_add(&self) -> Option<u32> {
        self.roles.bos_to_add
    }

    /// The token that closes a whole text, such as one to embed, if the model wants one.
    pub fn eos_to_add(&self) -> Option<u32> {
        self.roles.eos_to_add
    }

    /// The token between the two texts of a pair, after the one that closes the first, if the model wants one.
    pub fn separator_to_add(&self) -> Option<u32> {
        self.roles.separator_to_add
    }

    /// Whether a text that is too long loses its start, and not its end.
    pub fn truncates_left(&self) -> bool {
        self.roles.truncates_left
    }

    pub fn vocab_size(&self) -> usize {
        self.starts.len() - 1
    }

    /// The tokens with which the model ends its turn or its text.
    pub fn end_ids(&self) -> &[u32] {
        &self.roles.ends
    }

    /// Rows of the embedding that stand for no token.
    pub fn unused_ids(&self) -> &[u32] {
        &self.unused_ids
    }

    /// The ids that must never be sampled: the unused ones, and those that the model suppresses.
    pub fn banned_ids(&self) -> &[u32] {
        &self.banned_ids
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
            WordEncoder::WordPiece(pieces) => return letters(&pieces.fold(text)) == letters(returned),
            WordEncoder::Unigram(pieces) => {
                return letters(&pieces.normalize(&normalize::apply(text, self.normalizer)))
                    == letters(returned);
            }
            _ => {}
        }
        let [kept, returned] = [text, returned].map(|text| normalize::apply(text, self.normalizer));
        // A marker may absorb the spaces beside it, or get one after it.
        if self.text_markers.occur_in(text) { letters(&kept) == letters(&returned) } else { kept == returned }
    }

    fn with_bos(&self, mut ids: Vec<u32>) -> Vec<u32> {
        if let Some(bos) = self.bos_to_add().filter(|bos| ids.first() != Some(bos)) {
            ids.insert(0, bos);
        }
        ids
    }

    fn encode(&self, text: &str, markers: &Markers, restore: fn(&str) -> Cow<'_, str>) -> Result<Vec<u32>> {
        self.encode_marking(text, true, markers, restore, |_| {})
    }

    /// `starts_input` is false for a text that will follow other tokens.
    fn encode_marking(
        &self,
        text: &str,
        starts_input: bool,
        markers: &Markers,
        restore: fn(&str) -> Cow<'_, str>,
        mut edge: impl FnMut([usize; 2]),
    ) -> Result<Vec<u32>> {
        let mut ids = Vec::with_capacity(text.len() / 3);
        let mut repeats = RepeatedWords::for_text(text);
        markers.split(text, |part| match part {
            MarkedPart::Marker(id, place) => {
                edge([place.start, ids.len()]);
                ids.push(id);
                edge([place.end, ids.len()]);
                Ok(())
            }
            MarkedPart::Text(text, first) => {
                let text = restore(text);
                let text = normalize::apply(&text, self.normalizer);
                self.words.encode(&text, first && starts_input, &mut repeats, &mut ids)
            }
        })?;
        Ok(ids)
    }
}
