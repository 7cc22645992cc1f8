//! Tiny tokenizers in the layouts of published ones.

use hf2q_formats::gguf::Metadata;
use hf2q_text::{Result, Tokenizer, vocab};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use serde_json::{Map, Value as Json, json};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

pub const CHATML: &str =
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}";

/// `_` stands for the vocabulary's spelling of a space.
const MERGES: [&str; 11] = ["h e", "_ t", "_t he", "t h", "i n", "_ _", "2 0", "20 2", "' s", "Z Z", "_ in"];

pub struct TestFolder(tempfile::TempDir);

impl TestFolder {
    pub fn empty() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn with(tokenizer: &Json) -> Self {
        Self::empty().file("tokenizer.json", tokenizer.to_string())
    }

    pub fn file(self, name: &str, content: impl AsRef<[u8]>) -> Self {
        let path = self.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, content).unwrap();
        self
    }

    pub fn path(&self) -> &std::path::Path {
        self.0.path()
    }

    pub fn export(&self, rows: usize) -> Result<Metadata> {
        let mut metadata = Metadata::default();
        vocab::export(self.0.path(), rows, &mut metadata).map(|()| metadata)
    }

    pub fn tokenizer(&self, rows: usize) -> Tokenizer {
        Tokenizer::from_metadata(&self.export(rows).unwrap()).unwrap()
    }
}

fn bpe(mut tokens: Vec<String>, space: &str, leading_controls: usize) -> Json {
    let merges = MERGES.map(|line| line.replace('_', space));
    tokens.extend(merges.iter().map(|line| line.replace(' ', "")));
    // No merge makes this one, so only a tokenizer that takes whole words can give it.
    tokens.push("the".to_owned());
    let vocab: Map<_, _> = tokens.iter().enumerate().map(|(id, token)| (token.clone(), json!(id))).collect();
    let base = tokens.len();
    tokens.extend(["<|im_start|>", "<|im_end|>", "<think>"].map(String::from));
    let added = (0..leading_controls).chain(base..tokens.len());
    let added = added.map(|id| added_token(id, &tokens[id], tokens[id] != "<think>"));
    json!({
        "added_tokens": added.collect::<Vec<_>>(),
        "normalizer": null,
        "pre_tokenizer": null,
        "model": {"type": "BPE", "vocab": vocab, "merges": merges, "ignore_merges": false},
    })
}

pub fn split(pattern: &str) -> Json {
    json!([{"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false}])
}

pub fn byte_level(mut steps: Json, use_regex: bool) -> Json {
    let mut alphabet: Vec<_> = ByteLevel::alphabet().into_iter().map(String::from).collect();
    alphabet.sort();
    let last =
        json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": use_regex});
    steps.as_array_mut().unwrap().push(last);
    let mut file = bpe(alphabet, "Ġ", 0);
    file["pre_tokenizer"] = json!({"type": "Sequence", "pretokenizers": steps});
    file
}

pub fn byte_fallback() -> Json {
    let mut tokens = ["<unk>", "<s>", "</s>"].map(String::from).to_vec();
    tokens.extend((0..=255).map(|byte| format!("<0x{byte:02X}>")));
    tokens.extend("▁thein20'sZ".chars().map(String::from));
    let mut file = bpe(tokens, "▁", 3);
    file["model"]["byte_fallback"] = json!(true);
    file["normalizer"] = json!({"type": "Sequence", "normalizers": [
        {"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]});
    let parts =
        json!([{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]);
    file["post_processor"] = json!({"type": "TemplateProcessing", "single": parts, "pair": parts,
        "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}}});
    file
}

/// Gemma's, with a piece that has a space inside.
pub fn gemma() -> Json {
    let mut file = byte_fallback();
    file["normalizer"] = file["normalizer"]["normalizers"][1].clone();
    file["pre_tokenizer"] = json!({"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": false});
    let vocab = file["model"]["vocab"].as_object_mut().unwrap();
    let id = vocab.shift_remove("the").unwrap();
    vocab.insert("he▁in".to_owned(), id);
    file["model"]["merges"].as_array_mut().unwrap().push(json!("he ▁in"));
    file
}

pub fn wordpiece_lines() -> Vec<String> {
    let words = [
        "[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "The", "##he", "in", "20", "##24", "語", "é",
        "##é",
    ];
    let singles = ('!'..='~').flat_map(|c| [c.to_string(), format!("##{c}")]);
    words.map(String::from).into_iter().chain(singles).collect()
}

pub fn wordpiece(lowercase: bool, strip_accents: Option<bool>) -> Json {
    let lines = wordpiece_lines();
    let vocab: Map<_, _> = lines.iter().enumerate().map(|(id, token)| (token.clone(), json!(id))).collect();
    let added = (0..5).map(|id| added_token(id, &lines[id], true));
    let mut word = added_token(lines.len(), "ZZ", false);
    word["normalized"] = json!(true);
    let special = |id: &str| json!({"SpecialToken": {"id": id, "type_id": 0}});
    let parts = json!([special("[CLS]"), {"Sequence": {"id": "A", "type_id": 0}}, special("[SEP]")]);
    let known = |id: usize| json!({"id": lines[id], "ids": [id], "tokens": [lines[id]]});
    json!({
        "added_tokens": added.chain([word]).collect::<Vec<_>>(),
        "normalizer": {"type": "BertNormalizer", "clean_text": true, "handle_chinese_chars": true,
                       "strip_accents": strip_accents, "lowercase": lowercase},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "TemplateProcessing", "single": parts, "pair": parts,
                           "special_tokens": {"[CLS]": known(2), "[SEP]": known(3)}},
        "model": {"type": "WordPiece", "unk_token": "[UNK]", "continuing_subword_prefix": "##",
                  "max_input_chars_per_word": 100, "vocab": vocab},
    })
}

pub fn added_token(id: usize, content: &str, special: bool) -> Json {
    json!({"id": id, "content": content, "special": special,
           "single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
}

pub fn for_any<S: Strategy>(strategy: S, check: impl Fn(S::Value) -> Result<(), TestCaseError>) {
    let config =
        Config { cases: 150, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() };
    TestRunner::new(config).run(&strategy, check).unwrap();
}

pub fn with(mut file: Json, pointer: &str, value: Json) -> Json {
    *file.pointer_mut(pointer).unwrap() = value;
    file
}

pub fn smollm() -> Json {
    byte_level(json!([{"type": "Digits", "individual_digits": true}]), true)
}

/// The ids of any text that `pattern` makes are those of the `tokenizers` crate.
pub fn agrees_with_the_oracle(ours: &Tokenizer, file: &Json, pattern: &str) {
    let oracle: tokenizers::Tokenizer = file.to_string().parse().unwrap();
    for_any(pattern, |text| {
        let want = oracle.encode(text.as_str(), false).unwrap();
        prop_assert_eq!(ours.encode_bare(&text).unwrap(), want.get_ids());
        Ok(())
    });
}
