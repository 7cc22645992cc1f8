//! Anthropic's Messages API, from a scripted model.

use serde_json::{Value, json};

use crate::harness::{MESSAGES, TestServer, merged};
use crate::scripted::call;

const COUNT: &str = "POST /v1/messages/count_tokens";

fn request(changes: Value) -> Value {
    let tools = json!([{"name": "f", "input_schema": {"properties": {"n": {"type": "integer"}}}}, {"type": "web_search_20250305", "name": "web"}]);
    let usual = json!({
        "model": "any", "max_tokens": 32_000, "messages": [{"role": "user", "content": "Go"}], "tools": tools,
        "thinking": {"type": "adaptive"}, "context_management": {}, "temperature": 0,
    });
    merged(usual, changes)
}

fn server() -> TestServer {
    TestServer::saying(&["plan", "\n</think>\n\n", "Looking.", &call("f", &[("n", "3")])], "--ctx 4096")
}

fn prompt_tokens(reply: &Value) -> u64 {
    ["input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"]
        .iter()
        .map(|key| reply["usage"][key].as_u64().unwrap())
        .sum()
}

#[test]
fn a_stream_builds_the_blocks_of_the_whole_reply() {
    let server = server();
    let mut whole = server.post(MESSAGES, &request(json!({}))).json(200);
    whole["content"][2].as_object_mut().unwrap().remove("id").unwrap();
    let blocks = json!([
        {"type": "thinking", "thinking": "plan", "signature": "unsigned"}, {"type": "text", "text": "Looking."},
        {"type": "tool_use", "name": "f", "input": {"n": 3}},
    ]);
    assert_eq!((&whole["content"], &whole["stop_reason"]), (&blocks, &json!("tool_use")));

    let events = server.post(MESSAGES, &request(json!({"stream": true}))).events();
    let mut names: Vec<_> = events
        .iter()
        .map(|event| event["delta"]["type"].as_str().or(event["type"].as_str()).unwrap())
        .collect();
    names.dedup();
    let blocks = ["thinking_delta signature_delta", "text_delta", "input_json_delta"];
    let blocks = blocks.map(|deltas| format!("content_block_start {deltas} content_block_stop"));
    assert_eq!(names.join(" "), format!("message_start {} message_delta message_stop", blocks.join(" ")));
    assert_eq!(
        events.iter().filter_map(|event| event["delta"]["partial_json"].as_str()).collect::<String>(),
        "{\"n\":3}"
    );
    let last = &events[events.len() - 2];
    assert!(last["usage"]["input_tokens"] == 1 && prompt_tokens(last) == prompt_tokens(&whole));
    assert_eq!(server.post(COUNT, &request(json!({}))).json(200)["input_tokens"], prompt_tokens(&whole));
}

#[test]
fn the_billing_line_is_dropped_and_a_late_system_message_is_kept() {
    let server = server();
    let billed = |hash: &str| {
        let line = format!("x-anthropic-billing-header: cc_version=2.1.0.{hash}; cch={hash};");
        server
            .post(
                MESSAGES,
                &request(
                    json!({"system": [{"type": "text", "text": line}, {"type": "text", "text": "early"}]}),
                ),
            )
            .json(200)
    };
    let [first, second] = ["aaa", "bbbbb"].map(billed);
    assert!(
        prompt_tokens(&first) == prompt_tokens(&second) && second["usage"]["input_tokens"] == 1,
        "the billing line changes no token"
    );

    let messages = json!([{"role": "user", "content": "Go"}, {"role": "system", "content": "late"}]);
    let both = server.post(MESSAGES, &request(json!({"system": "early", "messages": messages}))).json(200);
    assert_eq!(
        prompt_tokens(&both),
        prompt_tokens(&first) + "\n\nlate".len() as u64,
        "both system texts are kept"
    );
}

#[test]
fn each_turn_of_a_tool_loop_reuses_the_whole_last_prompt() {
    let server = server();
    let mut messages = vec![json!({"role": "user", "content": "Go"})];
    let mut last = 0;
    for turn in 0..10 {
        let reply = server.post(MESSAGES, &request(json!({"messages": messages}))).json(200);
        // Only the last token of the assistant's header differs.
        assert!(reply["usage"]["cache_read_input_tokens"].as_u64().unwrap() + 1 >= last, "{reply}");
        last = prompt_tokens(&reply);
        let blocks = json!([{"type": "thinking", "thinking": "plan"}, {"type": "tool_use", "id": "1", "name": "f", "input": {"n": turn}}]);
        let result = json!([{"type": "tool_result", "tool_use_id": "1", "content": "ok"}, {"type": "text", "text": "<system-reminder>"}]);
        let turns = [
            ("assistant", blocks),
            ("user", result),
            ("system", json!(format!("{} tokens left", 9000 - turn))),
        ];
        messages.extend(turns.map(|(role, content)| json!({"role": role, "content": content})));
    }
}

#[test]
fn errors_and_stops_have_anthropics_names() {
    let server = server();
    let say = |content: Value| json!({"messages": [{"role": "user", "content": content}], "tools": [], "thinking": {"type": "disabled"}});
    let cases = [
        (
            MESSAGES,
            say("x".repeat(4981).into()),
            400,
            "invalid_request_error",
            "prompt is too long: 5000 tokens > 4096 maximum",
        ),
        (MESSAGES, say(json!([{"type": "image", "source": {}}])), 400, "invalid_request_error", "image"),
        ("POST /v1/messages/batches", json!({}), 404, "not_found_error", "no route"),
    ];
    for (route, changes, status, kind, words) in cases {
        let reply = server.post(route, &request(changes)).json(status);
        assert!(
            reply["type"] == "error"
                && reply["error"]["type"] == kind
                && reply["error"]["message"].as_str().unwrap().contains(words),
            "{reply}"
        );
    }
    let stops = [
        (json!({"max_tokens": 1}), "max_tokens"),
        (json!({"stop_sequences": ["ok"]}), "stop_sequence"),
        (say("x".repeat(4075).into()), "model_context_window_exceeded"),
        (say("x".into()), "end_turn"),
    ];
    for (changes, reason) in stops {
        assert_eq!(server.post(MESSAGES, &request(changes)).json(200)["stop_reason"], reason);
    }
}

#[test]
fn a_huge_tool_result_is_refused_and_the_server_stays_up() {
    let server = server();
    let result = json!([{"type": "tool_result", "tool_use_id": "1", "content": "Z".repeat(131_072)}]);
    server.post(MESSAGES, &request(json!({"messages": [{"role": "user", "content": result}]}))).json(400);
    assert_eq!(server.post(MESSAGES, &request(json!({}))).json(200)["stop_reason"], "tool_use");
}
