//! A checkpoint's vocabulary before its added tokens: from whichever files hold it, under the settings
//! that transformers lets outrank those files.

use super::checkpoint::{TOKENIZER, TokenizerFolder};
use super::{Prefix, TokenTable, TokenizerScheme, files, merges_file, sentencepiece, tiktoken, wordpiece};
use crate::split::Rules;
use crate::{Error, Result};

/// The classes that build BERT's tokenizer, under one name or another.
const BERT_CLASSES: [&str; 6] = [
    "BertTokenizer",
    "ConvBertTokenizer",
    "DistilBertTokenizer",
    "ElectraTokenizer",
    "MobileBertTokenizer",
    "SqueezeBertTokenizer",
];
const LLAMA_CLASS: &str = "LlamaTokenizer";
/// For these model types, transformers passes over the class and goes by the files.
const GO_BY_FILES: [&str; 5] = ["mistral", "mistral3", "ministral3", "mixtral", "phi3"];
/// The special tokens that the classes of `vocab.json` have unless they are told otherwise.
const DEFAULT_SPECIAL: &str = "<|endoftext|>";

pub(super) fn table(checkpoint: &mut TokenizerFolder, rows: usize) -> Result<TokenTable> {
    if checkpoint.flag("split_special_tokens") == Some(true) {
        return Err(checkpoint.refusal("split_special_tokens"));
    }
    let mut table = match from_tokenizer_files(checkpoint, rows)? {
        Some(table) => table,
        None => super::tekken::table(checkpoint, rows)?.map_or_else(|| from_lists(checkpoint, rows), Ok)?,
    };
    match &mut table.scheme {
        TokenizerScheme::ByteLevel(rules) => *rules = byte_level_rules(checkpoint, rules)?,
        TokenizerScheme::SentencePiece(prefix) => *prefix = sentencepiece_prefix(checkpoint, *prefix),
        TokenizerScheme::Characters => {}
        TokenizerScheme::Unigram => check_unigram(checkpoint)?,
        TokenizerScheme::WordPiece(folding) => {
            folding.lowercase = checkpoint.flag("do_lower_case").unwrap_or(folding.lowercase);
            folding.strip_accents = checkpoint.flag("strip_accents").or(folding.strip_accents);
            folding.splits_ideographs =
                checkpoint.flag("tokenize_chinese_chars").unwrap_or(folding.splits_ideographs);
        }
    }
    table.normalizer.lowercase |= checkpoint.sentence_settings["do_lower_case"] == true;
    // GGUF has one key for both ways to lower case. This one leaves accents alone.
    if let TokenizerScheme::WordPiece(folding) = &mut table.scheme
        && std::mem::take(&mut table.normalizer.lowercase)
        && !folding.lowercase
    {
        folding.lowercase = true;
        folding.strip_accents.get_or_insert(false);
    }
    Ok(table)
}

/// From `tokenizer.model`, `tokenizer.json` or both.
fn from_tokenizer_files(checkpoint: &TokenizerFolder, rows: usize) -> Result<Option<TokenTable>> {
    let json_path = checkpoint.folder.join(TOKENIZER);
    let model_path = checkpoint.folder.join("tokenizer.model");
    let tokenizer = checkpoint.tokenizer.as_ref();
    // Beside a byte-level tokenizer, `tokenizer.model` is in tiktoken's format.
    // Gemma 3's GGUF files hold its SentencePiece model, and those of later Gemmas only merges.
    let is_gemma3 = ["gemma3", "gemma3_text"].contains(&checkpoint.model_type());
    let stands_alone = tokenizer
        .is_some_and(|file| file.is_byte_level() || file.is_unigram() || file.is_gemma() && !is_gemma3);
    let model = if stands_alone { None } else { files::bytes(&model_path)? };
    let Some(model) = model else {
        let Some(file) = tokenizer else { return Ok(None) };
        // BERT's class sets this limit itself.
        if file.longest_word().is_some_and(|longest| longest != wordpiece::LONGEST_WORD)
            && !is_bert(checkpoint)
        {
            return Err(Error::Setting { path: json_path, setting: "max_input_chars_per_word".to_owned() });
        }
        return file.table(&json_path, rows).map(Some);
    };
    let model = sentencepiece::SentencePieceModel::parse(&model_path, &model)?;
    // Llama's class keeps every space, whatever the file says.
    if model.collapses_spaces
        && tokenizer.is_none()
        && checkpoint.class().is_some_and(|class| class != LLAMA_CLASS)
    {
        return Err(Error::Setting { path: model_path, setting: "remove_extra_whitespaces".to_owned() });
    }
    let mut table = model.table(rows)?;
    // transformers goes by `tokenizer.json`, whose merges may be in another order than the scores.
    if let Some(file) = tokenizer
        && let Ok(scheme) = file.byte_fallback(&json_path)
    {
        if !file.is_gemma() {
            table.scheme = scheme;
        }
        table.merges = file.merges();
        table.normalizer = file.normalizer().0;
    }
    Ok(Some(table))
}

/// From `vocab.json` with `merges.txt`, `tiktoken.model` or `vocab.txt`. These hold no rules, which are the class's.
fn from_lists(checkpoint: &mut TokenizerFolder, rows: usize) -> Result<TokenTable> {
    let folder = checkpoint.folder;
    let unknown_class = |file: &'static str, class: Option<&str>| Error::Class {
        folder: folder.to_owned(),
        file,
        class: class.map_or("missing".to_owned(), |class| format!("`{class}`")),
    };
    if folder.join(merges_file::VOCABULARY).exists() {
        let class = checkpoint.class();
        let (name, defaults) = match class {
            Some("GPT2Tokenizer") => ("gpt-2", ["unk_token", "eos_token", "bos_token"]),
            Some("Qwen2Tokenizer") => ("qwen2", ["unk_token", "eos_token", "pad_token"]),
            Some("Qwen3_5Tokenizer") => ("qwen35", ["unk_token", "eos_token", "pad_token"]),
            _ => return Err(unknown_class(merges_file::VOCABULARY, class)),
        };
        let mut table = merges_file::table(folder, known_rules(name), rows)?;
        table.normalizer.composes = name != "gpt-2";
        if table.id(DEFAULT_SPECIAL).is_some() {
            for key in defaults {
                if checkpoint.settings.get(key).is_none() {
                    checkpoint.settings[key] = DEFAULT_SPECIAL.into();
                }
            }
        }
        return Ok(table);
    }
    if folder.join(tiktoken::FILE).exists() {
        // Moonshot's class, whose pattern is in its code.
        if checkpoint.class() != Some("TikTokenTokenizer") {
            return Err(unknown_class(tiktoken::FILE, checkpoint.class()));
        }
        return tiktoken::table(&folder.join(tiktoken::FILE), known_rules("kimi-k2"), rows);
    }
    let Some(table) = wordpiece::listed(&folder.join(wordpiece::VOCABULARY), rows)? else {
        return Err(Error::NoTokenizerFile { folder: folder.to_owned() });
    };
    if !is_bert(checkpoint) {
        return Err(unknown_class(wordpiece::VOCABULARY, checkpoint.class()));
    }
    for (key, usual) in wordpiece::SPECIAL_TOKENS {
        if checkpoint.settings[key].is_null() && table.id(usual).is_some() {
            checkpoint.settings[key] = usual.into();
        }
    }
    Ok(table)
}

/// XLM-R's class cuts words at white space, whatever the file says. Under any other, the file must.
fn check_unigram(checkpoint: &TokenizerFolder) -> Result<()> {
    let is_xlm_roberta = checkpoint.class() == Some("XLMRobertaTokenizer");
    if is_xlm_roberta && checkpoint.flag("add_prefix_space") == Some(false) {
        return Err(checkpoint.refusal("add_prefix_space"));
    }
    if is_xlm_roberta || checkpoint.tokenizer.as_ref().is_some_and(|file| file.drops_white_space()) {
        return Ok(());
    }
    let rules = "Unigram that keeps white space".to_owned();
    Err(Error::UnknownRules { path: checkpoint.folder.join(TOKENIZER), part: "pre-tokenizer", rules })
}

fn is_bert(checkpoint: &TokenizerFolder) -> bool {
    checkpoint.class().is_none_or(|class| BERT_CLASSES.contains(&class))
}

fn known_rules(name: &str) -> &'static Rules {
    Rules::named(name).expect("tests convert a checkpoint with each of these rules")
}

fn byte_level_rules(checkpoint: &TokenizerFolder, in_file: &'static Rules) -> Result<&'static Rules> {
    // Other classes take their pre-tokenizer from `tokenizer.json`, and only keep this setting.
    let builds_its_own =
        matches!(checkpoint.class(), Some("GPT2Tokenizer" | "Qwen2Tokenizer" | "Qwen3_5Tokenizer"));
    if builds_its_own && checkpoint.flag("add_prefix_space") == Some(true) {
        return Err(checkpoint.refusal("add_prefix_space"));
    }
    // Some of Mistral's checkpoints were published with another family's pattern.
    let is_misprinted = checkpoint.flag("fix_mistral_regex") == Some(true)
        && ["mistral", "mistral3", "ministral3"].contains(&checkpoint.model_type());
    Ok(if is_misprinted { known_rules("tekken") } else { in_file })
}

fn sentencepiece_prefix(checkpoint: &TokenizerFolder, in_file: Prefix) -> Prefix {
    let adds_space = checkpoint.flag("add_prefix_space");
    let is_llama = checkpoint.class() == Some(LLAMA_CLASS) && !GO_BY_FILES.contains(&checkpoint.model_type());
    let obeys_legacy = is_llama || (checkpoint.tokenizer.is_none() && in_file != Prefix::Never);
    match checkpoint.flag("legacy") {
        _ if adds_space == Some(false) => Prefix::Never,
        Some(false) if obeys_legacy => Prefix::FirstPartWithoutOne,
        Some(true) if is_llama => Prefix::EveryPartWithoutOne,
        None if is_llama && adds_space == Some(true) && in_file == Prefix::Never => {
            Prefix::FirstPartWithoutOne
        }
        _ => in_file,
    }
}
