//! Gathers a checkpoint's added tokens from its several files.

use std::collections::{BTreeMap, HashSet};

use serde_json::Value as Json;

use super::checkpoint::{TokenizerFolder, spelling};
use super::json::AddedToken;
use super::{Edges, TokenKind, TokenTable, TokenizerScheme, files};
use crate::Result;
use crate::alphabet::SPACE;

/// The score that other converters give an added token.
pub(super) const ADDED_SCORE: f32 = -1000.0;

/// Gemma's special tokens that are part of a reply's text, where a parser must see them.
const VISIBLE: [&str; 7] = [
    "<|channel>",
    "<channel|>",
    "<|tool_call>",
    "<tool_call|>",
    "<|tool_response>",
    "<tool_response|>",
    "<|\"|>",
];

/// In the order in which transformers gives ids to those that the vocabulary lacks.
const STANDARD_NAMES: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

pub(super) fn add_tokens(checkpoint: &TokenizerFolder, table: &mut TokenTable) -> Result<()> {
    let named = named_tokens(&checkpoint.settings);
    let mut tokens = listed_tokens(checkpoint, &named)?;
    add_unlisted(named, table, &mut tokens);
    let rows = table.tokens.len();
    for token in tokens.values() {
        if token.id < rows {
            add_token(table, token);
        } else {
            let AddedToken { content, id, .. } = token;
            tracing::warn!(
                "leaving out the token `{content}`: its id is {id}, but the embedding has {rows} rows"
            );
        }
    }
    if let Some(token) = tokens.values().find(|token| token.lstrip || token.rstrip || token.single_word) {
        tracing::warn!(
            "`{}` has a rule about the text beside it, which hf2q keeps and other readers of GGUF ignore",
            token.content
        );
    }
    Ok(())
}

/// Older versions of transformers saved the Hub's access token among the settings. It must not reach a file or a log.
fn is_credential(key: &str) -> bool {
    ["auth_token", "access_token", "hf_token", "hub_token"].iter().any(|name| key.ends_with(name))
}

/// The tokens that the settings name as special. They have no ids yet.
fn named_tokens(settings: &Json) -> Vec<AddedToken> {
    let mut values: Vec<&Json> = STANDARD_NAMES.iter().map(|name| &settings[name]).collect();
    for (key, value) in settings.as_object().into_iter().flatten() {
        if key.ends_with("_token") && !STANDARD_NAMES.contains(&key.as_str()) && !is_credential(key) {
            values.push(value);
        }
    }
    for key in ["extra_special_tokens", "additional_special_tokens"] {
        match &settings[key] {
            Json::Array(list) => values.extend(list),
            Json::Object(by_name) => values.extend(by_name.values()),
            _ => {}
        }
    }
    let token = |value: &Json| {
        let content = spelling(value).filter(|content| !content.is_empty())?.to_owned();
        let flags = serde_json::from_value(value.clone()).unwrap_or_default();
        Some(AddedToken { content, special: true, ..flags })
    };
    values.into_iter().filter_map(token).collect()
}

/// The tokens that some file gives an id, by that id.
fn listed_tokens(checkpoint: &TokenizerFolder, named: &[AddedToken]) -> Result<BTreeMap<usize, AddedToken>> {
    let mut tokens = BTreeMap::new();
    let special: HashSet<&str> = named.iter().map(|token| token.content.as_str()).collect();
    let oldest: BTreeMap<String, usize> =
        files::json(&checkpoint.folder.join("added_tokens.json"))?.unwrap_or_default();
    for (content, id) in oldest {
        let special = special.contains(content.as_str());
        tokens.insert(id, AddedToken { id, content, special, ..AddedToken::default() });
    }
    let mut configured = BTreeMap::new();
    for (id, token) in checkpoint.settings["added_tokens_decoder"].as_object().into_iter().flatten() {
        if let Ok(id) = id.parse()
            && let Ok(token) = serde_json::from_value(token.clone())
        {
            configured.insert(id, AddedToken { id, ..token });
        }
    }
    tokens.extend(configured.clone());
    // `tokenizer.json` decides which token has an id, and `tokenizer_config.json` what its habits are.
    for token in checkpoint.tokenizer.iter().flat_map(|file| &file.added_tokens) {
        let habits =
            configured.get(&token.id).filter(|other| other.content == token.content).unwrap_or(token);
        tokens.insert(token.id, AddedToken { special: token.special || habits.special, ..habits.clone() });
    }
    Ok(tokens)
}

/// A named token that no file lists becomes special where the vocabulary has it, or else gets the next id.
fn add_unlisted(named: Vec<AddedToken>, table: &TokenTable, tokens: &mut BTreeMap<usize, AddedToken>) {
    let mut known: HashSet<String> = tokens.values().map(|token| token.content.clone()).collect();
    let unlisted: Vec<_> = named.into_iter().filter(|token| known.insert(token.content.clone())).collect();
    if unlisted.is_empty() {
        return;
    }
    let ids: BTreeMap<&str, usize> = table.tokens.iter().map(String::as_str).zip(0..).collect();
    let last_base = table.kinds.iter().rposition(|&kind| kind != TokenKind::Unused);
    let mut next = last_base.max(tokens.keys().next_back().copied()).map_or(0, |last| last.saturating_add(1));
    for token in unlisted {
        let id = match ids.get(token.content.as_str()) {
            // Text could not be spelled without a single character, so one that pads stays what it is.
            Some(&id) if table.kinds[id] != TokenKind::Normal || token.content.chars().count() == 1 => {
                continue;
            }
            Some(&id) => id,
            None => {
                next = next.saturating_add(1);
                next - 1
            }
        };
        tokens.entry(id).or_insert(AddedToken { id, ..token });
    }
}

/// Fine-tunes often forget to mark their control tokens as special.
fn looks_like_control(token: &str) -> bool {
    let between = |(open, close): (&str, &str)| token.starts_with(open) && token.ends_with(close);
    [("<|", "|>"), ("<｜", "｜>"), ("<unused", ">")].into_iter().any(between)
        || ["<pad>", "<mask>"].contains(&token)
}

fn add_token(table: &mut TokenTable, token: &AddedToken) {
    let AddedToken { id, ref content, special, .. } = *token;
    let gemma = matches!(table.scheme, TokenizerScheme::Characters);
    let (spelling, kind) = if gemma && VISIBLE.contains(&content.as_str()) {
        (content.clone(), TokenKind::UserDefined)
    } else if gemma && !special && table.tokens[id] == *content {
        // Merges make this piece and build on it, so it must stay a normal one.
        return;
    } else if special || looks_like_control(content) {
        (content.clone(), TokenKind::Control)
    } else {
        (content.replace(SPACE, " "), TokenKind::UserDefined)
    };
    if matches!(table.scheme, TokenizerScheme::Unigram) && table.tokens[id] == *content {
        // As in other converters, a piece keeps its score, and the unknown one its kind.
        let kind = if table.kinds[id] == TokenKind::Unknown { TokenKind::Unknown } else { kind };
        table.put(id, spelling, kind, table.scores[id]);
    } else {
        table.put(id, spelling, kind, ADDED_SCORE);
    }
    let Edges { lstrip, rstrip, single_word } = &mut table.edges;
    for (ids, holds) in [(lstrip, token.lstrip), (rstrip, token.rstrip), (single_word, token.single_word)] {
        ids.extend(holds.then_some(id as u32));
    }
}
