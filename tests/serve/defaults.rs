//! What a server does where a request names no setting, or names a model loosely.

use std::process::Command;

use hf2q_fixtures::Tiny;
use serde_json::{Value, json};

use crate::harness::{CHAT, TestServer, merged, serve};

fn said(server: &TestServer, request: &Value) -> Value {
    server.post(CHAT, request).json(200)["choices"][0]["message"]["content"].take()
}

#[test]
fn the_top_of_the_config_file_gives_the_model_and_the_defaults_of_requests() {
    let folder = tempfile::tempdir().unwrap();
    let [model, config] = ["tiny.gguf", "config.toml"].map(|name| folder.path().join(name));
    Tiny::default().write_gguf(&model, "q8_0".parse().unwrap()).unwrap();
    let settings = "device = 'cpu'\nsystem = 'Be brief.'\ntemperature = 0\nmax-tokens = 12";
    std::fs::write(&config, format!("model = '{}'\n{settings}", model.display())).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_hf2q"));
    command.env_remove("HF2Q_AUTH_TOKEN").env("RUST_LOG", "error").arg("serve").arg("--config").arg(config);
    let configured = TestServer::serving(&mut command, "tiny", folder);
    let plain = TestServer::start("");

    let question = json!({"role": "user", "content": "Hi"});
    let spelled_out = |system: &str| json!({"messages": [{"role": "system", "content": system}, question], "temperature": 0, "max_tokens": 12});
    assert_eq!(said(&configured, &json!({"messages": [question]})), said(&plain, &spelled_out("Be brief.")));
    let own = merged(spelled_out("Be kind."), json!({"temperature": 2, "seed": 1, "max_tokens": 20}));
    assert_eq!(said(&configured, &own), said(&plain, &own));
}

#[test]
fn two_presets_of_one_model_have_an_id_each() {
    let folder = tempfile::tempdir().unwrap();
    let checkpoint = folder.path().join("tiny");
    Tiny::default().write_checkpoint(&checkpoint).unwrap();
    let mut command = serve();
    command.args(["q8_0", "q4_0"].map(|preset| format!("{}:{preset}", checkpoint.display())));
    command.arg("--cache-dir").arg(folder.path().join("cache"));
    let server = TestServer::serving(&mut command, "tiny:q8_0, tiny:q4_0", folder);
    for (name, id) in [("tiny:Q4_0", "tiny:q4_0"), ("tiny", "tiny:q8_0")] {
        assert_eq!(server.post(CHAT, &crate::request(json!({"model": name}))).json(200)["model"], id);
    }
}

#[test]
fn the_only_embedding_model_does_not_answer_for_another() {
    let folder = tempfile::tempdir().unwrap();
    let mut command = serve();
    command
        .arg(crate::encoders::checkpoint(folder.path(), "bert"))
        .arg("--cache-dir")
        .arg(folder.path().join("cache"));
    let server = TestServer::serving(&mut command, "bert", folder);
    let cases = [
        (json!(null), 200),
        (json!("any"), 200),
        (json!("org/BERT"), 200),
        (json!("intfloat/e5-small-v2"), 404),
        (json!("text-embedding-3-small"), 404),
    ];
    for (name, status) in cases {
        assert_eq!(
            server.post("POST /v1/embeddings", &json!({"model": name, "input": "goats"})).status,
            status,
            "{name}"
        );
    }
}
