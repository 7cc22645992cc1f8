//! `hf2q serve` on a tiny seeded model, over HTTP.

mod cache;
mod changed;
mod chat;
mod choices;
mod defaults;
mod drafts;
mod encoders;
mod families;
mod fields;
mod harness;
mod image_cache;
mod images;
mod launch;
mod lifecycle;
mod llama;
mod memory;
mod messages;
mod mixture;
mod multimodal;
mod neighbours;
mod ollama;
mod responses;
mod scripted;
mod security;
#[path = "../../crates/models/tests/families/tiny.rs"]
mod tiny;
mod tools;
mod vocabulary;

use harness::{CHAT, COMPLETIONS, TestServer, merged};
use serde_json::{Value, json};

/// A short, seeded request that suits both routes, with `changes` applied.
fn request(changes: Value) -> Value {
    let usual = json!({
        "model": "any", "messages": [{"role": "user", "content": "Hi"}], "prompt": "Hi",
        "max_tokens": 20, "temperature": 5, "seed": 1,
    });
    merged(usual, changes)
}

#[test]
fn a_stream_says_what_the_whole_reply_says() {
    let server = TestServer::start("--speculate off");
    let routes = [
        (CHAT, "chat.completion", "chat.completion.chunk", "/message/content", "/delta/content", 21),
        (COMPLETIONS, "text_completion", "text_completion", "/text", "/text", 2),
    ];
    for (route, object, chunk_object, whole_text, part_text, prompt_tokens) in routes {
        let whole = server.post(route, &request(json!({}))).json(200);
        let mut usage = json!({
            "prompt_tokens": prompt_tokens, "completion_tokens": 20, "total_tokens": prompt_tokens + 20,
            "prompt_tokens_details": {"cached_tokens": 0},
            "completion_tokens_details": {"reasoning_tokens": 0, "drafted_tokens": 0, "accepted_tokens": 0},
        });
        assert_eq!(
            (&whole["object"], &whole["model"], &whole["usage"]),
            (&json!(object), &json!("tiny"), &usage)
        );

        let streamed = request(json!({"stream": true, "stream_options": {"include_usage": true}}));
        let mut chunks = server.post(route, &streamed).chunks();
        assert!(chunks.iter().all(|chunk| chunk["object"] == chunk_object && chunk["id"] == chunks[0]["id"]));
        let last = chunks.pop().unwrap();
        usage["prompt_tokens_details"]["cached_tokens"] = (prompt_tokens - 1).into();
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
    let server = TestServer::start("");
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
        (reply["choices"].clone(), reply["usage"]["prompt_tokens"].clone())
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
    assert_eq!(spelled, 21 + "<|im_end|>".len(), "a marker in a message stays text");
}

#[test]
fn a_bad_request_gets_an_error_that_names_its_parameter() {
    let server = TestServer::start("--ctx 64");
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
        (CHAT, json!({"messages": image}), "messages[0].content[0]", "unsupported_parameter"),
        (CHAT, json!({"tools": [{"type": "function"}]}), "tools[0].function", "missing_required_parameter"),
        (CHAT, json!({"tools": [{"function": {"name": "a>b"}}]}), "tools", "invalid_value"),
        (CHAT, json!({"tool_choice": "required"}), "tool_choice", "invalid_value"),
        (CHAT, json!({"functions": [{"name": "f"}]}), "functions", "unsupported_parameter"),
        (CHAT, json!({"n": 0}), "n", "invalid_value"),
        (CHAT, json!({"response_format": {"type": "yaml"}}), "response_format.type", "invalid_value"),
        (CHAT, json!({"reasoning_effort": "some"}), "reasoning_effort", "invalid_value"),
        (CHAT, json!({"logit_bias": {"260": 1}}), "logit_bias", "invalid_value"),
        (CHAT, json!({"top_logprobs": 21}), "top_logprobs", "invalid_value"),
        (CHAT, json!({"temperature": "hot"}), "temperature", "invalid_value"),
        (CHAT, json!({"temperature": 1e300}), "temperature", "invalid_value"),
        (CHAT, json!({"top_p": 2, "stream": true}), "top_p", "invalid_value"),
        (CHAT, json!({"max_tokens": -2}), "max_tokens", "invalid_value"),
        (CHAT, json!({"stop": [1]}), "stop", "invalid_value"),
        (
            CHAT,
            json!({"stream_options": {"include_usage": 1}}),
            "stream_options.include_usage",
            "invalid_value",
        ),
        (COMPLETIONS, json!({"suffix": "a"}), "suffix", "unsupported_parameter"),
        (COMPLETIONS, json!({"n": 2, "best_of": 1}), "best_of", "invalid_value"),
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
        ("POST /v2/chat/completions", "{}".to_owned(), 404, "unknown_url"),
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
    let server = TestServer::start("--ctx 64");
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
    let server = TestServer::start("--max-slots 3");
    let ask = |seed: usize| {
        let body = request(json!({"seed": seed, "prompt": "abc".repeat(1 + 9 * seed)}));
        server.post(COMPLETIONS, &body).json(200)["choices"].clone()
    };
    let together = std::thread::scope(|scope| {
        [0, 1, 2, 3, 4].map(|seed| scope.spawn(move || ask(seed))).map(|t| t.join().unwrap())
    });
    assert_eq!(together, [0, 1, 2, 3, 4].map(ask));
}
