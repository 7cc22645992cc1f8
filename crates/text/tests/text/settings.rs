//! A checkpoint's tokenizer files as training tools save them. Each setting is obeyed, or refused by name.

use base64::prelude::{BASE64_STANDARD, Engine};
use hf2q_formats::gguf::{Metadata, Value};
use hf2q_text::{Error, Tokenizer, self_check, vocab};
use serde_json::{Value as Json, json};

use crate::common::{
    TestFolder, added_token, agrees_with_the_oracle, byte_fallback, byte_level, smollm, split, with,
    wordpiece, wordpiece_lines,
};
use crate::{LLAMA3, TEXT, metaspace};

const ROWS: usize = 400;
const SETTINGS: &str = "tokenizer_config.json";
const MODULES: (&str, &str) = ("modules.json", "[]");
const CASED_TEXT: &str = "( |The|THE|the|ZZ|É|E\u{301}|İ|ΟΔΟΣ|語|!){0,10}";

fn configured(file: &Json, settings: &Json) -> TestFolder {
    TestFolder::with(file).file(SETTINGS, settings.to_string())
}

fn text<'m>(metadata: &'m Metadata, key: &str) -> Option<&'m str> {
    metadata.get(key).and_then(Value::as_str)
}

/// `file` as a slow tokenizer saves it, on Windows.
fn lists_of(file: &Json, mut settings: Json) -> TestFolder {
    let merges = file["model"]["merges"].as_array().unwrap().iter().map(|merge| merge.as_str().unwrap());
    let merges: Vec<_> = ["#version: 0.2"].into_iter().chain(merges).chain([""]).collect();
    for token in file["added_tokens"].as_array().unwrap() {
        settings["added_tokens_decoder"][token["id"].to_string()] = token.clone();
    }
    TestFolder::empty()
        .file("vocab.json", file["model"]["vocab"].to_string())
        .file("merges.txt", format!("\u{feff}{}", merges.join("\r\n")))
        .file(SETTINGS, settings.to_string())
}

#[test]
fn a_vocabulary_with_merges_takes_the_rules_of_its_class() {
    let composed =
        |pattern: &str| with(byte_level(split(pattern), false), "/normalizer", json!({"type": "NFC"}));
    let qwen2 = LLAMA3.replace("{1,3}", "");
    let qwen35 = qwen2.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}");
    let cases = [
        (json!("GPT2Tokenizer"), "llama", "gpt-2", byte_level(json!([]), true)),
        (json!("Qwen2TokenizerFast"), "llama", "qwen2", composed(&qwen2)),
        (Json::Null, "qwen3", "qwen2", composed(&qwen2)),
        // For these two types of model, transformers does not believe the class.
        (json!("GPT2Tokenizer"), "qwen2", "qwen2", composed(&qwen2)),
        (json!("Qwen2Tokenizer"), "qwen3_5", "qwen35", composed(&qwen35)),
    ];
    for (class, model_type, rules, file) in cases {
        let config = json!({"model_type": model_type}).to_string();
        let metadata = lists_of(&file, json!({"tokenizer_class": class}))
            .file("config.json", config)
            .export(ROWS)
            .unwrap();
        assert_eq!(text(&metadata, "tokenizer.ggml.pre"), Some(rules));
        agrees_with_the_oracle(&Tokenizer::from_metadata(&metadata).unwrap(), &file, TEXT);
    }
}

/// The vocabulary of `file` as tiktoken saves it, with the tokens in the order of their merges.
fn ranks_of(file: &Json, class: &str) -> TestFolder {
    let hidden = || (0..=255u8).filter(|byte| !matches!(byte, 0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff));
    let byte = |c: char| u8::try_from(c).unwrap_or_else(|_| hidden().nth(c as usize - 256).unwrap());
    let line = |(token, id): (&String, &Json)| {
        format!("{} {id}\n", BASE64_STANDARD.encode(token.chars().map(byte).collect::<Vec<_>>()))
    };
    let lines: String = file["model"]["vocab"].as_object().unwrap().iter().map(line).collect();
    TestFolder::empty()
        .file("tiktoken.model", lines)
        .file(SETTINGS, json!({"tokenizer_class": class}).to_string())
}

#[test]
fn a_tiktoken_file_gives_the_tokens_and_the_merges_that_it_was_made_from() {
    let file = with(smollm(), "/added_tokens", json!([]));
    let original = TestFolder::with(&file).export(ROWS).unwrap();
    let ranked = ranks_of(&file, "TikTokenTokenizer").export(ROWS).unwrap();
    assert_eq!(text(&ranked, "tokenizer.ggml.pre"), Some("kimi-k2"));
    assert_eq!(ranked.get("tokenizer.ggml.tokens"), original.get("tokenizer.ggml.tokens"));
    // The last token has no merge of its own, but tiktoken joins any pair that spells a token.
    let merges = file["model"]["merges"].as_array().unwrap().iter().map(|merge| merge.as_str().unwrap());
    let merges: Vec<String> = merges.chain(["t he"]).map(String::from).collect();
    assert_eq!(ranked.get("tokenizer.ggml.merges"), Some(&merges.into()));
}

#[test]
fn lists_that_do_not_show_their_rules_are_refused_with_the_cause() {
    let gpt2 = || lists_of(&smollm(), json!({"tokenizer_class": "GPT2Tokenizer"}));
    let japanese = TestFolder::empty()
        .file("vocab.txt", wordpiece_lines().join("\n"))
        .file(SETTINGS, r#"{"tokenizer_class": "BertJapaneseTokenizer"}"#);
    let cases = [
        (lists_of(&smollm(), json!({"tokenizer_class": "CLIPTokenizer"})), "`CLIPTokenizer`"),
        (lists_of(&smollm(), json!({})), "`tokenizer_class` is missing"),
        (japanese, "`BertJapaneseTokenizer`"),
        (gpt2().file("merges.txt", "#version: 0.2\n# #\nh e l\n"), "line 3"),
        (ranks_of(&smollm(), "QWenTokenizer"), "`QWenTokenizer`"),
        (ranks_of(&smollm(), "TikTokenTokenizer").file("tiktoken.model", "YQ== 0\n* 1\n"), "line 2"),
        (gpt2().file("vocab.json", "[]"), "vocab.json is damaged"),
        (gpt2().file("vocab.json", r#"{"a": 400}"#), "the id 400"),
    ];
    for (folder, cause) in cases {
        let message = folder.export(ROWS).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn a_setting_that_cannot_be_obeyed_is_named() {
    let generation =
        |settings: Json| TestFolder::with(&smollm()).file("generation_config.json", settings.to_string());
    let in_model = |mut file: Json, key: &str, value: Json| {
        file["model"][key] = value;
        file
    };
    let mut lacks_a_byte = in_model(smollm(), "unk_token", json!("the"));
    lacks_a_byte["model"]["vocab"].as_object_mut().unwrap().shift_remove("~");
    let long_words = in_model(wordpiece(true, None), "max_input_chars_per_word", json!(200));
    let cases = [
        ("split_special_tokens", configured(&smollm(), &json!({"split_special_tokens": true}))),
        (
            "add_prefix_space",
            configured(&smollm(), &json!({"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": true})),
        ),
        ("dropout", TestFolder::with(&in_model(smollm(), "dropout", json!(0.1)))),
        ("unk_token", TestFolder::with(&lacks_a_byte)),
        (
            "max_input_chars_per_word",
            configured(&long_words, &json!({"tokenizer_class": "TokenizersBackend"})),
        ),
        ("begin_suppress_tokens", generation(json!({"begin_suppress_tokens": [7]}))),
        ("sequence_bias", generation(json!({"sequence_bias": [[[7], 2.0]]}))),
        ("bad_words_ids", generation(json!({"bad_words_ids": [[7, 8]]}))),
        ("suppress_tokens", generation(json!({"suppress_tokens": ["the"]}))),
    ];
    for (name, folder) in cases {
        assert!(
            matches!(folder.export(ROWS), Err(Error::Setting { setting, .. }) if setting == name),
            "{name}"
        );
    }
}

#[test]
fn tokens_that_the_generation_config_forbids_are_banned() {
    let banned = |folder: TestFolder| folder.tokenizer(ROWS).banned_ids()[..3].to_vec();
    let settings = r#"{"suppress_tokens": [9, 7.0, 999], "bad_words_ids": [[8], [2]], "eos_token_id": 2,
                       "begin_suppress_tokens": null}"#;
    assert_eq!(banned(TestFolder::with(&smollm()).file("generation_config.json", settings)), [7, 8, 9]);
    assert_eq!(banned(TestFolder::with(&smollm()).file("config.json", settings)), [7, 8, 9]);
}

#[test]
fn an_adapter_with_a_tokenizer_keeps_its_bases_ends_and_bans() {
    let base = TestFolder::empty()
        .file("generation_config.json", r#"{"suppress_tokens": [7], "eos_token_id": [8, 9]}"#);
    let mut metadata = Metadata::default();
    vocab::export_over(TestFolder::with(&smollm()).path(), Some(base.path()), ROWS, &mut metadata).unwrap();
    let ours = Tokenizer::from_metadata(&metadata).unwrap();
    assert_eq!((ours.banned_ids()[0], &ours.end_ids()[..2]), (7, &[8, 9][..]));
}

#[test]
fn sentence_transformers_lowers_case_and_keeps_accents() {
    for mut file in [wordpiece(false, None), wordpiece(true, None), smollm(), byte_fallback()] {
        let told = || TestFolder::with(&file).file("sentence_bert_config.json", r#"{"do_lower_case": true}"#);
        agrees_with_the_oracle(&told().tokenizer(ROWS), &file, CASED_TEXT);
        let metadata = told().file(MODULES.0, MODULES.1).export(ROWS).unwrap();
        self_check(&metadata).unwrap();

        // That library adds this step, and it is in the file when the model is saved again.
        let steps = [json!({"type": "Lowercase"}), file["normalizer"].take()];
        let steps: Vec<_> = steps.into_iter().filter(|step| !step.is_null()).collect();
        file["normalizer"] = json!({"type": "Sequence", "normalizers": steps});
        agrees_with_the_oracle(&Tokenizer::from_metadata(&metadata).unwrap(), &file, CASED_TEXT);
        agrees_with_the_oracle(&TestFolder::with(&file).tokenizer(ROWS), &file, CASED_TEXT);
    }
}

#[test]
fn what_sentence_transformers_passes_to_the_tokenizer_outranks_its_files() {
    for key in ["tokenizer_args", "processor_kwargs"] {
        let passed = json!({key: {"add_eos_token": true, "truncation_side": "left"}}).to_string();
        let folder = configured(&byte_fallback(), &json!({"eos_token": "</s>", "truncation_side": "right"}));
        let ours =
            folder.file(MODULES.0, MODULES.1).file("sentence_bert_config.json", passed).tokenizer(ROWS);
        assert_eq!((ours.eos_to_add(), ours.truncates_left()), (Some(2), true));
    }
}

#[test]
fn ideographs_stay_in_their_word_if_either_file_says_so() {
    let joined = with(wordpiece(true, None), "/normalizer/handle_chinese_chars", json!(false));
    let told = configured(&wordpiece(true, None), &json!({"tokenize_chinese_chars": false}));
    for folder in [TestFolder::with(&joined), told] {
        agrees_with_the_oracle(&folder.tokenizer(ROWS), &joined, CASED_TEXT);
    }
}

#[test]
fn ignore_merges_holds_with_any_rules() {
    let words = "( |the|in|!){0,4}";
    for file in [smollm(), metaspace("never")] {
        let file = with(file, "/model/ignore_merges", json!(true));
        let ours = TestFolder::with(&file).tokenizer(ROWS);
        assert_eq!(ours.encode_plain("the").unwrap().len(), 1);
        agrees_with_the_oracle(&ours, &file, words);
    }
}

#[test]
fn llamas_class_puts_spaces_where_its_settings_say() {
    let cases = [
        (byte_fallback(), json!({"legacy": false}), "llama", metaspace("first")),
        (metaspace("first"), json!({"legacy": true}), "llama", metaspace("always")),
        (metaspace("never"), json!({"add_prefix_space": true}), "llama", metaspace("first")),
        (byte_fallback(), json!({"legacy": true, "add_prefix_space": false}), "llama", metaspace("never")),
        (byte_fallback(), json!({"legacy": false}), "mistral", byte_fallback()),
    ];
    for (file, mut settings, model_type, built) in cases {
        settings["tokenizer_class"] = json!("LlamaTokenizer");
        let folder =
            configured(&file, &settings).file("config.json", json!({"model_type": model_type}).to_string());
        agrees_with_the_oracle(&folder.tokenizer(ROWS), &built, TEXT);
    }
}

#[test]
fn mistrals_pattern_is_mended_when_its_settings_ask() {
    let file = byte_level(split(LLAMA3), false);
    for (asks, rules) in [(true, "tekken"), (false, "smaug-bpe")] {
        let folder = configured(&file, &json!({"fix_mistral_regex": asks}));
        let metadata = folder.file("config.json", r#"{"model_type": "mistral"}"#).export(ROWS).unwrap();
        assert_eq!(text(&metadata, "tokenizer.ggml.pre"), Some(rules));
    }
}

#[test]
fn a_token_that_is_only_named_special_is_special() {
    let file = smollm();
    let next = file["added_tokens"][2]["id"].as_u64().unwrap() as u32 + 1;
    let in_vocabulary = file["model"]["vocab"]["ZZ"].as_u64().unwrap() as u32;
    let settings =
        json!({"additional_special_tokens": ["[B]"], "pad_token": {"content": "[A]"}, "sep_token": "ZZ"});
    for name in [SETTINGS, "special_tokens_map.json"] {
        let ours = TestFolder::with(&file).file(name, settings.to_string()).tokenizer(ROWS);
        let ids = ["ZZ", "[A]", "[B]"].map(|spelling| ours.control_id(spelling));
        assert_eq!(ids, [in_vocabulary, next, next + 1].map(Some), "{name}");
    }
    self_check(&configured(&file, &json!({"pad_token": "!"})).export(ROWS).unwrap()).unwrap();
}

#[test]
fn a_saved_credential_does_not_become_a_token() {
    let ours =
        configured(&smollm(), &json!({"use_auth_token": "secret", "image_token": "[I]"})).tokenizer(ROWS);
    assert!(ours.marker_id("secret").is_none() && ours.marker_id("[I]").is_some());
}

#[test]
fn the_older_map_of_special_tokens_counts_until_the_settings_list_added_tokens() {
    for (mut settings, wins) in
        [(json!({}), "<think>"), (json!({"added_tokens_decoder": {}}), "<|im_start|>")]
    {
        settings["eos_token"] = json!("<|im_start|>");
        let folder =
            configured(&smollm(), &settings).file("special_tokens_map.json", r#"{"eos_token": "<think>"}"#);
        let ours = folder.tokenizer(ROWS);
        assert!(ours.end_ids().contains(&ours.marker_id(wins).unwrap()), "{wins}");
    }
}

#[test]
fn the_settings_decide_what_an_added_token_absorbs() {
    let mut built = smollm();
    built["added_tokens"][1]["rstrip"] = json!(true);
    let id = built["added_tokens"][1]["id"].as_u64().unwrap() as usize;
    let mut token = added_token(id, "<|im_end|>", true);
    token["rstrip"] = json!(true);
    let folder = configured(&smollm(), &json!({"added_tokens_decoder": {id.to_string(): token}}));
    agrees_with_the_oracle(&folder.tokenizer(ROWS), &built, TEXT);
}

#[test]
fn every_post_processor_is_obeyed_or_quoted() {
    let processed = |processor: Json| {
        let mut file = smollm();
        file["post_processor"] = processor;
        TestFolder::with(&file)
    };
    let plain = TestFolder::with(&smollm()).tokenizer(ROWS);
    let [start, end] = ["<|im_start|>", "<|im_end|>"].map(|spelling| plain.control_id(spelling));
    for (kind, separator) in [("BertProcessing", None), ("RobertaProcessing", end)] {
        let ours =
            processed(json!({"type": kind, "cls": ["<|im_start|>", start], "sep": ["<|im_end|>", end]}))
                .tokenizer(ROWS);
        assert_eq!([ours.bos_to_add(), ours.eos_to_add(), ours.separator_to_add()], [start, end, separator]);
    }
    let opening = json!({"SpecialToken": {"id": "<|im_start|>"}});
    let twice =
        json!({"type": "TemplateProcessing", "single": [opening, opening, {"Sequence": {"id": "A"}}]});
    assert!(matches!(processed(twice).export(ROWS), Err(Error::UnknownRules { part: "post-processor", .. })));
}

#[test]
fn named_templates_are_kept_from_wherever_they_were_saved() {
    let listed = json!([{"name": "default", "template": "D"}, {"name": "tool_use", "template": "T"}]);
    let in_json = |templates: Json| json!({"chat_template": templates}).to_string();
    let named_file = ("additional_chat_templates/tool_use.jinja", "T".to_owned());
    let stale = (SETTINGS, in_json(json!({"default": "stale", "tool_use": "stale", "rag": "stale"})));
    let hidden = ("additional_chat_templates/._tool_use.jinja", "\0".to_owned());
    let cases = [
        vec![(SETTINGS, in_json(listed.clone()))],
        vec![(SETTINGS, in_json(json!({"default": "D", "tool_use": "T"})))],
        vec![("chat_template.json", in_json(listed.clone()))],
        vec![("processor_config.json", in_json(listed))],
        vec![("chat_template.json", in_json(json!("D"))), (SETTINGS, in_json(json!({"tool_use": "T"})))],
        vec![("chat_template.jinja", "D".to_owned()), named_file.clone(), stale, hidden],
        vec![(SETTINGS, in_json(json!("D"))), named_file],
    ];
    for files in cases {
        let folder = files
            .iter()
            .fold(TestFolder::with(&smollm()), |folder, (name, content)| folder.file(name, content));
        let metadata = folder.export(ROWS).unwrap();
        let templates =
            ["", ".tool_use"].map(|name| text(&metadata, &format!("tokenizer.chat_template{name}")));
        assert_eq!(templates, [Some("D"), Some("T")], "{files:?}");
        assert_eq!(
            metadata.get("tokenizer.chat_templates").and_then(Value::as_strings).unwrap(),
            ["tool_use"]
        );
    }
}

/// Two tokens that the model has after the bytes, and one that it has not.
fn tekken() -> Json {
    use base64::prelude::{BASE64_STANDARD, Engine};
    let tokens = (0..=u8::MAX).map(|byte| vec![byte]).chain(["he", "the", "then"].map(Vec::from));
    let ranked =
        |(rank, bytes): (usize, Vec<u8>)| json!({"rank": rank, "token_bytes": BASE64_STANDARD.encode(bytes)});
    let vocab: Vec<Json> = tokens.enumerate().map(ranked).collect();
    json!({"config": {"pattern": LLAMA3, "default_vocab_size": 288, "default_num_special_tokens": 30}, "vocab": vocab})
}

#[test]
fn tekken_alone_is_a_whole_tokenizer() {
    let export = |file: &Json| TestFolder::empty().file("tekken.json", file.to_string()).export(ROWS);
    let ids = |file: &Json, text| {
        Tokenizer::from_metadata(&export(file).unwrap()).unwrap().encode_prompt(text).unwrap()
    };
    let n = 30 + u32::from(b'n');
    assert_eq!(ids(&tekken(), "[INST]then<SPECIAL_29>"), [1, 3, 287, n, 29]);
    let mut listed = tekken();
    listed["special_tokens"] = json!([{"rank": 0, "token_str": "[THINK]"}, {"rank": 5, "token_str": "<s>"}]);
    assert_eq!(ids(&listed, "[THINK]hen"), [5, 0, 286, n]);

    for (pointer, value, said) in [
        ("/config/pattern", json!("odd"), "odd"),
        ("/config/default_num_special_tokens", json!(4), "past its 4 special tokens"),
        ("/config/default_num_special_tokens", json!(u64::MAX), "400"),
        ("/vocab/7/token_bytes", json!("?"), "rank 7"),
        ("/vocab", json!({}), "tekken.json"),
    ] {
        let error = export(&with(tekken(), pointer, value)).unwrap_err().to_string();
        assert!(error.contains(said), "{pointer}: {error}");
    }
}
