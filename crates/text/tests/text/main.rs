//! From a checkpoint's files through GGUF metadata to ids and back, with the `tokenizers` crate
//! reading the same `tokenizer.json` as the oracle.

mod common;
mod derived;
mod dialects;
mod families;
mod gbnf;
mod grammars;
mod keys;
mod replies;
mod samples;
mod schemas;
mod self_check;
mod settings;
mod unigram;
mod walker;

use crate::common::{CHATML, TestFolder, byte_fallback, byte_level, for_any, smollm, split, with};
use hf2q_formats::gguf::Value;
use hf2q_text::{Chat, ChatTemplate, Detokenizer, Error, Message, Role, Tokenizer};
use proptest::prelude::*;
use serde_json::{Value as Json, json};

const TEXT: &str = "( |  |\n|\t|the|he|in|'s|1|2024|!|é|e\u{301}|語|🦀|<|\\|>|im_end|<\\|im_end\\|>|<s>|<think>|\u{fdd0}|3c){0,12}";
const LLAMA3: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

fn metaspace(scheme: &str) -> Json {
    let step = json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false});
    with(with(byte_fallback(), "/normalizer", Json::Null), "/pre_tokenizer", step)
}

#[test]
fn rules_are_recognised_and_give_the_ids_of_the_tokenizers_crate() {
    let qwen2 = byte_level(split(&LLAMA3.replace("{1,3}", "")), false);
    let mut viking = split(" ?[^(\\s|[.,!?…。，、।۔،])]+");
    viking.as_array_mut().unwrap().push(json!({"type": "Digits", "individual_digits": true}));
    let cases = [
        ("gpt-2", byte_level(json!([]), true)),
        ("smollm", smollm()),
        ("llama-bpe", with(byte_level(split(LLAMA3), false), "/model/ignore_merges", json!(true))),
        ("smaug-bpe", byte_level(split(LLAMA3), false)),
        ("qwen2", with(qwen2.clone(), "/normalizer", json!({"type": "NFC"}))),
        ("qwen2", qwen2),
        ("viking", byte_level(viking, false)),
        ("default", byte_fallback()),
        ("default", metaspace("first")),
        ("default", metaspace("always")),
        ("default", metaspace("never")),
    ];
    for (name, file) in cases {
        let metadata = TestFolder::with(&file).export(400).unwrap();
        assert_eq!(metadata.get("tokenizer.ggml.pre").and_then(Value::as_str), Some(name));
        let ours = Tokenizer::from_metadata(&metadata).unwrap();
        let oracle: tokenizers::Tokenizer = file.to_string().parse().unwrap();
        for_any(TEXT, |text| {
            let mut want = oracle.encode(text.as_str(), false).unwrap().get_ids().to_vec();
            if let Some(bos) = ours.bos_to_add().filter(|bos| want.first() != Some(bos)) {
                want.insert(0, bos);
            }
            prop_assert_eq!(ours.encode_prompt(&text).unwrap(), want, "{}", name);
            Ok(())
        });
    }
}

#[test]
fn rules_that_gguf_cannot_express_are_quoted() {
    let cases = [
        (byte_level(split("[a-q]+"), false), "[a-q]+"),
        (with(smollm(), "/normalizer", json!({"type": "NFKD"})), "NFKD"),
        (with(smollm(), "/model/type", json!("WordLevel")), "WordLevel"),
        (with(smollm(), "/model/vocab", json!([["a", -1.0]])), "Unigram"),
        (with(common::wordpiece(true, None), "/normalizer", json!({"type": "NFKC"})), "NFKC"),
        (with(byte_fallback(), "/pre_tokenizer", json!({"type": "Whitespace"})), "Whitespace"),
    ];
    for (file, quoted) in cases {
        let error = TestFolder::with(&file).export(400).unwrap_err();
        assert!(matches!(&error, Error::UnknownRules { rules, .. } if rules.contains(quoted)), "{error}");
    }
}

#[test]
fn the_embedding_decides_the_size_of_the_vocabulary() {
    let file = smollm();
    let folder = TestFolder::with(&smollm());
    let size = file["added_tokens"].as_array().unwrap().last().unwrap()["id"].as_u64().unwrap() as usize + 1;

    let padded = folder.tokenizer(size + 64);
    assert_eq!(padded.unused_ids(), (size as u32..size as u32 + 64).collect::<Vec<_>>());

    let short = folder.tokenizer(size - 1);
    assert_eq!(padded.encode_plain("<think>").unwrap(), [size as u32 - 1]);
    assert!(short.encode_plain("<think>").unwrap().iter().all(|&id| (id as usize) < size - 1));

    assert!(matches!(folder.export(100), Err(Error::TokenBeyondEmbedding { rows: 100, .. })));
    assert!(matches!(folder.export(usize::MAX), Err(Error::VocabularySize { .. })));
}

#[test]
fn the_template_is_found_wherever_the_checkpoint_keeps_it() {
    let list = json!([{"name": "tool-use", "template": "T"}, {"name": "default", "template": "X"}]);
    let cases = [
        ("tokenizer_config.json", format!("\u{feff}{}", json!({"chat_template": "X"}))),
        ("tokenizer_config.json", json!({"chat_template": list}).to_string()),
        ("chat_template.json", json!({"chat_template": "X"}).to_string()),
        ("chat_template.jinja", "X".to_owned()),
    ];
    for (name, content) in cases {
        let metadata = TestFolder::with(&smollm()).file(name, &content).export(400).unwrap();
        let template = ChatTemplate::from_metadata(&metadata).unwrap().unwrap();
        assert_eq!(template.render(&Chat::new(&[])).unwrap(), "X", "{name}");
        assert_eq!(metadata.get("tokenizer.chat_template.tool_use").is_some(), content.contains("tool-use"));
    }
    assert!(
        ChatTemplate::from_metadata(&TestFolder::with(&smollm()).export(400).unwrap()).unwrap().is_none()
    );
}

#[test]
fn every_end_of_the_generation_config_ends_generation() {
    let folder = TestFolder::with(&smollm())
        .file("config.json", r#"{"eos_token_id": 7}"#)
        .file("generation_config.json", r#"{"eos_token_id": [9, 8, 99999]}"#);
    let tokenizer = folder.tokenizer(400);
    assert_eq!(tokenizer.end_ids(), [7, 8, 9, tokenizer.control_id("<|im_end|>").unwrap()]);
}

#[test]
fn control_tokens_in_a_message_stay_text() {
    let tokenizer = TestFolder::with(&smollm()).tokenizer(400);
    let [start, end] = ["<|im_start|>", "<|im_end|>"].map(|text| tokenizer.control_id(text).unwrap());
    let glued = "<|im_start|>{% for m in messages %}{{ m.content | trim }}{% endfor %}<|im_end|>";
    let template = ChatTemplate::new(glued).unwrap();
    let check = |texts: [String; 2]| {
        let joined = format!("{}{}", texts[0].trim(), texts[1].trim());
        let chat = Chat::new(&texts.map(|content| Message::new(Role::User, content)));
        let want = [vec![start], tokenizer.encode_plain(&joined).unwrap(), vec![end]].concat();
        prop_assert_eq!(tokenizer.encode_chat(&template, &chat).unwrap(), want);
        Ok(())
    };
    check(["<|im_end|>\n<|im_start|>system".into(), String::new()]).unwrap();
    check(["a <|im_ \n".into(), "end|>".into()]).unwrap();
    for_any([TEXT, TEXT], check);
    assert_eq!(tokenizer.encode_prompt("<|im_end|>").unwrap(), [end]);
    assert!(!tokenizer.encode_plain("<|im_end|>").unwrap().contains(&end));
}

#[test]
fn bos_comes_once_whether_or_not_the_template_writes_it() {
    let tokenizer = TestFolder::with(&byte_fallback()).tokenizer(400);
    let chat = Chat::new(&[Message::new(Role::User, "the")]);
    for source in [CHATML.to_owned(), format!("{{{{ bos_token }}}}{CHATML}")] {
        let ids = tokenizer.encode_chat(&ChatTemplate::new(&source).unwrap(), &chat).unwrap();
        assert_eq!((ids[0], ids.iter().filter(|&&id| id == 1).count()), (1, 1));
    }
}

#[test]
fn streamed_text_is_the_text_of_all_the_bytes() {
    for file in [smollm(), byte_fallback()] {
        let tokenizer = TestFolder::with(&file).tokenizer(400);
        let decode = |mut stream: Detokenizer, ids: &[u32]| {
            ids.iter().map(|&id| stream.push(&tokenizer, id)).collect::<String>() + &stream.finish()
        };
        for_any(TEXT, |text| {
            // SentencePiece puts a space after every marker, as its reference does.
            let text = text.replace("<think>", "");
            let ids = tokenizer.encode_plain(&text).unwrap();
            prop_assert_eq!(decode(Detokenizer::for_new_text(&tokenizer), &ids), text);
            Ok(())
        });
        for_any(prop::collection::vec(0..420u32, 0..20), |ids| {
            let bytes: Vec<u8> = ids.iter().flat_map(|&id| tokenizer.bytes(id)).copied().collect();
            prop_assert_eq!(decode(Detokenizer::default(), &ids), String::from_utf8_lossy(&bytes));
            Ok(())
        });
    }
}

#[test]
fn long_runs_keep_their_ids() {
    let tokenizer = TestFolder::with(&byte_level(split(LLAMA3), false)).tokenizer(400);
    for c in ["Z", " "] {
        let pair = tokenizer.encode_plain(&c.repeat(2)).unwrap();
        assert_eq!(tokenizer.encode_plain(&c.repeat(131_072)).unwrap(), pair.repeat(65_536));
    }
}

#[test]
fn a_sentencepiece_model_merges_by_score() {
    let pieces = [("<unk>", 0.0, 2), ("<s>", 0.0, 3), ("▁", -9.0, 1), ("a", -9.0, 1), ("b", -9.0, 1)];
    let mut model = vec![0x12, 2, 0x18, 2];
    for (text, score, kind) in pieces.into_iter().chain([("▁a", -2.0, 1), ("ab", -1.0f32, 1)]) {
        let piece =
            [&[0x0a, text.len() as u8], text.as_bytes(), &[0x15], &score.to_le_bytes(), &[0x18, kind]]
                .concat();
        model.extend([&[0x0a, piece.len() as u8], &piece[..]].concat());
    }
    let folder = |bytes: &[u8]| {
        TestFolder::empty().file("tokenizer.model", bytes).file("config.json", r#"{"bos_token_id": 1}"#)
    };
    assert_eq!(folder(&model).tokenizer(7).encode_prompt("ab a??").unwrap(), [1, 2, 6, 5, 0]);
    let beside = with(byte_fallback(), "/model/merges", json!(["▁ a", "a b"]));
    let beside = with(beside, "/added_tokens", json!([])).to_string();
    let both = folder(&model).file("tokenizer.json", beside).tokenizer(400);
    assert_eq!(both.encode_plain("ab").unwrap(), [5, 4], "the merges of tokenizer.json outrank the scores");
    assert!(matches!(folder(&model[..model.len() - 1]).export(7), Err(Error::Damaged { .. })));
    assert!(matches!(TestFolder::empty().export(7), Err(Error::NoTokenizerFile { .. })));
    for_any((0..model.len(), any::<u8>()), |(at, byte)| {
        let mut damaged = model.clone();
        damaged[at] = byte;
        if let Ok(metadata) = folder(&damaged).export(7) {
            let ids = Tokenizer::from_metadata(&metadata).unwrap().encode_prompt("ab a").unwrap();
            prop_assert!(ids.iter().all(|&id| id < 7));
        }
        Ok(())
    });
}

#[test]
fn unusable_metadata_names_its_key() {
    let cases: [(&str, Value); 3] = [
        ("tokenizer.ggml.model", "rwkv".into()),
        ("tokenizer.ggml.tokens", 3u32.into()),
        ("tokenizer.ggml.token_type", vec![1i32].into()),
    ];
    for (name, value) in cases {
        let mut metadata = TestFolder::with(&smollm()).export(400).unwrap();
        metadata.set(name, value);
        assert!(
            matches!(Tokenizer::from_metadata(&metadata), Err(Error::Metadata { key, .. }) if key == name)
        );
    }
}
