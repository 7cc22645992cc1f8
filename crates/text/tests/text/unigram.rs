//! Unigram tokenizers of XLM-R's kind.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hf2q_text::Tokenizer;
use proptest::prelude::*;
use serde_json::{Value as Json, json};

use crate::common::{TestFolder, added_token, for_any, with};

const ROWS: usize = 40;
const CHARACTER_MAP: &str = "tokenizer.ggml.precompiled_charsmap";
const TEXT: &str = "( |  |\n|\u{3000}|a|b|ab|aba|A|語|🦀|é|</s>|<unk>){0,14}";

/// A table that rewrites `A` as `ab`: the root, its child for `A`, and that child's value.
fn character_map() -> Vec<u8> {
    let mut units = [0_u32; 256];
    let child = 1 ^ usize::from(b'A');
    units[0] = 1 << 10;
    units[child] = 2 << 10 | 1 << 8 | u32::from(b'A');
    units[child ^ 2] = 1 << 31;
    let trie = units.iter().flat_map(|unit| unit.to_le_bytes());
    1024_u32.to_le_bytes().into_iter().chain(trie).chain(*b"ab\0").collect()
}

fn unigram() -> Json {
    let markers = ["<s>", "<pad>", "</s>", "<unk>"];
    // Some cuts tie, and `語` has a piece only at a word's start.
    let pieces = [
        ("▁", -2.0),
        ("a", -3.0),
        ("b", -3.0),
        ("ab", -4.0),
        ("ba", -4.0),
        ("▁a", -5.0),
        ("▁ab", -6.5),
        ("aba", -7.5),
        ("▁語", -9.0),
    ];
    let vocab: Vec<_> = markers.map(|marker| (marker, 0.0)).into_iter().chain(pieces).collect();
    let added: Vec<_> =
        markers.iter().enumerate().map(|(id, marker)| added_token(id, marker, true)).collect();
    let marks_words =
        json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": true});
    json!({
        "version": "1.0", "added_tokens": added,
        "normalizer": {"type": "Precompiled", "precompiled_charsmap": BASE64_STANDARD.encode(character_map())},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, marks_words]},
        "post_processor": {
            "type": "RobertaProcessing", "cls": ["<s>", 0], "sep": ["</s>", 2], "trim_offsets": true,
            "add_prefix_space": true,
        },
        "model": {"type": "Unigram", "unk_id": 3, "vocab": vocab},
    })
}

#[test]
fn its_ids_are_those_of_the_tokenizers_crate() {
    let ours = TestFolder::with(&unigram()).tokenizer(ROWS);
    let oracle: tokenizers::Tokenizer = unigram().to_string().parse().unwrap();
    assert_eq!(ours.encode_prompt("A").unwrap(), ours.encode_prompt("ab").unwrap());
    assert_eq!(ours.separator_to_add(), Some(2));
    for_any(TEXT, |text| {
        let wanted = oracle.encode(text.as_str(), true).unwrap();
        prop_assert_eq!(ours.encode_prompt(&text).unwrap(), wanted.get_ids());
        Ok(())
    });
}

#[test]
fn a_file_that_keeps_white_space_is_read_only_under_xlm_rs_class() {
    let marks_words = unigram()["pre_tokenizer"]["pretokenizers"][1].clone();
    let folder = TestFolder::with(&with(unigram(), "/pre_tokenizer", marks_words));
    assert!(folder.export(ROWS).unwrap_err().to_string().contains("keeps white space"));
    let folder =
        folder.file("tokenizer_config.json", json!({"tokenizer_class": "XLMRobertaTokenizer"}).to_string());
    assert_eq!(folder.tokenizer(ROWS).encode_bare(" a  ab ").unwrap(), [9, 4, 7]);
}

#[test]
fn a_file_that_marks_only_some_words_is_refused() {
    const KEY: &str = "tokenizer.ggml.metaspace.prepend_scheme";
    for scheme in ["never", "first"] {
        let mut metadata = TestFolder::with(&unigram()).export(ROWS).unwrap();
        metadata.set(KEY, scheme);
        let error = Tokenizer::from_metadata(&metadata).err().unwrap();
        assert!(error.to_string().contains(KEY), "{error}");
    }
}

#[test]
fn a_damaged_character_map_is_refused_or_applies() {
    let metadata = TestFolder::with(&unigram()).export(ROWS).unwrap();
    let load = |map: Vec<u8>| {
        let mut metadata = metadata.clone();
        metadata.set(CHARACTER_MAP, map);
        Tokenizer::from_metadata(&metadata)
    };
    let error = load(character_map()[..700].to_vec()).err().unwrap();
    assert!(error.to_string().contains(CHARACTER_MAP), "{error}");
    // The size, the root, and the child with its value.
    let place = prop_oneof![0..8_usize, 260..272_usize];
    for_any((place, any::<u8>()), |(place, byte)| {
        let mut map = character_map();
        map[place] = byte;
        if let Ok(tokenizer) = load(map) {
            prop_assert!(tokenizer.encode_bare("A語 aé").is_ok());
        }
        Ok(())
    });
}
