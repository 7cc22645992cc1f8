//! Reads a GGUF's tokenizer keys by type, and remembers which were asked for.
//! Invariant: a key that nothing claimed refuses the file, so no setting is ignored by oversight.

use hf2q_formats::gguf::{Metadata, Value};

use super::keys;
use crate::{Error, Result};

/// Other keys under `tokenizer.` hold templates, or copies of the checkpoint's files.
const CLAIMED_PREFIXES: [&str; 2] = ["tokenizer.ggml.", "tokenizer.hf2q."];

/// Keys of published files that change neither ids nor generated text.
const HARMLESS: [&str; 13] = [
    // The model's own, which its family reads.
    "tokenizer.ggml.token_type_count",
    // Tidies decoded text, which no server does to a reply.
    keys::CLEAN_SPACES,
    // The specification's second listing of tokens that the main list has too.
    "tokenizer.ggml.added_tokens",
    // Ollama gives every special token a flag and may give it a list of ids, and reads only those of BOS and EOS.
    keys::ADD_CLASS,
    "tokenizer.ggml.add_mask_token",
    "tokenizer.ggml.add_padding_token",
    "tokenizer.ggml.add_seperator_token",
    "tokenizer.ggml.add_unknown_token",
    "tokenizer.ggml.bos_token_ids",
    "tokenizer.ggml.padding_token_ids",
    "tokenizer.ggml.unknown_token_ids",
    // Short spellings in hand-made converters, which llama.cpp does not read either.
    "tokenizer.ggml.pad_token_id",
    "tokenizer.ggml.unk_token_id",
];

pub(super) fn invalid(key: &'static str, problem: impl Into<String>) -> Error {
    Error::Metadata { key, problem: problem.into() }
}

pub(super) struct KeyReader<'m> {
    metadata: &'m Metadata,
    claimed: Vec<&'static str>,
}

impl<'m> KeyReader<'m> {
    pub fn new(metadata: &'m Metadata) -> Self {
        Self { metadata, claimed: HARMLESS.to_vec() }
    }

    /// The key's value, of whatever type.
    pub fn claim(&mut self, key: &'static str) -> Option<&'m Value> {
        self.claimed.push(key);
        self.metadata.get(key)
    }

    pub fn typed<T>(
        &mut self,
        key: &'static str,
        wanted: &str,
        read: impl Fn(&'m Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let Some(value) = self.claim(key) else { return Ok(None) };
        let wrong = || invalid(key, format!("has the type {}, and should be {wanted}", value.type_name()));
        read(value).map(Some).ok_or_else(wrong)
    }

    pub fn flag(&mut self, key: &'static str) -> Result<Option<bool>> {
        self.typed(key, "true or false", Value::as_bool)
    }

    pub fn text(&mut self, key: &'static str) -> Result<Option<&'m str>> {
        self.typed(key, "a string", Value::as_str)
    }

    pub fn strings(&mut self, key: &'static str) -> Result<Option<&'m [String]>> {
        self.typed(key, "a list of strings", Value::as_strings)
    }

    /// Converters write -1, or an id past the vocabulary's `size`, for a token that the model lacks.
    pub fn id(&mut self, key: &'static str, size: usize) -> Result<Option<u32>> {
        let is_whole = |value: &'m Value| value.as_i64().or(value.as_u64().map(|_| i64::MAX));
        let number = self.typed(key, "a token's id", is_whole)?;
        Ok(number.and_then(|number| within(number, size)))
    }

    /// Those of a list's ids that are below `size`.
    pub fn ids(&mut self, key: &'static str, size: usize) -> Result<Vec<u32>> {
        let numbers = self.typed(key, "a list of token ids", Value::as_ints)?;
        Ok(numbers.into_iter().flatten().filter_map(|number| within(number, size)).collect())
    }

    /// For a setting that hf2q can obey only while it is off.
    pub fn require_off(&mut self, key: &'static str) -> Result<()> {
        let is_off = |value: &Value| {
            value.as_bool() == Some(false) || value.as_array().is_some_and(|list| list.is_empty())
        };
        if self.claim(key).is_none_or(is_off) { Ok(()) } else { Err(Error::Key(key.to_owned())) }
    }

    pub fn finish(self) -> Result<()> {
        let is_ours = |key: &str| CLAIMED_PREFIXES.iter().any(|prefix| key.starts_with(prefix));
        match self.metadata.iter().find(|(key, _)| is_ours(key) && !self.claimed.contains(key)) {
            Some((key, _)) => Err(Error::Key(key.to_owned())),
            None => Ok(()),
        }
    }
}

fn within(number: i64, size: usize) -> Option<u32> {
    u32::try_from(number).ok().filter(|&id| (id as usize) < size)
}
