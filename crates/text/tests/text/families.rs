//! Gemma's and BERT's schemes, and the habits of added tokens.

use hf2q_formats::gguf::Value;
use hf2q_text::{Detokenizer, Tokenizer};
use serde_json::{Value as Json, json};

use crate::TEXT;
use crate::common::{
    TestFolder, added_token, agrees_with_the_oracle, byte_fallback, gemma, smollm, with, wordpiece,
    wordpiece_lines,
};

const WORDS: &str = "( |\n|\t|\u{a0}|\u{0}|\u{200b}|the|The|he|in|zz|ZZ|2024|'|#|—|é|É|e\u{301}|İ|▁|語|🦀|\\[SEP\\]|a{60}){0,12}";

/// Appends added tokens, and returns the first one's id.
fn add(file: &mut Json, tokens: &[(&str, bool)]) -> u32 {
    let added = file["added_tokens"].as_array_mut().unwrap();
    let first = added.last().unwrap()["id"].as_u64().unwrap() as usize + 1;
    added.extend((first..).zip(tokens).map(|(id, &(text, special))| added_token(id, text, special)));
    first as u32
}

#[test]
fn gemma_merges_across_spaces_and_adds_no_space() {
    let file = gemma();
    let metadata = TestFolder::with(&file).file("tokenizer.model", "not read").export(400).unwrap();
    assert_eq!(metadata.get("tokenizer.ggml.model").and_then(Value::as_str), Some("gemma4"));
    assert!(metadata.get("tokenizer.ggml.pre").is_none());
    let ours = Tokenizer::from_metadata(&metadata).unwrap();
    agrees_with_the_oracle(&ours, &file, TEXT);
    assert_eq!(
        ours.encode_prompt("he in").unwrap(),
        [1, file["model"]["vocab"]["he▁in"].as_u64().unwrap() as u32]
    );
}

#[test]
fn only_the_ends_of_a_turn_end_it() {
    let mut file = gemma();
    let markers = ["<|channel>", "<|turn>", "<turn|>", "<|tool_response>", "<｜end▁of▁sentence｜>", "[e~["];
    let first = add(&mut file, &markers.map(|marker| (marker, true)));
    let tokenizer = TestFolder::with(&file).tokenizer(400);
    assert_eq!(
        tokenizer.end_ids(),
        [2, tokenizer.control_id("<|im_end|>").unwrap(), first + 2, first + 3, first + 4, first + 5]
    );
    assert_eq!((tokenizer.bytes(first), tokenizer.bytes(first + 1)), (&b"<|channel>"[..], &b""[..]));
}

#[test]
fn ends_are_read_from_a_nested_config() {
    let folder =
        TestFolder::with(&smollm()).file("config.json", r#"{"text_config": {"eos_token_id": [7, 8]}}"#);
    assert_eq!(folder.tokenizer(400).end_ids()[..2], [7, 8]);
}

#[test]
fn an_embedder_closes_its_text_with_the_token_of_its_post_processor() {
    let parts = json!([{"Sequence": {"id": "A"}}, {"SpecialToken": {"id": "<|im_start|>"}}]);
    let mut file = smollm();
    file["post_processor"] = json!({"type": "TemplateProcessing", "single": parts});
    let folder = TestFolder::with(&file).file("tokenizer_config.json", r#"{"eos_token": "<think>"}"#);
    let tokenizer = folder.tokenizer(400);
    assert_eq!(tokenizer.eos_to_add(), tokenizer.control_id("<|im_start|>"));
    assert_eq!(tokenizer.encode_prompt("<think>").unwrap().len(), 1, "a prompt stays open");
    assert!(tokenizer.end_ids().contains(&tokenizer.encode_plain("<think>").unwrap()[0]));
}

#[test]
fn wordpiece_gives_the_ids_of_the_tokenizers_crate() {
    for (lowercase, strip_accents) in [(true, None), (false, None), (true, Some(false)), (false, Some(true))]
    {
        let file = wordpiece(lowercase, strip_accents);
        let ours = TestFolder::with(&file).tokenizer(400);
        agrees_with_the_oracle(&ours, &file, WORDS);
        assert_eq!(ours.encode_prompt("the").unwrap(), [2, 5, 3]);
    }
}

#[test]
fn an_uncased_vocabulary_drops_accents() {
    let tokenizer = TestFolder::with(&wordpiece(true, None)).tokenizer(400);
    let ids = |text| tokenizer.encode_plain(text).unwrap();
    assert_eq!(ids("Kyōto"), ids("kyoto"));
    let mut stream = Detokenizer::for_new_text(&tokenizer);
    let text: String = ids("Kyōto façade").iter().map(|&id| stream.push(&tokenizer, id)).collect();
    assert_eq!(text, "kyoto facade");
}

#[test]
fn a_list_of_pieces_is_enough_for_wordpiece() {
    let lines = format!("\u{feff}{}\r\n", wordpiece_lines().join("\r\n"));
    let folder = TestFolder::empty()
        .file("vocab.txt", lines)
        .file("tokenizer_config.json", r#"{"do_lower_case": false}"#);
    assert_eq!(folder.tokenizer(400).encode_prompt("The[MASK]🦀 the").unwrap(), [2, 6, 4, 1, 5, 3]);
    assert!(folder.export(20).is_err());
}

#[test]
fn added_tokens_keep_their_rules_about_neighbours() {
    for base in [smollm(), byte_fallback()] {
        for habits in [&["lstrip"][..], &["rstrip"], &["single_word"], &["lstrip", "rstrip", "single_word"]] {
            let mut file = base.clone();
            for token in file["added_tokens"].as_array_mut().unwrap() {
                for &habit in habits.iter() {
                    token[habit] = json!(true);
                }
            }
            let pattern = "( |  |\n|\u{3000}|the|_|!|é|<\\|im_end\\|>|<think>){0,10}";
            agrees_with_the_oracle(&TestFolder::with(&file).tokenizer(400), &file, pattern);
        }
    }
}

#[test]
fn a_vocabulary_that_no_list_knows_keeps_its_rules() {
    let file = with(smollm(), "/model/merges", json!([["h", "e"], ["Ġ", "t"]]));
    let metadata = TestFolder::with(&file).export(400).unwrap();
    assert_eq!(metadata.get("tokenizer.ggml.pre").and_then(Value::as_str), Some("smollm"));
    agrees_with_the_oracle(&Tokenizer::from_metadata(&metadata).unwrap(), &file, TEXT);
}
