//! Gathers a checkpoint's vocabulary, special tokens and chat templates from its several files.

use std::collections::BTreeMap;
use std::path::Path;

use hf2q_formats::gguf::Metadata;
use serde_json::Value as Json;

use super::json::{AddedToken, TokenizerFile};
use super::{Kind, MAX_TOKENS, Prefix, Scheme, Table, files, keys, sentencepiece};
use crate::tokenizer::alphabet::SPACE;
use crate::{Error, Result};

/// The score that other converters give an added token.
const ADDED_SCORE: f32 = -1000.0;

/// A special token's name in a checkpoint, and the key of its id.
const SPECIAL_TOKENS: [(&str, &str); 6] = [
    ("bos", keys::BOS),
    ("eos", keys::EOS),
    ("unk", keys::UNKNOWN),
    ("sep", keys::SEPARATOR),
    ("pad", keys::PADDING),
    ("mask", keys::MASK),
];

struct Checkpoint<'a> {
    folder: &'a Path,
    tokenizer: Option<TokenizerFile>,
    tokenizer_config: Json,
}

/// Writes the `tokenizer.*` keys of the checkpoint in `folder`, whose embedding has `vocab_size` rows.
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
    table.write(metadata);
    checkpoint.write_special_tokens(&table, metadata)?;
    checkpoint.write_templates(metadata)
}

fn optional_json(folder: &Path, name: &str) -> Result<Json> {
    Ok(files::json(&folder.join(name))?.unwrap_or_default())
}

/// Fine-tunes often forget to mark their control tokens as special.
fn looks_like_control(token: &str) -> bool {
    let between = |(open, close): (&str, &str)| token.starts_with(open) && token.ends_with(close);
    [("<|", "|>"), ("<｜", "｜>"), ("<unused", ">")].into_iter().any(between)
        || ["<pad>", "<mask>"].contains(&token)
}

/// A token in a config file: a string, or an object with `content`.
fn spelling(token: &Json) -> Option<&str> {
    token.as_str().or(token["content"].as_str())
}

impl Checkpoint<'_> {
    fn base_table(&self, rows: usize) -> Result<Table> {
        let [json_path, model_path] =
            ["tokenizer.json", "tokenizer.model"].map(|name| self.folder.join(name));
        // Beside a byte-level tokenizer, `tokenizer.model` is in tiktoken's format.
        let byte_level = self.tokenizer.as_ref().is_some_and(TokenizerFile::is_byte_level);
        let model = if byte_level { None } else { files::bytes(&model_path)? };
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
            (None, None) => return Err(Error::NoTokenizerFile { folder: self.folder.to_owned() }),
        };
        if let Scheme::SentencePiece { prefix } = &mut table.scheme
            && self.tokenizer_config["add_prefix_space"] == false
        {
            *prefix = Prefix::Never;
        }
        Ok(table)
    }

    fn add_tokens(&self, table: &mut Table) -> Result<()> {
        let oldest: BTreeMap<String, usize> =
            files::json(&self.folder.join("added_tokens.json"))?.unwrap_or_default();
        let plain = |(content, id)| AddedToken { id, content, special: false, lstrip: false, rstrip: false };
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
        for (&id, AddedToken { content, special, .. }) in &tokens {
            if id >= rows {
                tracing::warn!(
                    "leaving out the token `{content}`: its id is {id}, but the embedding has {rows} rows"
                );
            } else if *special || looks_like_control(content) {
                table.put(id, content.clone(), Kind::Control, ADDED_SCORE);
            } else {
                table.put(id, content.replace(SPACE, " "), Kind::UserDefined, ADDED_SCORE);
            }
        }
        if let Some(token) = tokens.values().find(|token| token.lstrip || token.rstrip) {
            tracing::warn!(
                "GGUF cannot say that `{}` absorbs the spaces beside it, so they stay",
                token.content
            );
        }
        Ok(())
    }

    fn write_special_tokens(&self, table: &Table, metadata: &mut Metadata) -> Result<()> {
        let config = optional_json(self.folder, "config.json")?;
        let old_map = optional_json(self.folder, "special_tokens_map.json")?;
        let generation = optional_json(self.folder, "generation_config.json")?;
        let ids = |value: &Json| -> Vec<u32> {
            let list = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
            let ids = list.iter().filter_map(Json::as_u64).filter(|&id| id < table.tokens.len() as u64);
            ids.map(|id| id as u32).collect()
        };
        let wrappers = self.tokenizer.as_ref().and_then(TokenizerFile::wrappers);
        let mut ends = [ids(&generation["eos_token_id"]), ids(&config["eos_token_id"])].concat();
        for (name, key) in SPECIAL_TOKENS {
            let (token_key, id_key) = (format!("{name}_token"), format!("{name}_token_id"));
            let spellings = [
                wrappers.and_then(|[first, _]| first).filter(|_| key == keys::BOS),
                spelling(&self.tokenizer_config[&token_key]),
                spelling(&old_map[&token_key]),
            ];
            let by_id =
                [&config, &config["text_config"], &generation].map(|file| ids(&file[&id_key])).concat();
            let by_spelling = spellings.into_iter().flatten().find_map(|text| table.id(text));
            if let Some(id) = by_spelling.or(by_id.first().copied()) {
                metadata.set(key, id);
                ends.retain(|&end| key != keys::EOS || end != id);
            }
        }
        if !ends.is_empty() {
            ends.extend(keys::id(metadata, keys::EOS));
            ends.sort_unstable();
            ends.dedup();
            metadata.set(keys::END_IDS, ends.into_iter().map(|id| id as i32).collect::<Vec<_>>());
        }

        let flag = |key: &str| self.tokenizer_config[key].as_bool();
        let add_bos = wrappers.map(|[first, _]| first.is_some()).or(flag("add_bos_token"));
        let add_eos = wrappers.map(|[_, last]| last.is_some()).or(flag("add_eos_token"));
        let byte_level = matches!(table.scheme, Scheme::ByteLevel { .. });
        let add_sep = self.tokenizer.as_ref().and_then(TokenizerFile::separator).map(|between| {
            let named = |key: &str| spelling(&self.tokenizer_config[key]) == Some(between);
            (named("sep_token") || named("eos_token")) && add_eos != Some(true)
        });
        let flags = [
            // Without the key, readers add BOS for some byte-level rules, though this tokenizer does not.
            (keys::ADD_BOS, add_bos.or(byte_level.then_some(false))),
            (keys::ADD_EOS, add_eos),
            (keys::ADD_SEPARATOR, add_sep),
            (keys::CLEAN_SPACES, flag("clean_up_tokenization_spaces")),
            (keys::ADD_SPACE, flag("add_prefix_space").filter(|_| byte_level)),
        ];
        for (key, value) in flags {
            if let Some(value) = value {
                metadata.set(key, value);
            }
        }
        Ok(())
    }

    /// The templates by name. A file of their own outranks `tokenizer_config.json`.
    fn templates(&self) -> Result<BTreeMap<String, String>> {
        let mut templates = BTreeMap::new();
        if let Some(template) = files::text(&self.folder.join("chat_template.jinja"))? {
            let others = std::fs::read_dir(self.folder.join("additional_chat_templates"));
            for path in others.into_iter().flatten().flatten().map(|entry| entry.path()) {
                if let Some(name) = path.file_name().and_then(|name| name.to_str()?.strip_suffix(".jinja")) {
                    templates.extend(files::text(&path)?.map(|text| (name.to_owned(), text)));
                }
            }
            templates.insert("default".to_owned(), template);
            return Ok(templates);
        }
        let own_file = optional_json(self.folder, "chat_template.json")?;
        match own_file.get("chat_template").unwrap_or(&self.tokenizer_config["chat_template"]) {
            Json::String(template) => templates.extend([("default".to_owned(), template.clone())]),
            Json::Array(list) => templates.extend(list.iter().filter_map(|entry| {
                Some((entry["name"].as_str()?.to_owned(), entry["template"].as_str()?.to_owned()))
            })),
            _ => {}
        }
        Ok(templates)
    }

    fn write_templates(&self, metadata: &mut Metadata) -> Result<()> {
        let mut templates = self.templates()?;
        match templates.remove("default") {
            Some(template) => metadata.set(keys::TEMPLATE, template),
            None => tracing::warn!(
                "{} has no chat template, so the model can only continue text. To chat with it, pass \
                 `--chat-template FILE`",
                self.folder.display(),
            ),
        }
        let mut names = Vec::new();
        for (name, template) in templates {
            let name = name.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
            metadata.set(format!("{}.{name}", keys::TEMPLATE), template);
            names.push(name);
        }
        if !names.is_empty() {
            metadata.set(keys::TEMPLATE_NAMES, names);
        }
        Ok(())
    }
}
