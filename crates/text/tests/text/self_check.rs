//! The converter's check passes sound metadata, and names what is wrong with the rest.

use hf2q_formats::gguf::{Metadata, Value};
use hf2q_text::{Error, self_check, vocab};

use crate::common::{CHATML, TestFolder, byte_fallback, gemma, smollm, wordpiece};

#[test]
fn a_tokenizer_must_give_its_text_back() {
    for file in [smollm(), byte_fallback(), gemma(), wordpiece(true, None), wordpiece(false, None)] {
        let mut metadata = TestFolder::with(&file).export(400).unwrap();
        self_check(&metadata).unwrap();

        let tokens = metadata.get("tokenizer.ggml.tokens").and_then(Value::as_strings).unwrap();
        let lost = |token: &String| {
            if ["q", "<0x71>", "▁q"].contains(&token.as_str()) { "lost".into() } else { token.clone() }
        };
        metadata.set("tokenizer.ggml.tokens", tokens.iter().map(lost).collect::<Vec<String>>());
        assert!(matches!(self_check(&metadata), Err(Error::RoundTrip { .. })));
    }
    self_check(&Metadata::default()).unwrap();
}

#[test]
fn a_template_must_render() {
    let cases = [
        (CHATML, true),
        ("{{ raise_exception('no') }}", true),
        ("{% if %}", false),
        ("{{ absent() }}", false),
    ];
    for (template, passes) in cases {
        let metadata = TestFolder::with(&smollm()).file("chat_template.jinja", template).export(400).unwrap();
        match self_check(&metadata) {
            Ok(()) => assert!(passes, "{template}"),
            Err(error) => assert!(!passes && matches!(error, Error::CheckpointTemplate(_)), "{error}"),
        }
    }
}

#[test]
fn a_familys_template_yields_only_to_the_checkpoints() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("tokenizer.json"), smollm().to_string()).unwrap();
    let exported = || {
        let mut metadata = Metadata::default();
        metadata.set("tokenizer.chat_template", "family");
        vocab::export(folder.path(), 400, &mut metadata).unwrap();
        metadata.get("tokenizer.chat_template").cloned()
    };
    assert_eq!(exported(), Some("family".into()));
    std::fs::write(folder.path().join("chat_template.jinja"), "own").unwrap();
    assert_eq!(exported(), Some("own".into()));
}
