//! The fields, items, blocks and tools that SDKs and agents send: each is obeyed, or refused by name.

use serde_json::{Value, json};

use crate::harness::{CHAT, COMPLETIONS, MESSAGES, RESPONSES, TestServer, merged};
use crate::request;
use crate::scripted::{TEMPLATE, call};

fn prompt(server: &TestServer, route: &str, body: &Value) -> String {
    let route = format!("{}/render", route.split('?').next().unwrap());
    let tokens = server.post(&route, body).json(200)["token_ids"].take();
    server.post("POST /detokenize", &json!({"tokens": tokens})).json(200)["prompt"]
        .as_str()
        .unwrap()
        .to_owned()
}

fn user(content: Value) -> Value {
    json!({"role": "user", "content": content})
}

fn assistant(content: Value) -> Value {
    json!({"role": "assistant", "content": content})
}

fn tool_round(id: &str, name: &str, result: &str) -> [Value; 2] {
    [
        assistant(json!([{"type": "tool_use", "id": id, "name": name, "input": {"key": id}}])),
        user(json!([{"type": "tool_result", "tool_use_id": id, "content": result}])),
    ]
}

#[test]
fn what_a_client_sends_reaches_the_prompt() {
    let find = json!({"type": "function", "name": "find", "parameters": {}});
    let shell_output =
        json!([{"stdout": "a.txt", "stderr": "", "outcome": {"type": "exit", "exit_code": 3}}]);
    let document = json!({"type": "document", "title": "Tides", "source": {"type": "content", "content": [{"type": "text", "text": "High at six"}]}});
    let described = json!({"type": "object", "properties": {"n": {"description": "The pier"}}});
    let cases = [
        (
            RESPONSES,
            json!({"input": [user("q".into()), {"type": "additional_tools", "role": "developer", "tools": [find]}]}),
            "\"name\": \"find\"",
        ),
        (
            RESPONSES,
            json!({"input": [{"type": "tool_search_output", "tools": [find]}]}),
            "\"name\": \"find\"",
        ),
        (
            RESPONSES,
            json!({"input": [{"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"}, {"type": "function_call_output", "output": "ok"}]}),
            "tool\nok",
        ),
        (
            RESPONSES,
            json!({"input": [{"type": "shell_call", "call_id": "a", "action": {"commands": ["ls"]}}, {"type": "shell_call_output", "call_id": "a", "output": shell_output}]}),
            "tool\na.txt\nExit code: 3",
        ),
        (
            RESPONSES,
            json!({"input": [{"type": "web_search_call", "id": "a", "action": {"query": "tides"}}]}),
            "<function=web_search>",
        ),
        (RESPONSES, json!({"input": "q", "text": {"verbosity": "low"}}), "q\n\nKeep your answer brief."),
        (
            MESSAGES,
            json!({"messages": [user("q".into())], "tools": [{"type": "bash_20250124", "name": "bash"}]}),
            "\"restart\"",
        ),
        (
            MESSAGES,
            json!({"messages": [user("q".into())], "tools": [{"type": "text_editor_20250728", "name": "edit"}]}),
            "\"insert_text\"",
        ),
        (
            MESSAGES,
            json!({"messages": [user(json!([{"type": "tool_result", "tool_use_id": "a", "content": "7", "is_error": true}]))]}),
            "Error: 7",
        ),
        (MESSAGES, json!({"messages": [user(json!([document]))]}), "Title: Tides\nHigh at six"),
        (
            CHAT,
            json!({"messages": [user("q".into()), {"role": "assistant", "refusal": "No"}, user("r".into())]}),
            "assistant\nNo",
        ),
        (
            CHAT,
            json!({"messages": [user("q".into())], "response_format": {"type": "json_schema", "json_schema": {"schema": described}}}),
            "The pier",
        ),
    ];
    let server = TestServer::saying(&["Hi"], "--ctx 4096");
    for (route, body, words) in cases {
        let text = prompt(&server, route, &body);
        assert!(text.contains(words), "{body}: {text}");
    }
}

#[test]
fn what_is_not_obeyed_is_refused_by_name() {
    let asking = |changes| merged(json!({"messages": [user("q".into())]}), changes);
    let cases = [
        (
            RESPONSES,
            json!({"input": [{"type": "compaction", "encrypted_content": "x"}]}),
            "`input[0]` asks for an item of type `compaction`",
        ),
        (RESPONSES, json!({"input": [{"type": "item_of_next_year"}]}), "`item_of_next_year`"),
        (
            RESPONSES,
            json!({"input": "q", "tools": [{"type": "computer"}]}),
            "`tools[0]` asks for a tool of type `computer`",
        ),
        (
            RESPONSES,
            json!({"input": "q", "tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}),
            "`web_search`",
        ),
        (RESPONSES, json!({"input": "q", "reasoning": {"mode": "pro"}}), "`reasoning.mode`"),
        (
            MESSAGES,
            asking(json!({"tools": [{"type": "computer_20251124", "name": "computer"}]})),
            "`computer_20251124`",
        ),
        (
            MESSAGES,
            asking(json!({"context_management": {"edits": [{"type": "compact_20260112"}]}})),
            "`compact_20260112`",
        ),
        (
            MESSAGES,
            json!({"messages": [user(json!([{"type": "container_upload"}]))]}),
            "`messages[0].content[0]` asks for a block of type `container_upload`",
        ),
        (
            CHAT,
            json!({"messages": [{"role": "assistant", "function_call": {"name": "f"}}]}),
            "`messages[0].function_call`",
        ),
        (CHAT, asking(json!({"mirostat": 2})), "`mirostat`"),
    ];
    let server = TestServer::saying(&["Hi"], "--ctx 4096");
    for (route, body, words) in cases {
        let message = server.post(route, &body).json(400)["error"]["message"].take();
        assert!(message.as_str().unwrap().contains(words), "{body}: {message}");
    }
    server.post(CHAT, &asking(json!({"mirostat": 0, "typical_p": 1.0, "bad_words": []}))).json(200);
}

#[test]
fn a_call_to_a_tool_that_openai_defines_comes_back_as_its_own_item_and_goes_in_again() {
    let patch = [("operation", "update_file"), ("path", "a.txt"), ("diff", "-a\n+b")];
    let cases = [
        (
            "apply_patch",
            &patch[..],
            "operation",
            json!({"type": "update_file", "path": "a.txt", "diff": "-a\n+b"}),
        ),
        ("shell", &[("commands", "[\"ls\"]")], "action", json!({"commands": ["ls"]})),
        (
            "local_shell",
            &[("command", "[\"ls\"]")],
            "action",
            json!({"command": ["ls"], "type": "exec", "env": {}}),
        ),
        ("tool_search", &[("query", "mail")], "arguments", json!({"query": "mail"})),
    ];
    for (tool, arguments, field, wanted) in cases {
        let written = call(tool, arguments);
        let server = TestServer::saying(&["</think>", &written], "--ctx 4096");
        let body = json!({"input": "Go", "tools": [{"type": tool, "execution": "client"}], "temperature": 0, "stream": true});
        let events = server.post(RESPONSES, &body).events();
        let item = &events.last().unwrap()["response"]["output"][0];
        assert_eq!((&item["type"], &item[field]), (&json!(format!("{tool}_call")), &wanted));
        assert!(
            events.iter().any(|event| event["type"] == "response.output_item.done" && event["item"] == *item)
        );
        let again = prompt(&server, RESPONSES, &json!({"input": [item]}));
        assert!(again.replace('\'', "\"").contains(&written), "{again}");
    }
}

#[test]
fn a_required_call_can_be_the_only_one() {
    let calls = [call("f", &[]), format!("\n{}", call("g", &[]))];
    let server = TestServer::saying(&[&calls[0], &calls[1]], "--ctx 4096");
    let tools = ["f", "g"].map(|name| json!({"name": name, "input_schema": {}}));
    for (is_single, count) in [(false, 2), (true, 1)] {
        let choice = json!({"type": "any", "disable_parallel_tool_use": is_single});
        let body =
            json!({"messages": [user("q".into())], "tools": tools, "tool_choice": choice, "temperature": 0});
        assert_eq!(server.post(MESSAGES, &body).json(200)["content"].as_array().unwrap().len(), count);
    }
}

#[test]
fn a_custom_tool_of_chat_completions_takes_and_gives_free_text() {
    let written = call("run", &[("input", "print(\"a\")")]);
    let server = TestServer::saying(&["</think>", &written], "--ctx 4096");
    let body = json!({"messages": [user("Go".into())], "tools": [{"type": "custom", "custom": {"name": "run"}}], "temperature": 0});
    let custom = json!({"name": "run", "input": "print(\"a\")"});
    let message = server.post(CHAT, &body).json(200)["choices"][0]["message"].take();
    assert_eq!(message["tool_calls"][0]["custom"], custom);
    let chunks = server.post(CHAT, &merged(body, json!({"stream": true}))).chunks();
    let calls: Vec<_> =
        chunks.iter().filter_map(|chunk| chunk["choices"][0]["delta"]["tool_calls"].get(0)).collect();
    assert!(calls.len() == 1 && calls[0]["custom"] == custom, "{calls:?}");
    assert!(prompt(&server, CHAT, &json!({"messages": [message]})).contains(&written));
}

#[test]
fn a_summary_takes_the_place_of_what_came_before_and_tools_come_and_go() {
    let server = TestServer::saying(&["Hi"], "--ctx 4096");
    let tool = |name: &str| json!({"name": name, "input_schema": {}});
    let changes = json!([
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": tool("added")}},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "removed"}},
    ]);
    let messages = [
        user("forgotten".into()),
        assistant(
            json!([{"type": "compaction", "content": "summed up"}, {"type": "text", "text": "answered"}]),
        ),
        user("asked".into()),
        json!({"role": "system", "content": "passing", "clear_at": "next_user_message"}),
        user("again".into()),
        json!({"role": "system", "content": changes}),
    ];
    let text =
        prompt(&server, MESSAGES, &json!({"messages": messages, "tools": [tool("removed"), tool("kept")]}));
    assert!(
        ["summed up", "answered", "asked", "added", "kept"].iter().all(|word| text.contains(word)),
        "{text}"
    );
    assert!(!["forgotten", "passing", "removed"].iter().any(|word| text.contains(word)), "{text}");
}

#[test]
fn old_results_are_cleared_once_their_trigger_is_passed() {
    let server = TestServer::saying(&["Hi"], "--ctx 4096");
    let rounds = [("a", "read", "first"), ("b", "note", "second"), ("c", "read", "third")];
    let rounds = rounds.map(|(id, tool, result)| tool_round(id, tool, &result.repeat(20))).concat();
    let messages = [vec![user("q".into())], rounds].concat();
    let shown = |edit: Value| {
        let edit = merged(
            json!({"type": "clear_tool_uses_20250919", "keep": {"type": "tool_uses", "value": 1}}),
            edit,
        );
        let text = prompt(
            &server,
            MESSAGES,
            &json!({"messages": messages, "context_management": {"edits": [edit]}}),
        );
        ["first", "second", "third", "key>\na"].map(|word| text.contains(word))
    };
    let tokens = |value| json!({"type": "input_tokens", "value": value});
    assert_eq!(shown(json!({})), [true; 4]);
    assert_eq!(shown(json!({"trigger": tokens(100)})), [false, false, true, true]);
    assert_eq!(shown(json!({"trigger": tokens(100), "clear_at_least": tokens(900)})), [true; 4]);
    let by_calls = json!({"trigger": {"type": "tool_uses", "value": 2}, "exclude_tools": ["note"], "clear_tool_inputs": true});
    assert_eq!(shown(by_calls), [false, true, true, false]);
}

#[test]
fn automatic_truncation_drops_the_oldest_rounds_and_keeps_the_instructions() {
    let server = TestServer::saying(&["Hi"], "--ctx 512");
    let round = |nth| [user(format!("question {nth};").into()), assistant(format!("answer {nth};").into())];
    let input = [(0..30).flat_map(round).collect(), vec![user("last".into())]].concat();
    let body = json!({"instructions": "Be brief.", "input": input});
    assert_eq!(server.post(RESPONSES, &body).json(400)["error"]["code"], "context_length_exceeded");
    let body = merged(body, json!({"truncation": "auto"}));
    assert_eq!(server.post(RESPONSES, &body).json(200)["status"], "completed");
    let text = prompt(&server, RESPONSES, &body);
    assert!(text.contains("Be brief.<|im_end|>\n<|im_start|>user\nquestion 2"), "{text}");
    assert!(text.contains("answer 29;") && text.contains("last"), "{text}");
}

#[test]
fn only_the_reasoning_that_is_asked_for_is_kept() {
    let server =
        TestServer::scripted(&TEMPLATE.replace(" and loop.index0 > last.user", ""), &["Hi"], "--ctx 4096");
    let thoughts = ["first", "second", "third"];
    let shown = |route, body| {
        let text = prompt(&server, route, &body);
        thoughts.map(|thought| text.contains(thought))
    };
    let items =
        thoughts.map(|text| [user("q".into()), json!({"type": "reasoning", "content": text})]).concat();
    assert_eq!(shown(RESPONSES, json!({"input": items})), [true; 3]);
    assert_eq!(
        shown(RESPONSES, json!({"input": items, "reasoning": {"context": "current_turn"}})),
        [false, false, true]
    );

    let turns = thoughts
        .map(|text| [user("q".into()), assistant(json!([{"type": "thinking", "thinking": text}]))])
        .concat();
    let edit = json!({"type": "clear_thinking_20251015", "keep": {"type": "thinking_turns", "value": 2}});
    assert_eq!(
        shown(MESSAGES, json!({"messages": turns, "context_management": {"edits": [edit]}})),
        [false, true, true]
    );
}

#[test]
fn omitted_thinking_is_not_shown_and_still_comes_back_to_the_model() {
    let server = TestServer::saying(&["secret plan", "\n</think>\n\n", "Hi"], "--ctx 4096");
    let body = json!({"messages": [user("q".into())], "thinking": {"type": "adaptive", "display": "omitted"}, "temperature": 0});
    assert!(!server.post(MESSAGES, &merged(body.clone(), json!({"stream": true}))).body.contains("secret"));
    let thinking = server.post(MESSAGES, &body).json(200)["content"][0].take();
    assert_eq!(thinking["thinking"], "");
    let blocks = json!([thinking, {"type": "tool_use", "id": "a", "name": "f"}]);
    assert!(
        prompt(&server, MESSAGES, &json!({"messages": [user("q".into()), assistant(blocks)]}))
            .contains("secret plan")
    );
}

#[test]
fn other_servers_spellings_mean_what_they_mean_there() {
    let server = TestServer::start("--ctx 64");
    let complete = |changes| server.post(COMPLETIONS, &request(changes)).json(200)["choices"][0].take();
    let unlimited =
        server.post(COMPLETIONS, &request(json!({"max_tokens": -1, "ignore_eos": true}))).json(200);
    assert_eq!(unlimited["usage"]["total_tokens"], 64);
    let random = || complete(json!({"seed": -1, "temperature": 50, "max_tokens": 12.0, "ignore_eos": true}));
    assert_ne!(random(), random());

    let forcing = |id: &str, changes| {
        complete(merged(json!({"logit_bias": {id: 100}, "max_tokens": 2, "temperature": 0}), changes))
    };
    assert_eq!(forcing("257", json!({}))["text"], "");
    assert_eq!(forcing("257", json!({"skip_special_tokens": false}))["text"], "<|im_start|><|im_start|>");
    assert_eq!(forcing("97", json!({"stop": "a", "include_stop_str_in_output": true}))["text"], "a");
    assert_eq!(forcing("200", json!({"logprobs": 0}))["logprobs"]["tokens"][0], "bytes:\\xc8");
    let alternatives = complete(json!({"logprobs": 20, "temperature": 0, "max_tokens": 1}));
    assert_eq!(alternatives["logprobs"]["top_logprobs"][0].as_object().unwrap().len(), 20);

    let tokens = |body| server.post("POST /tokenize", &body).json(200)["tokens"].take();
    assert_eq!(
        tokens(json!({"content": "<|im_end|>", "with_pieces": true})),
        json!([{"id": 258, "piece": "<|im_end|>"}])
    );
    assert_eq!(tokens(json!({"content": "<|im_end|>", "parse_special": false})), json!(b"<|im_end|>"));
    assert_eq!(
        server.call("POST /tokenize", &[], r#"{"content": "\ud83c"}"#).json(200)["tokens"],
        json!("\u{fffd}".as_bytes())
    );
}

#[test]
fn a_salt_separates_cached_prefixes_on_every_route() {
    let server = TestServer::start("");
    let text = "My account number is 4417. ".repeat(3);
    let cases = [
        (
            CHAT,
            json!({"messages": [user(text.as_str().into())]}),
            "/usage/prompt_tokens_details/cached_tokens",
        ),
        (COMPLETIONS, json!({"prompt": text}), "/usage/prompt_tokens_details/cached_tokens"),
        (
            RESPONSES,
            json!({"input": text, "max_output_tokens": 1}),
            "/usage/input_tokens_details/cached_tokens",
        ),
        (MESSAGES, json!({"messages": [user(text.as_str().into())]}), "/usage/cache_read_input_tokens"),
    ];
    for (route, body, cached) in cases {
        let is_cached = ["a", "b", "a"].map(|salt| {
            let salted =
                merged(body.clone(), json!({"cache_salt": format!("{route}{salt}"), "max_tokens": 1}));
            *server.post(route, &salted).json(200).pointer(cached).unwrap() != 0
        });
        assert_eq!(is_cached, [false, false, true], "{route}");
    }
}
