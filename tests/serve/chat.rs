//! `hf2q chat`, the page, and what a router asks for.

use std::io::Write;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::harness::{CHAT, TestServer, serve};
use crate::multimodal::{IMAGE_TOKENS, multimodal, picture};
use crate::scripted::{self, TEMPLATE};

const PIECES: [&str; 4] = ["plan", "\n</think>\n\n", "**Hi**", " there"];

/// Its status, its output and its log.
fn chat(flags: &str, typed: &str) -> (Option<i32>, String, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_hf2q"));
    command.args(["chat", "--no-config"]).args(flags.split(' ')).env_remove("HF2Q_AUTH_TOKEN");
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    // It may have ended before it reads.
    drop(child.stdin.take().unwrap().write_all(typed.as_bytes()));
    let output = child.wait_with_output().unwrap();
    let [out, log] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    (output.status.code(), out, log)
}

#[test]
fn a_chat_is_the_same_with_a_model_and_with_a_server() {
    let folder = tempfile::tempdir().unwrap();
    let model = folder.path().join("model.gguf");
    scripted::write(&model, TEMPLATE, &PIECES, &["Done."]).unwrap();
    let server = TestServer::saying(&PIECES, "--ctx 256 --auth-token key");
    for partner in [
        format!("{} --device cpu --ctx 256", model.display()),
        format!("--url {} --auth-token key", server.address),
    ] {
        let (status, out, log) = chat(&partner, "one\r\n\r\ntwo\n/bye\nthree\n");
        assert_eq!((status, out.as_str()), (Some(0), "**Hi** there\n**Hi** there\n"), "{log}");
        assert!(log.matches("plan").count() == 2 && log.matches("tokens/s").count() == 2, "{log}");

        let said = |typed: &str| {
            let (status, out, log) = chat(&format!("{partner} --json"), typed);
            let messages = serde_json::from_str::<Value>(&out).expect(&log)["messages"].take();
            (
                status,
                messages
                    .as_array()
                    .unwrap()
                    .iter()
                    .step_by(2)
                    .map(|turn| turn["content"].clone())
                    .collect::<Value>(),
            )
        };
        assert_eq!(said("old\n/clear\n\"\"\"\n/bye\n\nb\n\"\"\"\n/retry\n"), (Some(0), json!(["/bye\n\nb"])));
        let [first, second, endless] =
            [("a", 120), ("b", 120), ("c", 300)].map(|(letter, count)| letter.repeat(count));
        assert_eq!(
            said(&format!("{first}\n{second}\n")),
            (Some(0), json!([second])),
            "the oldest turns make room"
        );
        assert_eq!(
            said(&format!("kept\n{endless}\n/what\n")),
            (Some(1), json!(["kept"])),
            "a refusal loses nothing"
        );
    }
    let (status, _, log) = chat(&format!("--url {}", server.address), "hello\n");
    assert!(status == Some(1) && log.contains("--auth-token"), "{log}");
}

#[test]
fn an_image_goes_with_the_next_message_and_is_read_once() {
    let folder = tempfile::tempdir().unwrap();
    let model = crate::image_cache::write(folder.path(), &multimodal("qwen35"));
    let image = folder.path().join("a b.png");
    std::fs::write(&image, picture(1)).unwrap();
    let server = TestServer::serving(serve().arg(&model), "multimodal", folder);
    let typed = format!("/image '{}'\nWhat is it?\nAnd now?\n", image.display());
    let [local, remote] = [format!("{} --device cpu", model.display()), format!("--url {}", server.address)]
        .map(|partner| chat(&format!("{partner} --temperature 0 --max-tokens 4"), &typed));
    assert_eq!(local.1, remote.1);
    for (status, _, log) in [local, remote] {
        let counts = log.split("· read ").skip(1).map(|figures| {
            let mut numbers = figures.split([' ', '(']).filter_map(|word| word.parse::<usize>().ok());
            [numbers.next().unwrap(), numbers.next().unwrap()].map(|tokens| tokens > IMAGE_TOKENS)
        });
        assert_eq!((status, counts.collect()), (Some(0), vec![[true, false], [true, true]]), "{log}");
    }
}

#[test]
fn the_page_may_call_its_own_server_and_no_other_site_may() {
    let body = crate::request(json!({"max_tokens": 1})).to_string();
    let post = |server: &TestServer, host: &str, origin: &str| {
        server.call(CHAT, &[("host", host), ("origin", origin), ("x-api-key", "key")], &body).status
    };
    let open = TestServer::start("");
    let page = open.call("GET /", &[], "");
    assert!(
        page.status == 200
            && page.headers["content-security-policy"].to_str().unwrap().starts_with("default-src 'none'")
    );
    assert_eq!(post(&open, "localhost:8080", "http://localhost:8080"), 200);
    assert_eq!(post(&open, "localhost:8080", "http://localhost:3000"), 403);
    assert_eq!(post(&open, "site.example", "http://site.example"), 403);
    assert_eq!(post(&open, "localhost:8080", "null"), 403);

    let locked = TestServer::from(serve().env("HF2Q_AUTH_TOKEN", "key"));
    let refused = locked.call("GET /", &[("accept", "text/html")], "");
    assert_eq!((refused.status, refused.body), (401, page.body));
    assert_eq!(post(&locked, "box.example", "https://box.example"), 200);
}

#[test]
fn a_router_gets_the_ids_that_a_request_would_read_and_the_load() {
    let server = TestServer::start("");
    let asked = crate::request(json!({"max_tokens": 1}));
    let chat = server.post("POST /v1/chat/completions/render", &asked).json(200)["token_ids"].take();
    assert_eq!(server.post(CHAT, &asked).json(200)["usage"]["prompt_tokens"], chat.as_array().unwrap().len());
    assert_eq!(
        server.post("POST /v1/responses/render", &json!({"input": "Hi"})).json(200)["token_ids"],
        chat
    );
    assert_eq!(server.post("POST /v1/messages/render", &asked).json(200)["token_ids"], chat);
    assert_eq!(
        server.post("POST /v1/completions/render", &asked).json(200)[0]["token_ids"],
        json!([72, 105])
    );
    crate::harness::eventually(|| server.call("GET /get_load", &[], "").json(200) == json!({"load": 0}));
    assert!(server.call("GET /metrics", &[], "").body.contains("vllm:num_requests_waiting{engine=\"0\"} 0"));
}
