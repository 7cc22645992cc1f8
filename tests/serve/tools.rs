//! Reasoning and calls in Chat Completions, from a scripted model.

use serde_json::{Value, json};

use crate::harness::{CHAT, TestServer, merged};
use crate::scripted::{TEMPLATE, call};

fn tool(name: &str) -> Value {
    let properties =
        json!({"text": {"type": "string"}, "count": {"type": "integer", "minimum": 1, "maximum": 5}});
    json!({"type": "function", "function": {"name": name, "parameters": {"properties": properties, "required": ["count"]}}})
}

fn request(changes: Value) -> Value {
    merged(
        json!({"messages": [{"role": "user", "content": "Go"}], "tools": [tool("f"), tool("g")], "temperature": 0, "max_tokens": 200}),
        changes,
    )
}

/// The reasoning, the content, each call's name and arguments, and the finish reason. A stream must say the same.
fn ask(server: &TestServer, changes: Value) -> Value {
    let choice = server.post(CHAT, &request(changes.clone())).json(200)["choices"][0].take();
    let message = &choice["message"];
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let calls = message["tool_calls"].as_array().into_iter().flatten();
    let calls: Vec<_> =
        calls.map(|call| ["name", "arguments"].map(|key| text(&call["function"][key]))).collect();
    let whole = json!([
        text(&message["reasoning_content"]),
        text(&message["content"]),
        calls,
        choice["finish_reason"]
    ]);

    let chunks = server.post(CHAT, &merged(request(changes), json!({"stream": true}))).chunks();
    let deltas = || chunks.iter().map(|chunk| &chunk["choices"][0]["delta"]);
    let mut calls: Vec<[String; 2]> = Vec::new();
    for call in deltas().map(|delta| &delta["tool_calls"][0]).filter(|call| !call.is_null()) {
        calls.extend(call["id"].is_string().then(|| [text(&call["function"]["name"]), String::new()]));
        calls[call["index"].as_u64().unwrap() as usize][1] += &text(&call["function"]["arguments"]);
    }
    let [reasoning, content] = ["reasoning_content", "content"]
        .map(|key| deltas().map(|delta| text(&delta[key])).collect::<String>());
    assert_eq!(
        json!([reasoning, content, calls, chunks.last().unwrap()["choices"][0]["finish_reason"]]),
        whole
    );
    whole
}

#[test]
fn calls_follow_tool_choice_and_their_limit() {
    let [first, second] =
        [call("f", &[("text", "  a \"b\"\n"), ("count", "2")]), call("g", &[("count", "3")])];
    let (begun, rest) = first.split_at(first.find("\"b").unwrap());
    let server = TestServer::saying(
        &["plan", "\n</think>\n\n", "Looking.\n\n", begun, rest, &format!("\n{second}")],
        "",
    );
    let calls = json!([["f", r#"{"text":"  a \"b\"\n","count":2}"#], ["g", r#"{"count":3}"#]]);
    assert_eq!(ask(&server, json!({})), json!(["plan", "Looking.", calls, "tool_calls"]));
    assert_eq!(
        ask(&server, json!({"parallel_tool_calls": false})),
        json!(["plan", "Looking.", [calls[0]], "tool_calls"])
    );
    assert_eq!(ask(&server, json!({"tool_choice": "none"}))[2], json!([]));
    assert_eq!(ask(&server, json!({"stop": ["plan", "king"]})), json!(["plan", "Loo", [], "stop"]));

    let cut = ask(&server, json!({"max_tokens": 4}));
    assert_eq!(
        cut,
        json!(["plan", "Looking.", [["f", "{\"text\":\"  a "]], "length"]),
        "a limit cuts the call"
    );
    let history = json!([
        {"role": "user", "content": "Go"},
        {"role": "assistant", "content": null, "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": cut[2][0][1]}}]},
        {"role": "tool", "tool_call_id": "1", "content": [{"type": "text", "text": "cut short"}]},
    ]);
    assert_eq!(
        ask(&server, json!({"messages": history})),
        json!(["", "Done.", [], "stop"]),
        "the cut call comes back as history"
    );
}

#[test]
fn a_model_that_would_rather_talk_is_held_to_a_call_or_a_schema_after_its_reasoning() {
    let server = TestServer::saying(&["plan", "</think>", "No."], "");
    let named = json!({"type": "function", "function": {"name": "g"}});
    let strict = json!({"function": {"name": "g", "strict": true, "parameters": {"properties": {"n": {"const": 1}}, "required": ["n"]}}});
    for choice in [json!("required"), named] {
        let got =
            ask(&server, json!({"tools": [strict], "tool_choice": choice, "parallel_tool_calls": false}));
        assert_eq!(got, json!(["plan", "", [["g", "{\"n\":1}"]], "tool_calls"]));
    }
    assert_eq!(ask(&server, json!({"tools": [strict]})), json!(["plan", "No.", [], "stop"]));
    assert_eq!(
        ask(&server, json!({"tools": [], "json_schema": {"const": "yes"}})),
        json!(["plan", "\"yes\"", [], "stop"])
    );
}

#[test]
fn reasoning_has_a_switch_and_a_budget_and_a_prefix_goes_past_it() {
    let server =
        TestServer::saying(&["one", " two", " three", "\n</think>\n\n", "{\"queries\":[\"rain\"]}"], "");
    assert_eq!(
        ask(&server, json!({})),
        json!(["one two three", "{\"queries\":[\"rain\"]}", [], "stop"]),
        "JSON after reasoning is the content"
    );
    let usage = server.post(CHAT, &request(json!({}))).json(200)["usage"].take();
    assert_eq!(usage["completion_tokens_details"]["reasoning_tokens"], 4);
    assert_eq!(
        ask(&server, json!({"thinking_budget": 2, "tools": [], "regex": "ok"})),
        json!(["one two", "ok", [], "stop"])
    );
    let prefix = json!([{"role": "user", "content": "Go"}, {"role": "assistant", "content": "Count: "}]);
    for changes in [
        json!({"reasoning_effort": "none"}),
        json!({"chat_template_kwargs": {"enable_thinking": false}}),
        json!({"messages": prefix}),
    ] {
        assert_eq!(
            ask(&server, merged(changes, json!({"max_tokens": 2}))),
            json!(["", "one two", [], "length"])
        );
    }
}

#[test]
fn a_reply_may_open_with_a_control_token() {
    let template = "{# <channel|> #}{% for m in messages %}{{ m.content }}{% endfor %}";
    let server = TestServer::scripted(template, &["<|channel>", "thought\nplan", "<channel|>", "Hi"], "");
    assert_eq!(ask(&server, json!({"tools": []})), json!(["plan", "Hi", [], "stop"]));
    assert_eq!(ask(&server, json!({"tools": [], "regex": "Ho"})), json!(["plan", "Ho", [], "stop"]));
}

#[test]
fn a_template_without_tools_gets_a_prompt_and_a_grammar_for_thirty_large_ones() {
    let large = |nth| {
        let nested =
            json!({"type": "object", "properties": {"body": {"type": "string", "maxLength": 65_536}}});
        json!({"function": {"name": format!("t{nth}"), "parameters": {"properties": {"file": nested}}}})
    };
    let tools = json!({"tools": (0..30).map(large).collect::<Vec<_>>()});
    let plain = "{% for m in messages %}{{ m.content }}{% endfor %}";
    let pieces = [
        "<tool_call>",
        "\n{\"name\": \"t7\", \"arguments\": {\"file\": {\"body\": \"x\"}}}",
        "\n</tool_call>",
    ];
    let wanted = json!(["", "", [["t7", "{\"file\":{\"body\":\"x\"}}"]], "tool_calls"]);
    assert_eq!(ask(&TestServer::scripted(plain, &pieces, ""), tools.clone()), wanted);
    assert_eq!(ask(&TestServer::scripted(TEMPLATE, &["</think>", "hi"], ""), tools)[1], "hi");
}
