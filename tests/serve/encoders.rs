//! Embeddings and reranking, on tiny seeded encoders.

use std::iter::zip;
use std::path::{Path, PathBuf};
use std::process::Command;

use hf2q_fixtures::{Tiny, VOCAB_SIZE};
use serde_json::{Value, json};

use crate::harness::{TestServer, serve};
use crate::tiny::{decoders, merged, tiny};

const EMBEDDINGS: &str = "POST /v1/embeddings";
const RERANK: &str = "POST /v1/rerank";
const WIDTH: usize = 64;
const CONTEXT: usize = 80;

fn hf2q(command: &str, model: &Path) -> Command {
    let mut hf2q = Command::new(env!("CARGO_BIN_EXE_hf2q"));
    hf2q.arg(command).arg(model);
    hf2q
}

/// Its tokens are [PAD], [UNK], [CLS], [SEP], [MASK], and then the printable ASCII characters as words and as their ends.
pub fn checkpoint(folder: &Path, name: &str) -> PathBuf {
    let class = match name {
        "nomic" => "NomicBertModel",
        "ranker" => "BertForSequenceClassification",
        _ => "BertModel",
    };
    let config = json!({
        "architectures": [class], "num_hidden_layers": 2, "hidden_size": WIDTH, "intermediate_size": 64,
        "num_attention_heads": 2, "max_position_embeddings": CONTEXT, "vocab_size": 193, "id2label": {"0": "LABEL_0"},
    });
    let checkpoint = folder.join(name);
    Tiny { config, ..Tiny::default() }.write_checkpoint(&checkpoint).unwrap();
    for file in ["tokenizer.json", "tokenizer_config.json"] {
        std::fs::remove_file(checkpoint.join(file)).unwrap();
    }
    let words =
        ["", "##"].map(|mark| ('!'..='~').map(|c| format!("{mark}{c}\n")).collect::<String>()).concat();
    std::fs::write(checkpoint.join("vocab.txt"), format!("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\n{words}"))
        .unwrap();
    checkpoint
}

fn set_pooling(checkpoint: &Path, settings: &Value) {
    let modules = json!([{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}]);
    std::fs::write(checkpoint.join("modules.json"), modules.to_string()).unwrap();
    std::fs::create_dir_all(checkpoint.join("1_Pooling")).unwrap();
    std::fs::write(checkpoint.join("1_Pooling/config.json"), settings.to_string()).unwrap();
}

/// `tiny` is the chat model, and `first` pools by its first token.
fn model(folder: &Path, name: &str) -> PathBuf {
    let path = folder.join(format!("{name}.gguf"));
    if name == "tiny" {
        Tiny::default().write_gguf(&path, "q8_0".parse().unwrap()).unwrap();
        return path;
    }
    let checkpoint = checkpoint(folder, name);
    if name == "first" {
        set_pooling(&checkpoint, &json!({"pooling_mode_cls_token": true, "pooling_mode_mean_tokens": false}));
    }
    let converted = hf2q("convert", &checkpoint).args(["--quant", "f32", "-o"]).arg(&path).output().unwrap();
    assert!(converted.status.success(), "{}", String::from_utf8_lossy(&converted.stderr));
    path
}

fn start(names: &[&str], ids: &str) -> TestServer {
    let folder = tempfile::tempdir().unwrap();
    let mut command = serve();
    command.arg(model(folder.path(), names[0]));
    for name in &names[1..] {
        command.arg("--embedding-model").arg(model(folder.path(), name));
    }
    TestServer::serving(&mut command, ids, folder)
}

fn vectors(reply: &Value) -> Vec<Vec<f32>> {
    let data = reply["data"].as_array().unwrap();
    assert!(zip(0.., data).all(|(index, item)| item["index"] == index && item["object"] == "embedding"));
    data.iter().map(|item| serde_json::from_value(item["embedding"].clone()).unwrap()).collect()
}

fn assert_points_along(unit: &[f32], direction: &[f32]) {
    let length = direction.iter().map(|x| x * x).sum::<f32>().sqrt();
    assert_eq!(unit.len(), direction.len());
    assert!(zip(unit, direction).all(|(a, b)| (a - b / length).abs() < 1e-4), "{unit:?} for {direction:?}");
}

#[test]
fn an_embedding_pools_the_rows_that_the_interpreter_gives() {
    let server = start(&["bert", "first", "nomic"], "bert, first, nomic");
    let folder = tempfile::tempdir().unwrap();
    for (name, pooled_rows) in [("bert", 5), ("first", 1), ("nomic", 5)] {
        let mut parity = hf2q("parity", &model(folder.path(), name));
        parity.args(["--prompt", "a b?", "--device", "reference", "--dump"]).arg(folder.path());
        assert!(parity.output().unwrap().status.success());
        let (shape, rows) = hf2q_formats::npy::read(&folder.path().join("embeddings.npy")).unwrap();
        assert_eq!(shape, [5, WIDTH]);
        let sum = |channel| rows[channel..].iter().step_by(WIDTH).take(pooled_rows).sum();
        let sums: Vec<f32> = (0..WIDTH).map(sum).collect();

        let reply = server.post(EMBEDDINGS, &json!({"model": name, "input": "A b?"})).json(200);
        assert_eq!(
            (&reply["model"], &reply["usage"]),
            (&json!(name), &json!({"prompt_tokens": 5, "total_tokens": 5}))
        );
        assert_points_along(&vectors(&reply)[0], &sums);

        let centre = if name == "nomic" { sums.iter().sum::<f32>() / WIDTH as f32 } else { 0.0 };
        let short =
            server.post(EMBEDDINGS, &json!({"model": name, "input": "a b?", "dimensions": 8})).json(200);
        assert_points_along(&vectors(&short)[0], &sums[..8].iter().map(|x| x - centre).collect::<Vec<_>>());
    }
    let unnamed = server.post(EMBEDDINGS, &json!({"model": "other", "input": "a"})).json(404);
    assert!(unnamed["error"]["message"].as_str().unwrap().contains("`bert` or `first` or `nomic`"));
}

#[test]
fn an_input_has_one_embedding_however_it_is_sent() {
    let server = start(&["bert"], "bert");
    let embed = |body: Value| vectors(&server.post(EMBEDDINGS, &body).json(200));
    let texts: Vec<String> = (0..40).map(|i| "a ? b ".repeat(i % 27)).collect();
    let together = embed(json!({"input": texts}));
    for index in [0, 1, 26, 39] {
        assert_eq!(embed(json!({"input": texts[index]}))[0], together[index], "input {index}");
    }
    assert_ne!(together[1], together[2]);

    let ids = [2, 69, 35, 70, 3];
    let same = [
        json!({"input": ids}),
        json!({"input": [ids], "encoding_format": "float", "dimensions": WIDTH, "user": "me"}),
        json!({"input": texts[26], "truncate_prompt_tokens": 5}),
    ];
    for body in same {
        assert_eq!(embed(body)[0], together[1]);
    }
    assert_eq!(embed(json!({"input": "a ? b ".repeat(99), "truncate": true}))[0], together[26]);

    let packed = server
        .post(EMBEDDINGS, &json!({"input": "a", "dimensions": 1, "encoding_format": "base64"}))
        .json(200);
    let one = if embed(json!({"input": "a"}))[0][0] > 0.0 { "AACAPw==" } else { "AACAvw==" };
    assert_eq!(packed["data"][0]["embedding"], one);
}

#[test]
fn documents_come_back_best_first_beside_a_chat_model() {
    let server = start(&["tiny", "bert", "ranker"], "tiny, bert, ranker");
    let listed = server.call("GET /v1/models", &[], "").json(200);
    let tasks: Vec<_> = listed["data"].as_array().unwrap().iter().map(|model| &model["task"]).collect();
    assert_eq!(tasks, ["generate", "embed", "rerank"]);
    assert_eq!(server.call("GET /v1/models/ranker", &[], "").json(200)["max_model_len"], CONTEXT);
    server.post("POST /v1/completions", &json!({"prompt": "Hi", "max_tokens": 1})).json(200);
    assert_eq!(server.post(EMBEDDINGS, &json!({"model": "any", "input": "a"})).json(200)["model"], "bert");

    let documents = ["a", "b c", "", "? ! d"];
    let score = |query: &str, document: &str| {
        let body = json!({"query": query, "documents": [{"text": document}], "truncate": true});
        server.post(RERANK, &body).json(200)["results"][0]["relevance_score"].as_f64().unwrap()
    };
    let mut ranked: Vec<_> =
        zip(0.., documents).map(|(index, text)| (score("q", text), index, text)).collect();
    ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
    let result = |&(score, index, text): &(f64, usize, &str)| json!({"index": index, "relevance_score": score, "document": {"text": text}});
    let body = json!({"query": "q", "documents": documents, "top_n": 3, "return_documents": true});
    let reply = server.post(RERANK, &body).json(200);
    assert_eq!(reply["results"], ranked[..3].iter().map(result).collect::<Value>());
    assert_eq!(reply["usage"]["total_tokens"], 22);

    assert_ne!(score("q [SEP] a", "b"), score("q", "a [SEP] b"), "the document has its own token type");
    assert_eq!(score("q", &"a ".repeat(999)), score("q", &"a ".repeat(CONTEXT - 4)));

    let long = "a ".repeat(CONTEXT);
    let cases = [
        (EMBEDDINGS, json!({}), "input", "missing_required_parameter"),
        (EMBEDDINGS, json!({"input": []}), "input", "invalid_value"),
        (EMBEDDINGS, json!({"input": [[]]}), "input", "invalid_value"),
        (EMBEDDINGS, json!({"input": [193]}), "input", "invalid_value"),
        (EMBEDDINGS, json!({"input": [-1]}), "input", "invalid_value"),
        (EMBEDDINGS, json!({"input": vec!["a"; 4097]}), "input", "invalid_value"),
        (EMBEDDINGS, json!({"input": ["a", long]}), "input", "context_length_exceeded"),
        (EMBEDDINGS, json!({"input": "a", "dimensions": 0}), "dimensions", "invalid_value"),
        (EMBEDDINGS, json!({"input": "a", "dimensions": WIDTH + 1}), "dimensions", "invalid_value"),
        (EMBEDDINGS, json!({"input": "a", "encoding_format": "int8"}), "encoding_format", "invalid_value"),
        (
            EMBEDDINGS,
            json!({"input": "a", "truncate_prompt_tokens": 2}),
            "truncate_prompt_tokens",
            "invalid_value",
        ),
        (RERANK, json!({"documents": ["a"]}), "query", "missing_required_parameter"),
        (RERANK, json!({"query": "q", "documents": []}), "documents", "invalid_value"),
        (RERANK, json!({"query": "q", "documents": [7]}), "documents[0]", "invalid_value"),
        (RERANK, json!({"query": long, "documents": ["a"]}), "documents", "context_length_exceeded"),
        (RERANK, json!({"query": "q", "documents": ["a"], "top_n": 0}), "top_n", "invalid_value"),
    ];
    for (route, body, param, code) in cases {
        let error = &server.post(route, &body).json(400)["error"];
        assert_eq!((&error["param"], &error["code"]), (&json!(param), &json!(code)), "{error}");
    }
}

#[test]
fn the_wrong_kind_of_model_is_named() {
    let body = json!({"input": "a", "query": "a", "documents": ["a"], "prompt": "a"});
    let cases = [
        ("tiny", EMBEDDINGS, "makes embeddings"),
        ("ranker", EMBEDDINGS, "makes embeddings"),
        ("bert", RERANK, "reranks"),
        ("bert", "POST /v1/completions", "generates text"),
    ];
    for (name, route, task) in cases {
        let error = &start(&[name], name).post(route, &body).json(400)["error"];
        assert!(error["message"].as_str().unwrap().contains(&format!("{task}, only `{name}`")), "{error}");
    }

    let folder = tempfile::tempdir().unwrap();
    let [bert, tiny] = ["bert", "tiny"].map(|name| model(folder.path(), name));
    let maximum = checkpoint(folder.path(), "maximum");
    set_pooling(&maximum, &json!({"pooling_mode": "max"}));
    let refuses = |command: &mut Command, words: &str| {
        let output = command.output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && message.contains(words), "{message}");
    };
    refuses(hf2q("generate", &bert).args(["--prompt", "a", "--device", "cpu"]), "is an encoder");
    refuses(hf2q("bench", &bert).args(["--device", "cpu"]), "is an encoder");
    refuses(
        serve().arg(&bert).args(["--port", "0", "--embedding-model"]).arg(&tiny),
        "tiny: this model generates",
    );
    refuses(
        serve().arg(&bert).args(["--port", "0", "--embedding-model"]).arg(&bert),
        "two models have the id",
    );
    refuses(hf2q("convert", &maximum).arg("--dry-run"), "pooling by [\"max\"]");
}

/// Serves each checkpoint under its folder's name.
fn start_checkpoints(folder: tempfile::TempDir, names: &[&str]) -> TestServer {
    let mut command = serve();
    for (index, name) in names.iter().enumerate() {
        let path = folder.path().join(format!("{name}.gguf"));
        let mut convert = hf2q("convert", &folder.path().join(name));
        let converted = convert.args(["--quant", "f32", "-o"]).arg(&path).output().unwrap();
        assert!(converted.status.success(), "{}", String::from_utf8_lossy(&converted.stderr));
        command.args((index > 0).then_some("--embedding-model")).arg(path);
    }
    TestServer::serving(&mut command, &names.join(", "), folder)
}

/// Makes a checkpoint sentence-transformers', with the mean as its pooling.
fn set_modules(checkpoint: &Path, model: &Value, transformer: &Value) {
    set_pooling(checkpoint, &json!({"pooling_mode": "mean"}));
    let modules = json!([
        {"path": "", "type": "sentence_transformers.models.Transformer"},
        {"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"},
    ]);
    let files = [
        ("modules", &modules),
        ("config_sentence_transformers", model),
        ("sentence_bert_config", transformer),
    ];
    for (name, contents) in files {
        std::fs::write(checkpoint.join(format!("{name}.json")), contents.to_string()).unwrap();
    }
}

#[test]
fn a_models_own_prompt_dimensions_and_length_apply() {
    let folder = tempfile::tempdir().unwrap();
    checkpoint(folder.path(), "plain");
    let settings = json!({"prompts": {"query": "q : "}, "default_prompt_name": "query", "truncate_dim": 8});
    set_modules(&checkpoint(folder.path(), "own"), &settings, &json!({"max_seq_length": 7}));
    set_modules(&checkpoint(folder.path(), "dot"), &json!({"similarity_fn_name": "dot"}), &json!({}));
    let server = start_checkpoints(folder, &["plain", "own", "dot"]);
    let embed = |body: Value| vectors(&server.post(EMBEDDINGS, &body).json(200)).remove(0);

    let plain = |text: &str, dimensions: usize| {
        embed(json!({"model": "plain", "input": text, "dimensions": dimensions}))
    };
    assert_eq!(embed(json!({"model": "own", "input": "a b c d e"})), plain("q : a b c d e", 8));
    assert_eq!(embed(json!({"model": "own", "input": "a b c d e", "truncate": true})), plain("q : a b c", 8));
    assert_eq!(embed(json!({"model": "own", "input": "a", "dimensions": 16})), plain("q : a", 16));

    let long = embed(json!({"model": "dot", "input": "a b"}));
    assert!(long.iter().map(|x| x * x).sum::<f32>() > 4.0);
    assert_points_along(&plain("a b", WIDTH), &long);
}

#[test]
fn a_decoder_that_was_trained_on_messages_embeds_them_and_keeps_their_ending() {
    let folder = tempfile::tempdir().unwrap();
    let settings = json!({"prompts": {"query": "Find"}, "default_prompt_name": "query"});
    let chat = json!({"modality_config": {"text": {}, "message": {}}});
    for (name, model, transformer) in [("plain", &json!({}), &json!({})), ("chat", &settings, &chat)] {
        Tiny::default().write_checkpoint(&folder.path().join(name)).unwrap();
        set_modules(&folder.path().join(name), model, transformer);
    }
    let server = start_checkpoints(folder, &["plain", "chat"]);
    let embed = |body: Value| vectors(&server.post(EMBEDDINGS, &body).json(200));
    let rendered = |text: &str| {
        let input = format!("<|im_start|>system\nFind<|im_end|>\n<|im_start|>user\n{text}<|im_end|>\n");
        embed(json!({"model": "plain", "input": input}))
    };
    assert_eq!(embed(json!({"model": "chat", "input": "goats"})), rendered("goats"));
    assert_eq!(
        embed(json!({"model": "chat", "input": "goats", "truncate_prompt_tokens": 24})),
        rendered("go")
    );
}

#[test]
fn every_decoder_embeds_a_batch_as_it_does_each_input() {
    let folder = tempfile::tempdir().unwrap();
    for name in decoders() {
        let config = merged(tiny(name), json!({"vocab_size": VOCAB_SIZE}));
        Tiny { config, ..Tiny::default() }.write_checkpoint(&folder.path().join(name)).unwrap();
        set_modules(&folder.path().join(name), &json!({}), &json!({}));
    }
    let server = start_checkpoints(folder, &decoders());
    // The second is longer than a page, and than every window.
    let texts = ["a goat".to_owned(), "the tide went out. ".repeat(7), "pears".to_owned()];
    for name in decoders() {
        let embed = |input: Value| {
            vectors(&server.post(EMBEDDINGS, &json!({"model": name, "input": input})).json(200))
        };
        let alone: Vec<_> = texts.iter().flat_map(|text| embed(json!(text))).collect();
        assert!(alone[0] != alone[2] && embed(json!(texts)) == alone, "{name}");
    }
}
