//! Mistral's `tekken.json`: tiktoken's ranks with their pattern, after a block of special tokens.

use std::collections::HashMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;

use super::checkpoint::TokenizerFolder;
use super::{MAX_TOKEN_LENGTH, TokenKind, TokenTable, TokenizerScheme, files};
use crate::alphabet::char_of;
use crate::split::Rules;
use crate::{Error, Result};

const FILE: &str = "tekken.json";

/// The first special tokens of a file that lists none.
#[rustfmt::skip]
const UNLISTED: [&str; 20] = [
    "<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]",
    "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]",
    "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]",
];
const ROLES: [(&str, &str); 4] =
    [("bos_token", "<s>"), ("eos_token", "</s>"), ("unk_token", "<unk>"), ("pad_token", "<pad>")];

#[derive(Deserialize)]
struct TekkenFile {
    config: Config,
    vocab: Vec<RankedToken>,
    special_tokens: Option<Vec<SpecialToken>>,
}

#[derive(Deserialize)]
struct Config {
    pattern: String,
    /// With the special tokens. The file ranks more tokens than the model has.
    default_vocab_size: Option<usize>,
    default_num_special_tokens: Option<usize>,
}

#[derive(Deserialize)]
struct RankedToken {
    rank: usize,
    token_bytes: String,
}

#[derive(Deserialize)]
struct SpecialToken {
    rank: usize,
    token_str: String,
}

/// `None` if there is no such file. Settings that the checkpoint lacks become those of Mistral's own library.
pub(super) fn table(checkpoint: &mut TokenizerFolder, rows: usize) -> Result<Option<TokenTable>> {
    let path = checkpoint.folder.join(FILE);
    let Some(TekkenFile { config, vocab, special_tokens }) = files::json(&path)? else { return Ok(None) };
    let Some(rules) = Rules::matching(std::slice::from_ref(&config.pattern), true) else {
        return Err(Error::UnknownRules { path, part: "pattern", rules: config.pattern });
    };
    let unlisted =
        || (0..).zip(UNLISTED).map(|(rank, text)| SpecialToken { rank, token_str: text.to_owned() });
    let named = special_tokens.unwrap_or_else(|| unlisted().collect());
    let first = config.default_num_special_tokens.unwrap_or(named.len());
    if let Some(SpecialToken { rank, token_str }) = named.iter().find(|token| token.rank >= first) {
        return Err(files::damaged(
            &path,
            format!("`{token_str}` has the id {rank}, past its {first} special tokens"),
        ));
    }
    let used = config.default_vocab_size.map_or(usize::MAX, |size| size.saturating_sub(first));
    let mut table = TokenTable::new(TokenizerScheme::ByteLevel(rules), rows);
    for RankedToken { rank, token_bytes } in vocab.into_iter().filter(|token| token.rank < used) {
        let bytes =
            BASE64_STANDARD.decode(token_bytes).ok().filter(|bytes| bytes.len() <= MAX_TOKEN_LENGTH / 2);
        let bytes =
            bytes.ok_or_else(|| files::damaged(&path, format!("rank {rank} is not a token in base64")))?;
        table.put_base(
            rank.saturating_add(first),
            bytes.into_iter().map(char_of).collect(),
            TokenKind::Normal,
            0.0,
        )?;
    }
    table.merges = every_merge(&table);
    table.ignores_merges = true;
    for id in 0..first {
        table.put_base(id, format!("<SPECIAL_{id}>"), TokenKind::Control, 0.0)?;
    }
    for SpecialToken { rank, token_str } in named {
        table.put(rank, token_str, TokenKind::Control, 0.0);
    }
    for (key, usual) in ROLES {
        if checkpoint.settings[key].is_null() && table.id(usual).is_some() {
            checkpoint.settings[key] = usual.into();
        }
    }
    if checkpoint.flag("add_bos_token").is_none() {
        checkpoint.settings["add_bos_token"] = table.id("<s>").is_some().into();
    }
    Ok(Some(table))
}

/// Any two neighbours that spell a token merge, the lowest rank first. The order is that of transformers' converter.
fn every_merge(table: &TokenTable) -> Vec<String> {
    let ids: HashMap<&str, u32> = table.of_kind(&[TokenKind::Normal]).collect();
    let mut merges = Vec::new();
    for (token, id) in table.of_kind(&[TokenKind::Normal]) {
        for (left, right) in token.char_indices().skip(1).map(|(at, _)| token.split_at(at)) {
            if let Some(parts) = ids.get(left).zip(ids.get(right)) {
                merges.push((id, parts, format!("{left} {right}")));
            }
        }
    }
    merges.sort_unstable();
    merges.into_iter().map(|(.., merge)| merge).collect()
}
