//! One client must not stall, starve or exhaust the server.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Command, Stdio};

use hf2q_fixtures::Tiny;
use serde_json::json;

use crate::harness::{CHAT, COMPLETIONS, MESSAGES, RESPONSES, TestServer, ceiling, eventually, serve};
use crate::memory::assert_within;
use crate::request;

#[test]
fn a_reader_that_stalls_holds_no_model_and_loses_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let paths = ["a", "b"].map(|name| folder.path().join(format!("{name}.gguf")));
    for path in &paths {
        Tiny::default().write_gguf(path, "q8_0".parse().unwrap()).unwrap();
    }
    let room_for_one = ceiling(65).to_string();
    let server = TestServer::serving(serve().args(&paths).args(["--memory", &room_for_one]), "a, b", folder);
    // More than the system's buffers take.
    let scored = json!({"model": "a", "stream": true, "n": 16, "max_tokens": 250, "ignore_eos": true, "top_logprobs": 20});
    let mut stalled = server.open(CHAT, &request(scored));
    eventually(|| server.metric("generated_tokens_total", "a") > 0.0);
    server.post(CHAT, &request(json!({"model": "b"}))).json(200);
    assert_eq!(server.metric("model_loaded", "a"), 0.0);

    let lines = stalled.by_ref().lines().map(Result::unwrap).take_while(|line| line != "data: [DONE]");
    assert_eq!(lines.filter(|line| line.contains(r#""finish_reason":"length""#)).count(), 16);
}

#[cfg(unix)]
#[test]
fn idle_connections_give_way_when_files_run_out() {
    let folder = tempfile::tempdir().unwrap();
    let model = folder.path().join("tiny.gguf");
    Tiny::default().write_gguf(&model, "q8_0".parse().unwrap()).unwrap();
    let unlimited = serve();
    let mut limited = Command::new("sh");
    limited.args(["-c", r#"ulimit -n 100 && exec "$@""#, "sh"]).arg(unlimited.get_program());
    limited.args(unlimited.get_args()).arg(model).env("RUST_LOG", "error").env_remove("HF2Q_AUTH_TOKEN");
    let server = TestServer::serving(&mut limited, "tiny", folder);
    let mut idle: Vec<_> = (0..120).map(|_| TcpStream::connect(&server.address).unwrap()).collect();
    server.post(CHAT, &request(json!({}))).json(200);
    assert_eq!(idle[0].read(&mut [0]).unwrap(), 0);

    // Only as many went as had to.
    let mut newest = idle.pop().unwrap();
    write!(newest, "GET /health HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n").unwrap();
    assert!(std::io::read_to_string(newest).unwrap().starts_with("HTTP/1.1 200"));
}

#[cfg(unix)]
#[test]
fn the_end_of_a_drain_is_an_error_in_each_protocol() {
    let mut server = TestServer::start("--ctx 1000000 --drain-timeout 0");
    let endless = |stream| {
        request(json!({"input": "Hi", "prompt": "", "ignore_eos": true, "max_tokens": -1, "stream": stream}))
    };
    let cases = [
        (CHAT, true, r#""code":"server_stopping"}}"#),
        (MESSAGES, true, "event: error"),
        (RESPONSES, true, "event: response.failed"),
        (CHAT, false, "HTTP/1.1 503"),
    ];
    let clients = cases.map(|(route, stream, _)| server.open(route, &endless(stream)));
    eventually(|| server.metric("requests_running", "") == 4.0);
    server.signal("TERM");
    for (client, (route, _, words)) in clients.into_iter().zip(cases) {
        let reply = std::io::read_to_string(client).unwrap();
        assert!(reply.contains(words) && reply.contains("the server stopped before"), "{route}");
    }
    assert!(server.process.wait().unwrap().success());
}

#[test]
fn each_request_has_one_line_in_the_log() {
    let mut server =
        TestServer::from(serve().args(["--ctx", "1000000"]).env("RUST_LOG", "info").stderr(Stdio::piped()));
    let log = BufReader::new(server.process.stderr.take().unwrap()).lines().map(Result::unwrap);
    let mut lines = log.filter(|line| line.contains(" status="));
    let mut next_is = |start: &str, end: &str| {
        let line = lines.next().unwrap();
        assert!(line.contains(start) && line.contains(end) && !line.contains("hush"), "{line}");
    };
    server.post(COMPLETIONS, &request(json!({"prompt": "hush", "n": 2, "stream": true, "ignore_eos": true})));
    next_is("POST /v1/completions model=tiny status=200", "decoded 40");
    server.post(CHAT, &request(json!({"model": "a\nb", "temperature": "hush"})));
    next_is(r"POST /v1/chat/completions model=a\nb status=400", "error=invalid_value");
    server.call("POST /v1/messages?key=hush", &[("origin", "http://site.example")], "{}");
    next_is("POST /v1/messages model=- status=403", "error=origin_not_allowed");
    server.call("GET /absent", &[], "");
    next_is("GET /absent model=- status=404", "error=unknown_url");
    server.open("hush", &json!({})).read_line(&mut String::new()).unwrap();
    next_is("- - model=- status=400", "error=unreadable_request");

    let mut leaving =
        server.open(COMPLETIONS, &request(json!({"ignore_eos": true, "max_tokens": -1, "stream": true})));
    leaving.read_line(&mut String::new()).unwrap();
    drop(leaving);
    next_is("POST /v1/completions model=tiny status=200", "error=client_left");
}

#[test]
fn a_template_stops_when_its_client_leaves() {
    // With a long message it would run for hours, within its limits on instructions and output.
    let template = "{% for a in range(messages[0].content | length // 50) %}{% for b in range(20) %}\
                    {{ messages[0].content | upper | lower | length }}{% endfor %}{% endfor %}Hi";
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("slow.jinja");
    std::fs::write(&path, template).unwrap();
    let mut command = serve();
    command.arg("--chat-template").arg(&path).env("RUST_LOG", "info").stderr(Stdio::piped());
    let mut server = TestServer::from(&mut command);
    let leaving =
        server.open(CHAT, &json!({"messages": [{"role": "user", "content": "é".repeat(1_000_000)}]}));
    for _ in 0..20 {
        server.post(CHAT, &request(json!({}))).json(200);
    }
    drop(leaving);
    // A request's line is written when the last of its work has ended.
    let mut log = BufReader::new(server.process.stderr.take().unwrap()).lines();
    assert!(log.any(|line| line.unwrap().contains("status=499")));
}

/// Its budget for requests is under 30 MB.
fn with_little_memory() -> TestServer {
    TestServer::start(&format!("--ctx 512 --memory {}", ceiling(70)))
}

#[test]
fn bodies_and_grammars_that_could_never_fit_are_refused_and_others_take_turns() {
    let server = with_little_memory();
    let properties: serde_json::Map<_, _> =
        (0..300).map(|nth| (format!("p{nth}"), json!({"type": "string"}))).collect();
    let schema = json!({"type": "object", "properties": properties});
    let cases = [
        ("a long text", json!({"prompt": "rain ".repeat(1 << 20)}), 413),
        ("one long word", json!({"prompt": "a".repeat(1 << 19)}), 413),
        ("many small values", json!({"prompt": vec![7; 1 << 18]}), 413),
        (
            "a long grammar",
            json!({"prompt": "a", "regex": "a|".repeat(1 << 16) + &" a".repeat(1 << 17)}),
            413,
        ),
        ("a suffix for each prompt", json!({"prompt": vec!["a"; 128], "suffix": "b ".repeat(1 << 18)}), 400),
    ];
    for (why, body, status) in cases {
        let message = server.post(COMPLETIONS, &body).json(status)["error"]["message"].take();
        assert!(message.as_str().unwrap().contains("raise `--memory`"), "{why}: {message}");
    }
    server
        .post(COMPLETIONS, &json!({"prompt": vec!["a"; 128], "json_schema": schema, "max_tokens": 1}))
        .json(200);
    // Each takes over a third of the budget.
    let large = request(json!({"max_tokens": 1, "user": "rain ".repeat(200_000)}));
    std::thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| server.post(COMPLETIONS, &large).json(200));
        }
    });
    assert_within(&server, ceiling(70));
}

#[test]
fn a_reply_that_outgrows_the_budget_fails_alone() {
    let server = with_little_memory();
    let scored = |stream| {
        request(json!({"n": 64, "max_tokens": 400, "ignore_eos": true, "top_logprobs": 20, "stream": stream}))
    };
    assert_eq!(server.post(CHAT, &scored(false)).json(400)["error"]["code"], "reply_too_large");

    let before = server.metric("generated_tokens_total", "");
    let stalled = server.open(CHAT, &scored(true));
    eventually(|| server.metric("generated_tokens_total", "") > before + 100.0);
    eventually(|| server.metric("requests_running", "") + server.metric("requests_waiting", "") == 0.0);
    server.post(CHAT, &request(json!({}))).json(200);
    assert!(stalled.lines().any(|line| line.unwrap().contains("memory_full")));
    assert_within(&server, ceiling(70));
}

#[test]
fn uploads_that_stall_leave_room_for_small_requests() {
    let server = with_little_memory();
    let stall = |_| {
        let mut socket = TcpStream::connect(&server.address).unwrap();
        write!(socket, "{CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 1000000\r\n\r\n{{").unwrap();
        socket
    };
    let _stalled: Vec<_> = (0..40).map(stall).collect();
    for _ in 0..5 {
        server.post(CHAT, &request(json!({}))).json(200);
    }
}
