//! Tiny tokenizers in the layouts of published ones.

use hf2q_formats::gguf::Metadata;
use hf2q_text::{Result, Tokenizer, vocab};
use serde_json::{Map, Value as Json, json};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

pub const CHATML: &str =
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}";

/// `_` stands for the vocabulary's spelling of a space.
const MERGES: [&str; 11] = ["h e", "_ t", "_t he", "t h", "i n", "_ _", "2 0", "20 2", "' s", "Z Z", "_ in"];

pub struct Folder(tempfile::TempDir);

impl Folder {
    pub fn empty() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn with(tokenizer: &Json) -> Self {
        Self::empty().file("tokenizer.json", tokenizer.to_string())
    }

    pub fn file(self, name: &str, content: impl AsRef<[u8]>) -> Self {
        std::fs::write(self.0.path().join(name), content).unwrap();
        self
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
    let added = (0..leading_controls).chain(base..tokens.len()).map(|id| {
        json!({"id": id, "content": tokens[id], "special": tokens[id] != "<think>",
               "single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
    });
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
