//! What must hold for any output of a model: no panic, the same reply however it is cut, and valid arguments.

#[path = "../../crates/text/tests/text/samples.rs"]
mod samples;

use hf2q_text::Tool;
use hf2q_text::reply::{Form, Opening, Parser, Piece, join};
use serde_json::{Value, json};

pub use self::samples::Sample;

const WORDS: [&str; 16] = [
    "<think>",
    "</think>",
    "<|channel>",
    "thought",
    "<channel|>",
    "call:",
    "{\"name\": \"f\", ",
    "\"arguments\": ",
    "\"parameters\": {",
    "\\ud83d",
    "é",
    "😀",
    "\u{a0}",
    "\" string=\"false\">",
    "\" string=\"true\">",
    "None",
];

fn parse<'a>(form: &Form, parts: impl Iterator<Item = &'a str>, is_whole: bool) -> Vec<Piece> {
    let mut parser = Parser::new(form.clone());
    let mut pieces = Vec::new();
    let mut joined = Vec::new();
    for part in parts {
        parser.push(part, &mut pieces);
    }
    parser.finish(is_whole, &mut pieces);
    for piece in pieces {
        join(&mut joined, piece);
    }
    joined
}

/// The first byte picks the form. Each later one is itself, or from 128 up a marker or a word.
pub fn check_reply(samples: &[Sample], input: &[u8]) {
    let Some((&choice, input)) = input.split_first() else { return };
    let choice = usize::from(choice);
    let sample = samples[choice / 6 % samples.len()];
    let is_whole = choice / 3 % 2 == 0;
    let properties =
        json!({"s": {"type": "string"}, "n": {"type": "integer"}, "u": {"type": ["array", "string"]}});
    let form = Form {
        tools: [Tool::new("f", None, Some(json!({"properties": properties})), false)].into(),
        opening: [Opening::Answer, Opening::Either, Opening::Reasoning][choice % 3],
        ..sample.form()
    };
    let words: Vec<_> = form.syntax.texts().chain(form.syntax.markers()).chain(WORDS).collect();
    let spelled = |&byte: &u8| {
        if byte < 128 {
            char::from(byte).to_string()
        } else {
            words[usize::from(byte) % words.len()].to_owned()
        }
    };
    let output: String = input.iter().map(spelled).collect();

    let whole = parse(&form, [output.as_str()].into_iter(), is_whole);
    assert_eq!(parse(&form, output.split_inclusive(|_| true), is_whole), whole, "{output:?}");
    for pair in whole.windows(2).filter(|pair| pair[1] == Piece::CallEnd) {
        let Piece::Arguments(arguments) = &pair[0] else { panic!("{output:?} has a call with no arguments") };
        assert!(serde_json::from_str::<Value>(arguments).is_ok_and(|value| value.is_object()), "{output:?}");
    }
}
