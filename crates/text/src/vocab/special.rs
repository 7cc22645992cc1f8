//! Finds a checkpoint's special tokens, and which of them go around every text.

use std::collections::BTreeSet;

use hf2q_formats::gguf::Metadata;

use super::checkpoint::{TOKENIZER, TokenizerFolder};
use super::json::TokenizerFile;
use super::wrappers::Wrappers;
use super::{TokenTable, TokenizerScheme, keys};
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

const GLM: &[&str] = &["glm4_moe", "glm4_moe_lite"];
/// Some model types, and a token that has a job there though its files do not say so.
const IMPLIED_TOKENS: [(&[&str], &str, &str); 5] = [
    (GLM, keys::BOS, "[gMASK]"),
    (GLM, keys::UNKNOWN, "<|endoftext|>"),
    (GLM, keys::END_OF_TURN, "<|user|>"),
    (GLM, keys::END_OF_MESSAGE, "<|observation|>"),
    (&["muse_glimmer"], keys::END_OF_TURN, "<|eot|>"),
];

pub(super) fn write(checkpoint: &TokenizerFolder, table: &TokenTable, metadata: &mut Metadata) -> Result<()> {
    let wrappers = match &checkpoint.tokenizer {
        Some(file) => file.wrappers(&checkpoint.folder.join(TOKENIZER))?,
        None => None,
    };
    write_ids(checkpoint, table, wrappers.as_ref().unwrap_or(&Wrappers::default()), metadata)?;
    write_flags(checkpoint, table.scheme, wrappers.as_ref(), metadata);
    Ok(())
}

fn write_ids(
    checkpoint: &TokenizerFolder,
    table: &TokenTable,
    wrappers: &Wrappers,
    metadata: &mut Metadata,
) -> Result<()> {
    let config = &checkpoint.config;
    let generation = checkpoint.model_json("generation_config.json")?;
    let by_id = |name: &str| -> Vec<u32> {
        let values =
            [config, &config["text_config"], &generation].map(|file| &file[format!("{name}_token_id")]);
        let lists = values.map(|value| value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice));
        let ids = lists.into_iter().flatten().filter_map(hf2q_formats::json::whole);
        ids.filter(|&id| id < table.tokens.len() as u64).map(|id| id as u32).collect()
    };
    let by_name = |name: &str| table.id(checkpoint.named_token(name)?);
    let wordpiece = matches!(table.scheme, TokenizerScheme::WordPiece(_));
    for (name, key, in_bert) in SPECIAL_TOKENS {
        let (wrapper, other_name) = match key {
            keys::BOS => (wrappers.first, "cls"),
            keys::EOS => (wrappers.last, "sep"),
            keys::SEPARATOR => (second_separator(wrappers), name),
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

    for (model_types, key, spelling) in IMPLIED_TOKENS {
        if model_types.contains(&checkpoint.model_type())
            && metadata.get(key).is_none()
            && let Some(id) = table.id(spelling)
        {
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
    Ok(())
}

/// RoBERTa closes the first text of a pair, and then writes that token again.
fn second_separator<'f>(wrappers: &Wrappers<'f>) -> Option<&'f str> {
    match wrappers.between[..] {
        [closing, again] if closing == again && wrappers.last == Some(closing) => Some(again),
        _ => None,
    }
}

fn separates_pairs(checkpoint: &TokenizerFolder, wrappers: &Wrappers) -> Option<bool> {
    let between = *wrappers.between.first()?;
    let is_named = ["sep", "eos"].into_iter().any(|name| checkpoint.named_token(name) == Some(between));
    Some((is_named && wrappers.last.is_none()) || second_separator(wrappers).is_some())
}

fn write_flags(
    checkpoint: &TokenizerFolder,
    scheme: TokenizerScheme,
    wrappers: Option<&Wrappers>,
    metadata: &mut Metadata,
) {
    let adds = |setting: &str, in_file: Option<bool>| {
        checkpoint.sentence_overrides()[setting].as_bool().or(in_file).or(checkpoint.flag(setting))
    };
    let add_bos = adds("add_bos_token", wrappers.map(|wrappers| wrappers.first.is_some()));
    let add_eos = adds("add_eos_token", wrappers.map(|wrappers| wrappers.last.is_some()));
    let add_bos = match scheme {
        // Without the key, readers add BOS for some byte-level rules, though this tokenizer does not.
        TokenizerScheme::ByteLevel(_) => add_bos.or(Some(false)),
        // Gemma's answers are poor without BOS, and some of its files leave that to the template.
        TokenizerScheme::Characters => Some(true),
        _ => add_bos,
    };
    // As in other converters, a `false` that no file states is left to the reader's default.
    let states_eos = checkpoint.flag("add_eos_token").is_some()
        || checkpoint.tokenizer.as_ref().is_some_and(TokenizerFile::ends_in_bytes)
        || matches!(scheme, TokenizerScheme::WordPiece(_));
    let is_byte_level = matches!(scheme, TokenizerScheme::ByteLevel(_));
    let flags = [
        (keys::ADD_BOS, add_bos),
        (keys::ADD_EOS, add_eos.filter(|&adds| adds || states_eos)),
        (keys::ADD_SEPARATOR, wrappers.and_then(|wrappers| separates_pairs(checkpoint, wrappers))),
        (keys::CLEAN_SPACES, checkpoint.flag("clean_up_tokenization_spaces")),
        (keys::ADD_SPACE, if is_byte_level { checkpoint.flag("add_prefix_space") } else { None }),
        (keys::TRUNCATE_LEFT, truncates_left(checkpoint).then_some(true)),
    ];
    for (key, value) in flags {
        if let Some(value) = value {
            metadata.set(key, value);
        }
    }
}

fn truncates_left(checkpoint: &TokenizerFolder) -> bool {
    match checkpoint.settings["truncation_side"].as_str() {
        Some(side) => side == "left",
        None => checkpoint.tokenizer.as_ref().is_some_and(TokenizerFile::truncates_left),
    }
}
