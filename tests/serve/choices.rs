//! Several choices, scores, biases and constraints, on a model of seeded weights.

use serde_json::{Value, json};

use crate::harness::{CHAT, COMPLETIONS, TestServer};
use crate::request;

fn each(reply: &Value, pointer: &str) -> Vec<Value> {
    reply["choices"]
        .as_array()
        .unwrap()
        .iter()
        .map(|choice| choice.pointer(pointer).unwrap().clone())
        .collect()
}

#[test]
fn choices_are_the_answers_to_seeds_in_turn_and_prompts_come_in_order() {
    let server = TestServer::start("");
    let ask = |changes| server.post(COMPLETIONS, &request(changes)).json(200);
    let alone = [("a", 1), ("a", 2), ("bc", 1), ("bc", 2)]
        .map(|(prompt, seed)| ask(json!({"prompt": prompt, "seed": seed, "logprobs": 0})));
    let together = ask(json!({"prompt": ["a", "bc"], "n": 2}));
    assert_eq!(
        each(&together, "/text"),
        alone.iter().flat_map(|reply| each(reply, "/text")).collect::<Vec<_>>()
    );
    assert!(each(&together, "/index") == [0, 1, 2, 3] && together["usage"]["prompt_tokens"] == 3);

    let mean = |reply: &&Value| {
        let scores: Vec<f64> =
            serde_json::from_value(each(reply, "/logprobs/token_logprobs").remove(0)).unwrap();
        (scores.iter().sum::<f64>() / scores.len() as f64 * 1e6) as i64
    };
    assert_eq!(
        each(&ask(json!({"prompt": "a", "best_of": 2})), "/text"),
        each(alone[..2].iter().max_by_key(mean).unwrap(), "/text")
    );

    let chunks = server.post(CHAT, &request(json!({"n": 2, "stream": true}))).chunks();
    let streamed = [0, 1].map(|index| {
        let own = chunks.iter().map(|chunk| &chunk["choices"][0]).filter(|choice| choice["index"] == index);
        own.filter_map(|choice| choice["delta"]["content"].as_str()).collect::<String>()
    });
    assert_eq!(each(&server.post(CHAT, &request(json!({"n": 2}))).json(200), "/message/content"), streamed);
}

#[test]
fn a_prompt_is_scored_as_it_would_have_been_generated() {
    let server = TestServer::start("");
    let ask = |changes| server.post(COMPLETIONS, &request(changes)).json(200)["choices"][0].take();
    let written = ask(json!({"regex": "[a-d]{40}", "max_tokens": 40, "logprobs": 2}));
    let prompt = format!("Hi{}", written["text"].as_str().unwrap());
    let echoed = ask(json!({"prompt": prompt, "echo": true, "max_tokens": 0, "logprobs": 2}));
    assert!(echoed["text"] == prompt && echoed["logprobs"]["token_logprobs"][0].is_null());
    for field in ["tokens", "token_logprobs", "top_logprobs"] {
        assert_eq!(
            echoed["logprobs"][field].as_array().unwrap()[2..],
            written["logprobs"][field].as_array().unwrap()[..]
        );
    }
    assert_eq!(echoed["logprobs"]["text_offset"][41], 41);
}

#[test]
fn greedy_takes_the_best_scored_token_unless_a_bias_says_otherwise() {
    let server = TestServer::start("");
    let ask = |changes| server.post(CHAT, &request(changes)).json(200)["choices"][0].take();
    let scored = ask(json!({"temperature": 0, "logprobs": true, "top_logprobs": 3}));
    for entry in scored["logprobs"]["content"].as_array().unwrap() {
        let top: Vec<f64> = entry["top_logprobs"]
            .as_array()
            .unwrap()
            .iter()
            .map(|top| top["logprob"].as_f64().unwrap())
            .collect();
        assert!(
            top.len() == 3
                && top.is_sorted_by(|a, b| a >= b)
                && top.iter().map(|x| x.exp()).sum::<f64>() < 1.0
        );
        assert!(entry["logprob"] == top[0] && entry["bytes"] == entry["top_logprobs"][0]["bytes"]);
    }
    assert_eq!(
        ask(json!({"temperature": 0, "logit_bias": {"122": 100}}))["message"]["content"],
        "z".repeat(20)
    );
    let ending = json!({"temperature": 0, "logit_bias": {"258": 100, "122": 50}, "min_tokens": 3});
    assert_eq!(ask(ending)["message"]["content"], "zzz");
}

#[test]
fn every_spelling_of_a_constraint_holds() {
    let server = TestServer::start("");
    let schema = json!({"enum": [42]});
    let cases = [
        json!({"response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}}),
        json!({"json_schema": schema}),
        json!({"guided_json": schema.to_string()}),
        json!({"structured_outputs": {"regex": "42"}}),
        json!({"guided_choice": ["42"]}),
        json!({"grammar": "start: \"4\" \"2\""}),
    ];
    for changes in cases {
        let choice = &server.post(CHAT, &request(changes.clone())).json(200)["choices"][0];
        assert!(
            choice["message"]["content"] == "42" && choice["finish_reason"] == "stop",
            "{changes}: {choice}"
        );
    }
    let error =
        &server.post(CHAT, &request(json!({"json_schema": {"not": {"const": 1}}}))).json(400)["error"];
    assert!(error["code"] == "invalid_grammar" && error["message"].as_str().unwrap().contains("`not`"));
}

#[test]
fn token_ids_come_with_the_text_that_they_spell() {
    let server = TestServer::saying(&["Hel", "lo"], "");
    let body = request(
        json!({"temperature": 0, "return_token_ids": true, "chat_template_kwargs": {"enable_thinking": false}}),
    );
    let whole = server.post(CHAT, &body).json(200);
    assert_eq!(
        whole["prompt_token_ids"],
        server
            .post(
                "POST /tokenize",
                &json!({"messages": body["messages"], "chat_template_kwargs": body["chat_template_kwargs"]})
            )
            .json(200)["tokens"]
    );
    let ids = &whole["choices"][0]["token_ids"];
    assert_eq!(
        server.post("POST /detokenize", &json!({"tokens": ids})).json(200)["prompt"],
        "Hello<|im_end|>"
    );
    let chunks = server.post(CHAT, &crate::harness::merged(body, json!({"stream": true}))).chunks();
    let streamed = chunks.iter().filter_map(|chunk| chunk["choices"][0]["token_ids"].as_array()).flatten();
    assert_eq!(streamed.cloned().collect::<serde_json::Value>(), *ids);
    assert_eq!(chunks[0]["prompt_token_ids"], whole["prompt_token_ids"]);
}
