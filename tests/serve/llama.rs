//! What the clients of llama.cpp's server rely on.

use serde_json::{Value, json};

use crate::harness::{CHAT, COMPLETIONS, TestServer, merged, serve};
use crate::{request, scripted};

const COMPLETION: &str = "POST /completion";

fn parts(stream: &str) -> Vec<Value> {
    let events = stream.split_terminator("\n\n").filter_map(|event| event.strip_prefix("data: "));
    events.filter(|data| *data != "[DONE]").map(|data| serde_json::from_str(data).unwrap()).collect()
}

#[test]
fn routes_answer_without_their_version() {
    let server = TestServer::start("");
    for path in ["/chat/completions", "/completions"] {
        let [with, without] =
            ["/v1", ""].map(|start| server.post(&format!("POST {start}{path}"), &request(json!({}))));
        assert_eq!(with.json(200)["choices"], without.json(200)["choices"]);
    }
    server.post("POST /responses", &json!({"input": "Hi", "max_output_tokens": 1})).json(200);
    assert_eq!(server.call("GET /models", &[], "").json(200)["data"][0]["id"], "tiny");
    let paths = server.call("GET /openapi.json", &[], "").json(200)["paths"].take();
    for path in ["/embeddings", "/rerank", "/v2/rerank"] {
        let reply =
            server.post(&format!("POST {path}"), &json!({"input": "a", "query": "a", "documents": ["b"]}));
        assert!(reply.json(400)["error"]["code"] == "model_not_supported" && paths[path]["post"].is_object());
    }
}

#[test]
fn a_completion_says_what_the_openai_route_says() {
    let server = TestServer::start("--ctx 300 --max-slots 3");
    let said = server.post(COMPLETIONS, &request(json!({}))).json(200)["choices"][0]["text"].take();
    let whole = server.post(COMPLETION, &request(json!({"return_tokens": true}))).json(200);
    assert!(whole["content"] == said && whole["stop_type"] == "limit", "{whole}");
    assert_eq!(whole["tokens"].as_array().unwrap().len(), 20);
    let parts = parts(&server.post(COMPLETION, &request(json!({"stream": true}))).body);
    assert_eq!(parts.iter().map(|part| part["content"].as_str().unwrap()).collect::<String>(), said);
    assert_eq!(parts.last().unwrap()["stop"], true);
    assert_eq!(
        server.post(COMPLETION, &request(json!({"n_probs": 3}))).json(400)["error"]["param"],
        "n_probs"
    );

    let props = server.call("GET /props?model=tiny", &[], "").json(200);
    assert!(props["default_generation_settings"]["n_ctx"] == 300 && props["total_slots"] == 3, "{props}");
    assert!(props["chat_template"].as_str().unwrap().contains("messages"));
}

#[test]
fn a_gbnf_grammar_holds_on_each_route() {
    let server = TestServer::start("");
    let body = request(json!({"grammar": "root ::= answer \"!\"{2}\nanswer ::= \"yes\" | \"no\""}));
    let places =
        [(COMPLETION, "/content"), (COMPLETIONS, "/choices/0/text"), (CHAT, "/choices/0/message/content")];
    for (route, place) in places {
        let reply = server.post(route, &body).json(200);
        assert!(reply.pointer(place).is_some_and(|text| text == "yes!!" || text == "no!!"), "{reply}");
    }
    let refusal = server.post(COMPLETION, &request(json!({"grammar": "root ::= absent"}))).json(400);
    assert_eq!(refusal["error"]["code"], "invalid_grammar");
}

#[test]
fn a_long_prompt_reports_its_progress_on_request() {
    let server = TestServer::start("--ctx 8192");
    for (route, salt) in [(CHAT, "a"), (COMPLETION, "b")] {
        let text = "rain ".repeat(1000);
        let messages = json!([{"role": "user", "content": text}]);
        let reports = |is_asked: bool, salt: &str| -> Vec<Value> {
            let body = json!({
                "messages": messages, "prompt": text, "max_tokens": 1, "stream": true, "return_progress": is_asked, "cache_salt": salt,
            });
            let parts = parts(&server.post(route, &body).body);
            parts.iter().filter_map(|part| part.get("prompt_progress").cloned()).collect()
        };
        let cold = reports(true, salt);
        let processed: Vec<_> = cold.iter().map(|report| report["processed"].as_u64().unwrap()).collect();
        assert!(processed.len() > 1 && processed[0] == 0 && processed.is_sorted_by(|a, b| a < b), "{cold:?}");
        assert!(processed.last().copied() < cold[0]["total"].as_u64());
        let warm = reports(true, salt);
        assert!(warm[0]["cache"] != 0 && warm[0]["cache"] == warm[0]["processed"], "{warm:?}");
        assert!(reports(false, "c").is_empty());
    }
}

#[test]
fn infill_reads_the_files_that_fit_and_ends_where_the_indent_does() {
    let folder = tempfile::tempdir().unwrap();
    let model = folder.path().join("coder.gguf");
    scripted::write(&model, scripted::TEMPLATE, &["one\n  ", "  two\n", " three"], &["Done."]).unwrap();
    let mut patch = std::process::Command::new(env!("CARGO_BIN_EXE_hf2q"));
    patch.arg("gguf-patch").arg(&model);
    for (marker, id) in [("pre", 256), ("suf", 258), ("mid", 259)] {
        patch.arg("--set").arg(format!("tokenizer.ggml.fim_{marker}_token_id:u32={id}"));
    }
    assert!(patch.output().unwrap().status.success());
    let server = TestServer::serving(serve().arg(model).args(["--ctx", "200"]), "coder", folder);

    // As llama.vim sends it.
    let usual = json!({
        "input_prefix": "ab", "prompt": "c", "input_suffix": "de", "n_predict": 8, "t_max_predict_ms": 100_000,
        "samplers": ["top_k", "top_p", "infill"], "response_fields": ["content", "truncated", "tokens_evaluated", "timings/predicted_n"],
    });
    let fill = |changes| server.post("POST /infill", &merged(usual.clone(), changes)).json(200);
    let expected = json!({"content": "one\n    two\n three", "truncated": false, "tokens_evaluated": 8, "timings/predicted_n": 4});
    assert_eq!(fill(json!({})), expected);
    assert_eq!(fill(json!({"n_indent": 4}))["content"], "one\n    two\n ");
    let cut =
        fill(json!({"input_extra": [{"text": "x".repeat(170)}, {"filename": "b", "text": "y".repeat(10)}]}));
    assert!(cut["truncated"] == true && cut["tokens_evaluated"] == 8 + 19 + 10, "{cut}");
}
