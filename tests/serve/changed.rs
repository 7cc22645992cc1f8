//! A model's file that another program writes over while it is served.

use std::fs;
use std::path::Path;

use hf2q_fixtures::Tiny;
use serde_json::{Value, json};

use crate::harness::{COMPLETIONS, TestServer, serve};

fn question() -> Value {
    json!({"prompt": "Ferries cross the sound. ".repeat(6), "max_tokens": 8, "temperature": 0})
}

fn start(model: &Path, saved: &Path) -> TestServer {
    TestServer::serving(
        serve().arg(model).arg("--kv-persist").arg(saved),
        "tiny",
        tempfile::tempdir().unwrap(),
    )
}

fn answer(server: &TestServer) -> Value {
    server.post(COMPLETIONS, &question()).json(200)["choices"][0]["text"].take()
}

/// The same header, and other weights.
fn altered(bytes: &[u8]) -> Vec<u8> {
    let mut altered = bytes.to_vec();
    for byte in altered[bytes.len() / 4..].iter_mut().step_by(4) {
        *byte ^= 0x55;
    }
    altered
}

#[test]
#[cfg(unix)]
fn it_gives_an_error_and_leaves_the_saved_cache_right() {
    let folder = tempfile::tempdir().unwrap();
    let model = folder.path().join("tiny.gguf");
    Tiny::default().write_gguf(&model, "q8_0".parse().unwrap()).unwrap();
    let original = fs::read(&model).unwrap();
    let right = answer(&start(&model, &folder.path().join("reference")));

    for (nth, written) in [altered(&original), Vec::new()].into_iter().enumerate() {
        let saved = folder.path().join(nth.to_string());
        let mut server = start(&model, &saved);
        fs::write(&model, written).unwrap();
        for _ in 0..3 {
            let reply = server.post(COMPLETIONS, &question());
            assert!(reply.status >= 500, "{}", reply.body);
        }
        assert!(server.post(COMPLETIONS, &question()).body.contains("tiny.gguf changed"));
        assert_eq!(
            ["/health", "/readyz"].map(|path| server.call(&format!("GET {path}"), &[], "").status),
            [200, 503]
        );
        server.signal("TERM");
        server.process.wait().unwrap();

        fs::write(&model, &original).unwrap();
        assert_eq!(answer(&start(&model, &saved)), right);
    }
}

#[test]
#[cfg(unix)]
fn a_file_that_is_renamed_over_it_changes_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let [model, new] = ["tiny.gguf", "new.gguf"].map(|name| folder.path().join(name));
    Tiny::default().write_gguf(&model, "q8_0".parse().unwrap()).unwrap();
    let right = answer(&start(&model, &folder.path().join("reference")));
    let server = start(&model, &folder.path().join("saved"));
    fs::write(&new, altered(&fs::read(&model).unwrap())).unwrap();
    fs::rename(&new, &model).unwrap();
    assert_eq!(answer(&server), right);
}

#[test]
#[cfg(unix)]
fn an_encoder_gives_an_error_and_no_other_vectors() {
    let folder = tempfile::tempdir().unwrap();
    let model = folder.path().join("bert.gguf");
    let mut convert = std::process::Command::new(env!("CARGO_BIN_EXE_hf2q"));
    convert.arg("convert").arg(crate::encoders::checkpoint(folder.path(), "bert")).arg("-o").arg(&model);
    assert!(convert.output().unwrap().status.success());
    let server = TestServer::serving(serve().arg(&model), "bert", folder);
    let embed = || server.post("POST /v1/embeddings", &json!({"input": "goats"}));
    embed().json(200);
    fs::write(&model, altered(&fs::read(&model).unwrap())).unwrap();
    assert!(embed().json(500)["error"]["message"].as_str().unwrap().contains("bert.gguf changed"));
}
