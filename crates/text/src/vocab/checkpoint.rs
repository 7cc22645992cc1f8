//! Gathers a checkpoint's vocabulary and added tokens from its several files.

use std::collections::BTreeMap;
use std::path::Path;

use hf2q_formats::gguf::Metadata;
use serde_json::Value as Json;

use super::json::{AddedToken, TokenizerFile};
use super::{Edges, Kind, MAX_TOKENS, Prefix, Scheme, Table, files, sentencepiece, wordpiece};
use crate::tokenizer::alphabet::SPACE;
use crate::{Error, Result};

/// The score that other converters give an added token.
const ADDED_SCORE: f32 = -1000.0;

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

pub(super) struct Checkpoint<'a> {
    pub folder: &'a Path,
    pub tokenizer: Option<TokenizerFile>,
    pub tokenizer_config: Json,
}

/// Writes the `tokenizer.*` keys of the checkpoint in `folder`, whose embedding has `vocab_size` rows.
/// A chat template that is already in `metadata` stays, unless the checkpoint has its own.
pub fn export(folder: &Path, vocab_size: usize, metadata: &mut Metadata) -> Result<()> {
    if !(1..=MAX_TOKENS).contains(&vocab_size) {
        return Err(Error::VocabularySize { size: vocab_size, limit: MAX_TOKENS });
    }
    let checkpoint = Checkpoint {
        folder,
        tokenizer: files::json(&folder.join("tokenizer.json"))?,
        tokenizer_config: optional_json(folder, "tokenizer_config.json")?,
    };
    let mut table = checkpoint.base_table(vocab_size)?;
    checkpoint.add_tokens(&mut table)?;
    match table.scheme {
        Scheme::WordPiece(_) => wordpiece::respell(&mut table),
        Scheme::Characters => table.scores.fill(ADDED_SCORE),
        _ => {}
    }
    table.write(metadata);
    checkpoint.write_special_tokens(&table, metadata)?;
    checkpoint.write_templates(metadata)
}

pub(super) fn optional_json(folder: &Path, name: &str) -> Result<Json> {
    Ok(files::json(&folder.join(name))?.unwrap_or_default())
}

/// Fine-tunes often forget to mark their control tokens as special.
fn looks_like_control(token: &str) -> bool {
    let between = |(open, close): (&str, &str)| token.starts_with(open) && token.ends_with(close);
    [("<|", "|>"), ("<｜", "｜>"), ("<unused", ">")].into_iter().any(between)
        || ["<pad>", "<mask>"].contains(&token)
}

impl Checkpoint<'_> {
    fn base_table(&self, rows: usize) -> Result<Table> {
        let [json_path, model_path] =
            ["tokenizer.json", "tokenizer.model"].map(|name| self.folder.join(name));
        // Beside a byte-level tokenizer, `tokenizer.model` is in tiktoken's format.
        let alone = self.tokenizer.as_ref().is_some_and(|file| file.is_byte_level() || file.is_gemma());
        let model = if alone { None } else { files::bytes(&model_path)? };
        let mut table = match (model, &self.tokenizer) {
            (Some(model), tokenizer) => {
                let mut table = sentencepiece::table(&model_path, &model, rows)?;
                // transformers goes by `tokenizer.json`, whose merges may be in another order than the scores.
                if let Some(file) = tokenizer
                    && let Ok(scheme) = file.byte_fallback(&json_path)
                {
                    (table.scheme, table.merges) = (scheme, file.merges());
                }
                table
            }
            (None, Some(tokenizer)) => tokenizer.table(&json_path, rows)?,
            (None, None) => {
                wordpiece::listed(&self.folder.join("vocab.txt"), rows, self.wordpiece_specials())?
                    .ok_or_else(|| Error::NoTokenizerFile { folder: self.folder.to_owned() })?
            }
        };
        // transformers lets these settings outrank the tokenizer's own file.
        let flag = |key: &str| self.tokenizer_config[key].as_bool();
        match &mut table.scheme {
            Scheme::SentencePiece { prefix } if flag("add_prefix_space") == Some(false) => {
                *prefix = Prefix::Never
            }
            Scheme::WordPiece(folding) => {
                folding.lowercase = flag("do_lower_case").unwrap_or(folding.lowercase);
                folding.strip_accents = flag("strip_accents").or(folding.strip_accents);
            }
            _ => {}
        }
        Ok(table)
    }

    fn add_tokens(&self, table: &mut Table) -> Result<()> {
        let oldest: BTreeMap<String, usize> =
            files::json(&self.folder.join("added_tokens.json"))?.unwrap_or_default();
        let plain = |(content, id)| AddedToken { id, content, ..AddedToken::default() };
        let mut listed: Vec<_> = oldest.into_iter().map(plain).collect();
        for (id, token) in self.tokenizer_config["added_tokens_decoder"].as_object().into_iter().flatten() {
            let token = id.parse().ok().zip(serde_json::from_value(token.clone()).ok());
            listed.extend(token.map(|(id, token)| AddedToken { id, ..token }));
        }
        // Where the files disagree about an id, the later one wins.
        let in_tokenizer = self.tokenizer.iter().flat_map(|file| &file.added_tokens);
        let tokens: BTreeMap<_, _> =
            listed.iter().chain(in_tokenizer).map(|token| (token.id, token)).collect();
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
}

fn add_token(table: &mut Table, token: &AddedToken) {
    let AddedToken { id, ref content, special, .. } = *token;
    let gemma = matches!(table.scheme, Scheme::Characters);
    let (spelling, kind) = if gemma && VISIBLE.contains(&content.as_str()) {
        (content.clone(), Kind::UserDefined)
    } else if gemma && !special && table.tokens[id] == *content {
        // Merges make this piece and build on it, so it must stay a normal one.
        return;
    } else if special || looks_like_control(content) {
        (content.clone(), Kind::Control)
    } else {
        (content.replace(SPACE, " "), Kind::UserDefined)
    };
    table.put(id, spelling, kind, ADDED_SCORE);
    let Edges { lstrip, rstrip, single_word } = &mut table.edges;
    for (ids, holds) in [(lstrip, token.lstrip), (rstrip, token.rstrip), (single_word, token.single_word)] {
        ids.extend(holds.then_some(id as u32));
    }
}
