//! Reads `tokenizer.json`, and recognises its rules as ones that GGUF has a name for.

use std::collections::HashMap;
use std::path::Path;

use serde::Deserialize;
use serde_json::Value as Json;

use super::entries::{Entries, Merge};
use super::{Folding, Kind, Prefix, Scheme, Table, files, wordpiece};
use crate::split::{self, Rules};
use crate::tokenizer::alphabet::{SPACE, fallback_byte};
use crate::{Error, Result};

#[derive(Deserialize)]
pub(super) struct TokenizerFile {
    #[serde(default)]
    pub added_tokens: Vec<AddedToken>,
    #[serde(default)]
    normalizer: Json,
    #[serde(default)]
    pre_tokenizer: Json,
    #[serde(default)]
    post_processor: Json,
    model: Model,
}

#[derive(Default, Deserialize)]
pub(super) struct AddedToken {
    #[serde(default)]
    pub id: usize,
    pub content: String,
    #[serde(default)]
    pub special: bool,
    #[serde(default)]
    pub lstrip: bool,
    #[serde(default)]
    pub rstrip: bool,
    #[serde(default)]
    pub single_word: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Model {
    #[serde(rename = "type")]
    algorithm: Option<String>,
    vocab: Entries,
    merges: Vec<Merge>,
    byte_fallback: bool,
    ignore_merges: bool,
    continuing_subword_prefix: Option<String>,
    end_of_word_suffix: Option<String>,
}

/// The steps of a normalizer, pre-tokenizer or post-processor, with sequences flattened.
fn steps(stage: &Json) -> Vec<&Json> {
    match ["normalizers", "pretokenizers", "processors"].iter().find_map(|key| stage[key].as_array()) {
        Some(list) => list.iter().flat_map(steps).collect(),
        None if stage.is_null() => Vec::new(),
        None => vec![stage],
    }
}

fn unknown(path: &Path, part: &'static str, rules: impl ToString) -> Error {
    Error::UnknownRules { path: path.to_owned(), part, rules: rules.to_string() }
}

impl TokenizerFile {
    pub fn is_byte_level(&self) -> bool {
        steps(&self.pre_tokenizer).iter().any(|step| step["type"] == "ByteLevel")
    }

    pub fn merges(&self) -> Vec<String> {
        self.model.merges.iter().map(|merge| merge.0.clone()).collect()
    }

    /// The base vocabulary, without the added tokens.
    pub fn table(&self, path: &Path, rows: usize) -> Result<Table> {
        let entries = match &self.model.vocab {
            Entries::Ids(entries) => entries,
            Entries::Scored => return Err(unknown(path, "model", "Unigram")),
            Entries::Absent => return Err(files::damaged(path, "it has no `model.vocab`")),
        };
        let mut table = Table::new(self.scheme(path)?, rows);
        if let Some((token, id)) = entries.iter().max_by_key(|(_, id)| *id).filter(|(_, id)| *id >= rows) {
            return Err(Error::TokenBeyondEmbedding { token: token.clone(), id: *id, rows });
        }
        table.merges = self.merges();
        // Readers of SentencePiece vocabularies go by scores, so a piece scores by its first merge.
        let mut ranks = HashMap::new();
        if matches!(table.scheme, Scheme::SentencePiece { .. }) {
            ranks.extend(
                table.merges.iter().enumerate().rev().map(|(rank, line)| (line.replace(' ', ""), rank)),
            );
        }
        let (last, byte_level) = (table.merges.len(), self.is_byte_level());
        for (token, id) in entries {
            let is_byte = self.model.byte_fallback && !byte_level && fallback_byte(token).is_some();
            let kind = if is_byte { Kind::Byte } else { Kind::Normal };
            table.put(*id, token.clone(), kind, -(*ranks.get(token).unwrap_or(&last) as f32));
        }
        Ok(table)
    }

    fn scheme(&self, path: &Path) -> Result<Scheme> {
        let model = &self.model;
        let [prefix, suffix] = [&model.continuing_subword_prefix, &model.end_of_word_suffix]
            .map(|affix| affix.as_deref().unwrap_or(""));
        // The oldest files do not name their algorithm.
        let implied =
            if prefix == wordpiece::CONTINUES && model.merges.is_empty() { "WordPiece" } else { "BPE" };
        match (model.algorithm.as_deref().unwrap_or(implied), prefix, suffix) {
            ("WordPiece", wordpiece::CONTINUES, "") => self.wordpiece(path),
            ("BPE", "", "") if self.is_byte_level() => self.byte_level(path),
            ("BPE", "", "") => self.byte_fallback(path),
            (algorithm, "", "") => Err(unknown(path, "model", algorithm)),
            (algorithm, ..) => {
                Err(unknown(path, "model", format!("{algorithm} with the affix `{prefix}{suffix}`")))
            }
        }
    }

    fn wordpiece(&self, path: &Path) -> Result<Scheme> {
        if !matches!(steps(&self.pre_tokenizer)[..], [step] if step["type"] == "BertPreTokenizer") {
            return Err(unknown(path, "pre-tokenizer", &self.pre_tokenizer));
        }
        match steps(&self.normalizer)[..] {
            [step]
                if step["type"] == "BertNormalizer"
                    && step["clean_text"] != false
                    && step["handle_chinese_chars"] != false =>
            {
                let (lowercase, strip_accents) =
                    (step["lowercase"] != false, step["strip_accents"].as_bool());
                Ok(Scheme::WordPiece(Folding { lowercase, strip_accents }))
            }
            _ => Err(unknown(path, "normalizer", &self.normalizer)),
        }
    }

    /// Gemma cuts at spaces after it has replaced them all, and so never cuts.
    pub fn is_gemma(&self) -> bool {
        matches!(steps(&self.pre_tokenizer)[..], [step] if step["type"] == "Split" && step["pattern"]["String"] == " ")
    }

    fn byte_level(&self, path: &Path) -> Result<Scheme> {
        let normalizers = steps(&self.normalizer);
        if normalizers.iter().any(|step| step["type"] != "NFC") {
            return Err(unknown(path, "normalizer", &self.normalizer));
        }
        let whole_words = self.model.ignore_merges;
        let rules = split_patterns(&steps(&self.pre_tokenizer))
            .and_then(|patterns| Rules::matching(&patterns, whole_words))
            .ok_or_else(|| unknown(path, "pre-tokenizer", &self.pre_tokenizer))?;
        if rules.whole_words != whole_words {
            tracing::warn!(
                "{} sets `ignore_merges` to {whole_words}, which GGUF's `{}` rules do not, so rare words \
                 may be cut into other tokens",
                path.display(),
                rules.names[0],
            );
        }
        Ok(Scheme::ByteLevel { rules, composes: !normalizers.is_empty() })
    }

    pub fn byte_fallback(&self, path: &Path) -> Result<Scheme> {
        if !self.model.byte_fallback {
            return Err(unknown(path, "model", "BPE that is neither byte-level nor falls back to bytes"));
        }
        let space = SPACE.to_string();
        let (mut prefix, mut escapes) = (Prefix::Never, false);
        for step in steps(&self.normalizer) {
            match step["type"].as_str() {
                Some("Prepend") if step["prepend"] == space => prefix = Prefix::EveryPart,
                Some("Replace") if step["pattern"]["String"] == " " && step["content"] == space => {
                    escapes = true
                }
                _ => return Err(unknown(path, "normalizer", &self.normalizer)),
            }
        }
        match steps(&self.pre_tokenizer)[..] {
            [] if escapes => {}
            [_] if escapes && prefix == Prefix::Never && self.is_gemma() => return Ok(Scheme::Characters),
            [step]
                if step["type"] == "Metaspace" && step["replacement"] == space && step["split"] == false =>
            {
                prefix = Prefix::named(step["prepend_scheme"].as_str().unwrap_or("always"))
                    .ok_or_else(|| unknown(path, "pre-tokenizer", step))?;
            }
            _ => return Err(unknown(path, "pre-tokenizer", &self.pre_tokenizer)),
        }
        Ok(Scheme::SentencePiece { prefix })
    }

    /// The token put between the two texts of a pair.
    pub fn separator(&self) -> Option<&str> {
        let parts = steps(&self.post_processor).into_iter().find_map(|step| step["pair"].as_array())?;
        parts.iter().skip_while(|part| part["Sequence"]["id"] != "A").nth(1)?["SpecialToken"]["id"].as_str()
    }

    /// The tokens put before and after every text, or `None` if the post-processor does not say.
    pub fn wrappers(&self) -> Option<[Option<&str>; 2]> {
        let steps = steps(&self.post_processor);
        match steps.iter().find_map(|step| step["single"].as_array()) {
            Some(parts) => {
                Some([parts.first(), parts.last()].map(|part| part?["SpecialToken"]["id"].as_str()))
            }
            None => self.ends_in_bytes().then_some([None, None]),
        }
    }

    /// Whether the post-processor has a byte-level step, which adds no token.
    pub fn ends_in_bytes(&self) -> bool {
        steps(&self.post_processor).iter().any(|step| step["type"] == "ByteLevel")
    }
}

/// Each step as the pattern whose matches it isolates, or `None` if one does something else.
fn split_patterns(steps: &[&Json]) -> Option<Vec<String>> {
    let (byte_level, before) = steps.split_last()?;
    if byte_level["type"] != "ByteLevel" || byte_level["add_prefix_space"] == true {
        return None;
    }
    let mut patterns = Vec::new();
    for step in before {
        // Keeping only the matches is the same thing, as the patterns written that way leave no gaps.
        let isolates =
            step["behavior"] == "Isolated" || (step["behavior"] == "Removed" && step["invert"] == true);
        patterns.push(match step["type"].as_str()? {
            "Digits" if step["individual_digits"] == true => split::DIGIT.to_owned(),
            "Split" if isolates => step["pattern"]["Regex"].as_str()?.to_owned(),
            _ => return None,
        });
    }
    if byte_level["use_regex"] != false {
        patterns.push(split::GPT2.to_owned());
    }
    Some(patterns)
}
