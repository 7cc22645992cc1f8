//! The Responses API, from a scripted model.

use serde_json::{Value, json};

use crate::harness::{RESPONSES, TestServer, merged};
use crate::scripted::call;

const PATCH: &str = "*** Begin Patch\n+ \"a\" \\ <b>\n*** End Patch\n";

fn request(changes: Value) -> Value {
    let find = json!({"type": "function", "name": "find", "parameters": {"properties": {"limit": {"type": "integer"}}}});
    let tools = json!([
        {"type": "web_search"},
        {"type": "namespace", "name": "mcp__notes", "tools": [find]},
        {"type": "custom", "name": "apply_patch", "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}},
    ]);
    merged(
        json!({"instructions": "Be brief.", "input": "Go", "tools": tools, "reasoning": null, "temperature": 0}),
        changes,
    )
}

fn server() -> TestServer {
    let calls = call("mcp__notes__find", &[("limit", "3")]) + &call("apply_patch", &[("input", PATCH)]);
    TestServer::saying(&["plan", "\n</think>\n\n", "Look", "ing.", &calls], "--ctx 4096")
}

#[test]
fn events_come_in_the_order_that_clients_need() {
    let events = server().post(RESPONSES, &request(json!({"stream": true}))).events();
    let mut names: Vec<_> =
        events.iter().map(|event| &event["type"].as_str().unwrap()["response.".len()..]).collect();
    names.dedup();
    let item = |inner: &str| format!("output_item.added {inner} output_item.done");
    let content =
        |name: &str| item(&format!("content_part.added {name}.delta {name}.done content_part.done"));
    let called = |name: &str| item(&format!("{name}.delta {name}.done"));
    let items = [
        content("reasoning_text"),
        content("output_text"),
        called("function_call_arguments"),
        called("custom_tool_call_input"),
    ];
    assert_eq!(names.join(" "), format!("created in_progress {} completed", items.join(" ")));

    let output = events.last().unwrap()["response"]["output"].as_array().unwrap();
    assert!(events.iter().enumerate().all(|(nth, event)| event["sequence_number"] == nth));
    for (index, (item, text)) in output.iter().zip(["plan", "Looking.", "{\"limit\":3}", PATCH]).enumerate() {
        let own = || events.iter().filter(|event| event["output_index"] == index);
        assert!(own().all(|event| event["item_id"] == item["id"] || event["item"]["id"] == item["id"]));
        assert_eq!(
            (
                own().filter_map(|event| event["delta"].as_str()).collect::<String>().as_str(),
                &own().next_back().unwrap()["item"]
            ),
            (text, item)
        );
    }
}

#[test]
fn namespaces_and_custom_tools_map_both_ways() {
    let server = server();
    let first = server.post(RESPONSES, &request(json!({}))).json(200);
    let output = first["output"].as_array().unwrap();
    assert!(output[2]["namespace"] == "mcp__notes" && output[2]["name"] == "find");
    assert!(output[3]["type"] == "custom_tool_call" && output[3]["input"] == PATCH);
    let results = [(2, "function_call_output"), (3, "custom_tool_call_output")];
    let results =
        results.map(|(at, kind)| json!({"type": kind, "call_id": output[at]["call_id"], "output": "ok"}));
    let input = [
        &[json!({"role": "user", "content": [{"type": "input_text", "text": "Go"}]})],
        &output[..],
        &results,
    ]
    .concat();
    let second = server.post(RESPONSES, &request(json!({"input": input}))).json(200);
    assert_eq!(second["output"][0]["content"][0]["text"], "Done.");
    assert_eq!(second["usage"]["input_tokens_details"]["cached_tokens"], first["usage"]["input_tokens"]);

    let written = format!(
        "plan\n</think>\n\nLooking.{}{}",
        call("mcp__notes__find", &[("limit", "3")]),
        call("apply_patch", &[("input", PATCH)])
    );
    let rest = format!(
        "{written}<|im_end|>\n{}<|im_start|>assistant\n<|heard|>",
        "<|im_start|>tool\nok<|im_end|>\n".repeat(2)
    );
    let added = server.post("POST /tokenize", &json!({"content": rest})).json(200)["count"].as_u64().unwrap();
    assert_eq!(
        second["usage"]["input_tokens"],
        first["usage"]["input_tokens"].as_u64().unwrap() + added,
        "it renders as it was written"
    );
}

#[test]
fn limits_and_refusals_have_the_forms_that_codex_reads() {
    let server = server();
    let long = request(json!({"input": "x".repeat(5000)}));
    assert_eq!(server.post(RESPONSES, &long).json(400)["error"]["code"], "context_length_exceeded");
    let events = server.post(RESPONSES, &merged(long, json!({"stream": true}))).events();
    let last = events.last().unwrap();
    let error = &events.last().unwrap()["response"]["error"];
    assert!(
        events[0]["type"] == "response.created"
            && last["type"] == "response.failed"
            && error["code"] == "context_length_exceeded"
    );
    assert!(error["message"].as_str().unwrap().contains("tokens > 4096 maximum"));

    let cut = server.post(RESPONSES, &request(json!({"max_output_tokens": 3}))).json(200);
    assert!(cut["status"] == "incomplete" && cut["incomplete_details"]["reason"] == "max_output_tokens");
    for (changes, param) in [
        (json!({"previous_response_id": "r"}), "previous_response_id"),
        (json!({"input": [{"role": "user"}]}), "input[0]"),
    ] {
        assert_eq!(server.post(RESPONSES, &request(changes)).json(400)["error"]["param"], param);
    }
}
