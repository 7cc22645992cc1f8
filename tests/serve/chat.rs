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
fn a_chat_changes_its_settings_and_its_model_and_is_saved() {
    let folder = tempfile::tempdir().unwrap();
    let [one, two, saved] = ["one.gguf", "two.gguf", "a chat.json"].map(|name| folder.path().join(name));
    scripted::write(&one, TEMPLATE, &PIECES, &[]).unwrap();
    scripted::write(&two, TEMPLATE, &["\n</think>\n\n", "Good", " day"], &[]).unwrap();
    let server = TestServer::serving(serve().args([&one, &two]).args(["--ctx", "256"]), "one, two", folder);
    let [one, two, file] = [&one, &two, &saved].map(|path| path.display().to_string());
    for (partner, other) in
        [(format!("{one} --device cpu --ctx 256"), &*two), (format!("--url {}", server.address), "two")]
    {
        let (status, _, log) = chat(&partner, "/?\n/set top-p 7\n/set heat 1\n/set seed x\n");
        assert_eq!(status, Some(1));
        for words in ["/save FILE", "from 0 to 1", "heat is not a setting", "must be a whole number"] {
            assert!(log.contains(words), "{words}: {log}");
        }
        let typed = format!(
            "/set system Be brief.\n/set temperature 0.3\n/set max-tokens 3\na\n/set max-tokens\n/model ./no.gguf\nb\n\
             /save {file}\n/model {other}\nc\n/save {file}\n/clear\nd\n/save {file}\n"
        );
        let (_, out, log) = chat(&partner, &typed);
        assert_eq!(out, "**Hi**\n**Hi** there\nGood day\nGood day\n", "{log}");
        assert!(log.contains("Saved 6 messages") && log.contains("already holds something else"), "{log}");
        let stored: Value = serde_json::from_slice(&std::fs::read(&saved).unwrap()).unwrap();
        let stored = &stored["conversations"][0];
        assert_eq!(
            (&stored["system"], &stored["sampling"]),
            (&json!("Be brief."), &json!({"temperature": 0.3}))
        );
        assert_eq!([1, 5].map(|index| &stored["messages"][index]["model"]), ["one", "two"]);

        let (status, out, log) = chat(&format!("{partner} --json"), &format!("/load {file}\n/set\n/retry\n"));
        assert!(status == Some(0) && log.contains("temperature 0.3"), "{log}");
        assert_eq!(contents(&out), ["a", "**Hi**", "b", "**Hi** there", "c", "**Hi** there"]);
        std::fs::remove_file(&saved).unwrap();
    }
}

fn contents(json: &str) -> Vec<String> {
    let messages = serde_json::from_str::<Value>(json).unwrap()["messages"].take();
    messages.as_array().unwrap().iter().map(|turn| turn["content"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn version_1_of_the_pages_export_loads_and_a_damaged_file_changes_nothing() {
    let server = TestServer::saying(&PIECES, "--ctx 512");
    let stored = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stored/conversations-1.json");
    let folder = tempfile::tempdir().unwrap();
    let text = std::fs::read_to_string(stored).unwrap();
    let mut typed = format!("/load {stored}\n");
    let faults = [
        (text[..200].to_owned(), "not a whole file"),
        (text.replace("\"version\": 1", "\"version\": 2"), "a newer hf2q"),
        (text.replace("\"parent\": \"a\"", "\"parent\": \"d\""), "does not follow its parent"),
    ];
    for (index, (content, _)) in faults.iter().enumerate() {
        let path = folder.path().join(index.to_string());
        std::fs::write(&path, content).unwrap();
        typed += &format!("/load {}\n", path.display());
    }
    let (_, out, log) = chat(&format!("--url {} --json", server.address), &(typed + "More\n"));
    assert!(faults.iter().all(|(_, words)| log.contains(words)) && log.contains("reads only text"), "{log}");
    let first = "notes.txt:\n```\nThe lamp is lit at dusk.\n```\n\nWhat is in these?";
    let wanted = [
        first,
        "A note about a **lamp**, and a dot.",
        "When is it lit? 灯",
        "At dusk.",
        "More",
        "**Hi** there",
    ];
    assert_eq!(contents(&out), wanted, "{log}");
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
    assert_eq!(locked.call("GET /page/main.js", &[], "").status, 200);
    for route in ["GET /page/status", "POST /page/answer", "POST /page/markdown", "GET /page/other.js"] {
        assert_eq!(locked.call(route, &[], "").status, 401, "{route}");
    }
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
