//! Reads `tokenizer.json`, and recognises its rules as ones that GGUF has a name for.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::Deserialize;
use serde_json::Value as Json;

use super::entries::{Entries, MergeRule};
use super::wrappers::Wrappers;
use super::{Folding, Normalizer, Prefix, TokenKind, TokenTable, TokenizerScheme, files, wordpiece};
use crate::alphabet::{SPACE, char_of, fallback_byte};
use crate::split::{self, Rules};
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
    #[serde(default)]
    truncation: Json,
    model: JsonModel,
}

#[derive(Clone, Default, Deserialize)]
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
struct JsonModel {
    #[serde(rename = "type")]
    algorithm: Option<String>,
    vocab: Entries,
    merges: Vec<MergeRule>,
    byte_fallback: bool,
    ignore_merges: bool,
    continuing_subword_prefix: Option<String>,
    end_of_word_suffix: Option<String>,
    dropout: Option<f64>,
    unk_token: Option<String>,
    unk_id: Option<usize>,
    max_input_chars_per_word: Option<usize>,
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

    pub fn longest_word(&self) -> Option<usize> {
        self.model.max_input_chars_per_word
    }

    pub fn truncates_left(&self) -> bool {
        self.truncation["direction"] == "Left"
    }

    /// The normalizer's first steps, which any scheme may have, and the rest.
    pub fn normalizer(&self) -> (Normalizer, Vec<&Json>) {
        let mut steps = steps(&self.normalizer).into_iter().peekable();
        let mut takes = |name: &str| {
            let mut is_there = false;
            while steps.next_if(|step| step["type"] == name).is_some() {
                is_there = true;
            }
            is_there
        };
        let normalizer = Normalizer { lowercase: takes("Lowercase"), composes: takes("NFC") };
        (normalizer, steps.collect())
    }

    /// The base vocabulary, without the added tokens.
    pub fn table(&self, path: &Path, rows: usize) -> Result<TokenTable> {
        let entries = match &self.model.vocab {
            Entries::Ids(entries) => entries,
            Entries::Scored(pieces) => return self.unigram(path, pieces, rows),
            Entries::Absent => return Err(files::damaged(path, "it has no `model.vocab`")),
        };
        let mut table = TokenTable::new(self.scheme(path)?, rows);
        if let Some((token, id)) = entries.iter().max_by_key(|(_, id)| *id).filter(|(_, id)| *id >= rows) {
            return Err(Error::TokenBeyondEmbedding { token: token.clone(), id: *id, rows });
        }
        self.check_model(path, entries)?;
        table.normalizer = self.normalizer().0;
        table.ignores_merges = self.model.ignore_merges;
        table.merges = self.merges();
        // Readers of SentencePiece vocabularies go by scores, so a piece scores by its first merge.
        let mut ranks = HashMap::new();
        if matches!(table.scheme, TokenizerScheme::SentencePiece(_)) {
            ranks.extend(
                table.merges.iter().enumerate().rev().map(|(rank, line)| (line.replace(' ', ""), rank)),
            );
        }
        let last = table.merges.len();
        let byte_level = self.is_byte_level();
        for (token, id) in entries {
            let is_byte = self.model.byte_fallback && !byte_level && fallback_byte(token).is_some();
            let kind = if is_byte { TokenKind::Byte } else { TokenKind::Normal };
            table.put(*id, token.clone(), kind, -(*ranks.get(token).unwrap_or(&last) as f32));
        }
        Ok(table)
    }

    fn unigram(&self, path: &Path, pieces: &[(String, f32)], rows: usize) -> Result<TokenTable> {
        if self.model.byte_fallback {
            return Err(unknown(path, "model", "Unigram that falls back to bytes"));
        }
        let marks_words = |step: &Json| {
            let prefixes = step["add_prefix_space"] != false
                && step["prepend_scheme"].as_str().is_none_or(|scheme| scheme == "always");
            step["type"] == "Metaspace" && step["replacement"] == SPACE.to_string() && prefixes
        };
        if !matches!(steps(&self.pre_tokenizer)[usize::from(self.drops_white_space())..], [step] if marks_words(step))
        {
            return Err(unknown(path, "pre-tokenizer", format!("Unigram with {}", self.pre_tokenizer)));
        }
        let mut table = TokenTable::new(TokenizerScheme::Unigram, rows);
        let (normalizer, further) = self.normalizer();
        table.normalizer = normalizer;
        for step in further {
            match step["type"].as_str() {
                Some("Precompiled") => {
                    let bytes =
                        BASE64_STANDARD.decode(step["precompiled_charsmap"].as_str().unwrap_or_default());
                    table.character_map = bytes
                        .map_err(|_| files::damaged(path, "its `precompiled_charsmap` is not base64"))?;
                }
                // These only remove white space, at which words end anyway.
                Some("Strip") => {}
                Some("Replace") if step["pattern"]["Regex"] == " {2,}" => {}
                _ => return Err(unknown(path, "normalizer", step)),
            }
        }
        for (id, (piece, score)) in pieces.iter().enumerate() {
            let kind = if Some(id) == self.model.unk_id { TokenKind::Unknown } else { TokenKind::Normal };
            table.put_base(id, piece.clone(), kind, *score)?;
        }
        Ok(table)
    }

    /// Whether its first step cuts words at white space, and keeps none.
    pub fn drops_white_space(&self) -> bool {
        steps(&self.pre_tokenizer).first().is_some_and(|step| step["type"] == "WhitespaceSplit")
    }

    pub fn is_unigram(&self) -> bool {
        matches!(self.model.vocab, Entries::Scored(_))
    }

    /// Refuses the settings that GGUF has no key for, where they would change any ids.
    fn check_model(&self, path: &Path, entries: &[(String, usize)]) -> Result<()> {
        let refusal = |setting: &str| Error::Setting { path: path.to_owned(), setting: setting.to_owned() };
        if self.model.dropout.is_some_and(|chance| chance > 0.0) {
            return Err(refusal("dropout"));
        }
        // A byte that the vocabulary lacks is left out, where this tokenizer would mark its place.
        if self.is_byte_level()
            && let Some(unknown) = &self.model.unk_token
            && entries.iter().any(|(token, _)| token == unknown)
        {
            let singles: HashSet<char> = entries.iter().filter_map(|(token, _)| token.parse().ok()).collect();
            let mut bytes_of_utf8 = (0..=0xbf).chain(0xc2..=0xf4);
            if !bytes_of_utf8.all(|byte| singles.contains(&char_of(byte))) {
                return Err(refusal("unk_token"));
            }
        }
        Ok(())
    }

    fn scheme(&self, path: &Path) -> Result<TokenizerScheme> {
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

    fn wordpiece(&self, path: &Path) -> Result<TokenizerScheme> {
        if !matches!(steps(&self.pre_tokenizer)[..], [step] if step["type"] == "BertPreTokenizer") {
            return Err(unknown(path, "pre-tokenizer", &self.pre_tokenizer));
        }
        match self.normalizer().1[..] {
            [step] if step["type"] == "BertNormalizer" && step["clean_text"] != false => {
                Ok(TokenizerScheme::WordPiece(Folding {
                    lowercase: step["lowercase"] != false,
                    strip_accents: step["strip_accents"].as_bool(),
                    splits_ideographs: step["handle_chinese_chars"] != false,
                }))
            }
            _ => Err(unknown(path, "normalizer", &self.normalizer)),
        }
    }

    /// Gemma cuts at spaces after it has replaced them all, and so never cuts.
    pub fn is_gemma(&self) -> bool {
        matches!(steps(&self.pre_tokenizer)[..], [step] if step["type"] == "Split" && step["pattern"]["String"] == " ")
    }

    fn byte_level(&self, path: &Path) -> Result<TokenizerScheme> {
        if !self.normalizer().1.is_empty() {
            return Err(unknown(path, "normalizer", &self.normalizer));
        }
        let patterns = split_patterns(&steps(&self.pre_tokenizer));
        let rules = patterns.and_then(|patterns| Rules::matching(&patterns, self.model.ignore_merges));
        rules
            .map(TokenizerScheme::ByteLevel)
            .ok_or_else(|| unknown(path, "pre-tokenizer", &self.pre_tokenizer))
    }

    pub fn byte_fallback(&self, path: &Path) -> Result<TokenizerScheme> {
        if !self.model.byte_fallback {
            return Err(unknown(path, "model", "BPE that is neither byte-level nor falls back to bytes"));
        }
        let space = SPACE.to_string();
        let mut prefix = Prefix::Never;
        let mut escapes = false;
        for step in self.normalizer().1 {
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
            [_] if escapes && prefix == Prefix::Never && self.is_gemma() => {
                return Ok(TokenizerScheme::Characters);
            }
            [step]
                if step["type"] == "Metaspace" && step["replacement"] == space && step["split"] == false =>
            {
                prefix = Prefix::named(step["prepend_scheme"].as_str().unwrap_or("always"))
                    .ok_or_else(|| unknown(path, "pre-tokenizer", step))?;
            }
            _ => return Err(unknown(path, "pre-tokenizer", &self.pre_tokenizer)),
        }
        Ok(TokenizerScheme::SentencePiece(prefix))
    }

    /// The tokens put around every text, or `None` if the post-processor does not say.
    pub fn wrappers(&self, path: &Path) -> Result<Option<Wrappers<'_>>> {
        Wrappers::of(&steps(&self.post_processor))
            .map_err(|_| unknown(path, "post-processor", &self.post_processor))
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
            "Digits" => split::DIGITS.to_owned(),
            "Split" if isolates => step["pattern"]["Regex"].as_str()?.to_owned(),
            _ => return None,
        });
    }
    if byte_level["use_regex"] != false {
        patterns.push(split::GPT2.to_owned());
    }
    Some(patterns)
}
