//! Ollama's API.

use serde_json::{Value, json};

use crate::encoders::checkpoint;
use crate::harness::{CHAT, HttpReply, TestServer, merged, serve};
use crate::image_cache::write;
use crate::multimodal::{multimodal, picture};
use crate::scripted::call;

const OLLAMA_CHAT: &str = "POST /api/chat";
const GENERATE: &str = "POST /api/generate";

fn asking(model: &str, changes: Value) -> Value {
    let usual = json!({"model": model, "messages": [{"role": "user", "content": "Hi"}], "prompt": "Hi", "stream": false});
    merged(usual, changes)
}

fn lines(reply: &HttpReply) -> Vec<Value> {
    assert_eq!(reply.headers["content-type"], "application/x-ndjson", "{}", reply.body);
    reply.body.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn joined(lines: &[Value], pointer: &str) -> String {
    lines.iter().filter_map(|line| line.pointer(pointer)?.as_str()).collect()
}

#[test]
fn both_routes_say_what_chat_completions_says_with_the_same_options() {
    let server = TestServer::start("");
    let sampling = json!({"temperature": 5, "seed": 3, "top_k": 30, "repeat_penalty": 1.5, "top_p": null});
    let openai = server
        .post(CHAT, &asking("tiny", merged(sampling.clone(), json!({"max_tokens": 12, "repeat_last_n": 64}))))
        .json(200);
    let said = &openai["choices"][0]["message"]["content"];
    let options = merged(sampling, json!({"num_predict": 12.0, "num_gpu": 99}));
    for (route, text) in [(OLLAMA_CHAT, "/message/content"), (GENERATE, "/response")] {
        let whole = server.post(route, &asking("tiny:latest", json!({"options": options, "logprobs": true})));
        let whole = whole.json(200);
        assert_eq!(whole.pointer(text), Some(said));
        assert_eq!(whole["logprobs"].as_array().unwrap().len(), 12);
        let lines = lines(&server.post(route, &asking("tiny", json!({"options": options, "stream": null}))));
        assert_eq!(joined(&lines, text), *said);
        assert_eq!(lines.iter().filter(|line| line["done"] == true).count(), 1);
        for last in [&whole, lines.last().unwrap()] {
            assert!(last["done_reason"] == "length" && last["eval_count"] == 12, "{last}");
            assert_eq!(last["prompt_eval_count"], openai["usage"]["prompt_tokens"]);
        }
    }
}

#[test]
fn a_penalty_sees_the_latest_64_tokens_unless_told_otherwise() {
    let server = TestServer::start("");
    let said = |window: Value| {
        let options = json!({"temperature": 0, "frequency_penalty": 2, "num_predict": 150, "ignore_eos": true, "repeat_last_n": window});
        server.post(GENERATE, &asking("tiny", json!({"options": options}))).json(200)["context"].take()
    };
    let [usual, stated, all, none] = [Value::Null, json!(64), json!(-1), json!(0)].map(said);
    assert!(usual == stated && usual != all && usual != none && all != none);
}

#[test]
fn a_call_comes_whole_after_the_thinking_and_its_result_goes_back() {
    let call = call("weather", &[("zip", "01234")]);
    let (begun, rest) = call.split_at(call.len() / 2);
    let server = TestServer::saying(&["I will look.", "\n</think>\n\n", begun, rest], "");
    let parameters = json!({"type": "object", "properties": {"zip": {"type": "string"}}});
    let tools = json!([{"type": "function", "function": {"name": "weather", "parameters": parameters}}]);
    let body = asking("scripted", json!({"tools": tools, "think": true}));
    let message = server.post(OLLAMA_CHAT, &body).json(200)["message"].take();
    let function = json!({"index": 0, "name": "weather", "arguments": {"zip": "01234"}});
    assert!(
        message["thinking"] == "I will look." && message["tool_calls"][0]["function"] == function,
        "{message}"
    );
    let lines = lines(&server.post(OLLAMA_CHAT, &merged(body.clone(), json!({"stream": true}))));
    let calls: Vec<_> =
        lines.iter().filter_map(|line| line.pointer("/message/tool_calls/0/function")).collect();
    assert_eq!(calls, [&function]);

    let result = json!({"role": "tool", "tool_name": "weather", "content": "Rain"});
    let history = json!({"messages": [body["messages"][0], message, result]});
    assert_eq!(server.post(OLLAMA_CHAT, &merged(body, history)).json(200)["message"]["content"], "Done.");
    let formed = asking("scripted", json!({"think": false, "format": {"const": "yes"}}));
    let formed = server.post(GENERATE, &formed).json(200);
    assert_eq!(formed["response"], r#""yes""#);
    // The script thinks whatever it is told, but the template opens its reasoning only if it may.
    let thinking = server.post(GENERATE, &asking("scripted", json!({}))).json(200);
    assert!(formed["prompt_eval_count"].as_u64() < thinking["prompt_eval_count"].as_u64(), "{formed}");
}

#[test]
fn a_field_that_is_not_obeyed_is_refused_by_name() {
    let server = TestServer::start("");
    let cases = [
        (OLLAMA_CHAT, json!({"shift": true}), "`shift`"),
        (OLLAMA_CHAT, json!({"think": true}), "does not support thinking"),
        (OLLAMA_CHAT, json!({"format": "yaml"}), "`format`"),
        (OLLAMA_CHAT, json!({"keep_alive": "soon"}), "`keep_alive`"),
        (OLLAMA_CHAT, json!({"model": ""}), "`model`"),
        (OLLAMA_CHAT, json!({"options": {"mirostat": 2}}), "`options.mirostat`"),
        (OLLAMA_CHAT, json!({"options": {"temperature": "hot"}}), "`options.temperature`"),
        (OLLAMA_CHAT, json!({"options": {"repeat_last_n": -2}}), "`options.repeat_last_n`"),
        (OLLAMA_CHAT, json!({"options": {"num_ctx": 4}}), "`options.num_ctx`"),
        (GENERATE, json!({"template": "{{ .Prompt }}"}), "`template`"),
        (GENERATE, json!({"raw": true, "system": "Be brief."}), "`system`"),
        (GENERATE, json!({"suffix": "end"}), "`suffix`"),
        (GENERATE, json!({"images": ["AAAA"]}), "`images[0]`"),
        ("POST /api/embed", json!({"input": "Hi"}), "/api/chat"),
        ("POST /api/show", json!({"verbose": true}), "`verbose`"),
        ("POST /api/pull", json!({"password": "p"}), "`password`"),
    ];
    for (route, changes, words) in cases {
        let reply = server.post(route, &asking("tiny", changes)).json(400);
        assert!(reply["error"].as_str().unwrap().contains(words), "{reply}");
    }
    for route in [OLLAMA_CHAT, GENERATE, "POST /api/show", "DELETE /api/delete"] {
        let reply = server.post(route, &asking("absent", json!({}))).json(404);
        assert!(reply["error"].as_str().unwrap().contains("not found"), "{reply}");
    }
    assert!(server.post("POST /api/create", &json!({})).body.contains("[models.NAME]"));
}

#[test]
fn old_turns_are_dropped_to_fit_and_a_context_goes_on() {
    let server = TestServer::start("");
    let turn = |nth: usize| json!({"role": if nth.is_multiple_of(2) { "user" } else { "assistant" }, "content": "Hello there"});
    let options = json!({"num_ctx": 100, "num_predict": 1});
    let long = asking("tiny", json!({"messages": (0..21).map(turn).collect::<Value>(), "options": options}));
    let read = server.post(OLLAMA_CHAT, &long).json(200)["prompt_eval_count"].as_u64().unwrap();
    assert!((30..=100).contains(&read), "{read}");
    server.post(OLLAMA_CHAT, &merged(long, json!({"truncate": false}))).json(400);

    let short = asking("tiny", json!({"options": {"num_predict": 3}}));
    let first = server.post(GENERATE, &short).json(200);
    let second = server.post(GENERATE, &merged(short, json!({"context": first["context"]}))).json(200);
    let [before, after] = [&first, &second].map(|reply| reply["context"].as_array().unwrap());
    assert!(after.starts_with(before) && after.len() > before.len() + 10);
}

#[test]
fn a_request_with_no_text_loads_or_unloads_and_a_users_file_is_never_deleted() {
    let server = TestServer::start("--ctx 300 --system Brief --temperature 0.3");
    let loaded = || server.call("GET /api/ps", &[], "").json(200)["models"].take();
    let reason = |keep_alive: Value| {
        server.post(GENERATE, &json!({"model": "tiny", "keep_alive": keep_alive})).json(200)["done_reason"]
            .take()
    };
    assert!(reason(json!(0)) == "unload" && loaded() == json!([]));
    assert_eq!(reason(json!("1h")), "load");
    let hour = loaded()[0].take();
    assert!(hour["name"] == "tiny" && hour["context_length"] == 300 && hour["size_vram"] == 0, "{hour}");
    reason(json!(-1));
    let year = |entry: &Value| entry["expires_at"].as_str().unwrap()[..4].parse::<u32>().unwrap();
    assert!(year(&loaded()[0]) > year(&hour) + 100);

    let shown = server.post("POST /api/show", &json!({"model": "", "name": "tiny"})).json(200);
    assert_eq!(shown["model_info"]["llama.context_length"], 300);
    assert_eq!(shown["capabilities"], json!(["completion", "tools"]));
    assert!(shown["system"] == "Brief" && shown["parameters"] == "temperature 0.3\n", "{shown}");

    let named = json!({"model": "tiny"});
    server.post("DELETE /api/delete", &named).json(403);
    for route in ["DELETE /api/delete", "POST /api/pull"] {
        for header in [("origin", "http://site.example"), ("host", "site.example")] {
            let refusal = server.call(route, &[header], &named.to_string()).json(403);
            assert!(refusal["error"].as_str().unwrap().contains("site.example"));
        }
    }
    assert_eq!(server.call("GET /api/tags", &[], "").json(200)["models"][0]["digest"], hour["digest"]);
}

#[test]
fn images_come_before_their_text() {
    let folder = tempfile::tempdir().unwrap();
    let model = write(folder.path(), &multimodal("qwen35"));
    let server = TestServer::serving(serve().arg(model), "multimodal", folder);
    let data = base64::Engine::encode(&base64::prelude::BASE64_STANDARD, picture(1));
    let parts = json!([{"type": "image_url", "image_url": format!("data:image/png;base64,{data}")}, {"type": "text", "text": "Hi"}]);
    let openai = json!({"messages": [{"role": "user", "content": parts}], "max_tokens": 1});
    let tokens = server.post(CHAT, &openai).json(200)["usage"]["prompt_tokens"].take();
    let messages = json!([{"role": "user", "content": "Hi", "images": [data]}]);
    let body =
        asking("multimodal", json!({"messages": messages, "images": [data], "options": {"num_predict": 1}}));
    let ids = server.post("POST /tokenize", &openai).json(200)["tokens"].take();
    assert_eq!(server.post(OLLAMA_CHAT, &body).json(200)["prompt_eval_count"], tokens);
    let context = server.post(GENERATE, &body).json(200)["context"].take();
    assert!(context.as_array().unwrap().starts_with(ids.as_array().unwrap()));
}

#[test]
fn embeddings_are_those_of_the_openai_route_and_long_texts_are_cut() {
    let folder = tempfile::tempdir().unwrap();
    let model = checkpoint(folder.path(), "bert");
    let mut command = serve();
    command.arg(model).env("XDG_CACHE_HOME", folder.path());
    let server = TestServer::serving(&mut command, "bert", folder);
    let long = "a ".repeat(500);
    let body = json!({"model": "bert", "input": ["one", long], "prompt": "one", "dimensions": null});
    let openai =
        server.post("POST /v1/embeddings", &merged(body.clone(), json!({"truncate": true}))).json(200);
    let vectors = json!([openai["data"][0]["embedding"], openai["data"][1]["embedding"]]);
    assert_eq!(server.post("POST /api/embed", &body).json(200)["embeddings"], vectors);
    assert_eq!(server.post("POST /api/embeddings", &body).json(200)["embedding"], vectors[0]);
    server.post("POST /api/embed", &merged(body, json!({"truncate": false}))).json(400);
}
