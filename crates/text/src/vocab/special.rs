//! Finds a checkpoint's special tokens, and which of them go around every text.

use std::collections::BTreeSet;

use hf2q_formats::gguf::Metadata;
use serde_json::Value as Json;

use super::checkpoint::{Checkpoint, optional_json};
use super::json::TokenizerFile;
use super::{Scheme, Table, keys};
use crate::Result;

/// A special token's name in a checkpoint, the key of its id, and its spelling in BERT.
const SPECIAL_TOKENS: [(&str, &str, &str); 6] = [
    ("bos", keys::BOS, "[CLS]"),
    ("eos", keys::EOS, "[SEP]"),
    ("unk", keys::UNKNOWN, "[UNK]"),
    ("sep", keys::SEPARATOR, "[SEP]"),
    ("pad", keys::PADDING, "[PAD]"),
    ("mask", keys::MASK, "[MASK]"),
];

/// A token in a config file: a string, or an object with `content`.
fn spelling(token: &Json) -> Option<&str> {
    token.as_str().or(token["content"].as_str())
}

impl Checkpoint<'_> {
    /// The spellings of BERT's special tokens, which `vocab.txt` does not mark.
    pub fn wordpiece_specials(&self) -> impl Iterator<Item = &str> {
        let named = |name: &str| spelling(&self.tokenizer_config[format!("{name}_token")]);
        SPECIAL_TOKENS
            .into_iter()
            .map(move |(name, _, usual)| named(name).unwrap_or(usual))
            .chain(named("cls"))
    }

    pub fn write_special_tokens(&self, table: &Table, metadata: &mut Metadata) -> Result<()> {
        let config = optional_json(self.folder, "config.json")?;
        let old_map = optional_json(self.folder, "special_tokens_map.json")?;
        let generation = optional_json(self.folder, "generation_config.json")?;
        let by_id = |name: &str| -> Vec<u32> {
            let values =
                [&config, &config["text_config"], &generation].map(|file| &file[format!("{name}_token_id")]);
            let lists =
                values.map(|value| value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice));
            let ids = lists.into_iter().flatten().filter_map(hf2q_formats::json::whole);
            ids.filter(|&id| id < table.tokens.len() as u64).map(|id| id as u32).collect()
        };
        let by_name = |name: &str| {
            let named =
                [&self.tokenizer_config, &old_map].map(|file| spelling(&file[format!("{name}_token")]));
            named.into_iter().flatten().find_map(|text| table.id(text))
        };
        let [first, last] = self.tokenizer.as_ref().and_then(TokenizerFile::wrappers).unwrap_or_default();
        let wordpiece = matches!(table.scheme, Scheme::WordPiece(_));
        for (name, key, in_bert) in SPECIAL_TOKENS {
            let (wrapper, other_name) = match key {
                keys::BOS => (first, "cls"),
                keys::EOS => (last, "sep"),
                _ => (None, name),
            };
            let id = (wrapper.and_then(|text| table.id(text)))
                .or_else(|| by_name(name))
                .or_else(|| wordpiece.then(|| by_name(other_name).or_else(|| table.id(in_bert)))?)
                .or_else(|| by_id(name).first().copied());
            if let Some(id) = id {
                metadata.set(key, id);
            }
        }

        // An embedder may end its texts with another token than the one that ends a turn.
        let eos = keys::id(metadata, keys::EOS);
        if let Some(displaced) = by_name("eos").filter(|&named| Some(named) != eos) {
            metadata.set(keys::END_OF_TURN, displaced);
        }
        let mut ends: BTreeSet<u32> = by_id("eos").into_iter().chain(eos).collect();
        ends.extend(by_name("eot"));
        if ends.len() > 1 {
            keys::set_ids(metadata, keys::END_IDS, ends);
        }
        self.write_flags(table.scheme, metadata);
        Ok(())
    }

    fn write_flags(&self, scheme: Scheme, metadata: &mut Metadata) {
        let file = self.tokenizer.as_ref();
        let wrappers = file.and_then(TokenizerFile::wrappers);
        let flag = |key: &str| self.tokenizer_config[key].as_bool();
        let byte_level = matches!(scheme, Scheme::ByteLevel { .. });
        let add_bos = wrappers.map(|[first, _]| first.is_some()).or(flag("add_bos_token"));
        let add_eos = wrappers.map(|[_, last]| last.is_some()).or(flag("add_eos_token"));
        let add_sep = file.and_then(TokenizerFile::separator).map(|between| {
            let named = |key: &str| spelling(&self.tokenizer_config[key]) == Some(between);
            (named("sep_token") || named("eos_token")) && add_eos != Some(true)
        });
        let add_bos = match scheme {
            // Without the key, readers add BOS for some byte-level rules, though this tokenizer does not.
            Scheme::ByteLevel { .. } => add_bos.or(Some(false)),
            // Gemma's answers are poor without BOS, and some of its files leave that to the template.
            Scheme::Characters => Some(true),
            _ => add_bos,
        };
        // As in other converters, a `false` that no file states is left to the reader's default.
        let states_eos = flag("add_eos_token").is_some() || file.is_some_and(TokenizerFile::ends_in_bytes);
        let flags = [
            (keys::ADD_BOS, add_bos),
            (keys::ADD_EOS, add_eos.filter(|&adds| adds || states_eos)),
            (keys::ADD_SEPARATOR, add_sep),
            (keys::CLEAN_SPACES, flag("clean_up_tokenization_spaces")),
            (keys::ADD_SPACE, flag("add_prefix_space").filter(|_| byte_level)),
        ];
        for (key, value) in flags {
            if let Some(value) = value {
                metadata.set(key, value);
            }
        }
    }
}
