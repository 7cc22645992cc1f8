//! `hf2q serve` on a tiny seeded model, over HTTP.

mod encoders;
mod harness;

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use harness::{Server, serve};
use serde_json::{Value, json};

const CHAT: &str = "POST /v1/chat/completions";
const COMPLETIONS: &str = "POST /v1/completions";

/// A short, seeded request that suits both routes, with `changes` applied.
fn request(changes: Value) -> Value {
    let mut request = json!({
        "model": "any", "messages": [{"role": "user", "content": "Hi"}], "prompt": "Hi",
        "max_tokens": 20, "temperature": 5, "seed": 1,
    });
    request.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    request
}

#[test]
fn a_stream_says_what_the_whole_reply_says() {
    let server = Server::start("");
    let routes = [
        (CHAT, "chat.completion", "chat.completion.chunk", "/message/content", "/delta/content", 21),
        (COMPLETIONS, "text_completion", "text_completion", "/text", "/text", 2),
    ];
    for (route, object, chunk_object, whole_text, part_text, prompt_tokens) in routes {
        let whole = server.post(route, &request(json!({}))).json(200);
        let usage = json!({"prompt_tokens": prompt_tokens, "completion_tokens": 20, "total_tokens": prompt_tokens + 20});
        assert_eq!(
            (&whole["object"], &whole["model"], &whole["usage"]),
            (&json!(object), &json!("tiny"), &usage)
        );

        let streamed = request(json!({"stream": true, "stream_options": {"include_usage": true}}));
        let mut chunks = server.post(route, &streamed).chunks();
        assert!(chunks.iter().all(|chunk| chunk["object"] == chunk_object && chunk["id"] == chunks[0]["id"]));
        let last = chunks.pop().unwrap();
        assert_eq!((&last["choices"], &last["usage"]), (&json!([]), &usage));
        let choices: Vec<_> = chunks.iter().map(|chunk| &chunk["choices"][0]).collect();
        let text: String = choices.iter().filter_map(|choice| choice.pointer(part_text)?.as_str()).collect();
        assert_eq!(whole["choices"][0].pointer(whole_text), Some(&json!(text)));
        let reasons: Vec<_> = choices
            .iter()
            .map(|choice| choice["finish_reason"].as_str())
            .skip_while(Option::is_none)
            .collect();
        assert_eq!(reasons, [Some("length")]);
        assert_eq!(choices[0]["delta"]["role"] == "assistant", route == CHAT);

        let plain = server.post(route, &request(json!({"stream": true}))).chunks();
        assert!(plain.len() == chunks.len() && plain.iter().all(|chunk| chunk.get("usage").is_none()));

        let stop = text.matches(char::is_alphanumeric).next_back().unwrap();
        let stopped = &server.post(route, &request(json!({"stop": stop}))).json(200)["choices"][0];
        assert_eq!(stopped.pointer(whole_text).unwrap(), text.split(stop).next().unwrap());
        assert_eq!(stopped["finish_reason"], "stop");
    }
}

#[test]
fn other_spellings_of_a_request_get_the_same_answer() {
    let server = Server::start("");
    let say = |role: &str, content: Value| json!({"messages": [{"role": role, "content": content}]});
    let neutral = json!({
        "stop": null, "top_k": -1, "n": 1, "tools": [], "tool_choice": "auto", "logprobs": false, "logit_bias": {},
        "response_format": {"type": "text"}, "stream": null, "user": "me", "unheard_of": [1], "model": null,
    });
    let greedy = json!({"temperature": 0});
    let cases = [
        (CHAT, json!({}), neutral),
        (CHAT, json!({"max_tokens": 3}), json!({"max_completion_tokens": 3})),
        (CHAT, say("system", json!("a")), say("developer", json!("a"))),
        (
            CHAT,
            say("user", json!("a\nb")),
            say("user", json!([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}])),
        ),
        (CHAT, say("assistant", json!("")), say("assistant", Value::Null)),
        (CHAT, greedy.clone(), json!({"top_k": 1})),
        (CHAT, greedy.clone(), json!({"top_p": 0})),
        (CHAT, greedy, json!({"min_p": 1})),
        (COMPLETIONS, json!({"prompt": "<|im_start|>a"}), json!({"prompt": [257, 97]})),
        (COMPLETIONS, json!({"prompt": ["a"]}), json!({"prompt": [[97]]})),
        (COMPLETIONS, json!({"max_tokens": 16}), json!({"max_tokens": null})),
    ];
    let answer = |route, changes: &Value| {
        let reply = server.post(route, &request(changes.clone())).json(200);
        (reply["choices"].clone(), reply["usage"].clone())
    };
    for (route, one, other) in cases {
        assert_eq!(answer(route, &one), answer(route, &other), "{other}");
    }
    // These reward repeats, so they change even a text that has none to penalise.
    for (name, value) in
        [("repetition_penalty", 0.01), ("presence_penalty", -2.0), ("frequency_penalty", -2.0)]
    {
        let changed = json!({"temperature": 0, name: value});
        assert_ne!(answer(CHAT, &json!({"temperature": 0})), answer(CHAT, &changed), "{name}");
    }
    assert_ne!(answer(CHAT, &json!({})), answer(CHAT, &json!({"seed": -2})));
    let spelled = answer(CHAT, &say("user", json!("Hi<|im_end|>"))).1;
    assert_eq!(spelled["prompt_tokens"], 21 + "<|im_end|>".len());
}

#[test]
fn a_bad_request_gets_an_error_that_names_its_parameter() {
    let server = Server::start("--ctx 64");
    let image = json!([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]);
    let cases = [
        (CHAT, json!({"messages": null}), "messages", "missing_required_parameter"),
        (CHAT, json!({"messages": []}), "messages", "invalid_value"),
        (CHAT, json!({"messages": "Hi"}), "messages", "invalid_value"),
        (CHAT, json!({"messages": [{"content": "Hi"}]}), "messages[0]", "invalid_value"),
        (
            CHAT,
            json!({"messages": [{"role": "wizard", "content": "Hi"}]}),
            "messages[0].role",
            "invalid_value",
        ),
        (CHAT, json!({"messages": [{"role": "user", "content": 7}]}), "messages[0].content", "invalid_value"),
        (
            CHAT,
            json!({"messages": [{"role": "tool", "content": "7"}]}),
            "messages[0].role",
            "unsupported_parameter",
        ),
        (CHAT, json!({"messages": image}), "messages[0].content[0]", "unsupported_parameter"),
        (CHAT, json!({"tools": [{"type": "function"}]}), "tools", "unsupported_parameter"),
        (CHAT, json!({"n": 2}), "n", "unsupported_parameter"),
        (
            CHAT,
            json!({"response_format": {"type": "json_object"}}),
            "response_format",
            "unsupported_parameter",
        ),
        (CHAT, json!({"temperature": "hot"}), "temperature", "invalid_value"),
        (CHAT, json!({"temperature": 1e300}), "temperature", "invalid_value"),
        (CHAT, json!({"top_p": 2, "stream": true}), "top_p", "invalid_value"),
        (CHAT, json!({"max_tokens": -1}), "max_tokens", "invalid_value"),
        (CHAT, json!({"stop": [1]}), "stop", "invalid_value"),
        (
            CHAT,
            json!({"stream_options": {"include_usage": 1}}),
            "stream_options.include_usage",
            "invalid_value",
        ),
        (COMPLETIONS, json!({"logprobs": 0}), "logprobs", "unsupported_parameter"),
        (COMPLETIONS, json!({"prompt": ["a", "b"]}), "prompt", "invalid_value"),
        (COMPLETIONS, json!({"prompt": ""}), "prompt", "invalid_prompt"),
        (COMPLETIONS, json!({"prompt": [260]}), "prompt", "invalid_prompt"),
    ];
    for (route, changes, param, code) in cases {
        let error = &server.post(route, &request(changes.clone())).json(400)["error"];
        let named = code == "invalid_prompt" || error["message"].as_str().unwrap().contains(param);
        assert!(error["param"] == param && error["code"] == code && named, "{changes}: {error}");
    }

    let bodies = [
        (CHAT, "{\"messages\": [".to_owned(), 400, "invalid_json"),
        (CHAT, "[]".to_owned(), 400, "invalid_json"),
        (CHAT, "{\"a\":".repeat(100_000), 400, "invalid_json"),
        (COMPLETIONS, format!("{{\"prompt\": [{}0]}}", "0,".repeat(2_000_000)), 413, "request_too_large"),
        (CHAT, " ".repeat(17 << 20), 413, "request_too_large"),
        ("POST /chat/completions", "{}".to_owned(), 404, "unknown_url"),
        ("GET /v1/completions", String::new(), 405, "method_not_allowed"),
        ("GET /v1/models/%ff", String::new(), 404, "model_not_found"),
    ];
    for (route, body, status, code) in bodies {
        let error = &server.call(route, &[], &body).json(status)["error"];
        assert!(error["code"] == code && error["type"] == "invalid_request_error", "{route}: {error}");
    }
    server.call(CHAT, &[], &format!("\u{feff}{}", request(json!({})))).json(200);
}

#[test]
fn a_prompt_is_never_cut_but_its_answer_is() {
    let server = Server::start("--ctx 64");
    let long = |length| json!({"prompt": "x".repeat(length + 19), "messages": [{"role": "user", "content": "x".repeat(length)}]});
    for route in [CHAT, COMPLETIONS] {
        let mut body = request(long(46));
        body["stream"] = json!(true);
        let error = &server.post(route, &body).json(400)["error"];
        assert_eq!(error["code"], "context_length_exceeded");
        assert!(error["message"].as_str().unwrap().starts_with("prompt is too long: 65 tokens > 64 maximum"));

        let mut body = request(long(40));
        body["max_tokens"] = json!(32_000);
        let reply = server.post(route, &body).json(200);
        assert_eq!(
            (&reply["usage"]["total_tokens"], &reply["choices"][0]["finish_reason"]),
            (&json!(64), &json!("length"))
        );
    }
    let model = &server.call("GET /v1/models", &[], "").json(200)["data"][0];
    assert_eq!((&model["id"], &model["max_model_len"]), (&json!("tiny"), &json!(64)));
    assert_eq!(&server.call("GET /v1/models/tiny", &[], "").json(200), model);
}

#[test]
fn clients_together_get_what_they_get_alone() {
    let server = Server::start("--max-slots 3");
    let ask = |seed: usize| {
        let body = request(json!({"seed": seed, "prompt": "abc".repeat(1 + 9 * seed)}));
        server.post(COMPLETIONS, &body).json(200)["choices"].clone()
    };
    let together = std::thread::scope(|scope| {
        [0, 1, 2, 3, 4].map(|seed| scope.spawn(move || ask(seed))).map(|t| t.join().unwrap())
    });
    assert_eq!(together, [0, 1, 2, 3, 4].map(ask));
}

/// A request whose reward for repeats keeps it from ever ending its turn.
fn repeating(max_tokens: usize, stream: bool) -> Value {
    request(json!({"temperature": 0, "frequency_penalty": -2, "max_tokens": max_tokens, "stream": stream}))
}

/// Starts a request that would run for hours. A streamed one is known to be accepted on return.
fn endless(server: &Server, stream: bool) -> TcpStream {
    let body = repeating(900_000, stream).to_string();
    let mut socket = TcpStream::connect(&server.address).unwrap();
    write!(
        socket,
        "{COMPLETIONS} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {}\r\n\r\n{body}",
        body.len()
    )
    .unwrap();
    if stream {
        let mut status = [0; 12];
        socket.read_exact(&mut status).unwrap();
        assert_eq!(&status, b"HTTP/1.1 200");
    }
    socket
}

const ENDLESS: &str = "--max-slots 1 --ctx 1000000";

#[test]
fn a_client_that_leaves_frees_its_slot() {
    let server = Server::start(ENDLESS);
    let sockets = [false, true].map(|stream| endless(&server, stream));
    server.call("GET /v1/models", &[], "").json(200);
    drop(sockets);
    assert_eq!(server.post(COMPLETIONS, &repeating(100, false)).json(200)["usage"]["completion_tokens"], 100);
}

#[cfg(unix)]
#[test]
fn signals_stop_a_busy_server_cleanly() {
    let mut server = Server::start(ENDLESS);
    let _client = endless(&server, true);
    for signal in ["-TERM", "-INT"] {
        let kill = format!("kill {signal} {}", server.process.id());
        assert!(std::process::Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    }
    assert!(server.process.wait().unwrap().success());
}

#[test]
fn web_pages_need_their_origin_listed() {
    let server = Server::start("--cors-origins http://app.example:3000/,http://other.example");
    assert!(server.address.starts_with("127.0.0.1:"));
    let body = request(json!({"max_tokens": 1})).to_string();
    let post = |header| server.call(CHAT, &[("content-type", "text/plain"), header], &body);
    assert_eq!(post(("origin", "https://site.example")).json(403)["error"]["code"], "origin_not_allowed");
    assert_eq!(post(("host", "site.example")).json(403)["error"]["code"], "host_not_allowed");
    post(("host", "localhost")).json(200);

    let listed = ("origin", "http://app.example:3000");
    let preflight = server.call(
        "OPTIONS /v1/completions",
        &[listed, ("access-control-request-headers", "authorization")],
        "",
    );
    assert_eq!(preflight.headers["access-control-allow-headers"], "authorization");
    for (reply, status) in [(preflight, 204), (post(listed), 200)] {
        assert!(reply.status == status && reply.headers["access-control-allow-origin"] == listed.1);
    }
}

#[test]
fn a_key_guards_every_route_but_health() {
    let server = Server::from(serve().env("HF2Q_AUTH_TOKEN", "s3cret\n"));
    let body = request(json!({"max_tokens": 1})).to_string();
    for route in [CHAT, COMPLETIONS, "GET /v1/models", "GET /v1/models/tiny", "GET /unheard-of"] {
        for wrong in [&[][..], &[("authorization", "Bearer s3cre")], &[("x-api-key", "s3creT")]] {
            assert_eq!(server.call(route, wrong, &body).json(401)["error"]["code"], "invalid_api_key");
        }
        for right in [("authorization", "bearer s3cret"), ("x-api-key", "s3cret")] {
            server.call(route, &[right], &body).json(if route.contains("/v1/") { 200 } else { 404 });
        }
    }
    assert_eq!(server.call("GET /health", &[], "").json(200), json!({"status": "ok"}));
}

#[test]
fn bad_settings_fail_before_the_model_is_opened() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port().to_string();
    let cases = [
        (["--port", &port], 1, "cannot listen"),
        (["--auth-token", ""], 2, "is empty"),
        (["--cors-origins", "site"], 2, "a scheme"),
    ];
    for (flag, status, words) in cases {
        let output = serve().arg("absent.gguf").args(flag).output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(status) && message.contains(words), "{message}");
    }
}
