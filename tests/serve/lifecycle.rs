//! Clients that wait or leave, several models, and the server's end.

use std::io::{BufRead, BufReader};
use std::net::TcpStream;

use hf2q_fixtures::Tiny;
use serde_json::{Value, json};

use crate::harness::{COMPLETIONS, MESSAGES, RESPONSES, TestServer, ceiling, eventually, serve};
use crate::request;

const ENDLESS: &str = "--max-slots 1 --ctx 1000000";

fn lasting(max_tokens: usize, stream: bool) -> Value {
    request(
        json!({"prompt": "a long prompt", "ignore_eos": true, "max_tokens": max_tokens, "stream": stream}),
    )
}

/// Starts a request that would run for hours.
fn endless(server: &TestServer, stream: bool) -> BufReader<TcpStream> {
    let before = server.metric("generated_tokens_total", "");
    let client = server.open(COMPLETIONS, &lasting(900_000, stream));
    eventually(|| server.metric("generated_tokens_total", "") > before);
    client
}

fn await_line(client: &mut BufReader<TcpStream>, start: &str) {
    assert!(client.lines().any(|line| line.unwrap().starts_with(start)), "{start}");
}

#[test]
fn a_client_that_leaves_frees_its_slot_and_its_prompt_stays_cached() {
    for stream in [false, true] {
        let server = TestServer::start(ENDLESS);
        drop(endless(&server, stream));
        let usage = &server.post(COMPLETIONS, &lasting(100, false)).json(200)["usage"];
        assert!(
            usage["completion_tokens"] == 100 && usage["prompt_tokens_details"]["cached_tokens"] == 12,
            "{usage}"
        );
    }
}

#[test]
fn a_waiting_stream_opens_at_once_and_stays_alive_and_a_full_queue_says_when_to_return() {
    let server = TestServer::start(ENDLESS);
    let _holder = endless(&server, true);
    let mut responses = server.open(RESPONSES, &json!({"input": "Hi", "stream": true}));
    let [mut messages, mut completions] =
        [MESSAGES, COMPLETIONS].map(|route| server.open(route, &request(json!({"stream": true}))));
    // The second `in_progress` comes only with time.
    for name in ["created", "in_progress", "in_progress"] {
        await_line(&mut responses, &format!("event: response.{name}"));
    }
    for line in ["event: message_start", "event: ping"] {
        await_line(&mut messages, line);
    }
    await_line(&mut completions, ": keep-alive");
    server.call("GET /v1/models", &[], "").json(200);

    let many = request(json!({"n": 128, "stream": true}));
    let mut crowd = server.open(COMPLETIONS, &many);
    await_line(&mut crowd, "HTTP/1.1 200");
    let refused = server.post(COMPLETIONS, &many);
    assert!(refused.json(429)["error"]["code"] == "queue_full" && refused.headers["retry-after"] == "1");
    eventually(|| server.metric("requests_waiting", "tiny") == 131.0);
}

#[cfg(unix)]
#[test]
fn a_signal_lets_requests_finish_and_a_second_ends_them() {
    let mut server = TestServer::start(ENDLESS);
    let mut client = server.open(COMPLETIONS, &lasting(300, true));
    await_line(&mut client, "data:");
    server.signal("TERM");
    await_line(&mut client, "data: [DONE]");
    assert!(server.process.wait().unwrap().success());

    let mut server = TestServer::start(&format!("{ENDLESS} --drain-timeout 9999"));
    let _client = endless(&server, true);
    server.signal("TERM");
    eventually(|| TcpStream::connect(&server.address).is_err());
    server.signal("INT");
    assert!(server.process.wait().unwrap().success());
}

#[test]
fn models_are_loaded_by_name_and_the_least_recently_used_makes_room() {
    let folder = tempfile::tempdir().unwrap();
    let names = ["a", "b", "c"];
    let paths = names.map(|name| folder.path().join(format!("{name}.gguf")));
    for (path, preset) in paths.iter().zip(["q8_0", "q4_0", "f16"]) {
        Tiny::default().write_gguf(path, preset.parse().unwrap()).unwrap();
    }
    // Each model's plan holds the process's share, and requests get an eighth of the whole.
    let room_for_two = (2.0 * ceiling(65) * 8.0 / 7.0).round();
    let server = TestServer::serving(
        serve().args(&paths).args(["--memory", &room_for_two.to_string()]),
        "a, b, c",
        folder,
    );
    let ask = |name: &str| {
        let reply = server.post(COMPLETIONS, &request(json!({"model": name}))).json(200);
        assert_eq!(reply["model"], name.to_lowercase());
        assert!(server.metric("memory_planned_bytes", "") <= room_for_two);
        (names.map(|name| server.metric("model_loaded", name) as u8), reply["choices"].clone())
    };
    let [a, b, _, c, b_again] = ["a", "b", "A", "c", "b"].map(ask);
    assert_eq!([a.0, b.0, c.0, b_again.0], [[1, 0, 0], [1, 1, 0], [1, 0, 1], [0, 1, 1]]);
    assert!(b.1 == b_again.1 && a.1 != b.1);
    std::thread::scope(|scope| {
        for nth in 0..9 {
            scope.spawn(move || ask(names[nth % 3]));
        }
    });
    let error = server.post(COMPLETIONS, &request(json!({"model": "d"}))).json(404);
    assert!(error["error"]["message"].as_str().unwrap().contains("`a` or `b` or `c`"));
    server.call("GET /readyz", &[], "").json(200);
}

#[test]
fn metrics_count_tokens_hits_and_times() {
    let server = TestServer::start("");
    for _ in 0..2 {
        _ = server.post(COMPLETIONS, &lasting(5, false)).json(200);
    }
    let names = [
        "prompt_tokens_total",
        "cached_tokens_total",
        "generated_tokens_total",
        "requests_finished_total",
        "time_to_first_token_seconds_count",
        "time_between_tokens_seconds_count",
        "state_held_tokens",
    ];
    eventually(|| server.metric("requests_running", "tiny") == 0.0);
    assert_eq!(names.map(|name| server.metric(name, "tiny")), [26.0, 12.0, 10.0, 2.0, 2.0, 8.0, 64.0]);
}
