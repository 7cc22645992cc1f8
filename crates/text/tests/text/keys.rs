//! A GGUF's tokenizer keys, as other converters write them. Each is obeyed, or refused by name.

use hf2q_formats::gguf::{Metadata, Value};
use hf2q_text::{Chat, ChatTemplate, Error, Tokenizer};
use serde_json::{Value as Json, json};

use crate::common::{TestFolder, byte_fallback, byte_level, gemma, smollm, split, with, wordpiece};
use crate::{LLAMA3, TEXT};

const ROWS: usize = 400;

fn key(name: &str) -> String {
    format!("tokenizer.ggml.{name}")
}

fn changed(file: &Json, changes: &[(&str, Value)]) -> Metadata {
    let mut metadata = TestFolder::with(file).export(ROWS).unwrap();
    for (name, value) in changes {
        metadata.set(key(name), value.clone());
    }
    metadata
}

fn tokenizer(file: &Json, changes: &[(&str, Value)]) -> Tokenizer {
    Tokenizer::from_metadata(&changed(file, changes)).unwrap()
}

fn refusal(metadata: &Metadata) -> String {
    Tokenizer::from_metadata(metadata).err().expect("it is refused").to_string()
}

/// Gives the last rows these spellings and this kind, and returns the first one's id.
fn respell(metadata: &mut Metadata, spellings: &[&str], kind: i64) -> u32 {
    let mut tokens = metadata.get(&key("tokens")).and_then(Value::as_strings).unwrap().to_vec();
    let mut kinds = metadata.get(&key("token_type")).and_then(Value::as_ints).unwrap();
    let first = tokens.len() - spellings.len();
    for (id, spelling) in (first..).zip(spellings) {
        tokens[id] = spelling.to_string();
        kinds[id] = kind;
    }
    metadata.set(key("tokens"), tokens);
    metadata.set(key("token_type"), kinds);
    first as u32
}

#[test]
fn a_key_that_cannot_be_obeyed_is_named() {
    let cases: [(Json, &str, Value); 12] = [
        (smollm(), "fold_digits", true.into()),
        (wordpiece(true, None), "fold_digits", false.into()),
        (smollm(), "dna_auto_tags", true.into()),
        (smollm(), "normalizer.strip_accents", true.into()),
        (byte_fallback(), "remove_extra_whitespaces", true.into()),
        (byte_fallback(), "precompiled_charsmap", vec![1u8].into()),
        (byte_fallback(), "metaspace.prepend_scheme", "sometimes".into()),
        (gemma(), "metaspace.prepend_scheme", "first".into()),
        // A value of the wrong type is not the same as none.
        (smollm(), "add_bos_token", "true".into()),
        (smollm(), "eos_token_id", "2".into()),
        (smollm(), "suppress_tokens", 7u32.into()),
        (smollm(), "pre", "default".into()),
    ];
    for (file, name, value) in cases {
        let message = refusal(&changed(&file, &[(name, value)]));
        assert!(message.contains(&key(name)), "{message}");
    }
    assert!(refusal(&changed(&smollm(), &[("pre", "soprano".into())])).contains("`soprano`"));

    let mut newer = changed(&smollm(), &[]);
    newer.set("tokenizer.hf2q.newer", true);
    assert!(
        matches!(Tokenizer::from_metadata(&newer), Err(Error::Key(key)) if key == "tokenizer.hf2q.newer")
    );
}

#[test]
fn the_harmless_keys_of_published_files_change_nothing() {
    let harmless: [(&str, Value); 13] = [
        ("add_padding_token", false.into()),
        ("add_unknown_token", false.into()),
        ("add_mask_token", false.into()),
        ("add_seperator_token", false.into()),
        ("add_cls_token", false.into()),
        ("bos_token_ids", vec![1i32].into()),
        ("token_type_count", 2u32.into()),
        ("clean_spaces", true.into()),
        ("remove_extra_whitespaces", false.into()),
        ("precompiled_charsmap", Vec::<u8>::new().into()),
        ("padding_token_id", u32::MAX.into()),
        ("mask_token_id", (-1i32).into()),
        ("suppress_tokens", Vec::<i32>::new().into()),
    ];
    for file in [smollm(), byte_fallback(), gemma(), wordpiece(true, None)] {
        let mut metadata = changed(&file, &harmless);
        metadata.set("tokenizer.huggingface.json", "{}");
        let text = "The  pier , 2024";
        let ids = Tokenizer::from_metadata(&metadata).unwrap().encode_prompt(text).unwrap();
        assert_eq!(ids, tokenizer(&file, &[]).encode_prompt(text).unwrap());
    }
}

#[test]
fn suppressed_tokens_are_banned_and_can_still_be_read() {
    let plain = tokenizer(&smollm(), &[]);
    let ids = plain.encode_plain(" the").unwrap();
    let ours = tokenizer(&smollm(), &[("suppress_tokens", vec![ids[0] as i32, -1, 399, 400, 3].into())]);
    assert_eq!(ours.banned_ids(), [&[3, ids[0]], plain.unused_ids()].concat());
    assert_eq!(ours.unused_ids(), plain.unused_ids());
    assert_eq!(ours.encode_plain(" the").unwrap(), ids);
}

#[test]
fn gemma_gets_bos_whatever_its_file_says() {
    assert_eq!(tokenizer(&gemma(), &[("add_bos_token", false.into())]).bos_to_add(), Some(1));
    assert_eq!(tokenizer(&byte_fallback(), &[("add_bos_token", false.into())]).bos_to_add(), None);
}

#[test]
fn ollamas_gemma_is_read_as_gemma() {
    let mut metadata = changed(&gemma(), &[("model", "llama".into()), ("pre", "gemma4".into())]);
    metadata.remove(&key("add_space_prefix"));
    let kinds = metadata.get(&key("token_type")).and_then(Value::as_ints).unwrap();
    let without_bytes: Vec<i64> = kinds.into_iter().map(|kind| if kind == 6 { 1 } else { kind }).collect();
    metadata.set(key("token_type"), without_bytes);
    let ours = Tokenizer::from_metadata(&metadata).unwrap();
    crate::common::agrees_with_the_oracle(&ours, &gemma(), TEXT);
    assert_eq!(ours.bytes(ours.encode_plain("\n").unwrap()[0]), b"\n");
}

#[test]
fn ollamas_bert_keeps_its_opening_and_closing_tokens() {
    let unstated = ["add_bos_token", "add_eos_token", "add_cls_token"].map(|name| (name, Value::from(false)));
    assert_eq!(tokenizer(&wordpiece(true, None), &unstated).encode_prompt("the").unwrap(), [2, 5, 3]);
    assert_eq!(tokenizer(&wordpiece(true, None), &unstated[..2]).encode_prompt("the").unwrap(), [5]);
}

#[test]
fn llama_3_is_known_by_its_tokens_when_its_rules_have_no_name() {
    let file = with(byte_level(split(LLAMA3), false), "/model/ignore_merges", json!(true));
    let mut metadata = TestFolder::with(&file).export(128_010).unwrap();
    metadata.remove(&key("pre"));
    assert!(matches!(Tokenizer::from_metadata(&metadata), Err(Error::NoRules)));
    respell(
        &mut metadata,
        &["<|begin_of_text|>", "1!", "2!", "3!", "4!", "5!", "6!", "7!", "8!", "<|eot_id|>"],
        3,
    );
    let ids = Tokenizer::from_metadata(&metadata).unwrap().encode_plain("the2024").unwrap();
    assert_eq!(ids, tokenizer(&file, &[]).encode_plain("the2024").unwrap());
}

/// llama.cpp's published ids for `qwen35` keep a letter and its accent apart.
#[test]
fn text_is_composed_as_the_key_says_or_else_as_the_rules_do() {
    let cases = [
        ("qwen35", None, false),
        ("qwen35", Some(true), true),
        ("qwen2", None, true),
        ("qwen2", Some(false), false),
    ];
    for (name, stated, composes) in cases {
        let mut changes = vec![("pre", Value::from(name))];
        changes.extend(stated.map(|stated| ("normalizer.nfc", stated.into())));
        let ours = tokenizer(&smollm(), &changes);
        let is_same = ours.encode_plain("e\u{301}").unwrap() == ours.encode_plain("é").unwrap();
        assert_eq!(is_same, composes, "{name}, {stated:?}");
    }
}

#[test]
fn a_normalizers_keys_hold_in_every_scheme() {
    for file in [smollm(), byte_fallback(), gemma(), wordpiece(false, None)] {
        let ours =
            tokenizer(&file, &[("normalizer.nfc", true.into()), ("normalizer.lowercase", true.into())]);
        assert_eq!(ours.encode_plain("THE E\u{301}").unwrap(), ours.encode_plain("the é").unwrap());
    }
}

#[test]
fn the_markers_of_infill_come_from_keys_before_spellings() {
    let plain = tokenizer(&smollm(), &[]);
    assert!(matches!(plain.encode_infill("a", "b"), Err(Error::NoInfill)));
    let [a, b] = ["a", "b"].map(|text| plain.encode_plain(text).unwrap()[0]);

    let mut metadata = changed(&smollm(), &[]);
    let first = respell(&mut metadata, &["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"], 3);
    let infill =
        |metadata: &Metadata| Tokenizer::from_metadata(metadata).unwrap().encode_infill("a", "b").unwrap();
    assert_eq!(infill(&metadata), [first, a, first + 1, b, first + 2]);
    for (names, start) in [(["prefix", "suffix", "middle"], 10), (["fim_pre", "fim_suf", "fim_mid"], 20)] {
        for (name, id) in names.into_iter().zip(start..) {
            metadata.set(key(&format!("{name}_token_id")), id);
        }
        assert_eq!(infill(&metadata), [start, a, start + 1, b, start + 2]);
    }
}

#[test]
fn code_llamas_markers_of_infill_are_plain_pieces() {
    let mut metadata = changed(&byte_fallback(), &[]);
    let first = respell(&mut metadata, &["▁<PRE>", "▁<SUF>", "▁<MID>", "▁<EOT>"], 1);
    let ours = Tokenizer::from_metadata(&metadata).unwrap();
    let word = ours.encode_plain("the").unwrap()[0];
    assert_eq!(ours.encode_infill("the", "").unwrap(), [1, first, word, first + 1, first + 2]);
    assert!(ours.end_ids().contains(&(first + 3)));
}

#[test]
fn the_start_of_another_file_ends_what_was_filled_in() {
    let mut metadata =
        changed(&smollm(), &[("fim_pad_token_id", 7u32.into()), ("fim_rep_token_id", 8u32.into())]);
    let first = respell(&mut metadata, &["<|file_sep|>", "<fim_prefix>", "<fim_suffix>", "<fim_middle>"], 3);
    let ours = Tokenizer::from_metadata(&metadata).unwrap();
    let end = ours.control_id("<|im_end|>").unwrap();
    assert_eq!(ours.end_ids(), [7, 8, end, first]);

    respell(&mut metadata, &["<other>"], 3);
    assert_eq!(Tokenizer::from_metadata(&metadata).unwrap().end_ids(), [7, 8, end], "it cannot fill in");
}

#[test]
fn an_end_of_turn_that_was_not_marked_as_control_ends_the_turn() {
    for kind in [1, 4] {
        let mut metadata = changed(&smollm(), &[]);
        let first = respell(&mut metadata, &["<|eot_id|>", "</s>"], kind);
        let ours = Tokenizer::from_metadata(&metadata).unwrap();
        assert_ne!(ours.encode_plain("<|eot_id|>").unwrap(), [first], "a message cannot end its turn");
        assert!(ours.end_ids().contains(&first));
        assert!(!ours.end_ids().contains(&(first + 1)), "that one is also a tag of HTML");
    }
}

#[test]
fn a_template_is_given_every_special_token() {
    let ours = tokenizer(&wordpiece(true, None), &[]);
    let template =
        ChatTemplate::new("{{ unk_token }}{{ sep_token }}{{ pad_token }}{{ mask_token }}").unwrap();
    assert_eq!(ours.render_chat(&template, &Chat::new(&[])).unwrap(), "[UNK][SEP][PAD][MASK]");
}
