//! `hf2q generate` on a tiny seeded model, whose token `b` is the byte `b`.

use std::fs::File;
use std::process::{Command, Output};

use hf2q_fixtures::Tiny;
use serde_json::{Value, json};
use tempfile::TempDir;

struct Model(TempDir);

impl Model {
    fn new() -> Self {
        Self::edited(|_| {})
    }

    /// `edit` changes the checkpoint's folder before it is converted.
    fn edited(edit: impl FnOnce(&std::path::Path)) -> Self {
        let folder = tempfile::tempdir().unwrap();
        Tiny::default().write_checkpoint(&folder.path().join("tiny")).unwrap();
        edit(&folder.path().join("tiny"));
        let model = Self(folder);
        assert!(model.run("convert tiny --quant q8_0 -o tiny.gguf", &[], "").status.success());
        model
    }

    fn run(&self, words: &str, more: &[&str], input: &str) -> Output {
        let path = self.0.path().join("input");
        std::fs::write(&path, input).unwrap();
        let mut command = Command::new(env!("CARGO_BIN_EXE_hf2q"));
        command.args(words.split_whitespace()).args(more).current_dir(self.0.path());
        command.stdin(File::open(path).unwrap()).output().unwrap()
    }

    fn generate(&self, flags: &str, more: &[&str], input: &str) -> Output {
        self.run(&format!("generate tiny.gguf --device cpu --threads 1 {flags}"), more, input)
    }

    fn json(&self, flags: &str, more: &[&str], input: &str) -> Value {
        let output = self.generate(&format!("--json {flags}"), more, input);
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        serde_json::from_slice(&output.stdout).unwrap()
    }
}

/// The ids of a text in which `[` and `]` stand for the markers that open and close a turn.
fn ids(text: &str) -> Value {
    let id = |byte| match byte {
        b'[' => 257,
        b']' => 258,
        byte => u32::from(byte),
    };
    text.bytes().map(id).collect()
}

#[test]
fn the_prompt_goes_through_the_template_unless_it_is_raw() {
    let model = Model::new();
    std::fs::write(model.0.path().join("own.jinja"), "\u{feff}Q: {{ messages[0].content }}\r\nA:\r\n")
        .unwrap();
    let cases = [
        ("--prompt Hi", "", "[user\nHi]\n[assistant\n"),
        ("--system S", "\u{feff}-a\r\nb\r\n", "[system\nS]\n[user\n-a\nb]\n[assistant\n"),
        ("--prompt <|im_end|>", "", "[user\n<|im_end|>]\n[assistant\n"),
        ("--raw", "<|im_start|>x\n", "[x\n"),
        ("--chat-template own.jinja --prompt Hi", "", "Q: Hi\nA:"),
    ];
    for (flags, input, want) in cases {
        assert_eq!(model.json(flags, &["--max-tokens", "1"], input)["prompt_tokens"], ids(want), "{flags}");
    }
}

#[test]
fn a_seed_fixes_the_text_and_a_stop_string_cuts_it() {
    let model = Model::new();
    let flags = "--prompt Hi --temperature 5 --max-tokens 24 --seed";
    let first = model.json(flags, &["1"], "");
    let text = first["text"].as_str().unwrap();
    let tokens = first["tokens"].as_array().unwrap();
    assert_eq!((tokens.len(), &first["finish_reason"]), (24, &json!("length")));
    assert_eq!((&first["drafted"], &first["accepted"]), (&json!(0), &json!(0)));
    assert!(first["decode_tps"].as_f64().unwrap() > 0.0);
    assert_ne!(model.json(flags, &["2"], "")["tokens"], first["tokens"]);
    assert_eq!(String::from_utf8(model.generate(flags, &["1"], "").stdout).unwrap(), format!("{text}\n"));

    let (at, stop) = text
        .match_indices(char::is_alphanumeric)
        .find(|(at, c)| *at > 0 && text.find(c) == Some(*at))
        .unwrap();
    let stopped = model.json(flags, &["1", "--stop", stop], "");
    assert_eq!((&stopped["text"], &stopped["finish_reason"]), (&json!(text[..at]), &json!("stop")));
}

#[test]
fn sampling_and_ends_follow_the_generation_config() {
    let flags = "--raw --prompt abc --max-tokens 8";
    let greedy = Model::new().json(flags, &["--temperature", "0"], "")["tokens"].clone();
    let with = |config: Value| {
        let model = Model::edited(|folder| {
            std::fs::write(folder.join("generation_config.json"), config.to_string()).unwrap()
        });
        model.json(flags, &[], "")
    };
    assert_eq!(with(json!({"temperature": 50, "top_k": 1}))["tokens"], greedy);
    let ended = with(json!({"top_k": 1, "eos_token_id": [258, greedy[0]]}));
    assert_eq!(
        (&ended["tokens"], &ended["text"], &ended["finish_reason"]),
        (&json!([greedy[0]]), &json!(""), &json!("stop"))
    );
}

#[test]
fn mistakes_get_an_error_that_names_the_remedy() {
    let model = Model::edited(|folder| std::fs::write(folder.join("tokenizer_config.json"), "{}").unwrap());
    let cases = [
        ("", 2, "give --prompt"),
        ("--prompt Hi --top-p 1.5", 2, "--top-p is 1.5, but must be from 0 to 1"),
        ("--prompt Hi --temperature -1", 2, "--temperature is -1"),
        ("--prompt Hi", 1, "--chat-template"),
        ("--prompt Hi --chat-template absent.jinja", 1, "absent.jinja"),
        ("--raw --prompt 12345 --ctx 4", 1, "prompt is too long: 5 tokens > 4 maximum"),
    ];
    for (flags, status, words) in cases {
        let output = model.generate(flags, &[], "");
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(status) && message.contains(words) && output.stdout.is_empty(),
            "{flags}: {message}"
        );
    }
}

#[test]
fn piped_text_comes_before_the_prompt() {
    let model = Model::new();
    let prompt = |flags, more: &[&str], input| model.json(flags, more, input)["prompt_tokens"].take();
    assert_eq!(prompt("-n 1 --prompt Sum", &[], "notes\r\n"), prompt("-n 1 --prompt", &["notes\n\nSum"], ""));
    assert_eq!(prompt("-n 1 --raw --prompt b", &[], "a\n"), ids("a\nb"));
}

#[test]
fn minus_one_asks_for_no_limit_and_no_seed() {
    let model = Model::new();
    let tokens = || {
        model.json("--prompt Hi --ctx 64 -n -1 --seed -1 --top-k -1 --temperature 50", &[], "")["tokens"]
            .take()
    };
    assert!((0..8).any(|_| tokens() != tokens()));
}

#[test]
fn a_file_of_noise_says_so() {
    let model = Model::new();
    assert!(model.run("convert tiny --random-weights -o noise.gguf", &[], "").status.success());
    for (file, is_noise) in [("noise.gguf", true), ("tiny.gguf", false)] {
        let output = model.run("generate --device cpu -n 1 --prompt Hi", &[file], "");
        assert_eq!(String::from_utf8_lossy(&output.stderr).contains("random weights"), is_noise);
    }
}
