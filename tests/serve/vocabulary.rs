//! What a model's vocabulary forbids, on each way of choosing a token, and what it asks of an embedding's input.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use hf2q_engine::{
    Compute, DeviceKind, Engine, EngineOptions, Event, Model, Prompt, Request, Sampling, Settings, Speculate,
    Speculation,
};
use hf2q_fixtures::Tiny;
use serde_json::{Value, json};

use crate::harness::{COMPLETIONS, TestServer, merged, serve};

const EMBEDDINGS: &str = "POST /v1/embeddings";

fn converted(folder: &Path, files: &[(&str, Value)]) -> PathBuf {
    let checkpoint = folder.join("tiny");
    let qwen3 = json!({"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "head_dim": 64});
    let config = merged(Tiny::default().config, qwen3);
    Tiny { config, ..Tiny::default() }.write_checkpoint(&checkpoint).unwrap();
    for (name, content) in files {
        let path = checkpoint.join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, content.to_string()).unwrap();
    }
    let path = folder.join("tiny.gguf");
    let mut convert = std::process::Command::new(env!("CARGO_BIN_EXE_hf2q"));
    let done =
        convert.arg("convert").arg(checkpoint).args(["--quant", "f16", "-o"]).arg(&path).output().unwrap();
    assert!(done.status.success(), "{}", String::from_utf8_lossy(&done.stderr));
    path
}

fn suppressing(folder: &Path, ids: impl IntoIterator<Item = u32>) -> PathBuf {
    converted(folder, &[("generation_config.json", json!({"suppress_tokens": Vec::from_iter(ids)}))])
}

/// The tokens of a greedy answer and of a sampled one, and how many drafts there were.
fn answers(model: &Model, device: DeviceKind, mode: Speculate) -> (Vec<u32>, usize) {
    let compute = Compute::open(Settings { device, threads: Some(1), ..Settings::default() }).unwrap();
    let speculation = Speculation { mode, block: Some(4) };
    let engine =
        Engine::start(model, &compute, EngineOptions { speculation, ..EngineOptions::default() }).unwrap();
    let mut tokens = Vec::new();
    let mut drafted = 0;
    for temperature in [0.0, 1.5] {
        // With nothing that needs logits, a GPU draws the tokens itself.
        let sampling = Sampling { temperature: Some(temperature), seed: Some(3), ..Sampling::default() };
        let prompt = Prompt::Tokens((0..256).collect());
        let request = Request { prompt, max_tokens: Some(16), sampling, ..Request::default() };
        for event in engine.submit(request).unwrap().events {
            match event {
                Event::Token { id, .. } => tokens.push(id),
                Event::Finished(summary) => drafted += summary.drafted,
                Event::Failed(failure) => panic!("{failure}"),
                _ => {}
            }
        }
    }
    (tokens, drafted)
}

fn suppressed_tokens_are_never_chosen(device: DeviceKind) {
    let folders = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let free = converted(folders[0].path(), &[]);
    let favourites = BTreeSet::from_iter(answers(&Model::open(&free).unwrap(), device, Speculate::Off).0);
    let model = Model::open(suppressing(folders[1].path(), favourites.clone())).unwrap();
    let (plain, _) = answers(&model, device, Speculate::Off);
    assert!(!plain.is_empty() && plain.iter().all(|id| !favourites.contains(id)), "{plain:?}");

    // This drafter's own file suppresses nothing.
    let (tokens, drafted) = answers(&model.with_draft(&free).unwrap(), device, Speculate::Draft);
    assert!(drafted > 0);
    assert_eq!(tokens, plain);
}

#[test]
fn suppressed_tokens_are_never_chosen_or_accepted_from_a_drafter() {
    suppressed_tokens_are_never_chosen(DeviceKind::Cpu);
}

#[test]
#[ignore = "needs a GPU adapter"]
fn suppressed_tokens_are_never_drawn_on_the_gpu() {
    suppressed_tokens_are_never_chosen(DeviceKind::Gpu);
}

#[test]
fn neither_a_grammar_nor_a_bias_brings_a_suppressed_token_back() {
    let folder = tempfile::tempdir().unwrap();
    let letter = u32::from(b'a');
    let model = suppressing(folder.path(), [letter]);
    let server = TestServer::serving(serve().arg(model), "tiny", folder);
    assert_eq!(server.post("POST /tokenize", &json!({"content": "a"})).json(200)["tokens"], json!([letter]));
    let body =
        json!({"prompt": "a", "regex": "[ab]{8}", "logit_bias": {letter.to_string(): 100}, "max_tokens": 9});
    assert_eq!(server.post(COMPLETIONS, &body).json(200)["choices"][0]["text"], "bbbbbbbb");
}

/// A decoder that pools its last token, which is the one that closes each text if `closes`.
fn embedder(closes: bool, truncation_side: &str) -> TestServer {
    let folder = tempfile::tempdir().unwrap();
    let settings =
        json!({"eos_token": "<|im_end|>", "add_eos_token": closes, "truncation_side": truncation_side});
    let files = [
        ("modules.json", json!([{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}])),
        ("1_Pooling/config.json", json!({"pooling_mode_lasttoken": true})),
        ("tokenizer_config.json", settings),
    ];
    let model = converted(folder.path(), &files);
    TestServer::serving(serve().arg(model), "tiny", folder)
}

#[test]
fn ids_of_another_tokenizer_are_refused_with_langchains_remedy() {
    let closing = embedder(true, "right");
    let bare = embedder(false, "right");
    for (server, ids) in
        [(&closing, json!([97, 98])), (&closing, json!([97, 4438, 258])), (&bare, json!([4438]))]
    {
        let error = &server.post(EMBEDDINGS, &json!({"input": [ids]})).json(400)["error"];
        assert!(error["message"].as_str().unwrap().contains("`check_embedding_ctx_length=False`"), "{error}");
    }
    for (server, ids) in [(&closing, json!([97, 98, 258])), (&bare, json!([97, 98]))] {
        let data = |input: Value| server.post(EMBEDDINGS, &json!({"input": input})).json(200)["data"].take();
        assert_eq!(data(ids), data(json!("ab")));
    }
}

#[test]
fn an_input_is_cut_on_its_tokenizers_side_and_keeps_its_closing_token() {
    for (side, kept) in [("right", "ab"), ("left", "cd")] {
        let server = embedder(true, side);
        let data = |input: Value| {
            server.post(EMBEDDINGS, &json!({"input": input, "truncate_prompt_tokens": 3})).json(200)["data"]
                .take()
        };
        assert_eq!(data(json!("abcd")), data(json!(kept)));
        assert_eq!(data(json!([97, 98, 99, 100, 258])), data(json!(kept)));
    }
}
